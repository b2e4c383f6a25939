"""Timeout: the model is told when a result took longer than its tool's limit."""

from collections.abc import Iterator

from msgspec import field

from loopstop.guard.policy import Policy
from loopstop.guard.progress.assessments import CallAssessment, StepAssessment
from loopstop.guard.signals.base import Signal
from loopstop.guard.verdicts import Finding, Reason, State, Verdict

_ADVICE = "Treat that as an outage: ask it for less, or use another way."


class Timeout(Signal):
    _late: list[CallAssessment] = field(default_factory=list)  # in the last step

    def add(self, assessment: StepAssessment) -> None:
        self._late = [call for call, trace in zip(assessment.calls, assessment.traces, strict=False) if trace.late]

    def verdicts(self, policy: Policy) -> Iterator[Verdict]:
        if self._late and (limit := policy.tool(self._late[0].policy_name).timeout) is not None:
            finding = Finding(
                "{tool} took longer than its timeout of {limit:g} seconds.",
                {"tool": self._late[0].tool, "limit": limit},
            )
            yield Verdict(Reason.TIMEOUT, State.ADVISED, finding, _ADVICE)
