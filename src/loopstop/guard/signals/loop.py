"""Loop: calls that repeat while nothing is learned.

It has two main scores. Suspicion adds up the weights of stale steps, and decides when to send a notice or ask for an
opinion. Repetition counts stale steps and fades more slowly. A leash is a limit on it; see `confirmation`.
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
WEIGHTS = {  # the suspicion that a stale step adds; two exact repeats reach `STRONG`
    StepKind.ALTERED: 0.5,
    StepKind.REREAD: 0.5,
    StepKind.VARIED: 0.5,
    StepKind.REVISIT: 0.5,
    StepKind.FRUITLESS: 1.0,
    StepKind.REWORDED: 1.5,
    StepKind.REPEAT: 1.5,
}
FAILED = 2.0  # multiplies the weight of a failed step
WAITING = 0.5  # multiplies the weight of a step that says that it waits
SHARES_LEFT_AFTER = {  # the shares of suspicion and of repetition that progress leaves
    StepKind.CONTENT: (0.0, 0.5),
    StepKind.DETAIL: (0.5, 0.9),
    StepKind.NAMED: (0.5, 0.9),
    StepKind.CHANGE: (0.5, 0.9),
    StepKind.NEW_FAILURE: (1.0, 0.9),
}
BATCH_STEP = 0.1  # the repetition of a step that is most likely part of a batch; a checkpoint precedes the leash
MAX_FUTILE = 64  # repeated calls that are remembered
MAX_NAMED = 3  # tools that one finding names

_SAME_CALL = (StepKind.ALTERED, StepKind.REVISIT, StepKind.REPEAT)


class Loop(Signal):
    spans_runs = True

    _suspicion: float = 0.0
    _repetition: float = 0.0
    _notice_suspicion: float = 0.0  # the suspicion without steps that look like a batch; it brings the notice
    _strict_suspicion: float = 0.0  # the same, also without waiting and changed results; `strict` confirms on it
    _without_content: int = 0  # steps in a row of this run that brought no new content
    _said_working: bool = False  # an opinion said WORKING, and the repetition has not faded since
    _is_batch: bool = False  # the last stale step was like the calls before it, with a new name or figure
    _is_test_failing: bool = False  # a repeated call, such as a test, failed again, and only changes have followed
    # These two and `stale_steps` are about the steps since the last progress.
    _brought_little: bool = False  # a result changed slightly, so the finding must not say "nothing new"
    _repeated: dict[int, str] = field(default_factory=dict)  # the tool of each repeated call, by its fingerprint

    def add(self, assessment: StepAssessment) -> None:
        if assessment.opinion:
            self._said_working |= assessment.opinion is Opinion.WORKING
        elif assessment.kind is StepKind.CHANGE and self._is_test_failing:
            self._add_progress(SHARES_LEFT_AFTER[StepKind.CHANGE][0], 1.0)  # no progress until the check changes
        elif assessment.kind in SHARES_LEFT_AFTER:
            self._add_progress(*SHARES_LEFT_AFTER[assessment.kind])
        elif assessment.kind in WEIGHTS:
            self._add_stale(assessment)
        if assessment.is_step and assessment.kind is not StepKind.CHANGE:
            self._is_test_failing = assessment.failed and assessment.kind in _SAME_CALL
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
        leash = inf if self._is_batch and policy.is_strict else LEASH  # no opinion could clear a batch there
        suspicion = Suspicion(self._repetition, leash, is_lasting, is_plain=self._strict_suspicion >= STRONG)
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
        # What looks like a batch costs an opinion but gets no notice, so that a healthy one stays untouched.
        state = State.ADVISED if self._notice_suspicion >= STRONG else State.HEALTHY
        yield Verdict(Reason.LOOP, state, finding, futile=frozenset(self._repeated), suspicion=suspicion)

    def _add_progress(self, suspicion: float, repetition: float) -> None:
        """The arguments are the shares that remain."""
        self._suspicion *= suspicion
        self._notice_suspicion *= suspicion
        self._strict_suspicion *= suspicion
        self._repetition *= repetition
        self._said_working &= self._repetition >= 1
        self.stale_steps, self._brought_little, self._repeated = 0, False, {}

    def _add_stale(self, assessment: StepAssessment) -> None:
        kind, traces, discount = assessment.kind, assessment.traces, waiting_discount(assessment)
        waits, is_altered = assessment.waits, kind is StepKind.ALTERED
        is_new_work = assessment.is_new_work
        weight = WEIGHTS[kind] * discount * (FAILED if assessment.failed else WAITING if waits else 1)
        self._suspicion += weight
        self._is_batch = is_new_work and kind in (StepKind.VARIED, StepKind.ALTERED)
        if not self._is_batch:
            self._notice_suspicion += weight
            self._strict_suspicion += 0 if waits or is_altered else weight
        self._repetition += discount * (BATCH_STEP if is_new_work and (is_altered or self._said_working) else 1)
        self.stale_steps += 1
        self._brought_little |= is_altered
        if is_new_work or assessment.may_have_changed_things:
            self._repeated.clear()  # they might give something else now
        for call, trace in zip(assessment.calls, traces, strict=False):
            # A new call can be ALTERED too, so that kind needs a count to show that the call was made before.
            is_known = trace.kind in _SAME_CALL and (trace.times or trace.kind is not StepKind.ALTERED)
            if is_known and len(self._repeated) < MAX_FUTILE:
                self._repeated[call.fingerprint] = call.tool


def _finding(steps: int, brought_little: bool, tools: str) -> Finding:
    template = "The last {steps} steps brought {amount} new" + (". They repeated calls to {tools}." if tools else ".")
    amount = "little or nothing" if brought_little else "nothing"
    return Finding(template, {"steps": steps, "amount": amount, "tools": tools})
