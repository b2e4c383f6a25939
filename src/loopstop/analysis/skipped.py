"""What enforcing saves, from the spend of the steps that it would have skipped. Replays and reports both use this."""

from collections.abc import Callable
from typing import Generic, Protocol, Self, TypeVar

from loopstop.guard.plays import EVERY_PLAY, Play


class _Addable(Protocol):
    def __add__(self, other: Self, /) -> Self: ...


T = TypeVar("T", bound=_Addable)


class Skipped(Generic[T]):
    def __init__(self, nothing: T) -> None:
        self._nothing = nothing
        self._by_plays: dict[int, T] = {}

    def add(self, plays: int, spend: T) -> None:
        """`plays` are those in which these steps are skipped."""
        self._by_plays[plays] = self._by_plays.get(plays, self._nothing) + spend

    def saved_in(self, play: Play) -> T:
        return self._sum(lambda plays: bool(plays & play))

    @property
    def least(self) -> T:
        """What is saved whatever the models say."""
        return self._sum(lambda plays: plays == EVERY_PLAY)

    @property
    def most(self) -> T:
        return self._sum(bool)

    def _sum(self, counts: Callable[[int], bool]) -> T:
        return sum((spend for plays, spend in self._by_plays.items() if counts(plays)), self._nothing)
