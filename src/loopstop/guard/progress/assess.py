"""Assesses a task or a step against what its lineage has seen."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from operator import attrgetter
from zlib import crc32

from msgspec.structs import replace

from loopstop.guard.history.actions import planned_in
from loopstop.guard.history.steps import Answer, Call, Judgment, Result, Step, Task
from loopstop.guard.policy import Policy
from loopstop.guard.progress.assessments import (
    PHRASE,
    CallAssessment,
    Outcome,
    Progress,
    StepAssessment,
    StepKind,
    Trace,
)
from loopstop.guard.progress.content import Content, content_of
from loopstop.guard.progress.failures import is_silent, outcome_of
from loopstop.guard.progress.novelty import novelty_of
from loopstop.guard.progress.plans import Plan, plan_of
from loopstop.guard.progress.seen import Seen
from loopstop.guard.progress.table import LITTLE, MEANINGS, Appraisal, Attempt, appraise
from loopstop.guard.progress.waiting import is_pending, sleeps
from loopstop.guard.progress.words import codes_of, packed, without_figures, words_in, words_of
from loopstop.guard.signals.drift import is_off_task, subgoal_of
from loopstop.guard.signals.useless import own_word

TASK_REACH = 12_000  # characters at the end of a task whose words may name targets
NAMES_HEAD, NAMES_TAIL = 4_500, 1_500  # the same in bytes, at each end of a step's new content
CAUSE_REACH = 750  # bytes at each end of a failure that tell its cause

_FAILURE = attrgetter("failure")
_plan_of_text = lru_cache(maxsize=1)(plan_of)  # the answer before a message is read when that is weighed, and again


def assess_task(task: Task, policy: Policy, seen: Seen) -> StepAssessment:
    """With the answer before it, it is assessed as a step too, so that it is known if it comes again."""
    names = packed(codes_of(set(words_of(task.text[-TASK_REACH:]))))
    if task.after is None:
        return StepAssessment(0, Progress.TASK, names=names)
    return replace(assess_step(task.as_step(), 0, policy, seen), progress=Progress.TASK, why="", names=names)


def new_words_in(task: Task, seen: Seen) -> int:
    """In the message alone, figures and noise aside. It stops counting past `LITTLE`."""
    plan = _plan_of_text(planned_in(task.after or Answer())[0][0])
    pieces = content_of(task.text, seen.pieces, is_message=True).unseen.values()
    return novelty_of(pieces, seen.known_words(plan, seen.task), seen.noise, plan.shape, LITTLE).words


def assess_refusal(answer: Answer, number: int) -> StepAssessment:
    calls = tuple(_call_assessment(plan_of(call)) for call in answer.calls)
    return StepAssessment(number, *MEANINGS[StepKind.REFUSED], calls=calls, kind=StepKind.REFUSED)


def assess_step(step: Step, number: int, policy: Policy, seen: Seen) -> StepAssessment:
    if step.dropped:
        return StepAssessment(number, *MEANINGS[StepKind.DROPPED], kind=StepKind.DROPPED, lost_calls=step.lost_calls)
    planned, thought = planned_in(step.answer)
    assessed = [_assess_call(call, result, step, policy, seen) for call, result in with_results(planned, step)]
    attempts, appraisals, calls, traces = zip(*assessed, strict=True)
    plan, best, unseen = attempts[0].plan, appraisals[0], attempts[0].content.unseen
    if len(assessed) > 1:
        # A step is as good as its best call. An exempt call counts only where there is no other.
        best = min(appraisals, key=lambda each: (each.kind is StepKind.EXEMPT, each.kind))
        unseen = {key: piece for attempt in attempts for key, piece in attempt.content.unseen.items()}
    # Step 0 is a task with the answer before it, which belongs to another run.
    judgment, reports_absence = own_word(step.answer) if number else (Judgment.NONE, False)
    pieces = {*unseen, *map(_FAILURE, attempts)}
    pieces.discard(0)
    is_in_run = best.earlier and best.earlier.clock > seen.run_began
    return StepAssessment(
        number,
        *MEANINGS[best.kind],
        repeats=best.earlier.step if best.earlier and is_in_run else None,
        judgment=judgment,
        calls=calls if step.answer.calls else (),
        kind=best.kind,
        traces=traces,
        judged=step.judged,
        pieces=packed(pieces, "I"),
        names=_names_in(unseen.values()),
        sifting=judgment is Judgment.USELESS and plan.intent not in seen.calls and seen.is_next_target(plan),
        off_task=is_off_task(subgoal_of(thought, plan), seen.task) if number else None,
        reports_absence=reports_absence,
        seconds=round(step.seconds, 1),
    )


def with_results(calls: Sequence[Call], step: Step) -> Iterator[tuple[Call, Result]]:
    """Each call with its result: by id, or in order where the ids do not tell them apart."""
    if len(calls) == len(step.results) == 1:
        yield calls[0], step.results[0]
        return
    waiting: dict[str, list[Result]] = {}
    for result in reversed(step.results):
        waiting.setdefault(result.call_id, []).append(result)
    for at, call in enumerate(calls):
        if own := waiting.get(call.id):
            yield call, own.pop()
        elif len(step.results) == len(calls):
            yield call, step.results[at]
        else:
            yield call, Result(call.id, "" if step.results else step.reply)


def _assess_call(
    call: Call, result: Result, step: Step, policy: Policy, seen: Seen
) -> tuple[Attempt, Appraisal, CallAssessment, Trace]:
    rule = policy.rule_for_call(call)
    settings, outcome = policy.tool(rule or call.tool), outcome_of(result)
    plan = _plan_of_text(call) if step.sent_back else plan_of(call)
    # What comes beside the results, such as a screenshot or a person's remark, is part of what the step brought.
    text = f"{result.text}\n{step.reply}" if step.results and step.reply else result.text
    content = content_of(text, seen.pieces, settings.ignore_lines, is_message=step.sent_back)
    if content.unseen and (earlier := seen.calls.get(plan.intent)) and content.digest in earlier.results:
        content = replace(content, unseen={}, new_size=0)  # its pieces have only been forgotten
    if outcome is Outcome.FAILURE and plan.intent not in seen.calls and is_silent(result):
        outcome = Outcome.OK
    is_dialogue = not step.answer.calls and not step.is_feedback
    attempt = Attempt(
        plan, content, outcome, 0 if outcome is Outcome.OK else _cause_of(content, plan), is_dialogue, step.sent_back
    )
    appraisal = appraise(attempt, settings, seen)
    failed = bool(attempt.failure)
    waits = (failed or appraisal.kind > StepKind.NEW_FAILURE) and (
        settings.polling or sleeps(call.tool, plan.text) or is_pending(result.text, failed=failed)
    )
    late = settings.timeout is not None and step.seconds > settings.timeout and not settings.exempt
    # A service that the agent is waiting for has not broken down.
    outcome = Outcome.OUTAGE if late else Outcome.FAILURE if failed and waits else outcome
    similarity = round(1 - content.new_size / content.size, 2) if content.size else 1.0
    trace = Trace(
        kind=appraisal.kind,
        form=PHRASE if plan.is_phrase else 0,
        intent=plan.intent,
        result=content.digest,
        failure=attempt.failure,
        late=late,
        waits=waits,
        times=appraisal.times,
        words=packed(plan.codes),
        is_novel=appraisal.is_novel,
        pairs=packed(plan.pairs),
        shape=plan.shape,
        noise=packed(appraisal.noise) if appraisal.noise else b"",
        stems=tuple(sorted(plan.stems)),
    )
    return attempt, appraisal, _call_assessment(plan, outcome, similarity, rule), trace


def _cause_of(content: Content, plan: Plan) -> int:
    """A digest of what a failure says, without figures and echoes of the arguments. It is never 0."""
    data, echoes = content.data, set(plan.words)
    ends = data if len(data) <= 2 * CAUSE_REACH else data[:CAUSE_REACH] + data[-CAUSE_REACH:]
    return crc32(b" ".join([word for word in without_figures(words_in(ends)) if word not in echoes]), 2) or 1


def _names_in(pieces: Iterable[bytes]) -> bytes:
    data = b"\n".join(pieces)
    ends = data if len(data) <= NAMES_HEAD + NAMES_TAIL else data[:NAMES_HEAD] + data[-NAMES_TAIL:]
    return packed(codes_of(set(words_in(ends))))


def _call_assessment(
    plan: Plan, outcome: Outcome = Outcome.OK, similarity: float = 0.0, rule: str = ""
) -> CallAssessment:
    return CallAssessment(plan.tool, plan.fingerprint, plan.fingerprint, plan.circuit, outcome, similarity, rule)
