"""Loop: calls that repeat while nothing is learned.

Suspicion rises with each stale step, and progress clears it. Repetition, which the leash measures, is a slower count.
"""

from collections.abc import Iterator
from math import inf

from msgspec import field
from msgspec.structs import replace

from loopstop.guard.confirmation import LEASH
from loopstop.guard.policy import Policy
from loopstop.guard.progress.assessments import Opinion, Progress, StepAssessment, StepKind
from loopstop.guard.signals.base import Signal, waiting_discount
from loopstop.guard.verdicts import Finding, Reason, State, Suspicion, Verdict

# docs/detection.md says which runs these figures were chosen on.
STRONG = 3.0  # suspicion that brings a notice, and an opinion if the next answer repeats too
LASTING = 6.0  # suspicion that brings an opinion whatever the next answer plans
LASTING_REPETITION = 12.0  # repetition that does the same
WITHOUT_CONTENT = 32  # steps of changes and details that are worth an opinion, though none of them repeats
WEIGHTS = {
    StepKind.ALTERED: 0.5,
    StepKind.REREAD: 0.5,
    StepKind.REJECTED: 0.5,
    StepKind.VARIED: 0.5,
    StepKind.REVISIT: 0.5,
    StepKind.FRUITLESS: 1.0,
    StepKind.REWORDED: 1.5,
    StepKind.REPEAT: 1.5,
}
FAILED, WAITING = 2.0, 0.5  # factors of a weight, by the lists of words
LEFT_BY = {  # the shares of suspicion and of repetition that progress leaves
    StepKind.CONTENT: (0.0, 0.5),
    StepKind.DETAIL: (0.5, 0.9),
    StepKind.NAMED: (0.5, 0.9),
    StepKind.CHANGE: (0.5, 0.9),
    StepKind.NEW_FAILURE: (1.0, 0.9),
}
BATCH_STEP = 0.1  # the repetition of a step that is most likely part of a batch; the round budget comes first
MAX_FUTILE = 64
MAX_NAMED = 3  # tools in one finding

_SAME_CALL = (StepKind.ALTERED, StepKind.REVISIT, StepKind.REPEAT)


class Loop(Signal):
    spans_runs = True

    _suspicion: float = 0.0
    _repetition: float = 0.0
    _beyond_batch: float = 0.0  # the part of the suspicion that a batch does not explain
    _plain: float = 0.0  # the part of that which waiting and changing results do not explain either
    _without_content: int = 0  # steps of this run
    _is_vouched_for: bool = False  # an opinion said WORKING of the repetition that is left
    _is_batch: bool = False  # the last stale step had a new name or figure in a call like the others
    _check_fails: bool = False  # a known call has failed as before, and only changes have followed
    # These two and `stale_steps` are about the steps since the last progress.
    _brought_little: bool = False  # as opposed to nothing
    _repeated: dict[int, str] = field(default_factory=dict)  # the calls that were made in vain, with their tools

    def add(self, assessment: StepAssessment) -> None:
        if assessment.opinion:
            self._is_vouched_for |= assessment.opinion is Opinion.WORKING
        elif assessment.kind is StepKind.CHANGE and self._check_fails:
            self._add_progress(LEFT_BY[StepKind.CHANGE][0], 1.0)  # only the check can show that it was progress
        elif assessment.kind in LEFT_BY:
            self._add_progress(*LEFT_BY[assessment.kind])
        elif assessment.kind in WEIGHTS:
            self._add_stale(assessment)
        if assessment.is_step and assessment.kind is not StepKind.CHANGE:
            self._check_fails = assessment.failed and assessment.kind in _SAME_CALL
        if assessment.progress is Progress.TASK:
            self.stale_steps = self._without_content = 0
        elif assessment.progress in (Progress.PROGRESS, Progress.STALE):
            is_content = assessment.kind in (StepKind.CONTENT, StepKind.NAMED, StepKind.NEW_FAILURE)
            self._without_content = 0 if is_content else self._without_content + 1

    def verdicts(self, policy: Policy) -> Iterator[Verdict]:
        if self.stale_steps < 2 and self._without_content < 2:
            return
        is_strong = self._suspicion >= STRONG
        is_lasting = self._suspicion >= LASTING or self._repetition >= LASTING_REPETITION
        leash = inf if self._is_batch and policy.is_strict else LEASH  # strict asks no opinion to clear it
        suspicion = Suspicion(self._repetition, leash, is_lasting, is_plain=self._plain >= STRONG)
        if self.stale_steps >= 2 and (is_strong or is_lasting):
            tools = ", ".join(sorted({*self._repeated.values()})[:MAX_NAMED])
            finding = _finding(self.stale_steps, self._brought_little, tools)
        elif is_strong or is_lasting:
            finding = _finding(self._without_content, True, "")
        elif self._without_content >= WITHOUT_CONTENT and "unmoved" not in policy.signals_off:
            finding = _finding(self._without_content, True, "")
            suspicion = replace(suspicion, repetition=self._without_content, leash=inf, is_lasting=True)
        else:
            return
        # A batch is asked about without a notice, so that it stays untouched if it is healthy.
        state = State.ADVISED if self._beyond_batch >= STRONG else State.HEALTHY
        yield Verdict(Reason.LOOP, state, finding, futile=frozenset(self._repeated), suspicion=suspicion)

    def _add_progress(self, suspicion: float, repetition: float) -> None:
        self._suspicion *= suspicion
        self._beyond_batch *= suspicion
        self._plain *= suspicion
        self._repetition *= repetition
        self._is_vouched_for &= self._repetition >= 1
        self.stale_steps, self._brought_little, self._repeated = 0, False, {}

    def _add_stale(self, assessment: StepAssessment) -> None:
        kind, traces, discount = assessment.kind, assessment.traces, waiting_discount(assessment)
        waits, is_altered = assessment.waits, kind is StepKind.ALTERED
        is_new_work = not assessment.failed and any(trace.is_novel for trace in traces)
        weight = WEIGHTS[kind] * discount * (FAILED if assessment.failed else WAITING if waits else 1)
        self._suspicion += weight
        self._is_batch = is_new_work and kind in (StepKind.VARIED, StepKind.ALTERED)
        if not self._is_batch:
            self._beyond_batch += weight
            self._plain += 0 if waits or is_altered else weight
        self._repetition += discount * (BATCH_STEP if is_new_work and (is_altered or self._is_vouched_for) else 1)
        self.stale_steps += 1
        self._brought_little |= is_altered
        if (is_new_work and kind is not StepKind.REWORDED) or assessment.may_have_changed_things:
            self._repeated.clear()
        for call, trace in zip(assessment.calls, traces, strict=False):
            is_known = trace.kind in _SAME_CALL and (trace.times or trace.kind is not StepKind.ALTERED)
            if is_known and len(self._repeated) < MAX_FUTILE:
                self._repeated[call.fingerprint] = call.tool


def _finding(steps: int, brought_little: bool, tools: str) -> Finding:
    template = "The last {steps} steps brought {amount} new" + (". They repeated calls to {tools}." if tools else ".")
    amount = "little or nothing" if brought_little else "nothing"
    return Finding(template, {"steps": steps, "amount": amount, "tools": tools})
