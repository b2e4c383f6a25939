"""What enforcing saves, from the spend of the steps that it would have skipped. Replays and reports both use this."""

from typing import Generic, Protocol, Self, TypeVar

from loopstop.guard.plays import EVERY_PLAY, OVERHEAD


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

    def saved_in(self, plays: int) -> T:
        """In any of these."""
        return sum((spend for own, spend in self._by_plays.items() if own & plays), self._nothing)

    @property
    def overhead(self) -> T:
        """Negative: the most that enforcing adds. A replay has none."""
        return self._by_plays.get(OVERHEAD, self._nothing)

    @property
    def least(self) -> T:
        """What is saved whatever the models say."""
        return self._by_plays.get(EVERY_PLAY, self._nothing) + self.overhead

    @property
    def most(self) -> T:
        return self.saved_in(EVERY_PLAY)
