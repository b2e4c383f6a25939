"""What enforcing does to a run depends on what models say, so it is worked out for each answer that they could give.

A replay goes through a recording in each `Play`. Under `observe` a request is seen only once, so the guard notes in a
`Preview` the plays in which it would not have been sent. `analysis/skipped.py` adds up both.
"""

from enum import IntEnum

from msgspec import Struct

from loopstop.guard.policy import Scope
from loopstop.guard.spending.spend import Spend


class Play(IntEnum):
    """A way to play a run, as a bit. Where a replay is asked for one, that stands for all."""

    ASSUMED = 1  # as the caller asks, or else without an opinion
    WORKING = 2  # every opinion is WORKING
    STUCK = 4  # every opinion is STUCK
    DECLARED = 8  # on a subscription, the model declares at every offer that it repeats on purpose
    UNDECLARED = 16  # it never does


EVERY_PLAY = sum(Play)
HARSH_PLAYS = Play.STUCK | Play.UNDECLARED
AFTER_STOP = HARSH_PLAYS | Play.ASSUMED  # an observed stop, which a more lenient play might not have had
OVERHEAD = EVERY_PLAY + 1  # in the place of plays, it marks what enforcing might have added, as negative amounts


class Overhead(Struct, frozen=True, array_like=True):
    """The most that enforcing would have added to an observed turn."""

    tokens: int = 0
    money: int = 0
    notices: int = 0  # the tokens of our notices so far, which every later prompt has too
    prompts: int = 0  # this and `outputs`: the tokens of further rounds that have been counted for this run
    outputs: int = 0


class Preview(Struct, frozen=True, array_like=True):
    """What enforcing would have done to an observed turn. It is stored, so a new field goes last."""

    skipped: int = 0  # the plays in which the request might not have been sent
    used_up: Scope | None = None  # a budget of which nothing was left, whatever became of this run
    surplus: int = 0  # the most tokens of its prompt that come from steps which might have been skipped or folded
    may_end: bool = False  # in the harsh plays, the run may be over after this turn...
    must_end: bool = False  # ...and in all of them it is
    new_work: int = 0  # steps of `StepAssessment.is_new_work` since `may_end`
    has_message: bool = False  # the request ends with a user's message
    overhead: Overhead = Overhead()
    interrupted: Spend | None = None  # of the runs that a person broke into, which in a lenient play are this one
    ends_as_loop: bool = False  # the run has had `must_end` for another reason than its budget
