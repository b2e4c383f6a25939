"""The settings that allow what a run did on its way to a stop that was no budget's."""

import glob
import re
from collections.abc import Iterator, Sequence

from loopstop.analysis.reports.remedies.limits import Settings
from loopstop.analysis.reports.runs import Run
from loopstop.config.tables import quoted
from loopstop.guard.policy import Policy, split_pattern
from loopstop.guard.progress.assessments import (
    CallAssessment,
    Outcome,
    Progress,
    StepAssessment,
    StepKind,
    decode_assessments,
)
from loopstop.guard.signals.loop import WITHOUT_CONTENT
from loopstop.guard.verdicts import Reason
from loopstop.store.base import Store

STEPS_BEFORE = 200  # the stop that are read: no leash is longer
MAX_TURNS = 2_000
SUSPECT = 3  # stale steps without new content between them, after an observed stop, that might have led to another
MAX_NAME = 200  # characters of a tool's name that are spelled out

_SIGNALS = {Reason.USELESS: "useless", Reason.BABBLE: "babble", Reason.DRIFT: "drift", Reason.TIMEOUT: "timeout"}
_REPEATED = (Progress.STALE, Progress.REFUSED)


async def exemptions(store: Store, policy: Policy, run: Run) -> Settings:
    """One signal is often only the first to speak, so every tool that repeated is allowed to."""
    stop = run.stopped_step or 0
    sql = f"SELECT readings FROM turns WHERE run = ? AND step > ? ORDER BY id LIMIT {MAX_TURNS}"
    rows = await store.read(sql, int(run.id), stop - STEPS_BEFORE)
    stretches = list(_suspect_stretches([each for (blob,) in rows for each in decode_assessments(blob)], stop))
    steps = [step for stretch in stretches for step in stretch]
    settings = _for_tools(steps, run.reason)
    off = {_SIGNALS[run.reason]} if run.reason in _SIGNALS else set()
    if run.reason is Reason.FAILURES:
        settings["failures_running",] = '"none"'
    if any(step.kind is StepKind.DROPPED for step in steps):
        off.add("resent")
    if any(sum(step.progress is Progress.PROGRESS for step in each) >= WITHOUT_CONTENT // 2 for each in stretches):
        off.add("unmoved")
    # An action written as text has no tool to name.
    in_text = sum(step.progress is Progress.STALE and bool(step.traces) and not step.calls for step in steps)
    if in_text >= SUSPECT or not (settings or off):
        off.add("loop")
    if off:
        settings["signals_off",] = f"[{', '.join(map(quoted, sorted(off | policy.signals_off)))}]"
    return settings


def _suspect_stretches(assessments: Sequence[StepAssessment], stop: int) -> Iterator[list[StepAssessment]]:
    """Of the stretches without new content, which clears suspicion: the one before the stop, and later such."""
    stretches: list[list[StepAssessment]] = [[]]
    for each in assessments:
        if each.is_step and each.kind is StepKind.CONTENT:
            stretches = [[]] if each.number <= stop else [*stretches, []]
        if each.is_step or each.progress is Progress.REFUSED:
            stretches[-1].append(each)
    yield stretches[0]
    yield from (each for each in stretches[1:] if sum(step.progress in _REPEATED for step in each) >= SUSPECT)


def _for_tools(steps: Sequence[StepAssessment], reason: Reason) -> Settings:
    """`polling` is preferred to `exempt`, since what such a tool brings still counts as progress."""
    settings: Settings = {}
    named = set()
    for step in steps:
        for call, trace in zip(step.calls, step.traces, strict=False):
            entry = ("tools", _entry(call))
            if trace.kind is StepKind.REWORDED and trace.failure:  # which polling does not excuse
                settings[*entry, "exempt"] = "true"
            elif trace.kind is StepKind.RETRY or trace.kind >= StepKind.ALTERED:
                settings[*entry, "polling"] = "true"
            elif not (trace.failure or trace.late) or reason not in (Reason.ATTEMPTS, Reason.BREAKER):
                continue
            named.add(call.tool)
            if reason is Reason.ATTEMPTS:
                settings[*entry, "polling"] = "true"
            if call.outcome is Outcome.OUTAGE and (trace.late or reason is Reason.BREAKER):
                settings[*entry, "breaker", "outages"] = "0"
    # A refusal does not record the entry that its call falls under.
    refused = (call for step in steps if step.progress is Progress.REFUSED for call in step.calls)
    for call in (call for call in refused if call.tool not in named):
        settings["tools", _entry(call), "polling"] = "true"
        if reason is Reason.BREAKER:
            settings["tools", _entry(call), "breaker", "outages"] = "0"
    return {
        path: value for path, value in settings.items() if path[2] == "exempt" or (*path[:2], "exempt") not in settings
    }


def _entry(call: CallAssessment) -> str:
    """The entry under `tools` that the call has by an argument, or else a pattern for its tool's name alone."""
    if split_pattern(call.rule)[1] is not None:
        return call.rule
    return re.sub(r"[()]", "?", glob.escape(call.tool[:MAX_NAME])) + ("" if 0 < len(call.tool) <= MAX_NAME else "*")
