"""Rescue: a confirmed loop is handed to a stronger model for a few steps, and handed back after progress."""

from collections.abc import Callable, Sequence
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from loopstop.guard.spending.budgets import Allowance, Prices
from loopstop.guard.verdicts import Reason, State, Verdict

MIN_OUTPUT = 2048  # tokens that the dollars left must pay for, since a strong model reasons before it acts


class RescueEnd(StrEnum):
    """Why a rescue ended, or was not begun. Users see these values in records and metrics."""

    NONE = ""
    PROGRESS = "progress"
    NO_PROGRESS = "no_progress"  # its steps are used up, or the run is being ended all the same
    BUDGET = "budget"
    NO_PRICE = "no_price"  # under a dollar budget
    STORED = "stored"  # the provider would keep the answer, in a conversation, a thread or the background
    PROVIDER = "provider"  # it rejected the request, failed, gave an empty answer, or was too slow for the client


class RescueModel(Struct, frozen=True):
    """What the driver knows of the stronger model."""

    name: str
    prices: Prices
    cache_saving: float
    obstacle: RescueEnd = RescueEnd.NONE  # why this request cannot go to it


class RescueState(Struct, frozen=True, array_like=True):
    """A run's rescues so far. It is stored, so a new field goes last."""

    is_active: bool = False
    steps: int = 0
    is_given_up: bool = False  # none will be begun again
    hand_back_at: int = 0  # once there has been progress: the count of steps at which it hands back


class Rescue:
    """For one request. Afterwards `state`, `has_begun` and `end` say what happened."""

    def __init__(self, state: RescueState, most_steps: int, find_model: Callable[[], RescueModel | None]) -> None:
        self.state = state
        self.model = find_model() if state.is_active else None
        self.has_begun = False
        self.end = RescueEnd.NONE
        self.is_reserved = False  # the latest reservation is at the stronger model's price
        self._most_steps, self._find_model, self._steps_before = most_steps, find_model, state.steps

    @property
    def is_active(self) -> bool:
        return self.state.is_active

    def review(self, verdicts: Sequence[Verdict], allowance: Allowance, *, has_moved: bool, is_ending: bool) -> None:
        """Before each request upstream. `has_moved` says that the latest step was progress."""
        if not self.is_active:
            return
        if any(map(confirms_loop, verdicts)):
            self.state = replace(self.state, hand_back_at=0)
        elif has_moved and not self.state.hand_back_at:  # it gets one more step, to use what it has found
            self.state = replace(self.state, hand_back_at=min(self.state.steps + 1, self._most_steps))
        if self.state.hand_back_at and (self.state.steps >= self.state.hand_back_at or not _pays_for_a_step(allowance)):
            self.state, self.end = replace(self.state, is_active=False, hand_back_at=0), RescueEnd.PROGRESS
        elif not _pays_for_a_step(allowance):
            self.give_up(RescueEnd.BUDGET)
        elif is_ending or self.model is None or self.state.steps >= self._most_steps:
            self.give_up(RescueEnd.NO_PROGRESS)
        elif self.model.obstacle:
            self.give_up(self.model.obstacle)

    def begin(self) -> None:
        """Does nothing if one is under way, was given up, has used its steps or has no model."""
        if self.is_active or self.state.is_given_up or self.state.steps >= self._most_steps:
            return
        if model := self._find_model():
            self.model, self.state, self.has_begun = model, replace(self.state, is_active=True), True

    def count_step(self) -> None:
        self.state = replace(self.state, steps=self.state.steps + 1)

    def give_up(self, end: RescueEnd) -> None:
        self.has_begun &= self.state.steps > self._steps_before
        self.state, self.end = replace(self.state, is_active=False, is_given_up=True), end

    def softened(self, verdicts: list[Verdict]) -> list[Verdict]:
        """While the stronger model has its chance, a loop does not lead to finishing."""
        if not self.is_active:
            return verdicts
        return [replace(each, state=State.WARNED) if confirms_loop(each) else each for each in verdicts]


def confirms_loop(verdict: Verdict) -> bool:
    """A suspicion that is still unconfirmed asks for no more than a notice."""
    is_threat = verdict.state is State.FINISHING or (verdict.state is State.WARNED and verdict.suspicion is not None)
    return is_threat and verdict.scope is None


def _pays_for_a_step(allowance: Allowance) -> bool:
    if allowance.verdict and allowance.verdict.state >= State.FINISHING:
        return False
    bound = allowance.output.bound
    return not (bound and bound.reason is Reason.DOLLARS and allowance.output.amount < MIN_OUTPUT)
