"""Attempts: a call that keeps failing the same way may be refused, and retries after an outage are delayed."""

from collections.abc import Iterator, Sequence

from msgspec import Struct, field
from msgspec.structs import replace

from loopstop.guard.confirmation import FAILURE_LEASH, leash_for
from loopstop.guard.history.fingerprints import fingerprint
from loopstop.guard.history.steps import Call
from loopstop.guard.policy import DEFAULT_TOOL, Policy
from loopstop.guard.progress.assessments import CallAssessment, CallOutcome, StepAssessment, StepKind
from loopstop.guard.progress.table import EXTRA_ATTEMPTS
from loopstop.guard.signals.base import Signal, waiting_discount
from loopstop.guard.tools.backoff import backoff_delay
from loopstop.guard.verdicts import Finding, Reason, State, Suspicion, Verdict

MAX_CALLS = 64  # failing calls that are remembered
WAITING = 0.25  # a try that says that it waits counts this much, so that a server has time to start

_ADVICE = "Do not retry it: try another way, or ask for help."


class _Failing(Struct, frozen=True):
    call: CallAssessment
    cause: int  # a digest, or 0 for an outage: all outages count as the same cause
    times: int = 0  # failures, apart from those in which the agent was waiting
    repetition: float = 0.0  # what the leash measures: tries in a row, with no other step between


class Attempts(Signal):
    _failing: dict[int, _Failing] = field(default_factory=dict)  # by fingerprint, since the last progress

    def add(self, assessment: StepAssessment) -> None:
        if not self._failing and all(call.outcome is CallOutcome.OK for call in assessment.calls):
            return
        if assessment.may_have_changed_things and not any(trace.late for trace in assessment.traces):
            self._failing.clear()
        if self._failing and assessment.is_step:
            made = {call.fingerprint for call in assessment.calls}
            self._failing = {
                key: each if key in made else replace(each, repetition=1) for key, each in self._failing.items()
            }
        # Copies of one call in one answer are one attempt.
        pairs = zip(assessment.calls, assessment.traces, strict=False)
        for key, (call, trace) in {call.fingerprint: (call, trace) for call, trace in pairs}.items():
            before = self._failing.pop(key, None)
            if call.outcome is CallOutcome.OK or trace.kind in (StepKind.POLL, StepKind.EXEMPT):
                continue
            cause = 0 if call.outcome is CallOutcome.OUTAGE else trace.failure
            if not before or (before.cause != cause and trace.kind is not StepKind.REPEAT):
                before = _Failing(call, cause)
            repetition = before.repetition + waiting_discount(assessment) * (WAITING if trace.waits else 1)
            self._failing[key] = _Failing(call, cause, before.times + (trace.late or not trace.waits), repetition)
        while len(self._failing) > MAX_CALLS:
            del self._failing[next(iter(self._failing))]

    def verdicts(self, policy: Policy) -> Iterator[Verdict]:
        for key, failing in reversed(self._failing.items()):
            attempts = policy.tool(failing.call.policy_name).attempts
            leash = leash_for(attempts, DEFAULT_TOOL.attempts, FAILURE_LEASH, policy)
            is_spent = failing.times >= attempts + (0 if failing.cause else EXTRA_ATTEMPTS)
            if is_spent or (leash and failing.repetition >= leash):
                count = max(failing.times, int(failing.repetition))
                facts = {"tool": failing.call.tool, "times": "once" if count == 1 else f"{count} times"}
                finding = Finding("The same call to {tool} has failed {times}.", facts)
                suspicion = Suspicion(failing.repetition, leash) if leash else None
                yield Verdict(Reason.ATTEMPTS, State.ADVISED, finding, _ADVICE, frozenset({key}), suspicion=suspicion)

    def delay(self, calls: Sequence[Call], policy: Policy) -> float:
        """Only permitted attempts are delayed. A later one is either refused, or may be repeated on purpose."""
        delay = 0.0
        for call in calls if self._failing else ():
            if (failing := self._failing.get(fingerprint(call))) and not failing.cause:
                settings = policy.tool(failing.call.policy_name)
                if failing.times < settings.attempts + EXTRA_ATTEMPTS:
                    delay = max(delay, backoff_delay(settings, failing.times))
        return delay
