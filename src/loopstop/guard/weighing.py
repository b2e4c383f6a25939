"""Weighs one turn's verdicts: which of them are confirmed, and when an opinion or a declaration is called for."""

from loopstop.guard.confirmation import only_advising
from loopstop.guard.declarations import MISSES, declares
from loopstop.guard.evidence import Evidence
from loopstop.guard.history.fingerprints import call_keys
from loopstop.guard.history.steps import Answer
from loopstop.guard.policy import Policy
from loopstop.guard.progress.assessments import ConfirmedBy, Declaration, Opinion, StepAssessment
from loopstop.guard.verdicts import Reason, State, Suspicion, Verdict


class Weighing:
    def __init__(self, policy: Policy, evidence: Evidence, *, is_side: bool) -> None:
        self.given: list[Verdict] = []  # by signals, breakers and budgets...
        self.verdicts: list[Verdict] = []  # ...and as far as they are confirmed
        self.suspicions: list[Suspicion] = []  # those among the given that may be confirmed
        self.opinion = Opinion.NONE
        self.added: list[StepAssessment] = []  # refusals and opinions, which are already in the evidence
        self._policy, self._evidence, self._is_side = policy, evidence, is_side

    @property
    def repetition(self) -> float:
        """The most that a suspicion rests on."""
        return max((suspicion.repetition for suspicion in self.suspicions), default=0.0)

    @property
    def takes_declarations(self) -> bool:
        """Whether the answer to an offer stands in for an opinion now."""
        policy, confirmation = self._policy, self._evidence.confirmation
        return bool(
            policy.opinion.declaration
            and (confirmation.offers.lacks_opinion or not policy.opinion.enabled)
            and confirmation.by in (ConfirmedBy.NONE, ConfirmedBy.MISSED_OFFERS)
            and policy.enforce
            and not (policy.only_steers or self._is_side)
        )

    def set_verdicts(self, given: list[Verdict]) -> None:
        self.given = [verdict for verdict in given if verdict.state is State.STOPPED] if self._is_side else given
        self.suspicions, self.verdicts = [], []
        confirmation = self._evidence.confirmation
        if not (given or confirmation.offers.has_missed):
            return
        if not self._policy.only_steers:
            self.suspicions = [verdict.suspicion for verdict in self.given if verdict.suspicion]
        if confirmed_by := confirmation.without_asking(self.suspicions, self._policy):
            self.opinion = Opinion.NOT_NEEDED
            self._add(self.opinion, confirmed_by=confirmed_by)
        elif not (confirmation.offers.has_missed and self.takes_declarations):
            self._apply_confirmation()
        elif confirmation.offers.misses + 1 < MISSES:
            self._add(Opinion.NONE, Declaration.MISSED)
        else:
            self._add(Opinion.STUCK, Declaration.MISSED, ConfirmedBy.MISSED_OFFERS)

    def confirmed(self, verdict: Verdict) -> Verdict:
        """What the verdict asks for, as far as it is confirmed."""
        if self._policy.only_steers and not (verdict.scope or verdict.is_final):
            return only_advising(verdict)
        return self._evidence.confirmation.applied(verdict)

    def worth_an_opinion(self) -> list[Verdict]:
        if self.opinion or not self.suspicions or not self._evidence.confirmation.is_due(self.repetition):
            return []
        return [verdict for verdict in self.given if verdict.suspicion]

    def wants_opinion(self, answer: Answer, *, goes_on: bool) -> bool:
        """Whether the guard would refuse this answer, or end the run, if it were sure."""
        for verdict in self.worth_an_opinion():
            is_lasting = verdict.suspicion is not None and verdict.suspicion.is_lasting
            if verdict.reason in (Reason.ATTEMPTS, Reason.BREAKER):
                if answer.calls and all(verdict.futile & call_keys(call) for call in answer.calls):
                    return True
            elif (goes_on and is_lasting) or self._evidence.is_more_of_the_same(answer):
                return True
        return False

    def add_opinion(self, opinion: Opinion) -> None:
        self.opinion = opinion
        self._add(opinion, confirmed_by=ConfirmedBy.OPINION if opinion is Opinion.STUCK else ConfirmedBy.NONE)

    def add_answer_to_offer(self, answer: Answer) -> bool:
        """Returns whether it counts as a declaration."""
        confirmation = self._evidence.confirmation
        if not self.takes_declarations:
            return False
        if has_declared := declares(answer.text):
            self._add(Opinion.WORKING, Declaration.DECLARED)
        elif confirmation.offers.is_due or confirmation.is_due(self.repetition):
            self._add(Opinion.NONE, Declaration.OFFERED)
        return has_declared

    def add_refusal(self, answer: Answer) -> None:
        self.added.append(self._evidence.add_refusal(answer))

    def _add(
        self,
        opinion: Opinion,
        declaration: Declaration = Declaration.NONE,
        confirmed_by: ConfirmedBy = ConfirmedBy.NONE,
    ) -> None:
        self.added.append(self._evidence.add_opinion(opinion, self.repetition, declaration, confirmed_by))
        if declaration is not Declaration.OFFERED:  # that changes nothing yet, and a rescue may have softened them
            self._apply_confirmation()

    def _apply_confirmation(self) -> None:
        self.verdicts = list(map(self.confirmed, self.given))
