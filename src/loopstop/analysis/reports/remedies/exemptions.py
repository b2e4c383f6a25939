"""The settings that would have prevented a stop by a signal, as opposed to one by a budget."""

import glob
import re
from collections.abc import Iterator, Sequence

from loopstop.analysis.reports.remedies.limits import Settings
from loopstop.analysis.reports.runs import Run
from loopstop.analysis.reports.units import IN_ORDER
from loopstop.config.tables import quoted
from loopstop.guard.policy import Policy, split_pattern
from loopstop.guard.progress.assessments import (
    CallAssessment,
    Progress,
    StepAssessment,
    StepKind,
    Trace,
    decode_assessments,
)
from loopstop.guard.signals.loop import WITHOUT_CONTENT
from loopstop.guard.verdicts import Reason
from loopstop.store.base import Store

STEPS_BEFORE = 200  # steps before the stop that are read; no leash is longer
MAX_TURNS = 2_000
SUSPECT = 3  # stale steps in a row that, after an observed stop, might have led to another stop
MAX_NAME = 200  # characters of a tool's name that are spelled out

_SIGNALS = {Reason.USELESS: "useless", Reason.BABBLE: "babble", Reason.DRIFT: "drift", Reason.TIMEOUT: "timeout"}
_REPEATED = (Progress.STALE, Progress.REFUSED)


async def exemptions(store: Store, policy: Policy, run: Run) -> Settings:
    """Lets every tool that repeated do so. With only one exempted, another signal would often stop the run."""
    stop = run.stopped_step or 0
    sql = f"SELECT readings FROM turns WHERE run = ? AND step > ? {IN_ORDER} LIMIT {MAX_TURNS}"
    rows = await store.read(sql, int(run.id), stop - STEPS_BEFORE)
    stretches = list(_suspect_stretches([each for (blob,) in rows for each in decode_assessments(blob)], stop))
    steps = [step for stretch in stretches for step in stretch]
    settings = _for_tools(steps, run.reason)
    off = {_SIGNALS[run.reason]} if run.reason in _SIGNALS else set()
    # An action or an answer in text has no tool to name.
    in_text = [step for step in steps if step.traces and not step.calls and (step.failed or step.progress in _REPEATED)]
    if run.reason is Reason.FAILURES or (in_text and policy.failures_running):
        settings[("failures_running",)] = '"none"'
    if any(step.kind is StepKind.DROPPED for step in steps):
        off |= {"resent", "unmoved"}
    if any(sum(step.progress is Progress.PROGRESS for step in each) >= WITHOUT_CONTENT // 2 for each in stretches):
        off.add("unmoved")
    if in_text or not (settings or off):
        off.add("loop")
    return settings | turned_off(off, policy) if off else settings


def turned_off(signals: set[str], policy: Policy) -> Settings:
    return {("signals_off",): f"[{', '.join(map(quoted, sorted(signals | policy.signals_off)))}]"}


def _suspect_stretches(assessments: Sequence[StepAssessment], stop: int) -> Iterator[list[StepAssessment]]:
    """Cuts the steps at each new content. Yields the stretch before the stop, and later ones that repeat too."""
    stretches: list[list[StepAssessment]] = [[]]
    for each in assessments:
        if each.is_step and each.kind is StepKind.CONTENT:
            stretches = [[]] if each.number <= stop else [*stretches, []]
        if each.is_step or each.progress is Progress.REFUSED:
            stretches[-1].append(each)
    yield stretches[0]
    yield from (each for each in stretches[1:] if sum(step.progress in _REPEATED for step in each) >= SUSPECT)


def _for_tools(steps: Sequence[StepAssessment], reason: Reason) -> Settings:
    """`polling` is the milder setting. Only `exempt` allows a reworded call that keeps failing."""
    made = [pair for step in steps for pair in zip(step.calls, step.traces, strict=False)]
    suspect = [(call, trace) for call, trace in made if _is_suspect(trace, reason)]
    exempt = {entry_for(call) for call, trace in suspect if trace.kind is StepKind.REWORDED and trace.failure}
    entries = {entry_for(call) for call, _ in suspect}
    # A refusal does not record the entry that its call falls under.
    refused = (call for step in steps if step.progress is Progress.REFUSED for call in step.calls)
    named = {call.tool for call, _ in suspect}
    entries |= {entry_for(call) for call in refused if call.tool not in named}
    late = {entry_for(call) for call, trace in suspect if trace.late}
    settings: Settings = {}
    for entry in entries - {""}:
        settings["tools", entry, "exempt" if entry in exempt else "polling"] = "true"
        if entry not in exempt and (reason is Reason.BREAKER or entry in late):
            settings["tools", entry, "breaker", "outages"] = "0"
    return settings


def _is_suspect(trace: Trace, reason: Reason) -> bool:
    """Whether the call repeated, or is of the kind that was stopped before it came to repeat."""
    if trace.kind is StepKind.RETRY or trace.kind >= StepKind.ALTERED or reason is Reason.USELESS:
        return True
    return bool(trace.failure or trace.late) and reason in (Reason.ATTEMPTS, Reason.BREAKER, Reason.FAILURES)


def entry_for(call: CallAssessment) -> str:
    """The entry under `tools` for a call: the one that matched its arguments, or else its tool's name, escaped."""
    if split_pattern(call.rule)[1] is not None:
        return call.rule
    return re.sub(r"[()]", "?", glob.escape(call.tool[:MAX_NAME])) + "*" * (len(call.tool) > MAX_NAME)
