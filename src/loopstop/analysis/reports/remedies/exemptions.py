"""The settings that would have prevented a stop by a signal, as opposed to one by a budget."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile, zip_longest

from loopstop.analysis.reports.remedies.likeness import MadeCall, breaker_entry, entries_for
from loopstop.analysis.reports.remedies.limits import Settings
from loopstop.analysis.reports.runs import Run
from loopstop.analysis.reports.units import IN_ORDER
from loopstop.config.tables import quoted
from loopstop.guard.history.steps import Judgment
from loopstop.guard.policy import Policy
from loopstop.guard.progress.assessments import Progress, StepAssessment, StepKind, Trace, decode_assessments
from loopstop.guard.signals.loop import WITHOUT_CONTENT
from loopstop.guard.verdicts import Reason
from loopstop.store.base import Store

STEPS_BEFORE = 200  # steps before the stop that are read; no leash is longer
MAX_TURNS = 2_000
MAX_CALLS = 500  # that are compared with each other
MAX_ENTRIES = 64  # nobody would paste more
SUSPECT = 3  # stale steps that are no accident

_FAILING = (Reason.ATTEMPTS, Reason.BREAKER, Reason.FAILURES)


async def exemptions(store: Store, policy: Policy, run: Run) -> Settings:
    """Allows all the calls that took part. With only one of them allowed, another signal would often stop the run."""
    if run.reason is Reason.BABBLE:
        return turned_off({"babble"}, policy)
    stop = run.stopped_step or 0
    sql = f"SELECT readings FROM turns WHERE run = ? AND step > ? {IN_ORDER} LIMIT {MAX_TURNS}"
    rows = await store.read(sql, int(run.id), stop - STEPS_BEFORE)
    assessments = [each for (blob,) in rows for each in decode_assessments(blob)]
    steps = [each for each in assessments if each.is_step]
    refused = [call for each in assessments if each.progress is Progress.REFUSED for call in each.calls]
    suspects = list(_suspect_steps(steps, stop, run.reason))
    settings = _for_calls(steps, {step.number for step in suspects}, {call.fingerprint for call in refused}, run.reason)
    if run.reason is Reason.BREAKER:
        failed = [call for step in suspects if step.failed for call in step.calls]
        settings |= {("tools", breaker_entry(call), "breaker", "outages"): "0" for call in refused or failed}
    if any(step.kind is StepKind.DROPPED for step in suspects):  # such a step has no call to name
        settings |= turned_off({"resent", "unmoved"}, policy)
    return settings


def turned_off(signals: set[str], policy: Policy) -> Settings:
    return {("signals_off",): f"[{', '.join(map(quoted, sorted(signals | policy.signals_off)))}]"}


def _suspect_steps(steps: Sequence[StepAssessment], stop: int, reason: Reason) -> Iterator[StepAssessment]:
    """Those that led to the stop, and after an observed stop those that might have led to another."""
    before = [step for step in steps if step.number <= stop]
    if reason is Reason.USELESS:
        yield from _judged_useless(before)
    elif reason in _FAILING:
        yield from takewhile(lambda step: any(each.failure or each.late for each in step.traces), reversed(before))
    yield from takewhile(lambda step: step.progress is not Progress.PROGRESS, reversed(before))
    yield from _cycle(before)
    stretches: list[list[StepAssessment]] = [[]]  # from one new content to the next
    for step in steps:
        if step.kind is StepKind.CONTENT:
            stretches = [[]] if step.number <= stop else [*stretches, []]
        else:
            stretches[-1].append(step)
    for stretch in stretches:
        stale = [step for step in stretch if step.progress is Progress.STALE]
        if len(stretch) - len(stale) >= WITHOUT_CONTENT // 2:
            yield from (step for step in stretch if step.kind in (StepKind.CHANGE, StepKind.DETAIL))
        counts = Counter(map(_circuits, stale))
        yield from (step for step in stale if counts[_circuits(step)] >= SUSPECT)


def _circuits(step: StepAssessment) -> frozenset[int]:
    return frozenset(call.circuit for call in step.calls)


def _judged_useless(steps: Sequence[StepAssessment]) -> Iterator[StepAssessment]:
    """The latest streak. A step's result is judged by the judge, or in the thought of the next step."""
    said = Judgment.USELESS  # of the last result, which the answer that was stopped may have judged
    for step in reversed(steps):
        if Judgment.USEFUL in (said, step.judged):
            return
        if Judgment.USELESS in (said, step.judged):
            yield step
        said = step.judgment


def _cycle(steps: Sequence[StepAssessment]) -> Sequence[StepAssessment]:
    """One whole turn, if the last two steps show a cycle. A long one is stopped before all its calls have repeated."""
    periods = [step.number - step.repeats for step in steps[-2:] if step.repeats]
    return steps[-periods[0] :] if len(periods) == 2 and periods[0] == periods[1] else ()


def _for_calls(steps: Sequence[StepAssessment], suspects: set[int], refused: set[int], reason: Reason) -> Settings:
    """`polling` is the milder setting, and `exempt` is for calls that it would not help."""
    calls = [MadeCall(step.number, *pair) for step in steps for pair in zip_longest(step.calls, step.traces) if pair[1]]
    times = Counter(made.trace.intent for made in calls)
    stopped = {made for made in calls if made.step in suspects or (made.call and made.call.fingerprint in refused)}
    # The first call of a batch is no suspect, but it helps to show what the batch has in common.
    shown = [made for made in calls if made in stopped or made.step + 1 in suspects][:MAX_CALLS]
    repeated = [made for made in shown if times[made.trace.intent] > 1]
    single = [made for made in shown if times[made.trace.intent] == 1]
    settings: Settings = {}
    for entry, members in entries_for(repeated, single).items():
        if members := [made for made in members if made in stopped]:
            is_exempt = reason is Reason.USELESS or _needs_exempt([made.trace for made in members])
            example = max(made.step for made in members)
            settings["tools", entry, "exempt" if is_exempt else "polling"] = f"true  # calls like step {example}"
    return dict(islice(settings.items(), MAX_ENTRIES))


def _needs_exempt(traces: Sequence[Trace]) -> bool:
    """Even as polls, calls count against the run if they are late, fail when reworded, or keep bringing details."""
    details = sum(trace.kind is StepKind.DETAIL for trace in traces)
    return details >= SUSPECT or any(each.late or (each.kind is StepKind.REWORDED and each.failure) for each in traces)
