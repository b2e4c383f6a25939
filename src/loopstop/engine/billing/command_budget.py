"""The limits of `loopstop run`: one budget, in memory, for all that this process relays. Time is wall time."""

import time

from msgspec.structs import replace

from loopstop.guard.policy import Limits, Scope
from loopstop.guard.spending.budgets import Account, Reservation, ReservationState
from loopstop.guard.spending.spend import Spend


class CommandBudget:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.started_at = time.monotonic()
        self._settled = Spend()
        self._reserved: dict[int, Reservation] = {}  # by request

    @property
    def spent(self) -> Spend:
        return replace(self._settled, seconds=time.monotonic() - self.started_at)

    @property
    def has_open_request(self) -> bool:
        return bool(self._reserved)

    def account(self, request: int, unsettled: Spend) -> Account:
        account = Account(Scope.COMMAND, self.limits, self.spent + replace(unsettled, seconds=0.0))
        return account.with_reservations((each for each in self._reserved.values() if each.turn != request), request)

    def reserve(self, request: int, spend: Spend, state: ReservationState) -> None:
        self._reserved[request] = Reservation(state, request, spend)

    def settle(self, request: int, spend: Spend) -> None:
        self._settled += spend
        self._reserved.pop(request, None)
