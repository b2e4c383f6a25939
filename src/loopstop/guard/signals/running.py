"""Running: limits on identical calls in a row and on failures in a row. The strict profile sets both."""

from collections.abc import Iterator
from operator import attrgetter

from loopstop.guard.policy import Policy
from loopstop.guard.progress.assessments import CallAssessment, StepAssessment, StepKind
from loopstop.guard.signals.base import Signal
from loopstop.guard.verdicts import Finding, Reason, State, Verdict

_FINGERPRINT = attrgetter("fingerprint")


class Running(Signal):
    _last: tuple[CallAssessment, ...] = ()
    _identical: int = 0
    _failures: int = 0

    def add(self, assessment: StepAssessment) -> None:
        if not assessment.is_step:
            return
        if assessment.kind is StepKind.EXEMPT or assessment.waits:
            self._last, self._identical = (), 0
            return
        same = {*map(_FINGERPRINT, assessment.calls)} == {*map(_FINGERPRINT, self._last)}
        self._last, self._identical = assessment.calls, self._identical + 1 if same else 1
        failed = bool(assessment.traces) and all(trace.failure or trace.late for trace in assessment.traces)
        self._failures = self._failures + 1 if failed else 0

    def verdicts(self, policy: Policy) -> Iterator[Verdict]:
        if policy.identical_calls is not None and self._identical >= policy.identical_calls:
            limited = [call for call in self._last if not policy.tool(call.policy_name).polling]
            if limited:
                finding = Finding(
                    "The same call to {tool} was made {times} times in a row.",
                    {"tool": limited[0].tool, "times": self._identical},
                )
                yield Verdict(
                    Reason.LOOP, State.ADVISED, finding, futile=frozenset(call.fingerprint for call in limited)
                )
        if policy.failures_running is not None and self._failures >= max(policy.failures_running - 1, 1):
            state = State.FINISHING if self._failures >= policy.failures_running else State.WARNED
            yield Verdict(
                Reason.FAILURES, state, Finding("{steps} steps in a row have failed.", {"steps": self._failures})
            )
