"""Assesses a task or a step against what its lineage has seen."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from zlib import crc32

from msgspec.structs import replace

from loopstop.guard.history.actions import planned_in
from loopstop.guard.history.steps import Answer, Call, Judgment, Result, Step, Task
from loopstop.guard.policy import Policy
from loopstop.guard.progress.assessments import (
    MEANINGS,
    PHRASE,
    CallAssessment,
    CallOutcome,
    Progress,
    StepAssessment,
    StepKind,
    Trace,
)
from loopstop.guard.progress.content import Content, content_of, novelty_of
from loopstop.guard.progress.failures import fails_only_by_status, is_waiting, outcome_of
from loopstop.guard.progress.plans import Plan, plan_of
from loopstop.guard.progress.seen import Seen
from loopstop.guard.progress.table import LITTLE, CallFacts, kind_of
from loopstop.guard.progress.words import codes_of, packed, without_figures, words_in, words_of
from loopstop.guard.signals.drift import is_off_task, subgoal_of
from loopstop.guard.signals.useless import judgment_in

# These two bound the time that a step takes, and what is stored of it.
MAX_TASK = 12_000  # characters at the end of a task whose words are kept
MAX_END = 3_000  # bytes at each end of a failure, or of a step's new content, whose words are read

# The kinds that mean a repeat, if the call was made before.
_REPEATING = {StepKind.POLL, StepKind.RETRY, StepKind.ALTERED, StepKind.REVISIT, StepKind.REPEAT}
_plan_of_text = lru_cache(maxsize=1)(plan_of)  # the answer before a message is read twice, as the message is


def assess_task(task: Task, policy: Policy, seen: Seen) -> StepAssessment:
    """A task that follows an answer is also assessed as a step, so that the same exchange is recognised later."""
    names = packed(codes_of(set(words_of(task.text[-MAX_TASK:]))))
    if task.after is None:
        return StepAssessment(0, Progress.TASK, names=names)
    return replace(assess_step(task.as_step(), 0, policy, seen), progress=Progress.TASK, why="", names=names)


def new_words_in(task: Task, seen: Seen) -> int:
    """How many words of a message are new, apart from figures and noise. It stops counting above `LITTLE`."""
    plan = _plan_of_text(planned_in(task.after or Answer())[0][0])
    content = content_of(task.text, seen.pieces, is_message=True)
    return novelty_of(content, seen.known_words(plan, seen.task), seen.noise, plan.shape, LITTLE).words


def assess_refusal(answer: Answer, number: int) -> StepAssessment:
    plans = map(plan_of, answer.calls)
    calls = tuple(CallAssessment(plan.tool, plan.fingerprint, plan.fingerprint, plan.circuit) for plan in plans)
    return StepAssessment(number, *MEANINGS[StepKind.REFUSED], calls=calls, kind=StepKind.REFUSED)


def assess_step(step: Step, number: int, policy: Policy, seen: Seen) -> StepAssessment:
    if step.dropped:
        return StepAssessment(number, *MEANINGS[StepKind.DROPPED], kind=StepKind.DROPPED, lost_calls=step.lost_calls)
    planned, thought = planned_in(step.answer)
    assessed = [_assess_call(call, result, step, policy, seen) for call, result in with_results(planned, step)]
    all_facts, calls, traces = zip(*assessed, strict=True)
    plan, best, unseen = all_facts[0].plan, 0, all_facts[0].content.unseen
    if len(all_facts) > 1:
        # A step is as good as its best call. An exempt call counts only if there is no other.
        best = min(range(len(traces)), key=lambda at: (traces[at].kind is StepKind.EXEMPT, traces[at].kind))
        unseen = {key: piece for facts in all_facts for key, piece in facts.content.unseen.items()}
    kind, earlier = traces[best].kind, all_facts[best].earlier
    # Step 0 is a task with the answer before it, and that answer belongs to another run.
    judgment, reports_absence = judgment_in(step.answer) if number else (Judgment.NONE, False)
    return StepAssessment(
        number,
        *MEANINGS[kind],
        repeats=earlier.step if kind in _REPEATING and earlier and earlier.clock > seen.run_began else None,
        judgment=judgment,
        calls=calls if step.answer.calls else (),
        kind=kind,
        traces=traces,
        judged=step.judged,
        pieces=packed(unseen.keys(), "I"),
        names=packed(codes_of(set(_words_at_ends(b"\n".join(unseen.values()))))) if number else b"",
        sifting=judgment is Judgment.USELESS and seen.is_next_target(plan),
        off_task=is_off_task(subgoal_of(thought, plan), seen.task) if number else None,
        reports_absence=reports_absence,
        seconds=round(step.seconds, 1),
    )


def with_results(calls: Sequence[Call], step: Step) -> Iterator[tuple[Call, Result]]:
    """Each call with its result: by id or by the tool's name, and in order where those do not tell them apart."""
    if len(calls) == len(step.results) == 1:
        yield calls[0], step.results[0]
        return
    waiting: dict[str, list[Result]] = {}
    for result in reversed(step.results):
        waiting.setdefault(result.call_id, []).append(result)
    for at, call in enumerate(calls):
        if own := waiting.get(call.id) or waiting.get(call.tool):
            yield call, own.pop()
        elif len(step.results) == len(calls):
            yield call, step.results[at]
        else:
            yield call, Result(call.id, "" if step.results else step.reply)


def _assess_call(
    call: Call, result: Result, step: Step, policy: Policy, seen: Seen
) -> tuple[CallFacts, CallAssessment, Trace]:
    rule = policy.rule_for_call(call)
    settings, outcome = policy.tool(rule or call.tool), outcome_of(result)
    plan = _plan_of_text(call) if step.sent_back else plan_of(call)
    # What comes beside the results, such as a screenshot or a person's remark, is part of what the step brought.
    text = f"{result.text}\n{step.reply}" if step.results and step.reply else result.text
    content = content_of(text, seen.pieces, settings.ignore_lines, is_message=step.sent_back)
    earlier = seen.calls.get(plan.intent)
    if earlier and content.unseen and content.digest in earlier.results:
        content = replace(content, unseen={}, new_size=0)  # it looks new only because `seen` dropped its pieces
    if outcome is CallOutcome.FAILURE and not earlier and fails_only_by_status(result):
        outcome = CallOutcome.OK
    failure = 0 if outcome is CallOutcome.OK else _cause_of(content, plan)
    is_dialogue = not step.answer.calls and not step.is_feedback
    facts = CallFacts(plan, content, outcome, failure, is_dialogue, step.sent_back, settings, seen, earlier)
    kind = kind_of(facts)
    is_repeat = earlier and kind in _REPEATING
    waits = bool(failure or kind > StepKind.NEW_FAILURE) and (
        settings.polling or is_waiting(call.tool, plan.text, result.text, failed=bool(failure))
    )
    late = settings.timeout is not None and step.seconds > settings.timeout and not settings.exempt
    # A service that the agent is waiting for has not broken down.
    outcome = CallOutcome.OUTAGE if late else CallOutcome.FAILURE if failure and waits else outcome
    similarity = round(1 - content.new_size / content.size, 2) if content.size else 1.0
    trace = Trace(
        kind=kind,
        form=PHRASE if plan.is_phrase else 0,
        intent=plan.intent,
        result=content.digest,
        failure=failure,
        late=late,
        waits=waits,
        times=facts.times if is_repeat else 0,
        words=packed(plan.codes),
        is_novel=not earlier and (kind is StepKind.CONTENT or bool(seen.new_words(plan))),
        pairs=packed(plan.pairs),
        shape=plan.shape,
        noise=packed(facts.novelty.places) if is_repeat and not content.has_new_attachment else b"",
        stems=tuple(sorted(plan.stems)),
    )
    hashes = plan.fingerprint, plan.fingerprint, plan.circuit
    return facts, CallAssessment(plan.tool, *hashes, outcome, similarity, rule), trace


def _cause_of(content: Content, plan: Plan) -> int:
    """A digest of what a failure says, without figures and echoes of the arguments. It is never 0."""
    words, echoes = without_figures(_words_at_ends(content.data)), set(plan.words)
    return crc32(b" ".join([word for word in words if word not in echoes]), 2) or 1


def _words_at_ends(data: bytes) -> list[bytes]:
    return words_in(data if len(data) <= 2 * MAX_END else data[:MAX_END] + data[-MAX_END:])
