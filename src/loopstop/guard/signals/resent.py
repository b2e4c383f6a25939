"""Resent: a framework drops each answer's calls, and so sends one request for ever. No model can fix that."""

from collections.abc import Iterator

from loopstop.guard.policy import Policy
from loopstop.guard.progress.assessments import StepAssessment, StepKind
from loopstop.guard.signals.base import Signal
from loopstop.guard.verdicts import Finding, Reason, State, Verdict

MAX_RESENT = 32  # sampling a prompt that always gets one answer looks the same, so this is generous
MAX_LOST = 16  # answers sent back without their calls, which sampling never does


class Resent(Signal):
    _times: int = 0
    _lost: int = 0

    def add(self, assessment: StepAssessment) -> None:
        if assessment.is_step:
            self._times = self._times + 1 if assessment.kind is StepKind.DROPPED else 0
            self._lost = self._lost + 1 if assessment.lost_calls else 0

    def verdicts(self, policy: Policy) -> Iterator[Verdict]:
        if self._times >= MAX_RESENT or self._lost >= MAX_LOST:
            template = "The client sent the same request again {times} times, without the results of the model's calls."
            yield Verdict(Reason.LOOP, State.STOPPED, Finding(template, {"times": self._times}))
