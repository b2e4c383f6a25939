"""Confirmation: a batch delete and a loop can be the same bytes, so repetition alone brings only a notice.

`ConfirmedBy` lists the ways in which a suspicion is confirmed. Its calls are then refused. Each further repeat is a
strike, and the run finishes at the second, unless something new comes first.
"""

from collections.abc import Sequence

from msgspec import Struct, field
from msgspec.structs import replace

from loopstop.guard.declarations import Offers
from loopstop.guard.history.steps import Judgment
from loopstop.guard.policy import Policy
from loopstop.guard.progress.assessments import ConfirmedBy, Opinion, Progress, StepAssessment, StepKind
from loopstop.guard.verdicts import State, Suspicion, Verdict

# A leash is the repetition, in steps, that confirms a loop without an opinion.
LEASH = 52  # with the steps that count for less and the strikes, each measured runaway then ends within 80
LONG_LEASH = 156  # after an opinion has said WORKING: within 200
FAILURE_LEASH = 9  # for one call with one failure: within 12
AFTER_STOP = 12  # the repetition at which a run that follows a stop is first asked about; its leash is doubled
FADING = 0.9  # each step of progress lowers by this factor the repetition at which the next opinion is due
STRIKES = 2

_WHOLE_STRIKES = (StepKind.REFUSED, StepKind.REPEAT, StepKind.REWORDED, StepKind.VARIED)
_HALF_STRIKES = (StepKind.REVISIT, StepKind.ALTERED)
_NEW_CALL_STRIKE = 0.34  # three make one


class Confirmation(Struct):
    by: ConfirmedBy = ConfirmedBy.NONE  # while a loop is confirmed
    offers: Offers = field(default_factory=Offers)
    _strikes: float = 0.0
    _confirmations: int = 0  # since the last new content; each earlier one counts as a strike
    _said_working: bool = False  # an opinion did, and the repetition that it was about has not faded yet
    _next_opinion_at: float = 0.0  # the repetition at which the next opinion is due
    _leash_factor: int = 1

    @classmethod
    def after_stop(cls) -> "Confirmation":
        return cls(_next_opinion_at=AFTER_STOP, _leash_factor=2)

    def add(self, assessment: StepAssessment) -> None:
        self.offers.add(assessment)
        if assessment.progress is Progress.OPINION:
            self._add_opinion(assessment)
        elif assessment.progress is Progress.TASK:
            self._lift(is_content=assessment.kind <= StepKind.NEW_FAILURE)
        elif assessment.can_end_loop:
            self._lift(is_content=assessment.is_content)
            if assessment.kind < StepKind.CHANGE:
                self._next_opinion_at *= FADING
                self._said_working &= self._next_opinion_at >= 1
        elif assessment.progress not in (Progress.WAITING, Progress.NEUTRAL):  # even a new failure counts a little
            self._strikes += _strike(assessment)

    def _add_opinion(self, assessment: StepAssessment) -> None:
        if assessment.opinion in (Opinion.STUCK, Opinion.NOT_NEEDED):
            # Earlier releases did not store what confirmed it.
            self.by, self._strikes = assessment.confirmed_by or ConfirmedBy.OPINION, self._confirmations
            self._confirmations += 1
            if assessment.declaration:  # undo the postponement that came with the missing opinion
                self._next_opinion_at = 0.0
        elif assessment.opinion:
            self._next_opinion_at = 2 * assessment.repetition
            self._said_working |= assessment.opinion is Opinion.WORKING
        if assessment.declaration and assessment.opinion is Opinion.WORKING:
            self._lift(is_content=True)

    def _lift(self, *, is_content: bool) -> None:
        """The loop must be confirmed anew. A detail or a change does that only twice: a loop can have those too."""
        if is_content:
            self._confirmations = 0
        if self._confirmations <= STRIKES:
            self.by = ConfirmedBy.NONE

    def without_asking(self, suspicions: Sequence[Suspicion], policy: Policy) -> ConfirmedBy:
        """What confirms one of these as it stands, if anything does."""
        if self.by:
            return ConfirmedBy.NONE
        if policy.is_strict and any(each.is_plain for each in suspicions):
            return ConfirmedBy.STRICT
        # A declaration puts off the next offer, so the model may have had no chance to declare again.
        least = LONG_LEASH if self._said_working or self.offers.declarations else 0
        has_run_out = any(each.repetition >= max(each.leash * self._leash_factor, least) for each in suspicions)
        return ConfirmedBy.LEASH if has_run_out else ConfirmedBy.NONE

    def is_due(self, repetition: float) -> bool:
        """Whether an opinion would be sought at this repetition."""
        return not self.by and repetition >= self._next_opinion_at

    def applied(self, verdict: Verdict) -> Verdict:
        """What a verdict asks for, as far as its suspicion is confirmed."""
        if not verdict.suspicion:
            return verdict
        if not self.by:
            return only_advising(verdict)
        return replace(verdict, state=State.FINISHING if self._strikes >= STRIKES else State.WARNED)


def leash_for(count: int, default: int, leash: int, policy: Policy) -> int | None:
    """The leash of a rule whose count is a setting, or None where the rule needs no confirmation.

    A higher count moves the leash with it. Otherwise the leash could run out before an opinion was ever sought.
    """
    return None if policy.is_strict or count < default else leash + count - default


def only_advising(verdict: Verdict) -> Verdict:
    """The verdict with no threat in it, and no refusal."""
    advice = "" if verdict.suspicion or verdict.futile else verdict.advice
    state = min(verdict.state, State.ADVISED)
    return replace(verdict, state=state, advice=advice, futile=frozenset(), may_be_meant=not advice)


def _strike(assessment: StepAssessment) -> float:
    failed_again = assessment.failed and assessment.progress is Progress.STALE
    # An action in text cannot be refused, so its repeat counts as a refused call would, whatever came back.
    repeats_in_text = not assessment.calls and any(trace.times for trace in assessment.traces)
    if assessment.kind in _WHOLE_STRIKES or failed_again or repeats_in_text or assessment.judgment is Judgment.USELESS:
        return 1.0
    return 0.5 if assessment.kind in _HALF_STRIKES else _NEW_CALL_STRIKE
