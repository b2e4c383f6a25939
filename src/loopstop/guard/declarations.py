"""Declarations: where no second opinion can be had, the run's own model is asked inside the client's request.

A notice offers the words "Repeating on purpose:". Writing them unasked has no effect.

    the answer has those words                          WORKING; after the nth time, no offer comes for 2**n steps
    it lacks them, and its step brings new content      nothing, and the misses are forgotten
    it ends the run, and a person brings the next task  nothing
    it lacks them, and its step brings anything less    a miss; the next request makes the offer again
    it is the second miss                               STUCK
"""

import re

from msgspec import Struct

from loopstop.guard.history.actions import without_thinking
from loopstop.guard.progress.assessments import Declaration, Opinion, Progress, StepAssessment

MISSES = 2  # that confirm a loop

_GAP = r"(?:</?\w{1,9}>|[\W_]){1,20}"  # spaces, punctuation or markup
_WORDS = re.compile(f"repeating{_GAP}on{_GAP}purpose", re.IGNORECASE)


def declares(text: str) -> bool:
    return bool(_WORDS.search(without_thinking(text)))


class Offers(Struct):
    """The offers of one lineage, built from its assessments."""

    lacks_opinion: bool = False  # the latest one that was sought did not come
    has_missed: bool = False  # the latest step is a miss, which has not been counted yet
    misses: int = 0
    quiet_steps: int = 0  # that are left before the next offer
    declarations: int = 0
    _is_wanted: bool = False
    _awaits_step: bool = False  # an answer has lacked the words, and its step is still to come

    @property
    def is_due(self) -> bool:
        """Whether the next request makes the offer, even if it has no other notice."""
        return self._is_wanted and not self.quiet_steps

    def add(self, assessment: StepAssessment) -> None:
        if assessment.declaration:
            self._add_declaration(assessment.declaration)
        elif assessment.opinion:
            self.lacks_opinion = self._is_wanted = assessment.opinion in (Opinion.NOT_ASKED, Opinion.FAILED)
            self.misses = self.misses if self.lacks_opinion else 0
        elif assessment.progress is not Progress.REFUSED:
            self.quiet_steps = max(self.quiet_steps - 1, 0)
            is_permitted = assessment.progress in (Progress.WAITING, Progress.NEUTRAL)  # by the tool's settings
            is_next_task = assessment.progress is Progress.TASK
            self.has_missed = self._awaits_step and not (assessment.is_content or is_permitted or is_next_task)
            self._awaits_step = False
            if assessment.is_content:
                self.misses, self._is_wanted = 0, False

    def _add_declaration(self, declaration: Declaration) -> None:
        self.has_missed, self._awaits_step = False, declaration is Declaration.OFFERED
        if declaration is Declaration.DECLARED:
            self.declarations += 1
            self.misses, self.quiet_steps = 0, 2**self.declarations
        elif declaration is Declaration.MISSED:
            self.misses = (self.misses + 1) % MISSES
        self._is_wanted = declaration is Declaration.MISSED and self.misses > 0
