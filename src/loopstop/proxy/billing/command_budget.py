"""The limits of `loopstop run`: one budget, in memory, for all that this process relays. Time is wall time."""

import time

from msgspec.structs import replace

from loopstop.guard.policy import Limits, Scope
from loopstop.guard.spending.budgets import Account
from loopstop.guard.spending.spend import Spend
from loopstop.store.accounts import ReservationState


class CommandBudget:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.started_at = time.monotonic()
        self._settled = Spend()
        self._reserved: dict[int, tuple[Spend, ReservationState]] = {}  # by request

    @property
    def spent(self) -> Spend:
        return replace(self._settled, seconds=time.monotonic() - self.started_at)

    def account(self, request: int, unsettled: Spend) -> Account:
        """Others' reservations count as `ReservationState` says. The store's budgets apply that rule in SQL."""
        spent, others = self.spent + replace(unsettled, seconds=0.0), Spend()
        for other, (spend, state) in self._reserved.items():
            if state is ReservationState.OWED:
                spent += spend
            elif other != request and (state is ReservationState.IN_FLIGHT or other < request):
                others += spend
        return Account(Scope.COMMAND, self.limits, spent, others)

    def reserve(self, request: int, spend: Spend, state: ReservationState) -> None:
        self._reserved[request] = spend, state

    def settle(self, request: int, spend: Spend) -> None:
        self._settled += spend
        self._reserved.pop(request, None)
