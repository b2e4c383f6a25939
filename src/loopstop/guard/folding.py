"""Folding: a model copies a loop that it is shown, so the repeats at the end of a history are left out.

A step is left out only if its calls and results equal those of one that stays, noise aside. What stays must also end
as the whole did: after "edit, undo, edit", the model must not be left with "edit, undo".
"""

from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise, takewhile

from msgspec import Struct

from loopstop.guard.history.conversation import persons_words, steps_of
from loopstop.guard.history.fingerprints import encoded
from loopstop.guard.history.steps import Message, Role, Step
from loopstop.guard.policy import Policy
from loopstop.guard.progress.assess import assess_step
from loopstop.guard.progress.assessments import StepAssessment, StepKind
from loopstop.guard.progress.seen import Seen

MAX_STEPS = 200  # at the end of a history that are compared; the long leash is shorter

_UNCHANGED = (StepKind.REPEAT, StepKind.REVISIT)
_ALMOST_UNCHANGED = (StepKind.RETRY, StepKind.ALTERED)


class Fold(Struct, frozen=True, kw_only=True):
    steps: int  # that are left out
    counts: tuple[tuple[str, int], ...]  # for each step that was repeated: its tools, and how often it was made in all
    # In a history that the request carries, counted from its end:
    messages: int = 0  # that are left out
    reach: int = 0  # back to the earliest copy that has to stay
    # In one that the provider holds:
    handle: str = ""  # of the last answer that stays
    call_ids: dict[str, str] = {}  # of that answer's calls, by those of the latest answer's


def fold_of_history(history: Sequence[Message], policy: Policy, *, uses_tools: bool) -> Fold | None:
    """None if there is nothing to fold."""
    found = list(takewhile(lambda each: _may_be_left_out(each[1]), _from_the_end(history)))[::-1]
    steps = [steps_of(messages, uses_tools)[0] for _, messages in found]
    seen, assessments = Seen(), []
    for number, step in enumerate(steps, 1):
        assessments.append(assess_step(step if isinstance(step, Step) else step.as_step(), number, policy, seen))
        seen.add(assessments[-1])
    keys = [(key, _other_text(messages)) for key, (_, messages) in zip(_keys(assessments), found, strict=True)]
    if (staying := _staying(keys)) == len(keys):
        return None
    latest_copies = {key: at for at, key in enumerate(keys[:staying])}
    earliest = min(latest_copies[key] for key in keys[staying:])
    return Fold(
        steps=len(keys) - staying,
        counts=_counts(assessments, staying),
        messages=len(history) - found[staying][0],
        reach=len(history) - found[earliest][0],
    )


def fold_of_chain(steps: Sequence[Step], assessments: Sequence[StepAssessment]) -> Fold | None:
    """For a history that the provider holds. Both lists end with the latest step, whose results the request brings."""
    latest = zip(reversed(steps), reversed(assessments), strict=False)
    found = list(takewhile(lambda each: _has_only_results(*each), latest))[::-1]
    keys = list(_keys([assessment for _, assessment in found]))
    if (staying := _staying(keys)) == len(keys):
        return None
    last, kept = found[-1][0], found[staying - 1][0]
    return Fold(
        steps=len(keys) - staying,
        counts=_counts([assessment for _, assessment in found], staying),
        handle=kept.handle,
        call_ids={call.id: same.id for call, same in zip(last.answer.calls, kept.answer.calls, strict=True)},
    )


def _from_the_end(history: Sequence[Message]) -> Iterator[tuple[int, Sequence[Message]]]:
    """The latest answers: where each starts, and its messages up to the next one."""
    is_answer = [message.role is Role.ASSISTANT for message in history]
    starts = [at for at, (before, now) in enumerate(pairwise(is_answer), 1) if now and not before][-MAX_STEPS:]
    for end, start in pairwise([len(history), *reversed(starts)]):
        yield start, history[start:end]


def _may_be_left_out(messages: Sequence[Message]) -> bool:
    """A system message without text has something that we cannot compare, such as new tools."""
    is_unreadable = any(each.is_summary or (each.role is Role.SYSTEM and not each.text) for each in messages)
    has_person = any(persons_words([message]) for message in messages)
    is_one_step = len(steps_of(messages, uses_tools=False)) == 1 and messages[-1].role is not Role.ASSISTANT
    return is_one_step and not (is_unreadable or has_person)


def _has_only_results(step: Step, assessment: StepAssessment) -> bool:
    """A step that is kept in memory may have lost some of its calls."""
    return bool(step.handle) and not step.reply and 0 < len(step.answer.calls) == len(assessment.calls)


def _other_text(messages: Sequence[Message]) -> bytes:
    """System text, and text beside results. A client may pass on a person's words there, so no word is noise.

    It is without digits, since clients put a clock or a count of tokens there.
    """
    texts = (encoded(each.text) for each in messages if each.text and each.role in (Role.SYSTEM, Role.TOOL))
    return b"\0".join(texts).translate(None, b"0123456789")


def _keys(assessments: Sequence[StepAssessment]) -> Iterator[Hashable]:
    """Two steps have the same key if they have the same calls, and results that differ in noise at most."""
    latest: dict[int, tuple[int, int]] = {}  # for each call: what its latest result counts as, and its failure
    counts_as: dict[tuple[int, int], int] = {}  # for each call and result
    for assessment in assessments:
        key = []
        for trace in assessment.traces:
            result, failure = latest.get(trace.intent, (trace.result, 0))
            fails_alike = trace.kind in _ALMOST_UNCHANGED and trace.failure == failure != 0
            is_same = trace.kind in _UNCHANGED or fails_alike
            # With no new piece at all, a result that differs has known lines in another order, or fewer of them.
            result = counts_as.setdefault(
                (trace.intent, trace.result), result if is_same and assessment.pieces else trace.result
            )
            latest[trace.intent] = result, trace.failure
            key.append((trace.intent, result))
        yield tuple(key)


def _staying(keys: Sequence[Hashable]) -> int:
    """The length of the shortest prefix that has every distinct step, and their last occurrences in the same order."""
    order = list(dict.fromkeys(reversed(keys)))
    return next(count for count in range(len(keys) + 1) if list(dict.fromkeys(reversed(keys[:count]))) == order)


def _counts(assessments: Sequence[StepAssessment], staying: int) -> tuple[tuple[str, int], ...]:
    """A call may have had its effect each time, so each time counts: with another result, and before these steps."""
    keys = [tuple(trace.intent for trace in step.traces) for step in assessments]
    times: dict[tuple[int, ...], int] = {}
    for key, step in zip(keys, assessments, strict=True):
        times[key] = times.get(key, min((trace.times for trace in step.traces), default=0)) + 1
    repeated = dict(zip(keys[staying:], assessments[staying:], strict=True))
    tools = {key: ", ".join(dict.fromkeys(call.tool for call in step.calls)) for key, step in repeated.items()}
    return tuple((tools[key], times[key]) for key in repeated)
