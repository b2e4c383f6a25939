"""The one way to pay. Every request that can cost money is admitted, metered and settled through a `Bill`."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from msgspec.structs import replace

from loopstop.guard.policy import Scope
from loopstop.guard.records import Alert, AlertKind, Record
from loopstop.guard.spending.budgets import Allowance, CostEstimate, allow
from loopstop.guard.spending.spend import NOTHING, UNSPECIFIED, Service, Spend, Usage
from loopstop.guard.verdicts import OPERATORS_STOP
from loopstop.proxy.billing import prices
from loopstop.proxy.context import MAX_NAME_LENGTH, RequestContext
from loopstop.proxy.routing.keys import DeniedError
from loopstop.proxy.routing.routes import Destination
from loopstop.store import accounts
from loopstop.store.accounts import ReservationState
from loopstop.store.base import Transaction
from loopstop.store.ids import new_id

T = TypeVar("T")

MAX_WAIT = 300.0  # seconds that a request waits for others to settle
_KEY_SCOPES = (Scope.DAY, Scope.MONTH)


class Bill:
    def __init__(
        self, context: RequestContext, model: str, service: Service = UNSPECIFIED, *, needs_price: bool = True
    ) -> None:
        """Raises `DeniedError` for a model whose cost a dollar budget could not count."""
        caller = context.caller
        self.id, self.at, self.model = new_id(), time.time(), model
        self.payer = accounts.Payer(self.id, caller.key, caller.name, caller.policy, caller.issued)
        self.gap = 0.0  # seconds before the request that count as its own
        self.metered = NOTHING
        self.rescue = NOTHING  # the part of that which went to a stronger model
        self.last = Usage()  # of the latest round
        self._estimated = False
        self._unpriced_tokens = 0
        self._started = time.monotonic()  # which stands still while the machine sleeps
        self._reservation = NOTHING  # for the latest round
        self._context = context
        self._ledger, self._command = context.services.ledger, context.services.command_budget
        self._binding = caller.policy.enforce  # otherwise spend is only recorded: nothing is refused or waits
        self.rate = self.rate_of(model, service, required=needs_price)

    def rate_of(
        self, model: str, service: Service = UNSPECIFIED, *, required: bool = True, at: Destination | None = None
    ) -> prices.Rate | None:
        rate = prices.rate_of(self._context.config, at or self._context.destination, model, service)
        if (rate is None or rate.missing) and required and self.payer.policy.needs_price and self._binding:
            raise DeniedError(400, "model_without_price", prices.what_to_configure(model[:MAX_NAME_LENGTH], rate))
        return rate

    def spend(self, tool_calls: int = 0) -> Spend:
        """So far."""
        return self.metered + Spend(tool_calls=tool_calls, seconds=self.gap + time.monotonic() - self._started)

    async def transact(self, work: Callable[[Transaction], Awaitable[T]]) -> T | None:
        """The result of `work`, or None if the store is down and this key may go on from memory."""
        result = await self._ledger.attempt(work)
        if result is None and self.payer.has_key_budget and self._binding:
            message = "Loopstop's store is down, so this key's budget cannot be checked. Try again shortly."
            raise DeniedError(503, "store_unavailable", message)
        return result

    async def reserve_in(self, tx: Transaction | None, estimate: CostEstimate, *, alone: bool = False) -> Allowance:
        """Weigh the request against every budget, and set aside what it could use. Without a store, go by memory.

        `alone` says that no other request of its run is in flight.
        """
        payer, unsettled, now = self.payer, self.spend(), time.time()
        # Where only the run's own budget applies, what was read with the run is enough.
        from_memory = tx is None or (alone and not payer.has_shared_budget)
        found = await accounts.read(None if from_memory else tx, payer, now)
        found = [replace(each, spent=each.spent + unsettled) for each in found]
        if self._command:
            found.insert(0, self._command.account(payer.turn, unsettled))
        allowance = allow(found, estimate, tell=payer.policy.tell_budget)
        waits = allowance.crowded and not unsettled.tokens
        self._reservation = allowance.reservation if waits or not allowance.crowded else NOTHING
        reserved, state = (
            unsettled + self._reservation,
            ReservationState.WAITING if waits else ReservationState.IN_FLIGHT,
        )
        if self._command:
            self._command.reserve(payer.turn, reserved, state)
        # A retry that overtakes a negligible request does reserve, so together they stay within a hundredth.
        if tx and (reserved.tokens or reserved.rounds) and not (from_memory and allowance.is_negligible):
            await accounts.reserve(tx, payer, reserved, state, now)
            self._ledger.in_flight.add(self.id)
        return allowance

    async def reserve(self, estimate: CostEstimate) -> Allowance:
        """A request that only others' reservations keep out waits for them to settle, in its turn."""
        # Two requests that have each spent something would wait for each other.
        estimate = replace(estimate, may_wait=self._binding and not self.metered.tokens)
        pause, give_up = 0.02, time.monotonic() + MAX_WAIT
        while True:
            allowance = await self.try_to_reserve(estimate)
            if not allowance.crowded:
                return allowance
            if time.monotonic() > give_up:
                message = "What is left of this budget is reserved by other requests in flight. Try again shortly."
                raise DeniedError(503, "budget_reserved", message)
            await asyncio.sleep(pause * random.uniform(0.5, 1.5))
            pause = min(pause * 1.5, 0.25)

    async def try_to_reserve(self, estimate: CostEstimate) -> Allowance:
        """An operator may have stopped the session since the request came."""

        async def work(tx: Transaction) -> Allowance:
            if self.payer.session and await accounts.is_held(tx, self.payer.session):
                return Allowance(OPERATORS_STOP)
            return await self.reserve_in(tx, estimate)

        return await self.transact(work) or await self.reserve_in(None, estimate)

    def add_round(self, usage: Usage | None) -> None:
        """One request to the model, whether or not the client gets its answer."""
        self.last = usage or self.last
        self.add(usage, self.rate, rounds=1)

    def add_rescue_round(self, usage: Usage | None, rate: prices.Rate | None) -> None:
        self.last = usage or self.last
        self.rescue += self.add(usage, rate, rounds=1)

    def add(self, usage: Usage | None, rate: prices.Rate | None, rounds: int = 0) -> Spend:
        """Returns what it has added."""
        if not usage:
            return NOTHING
        money = usage.money
        if money is None and rate:
            rate = rate.as_served(usage)
            money = rate.cost(usage)
            self._estimated |= bool(rate.missing)
        added = Spend(rounds, 0, usage.tokens, money or 0)
        self.metered += added
        self._unpriced_tokens += added.tokens if money is None else 0
        self._estimated |= usage.estimated
        return added

    def record(self, spend: Spend = NOTHING, **decision: Any) -> Record:
        """`decision` has the fields that do not say who paid, and at which price."""
        payer = self.payer
        return Record(
            turn=self.id,
            run=payer.run.id if payer.run else 0,
            session=payer.session.id if payer.session else "",
            key=payer.key,
            key_name=payer.key_name,
            model=self.model[:MAX_NAME_LENGTH],
            at=self.at,
            enforced=self._binding,
            notional=self._context.caller.is_subscription,
            estimated=self._estimated,
            unpriced_tokens=self._unpriced_tokens if spend.tokens else 0,
            spend=spend,
            **decision,
        )

    async def settle(
        self,
        record: Record,
        exhausted: Scope | None = None,
        write: Callable[[Transaction], Awaitable[Sequence[Alert] | None]] | None = None,
        *,
        owed: bool = False,
    ) -> None:
        """Charge the record's spend and publish it. `exhausted` is the budget that stopped the request, if one did.

        `write` runs in the same transaction. It returns its alerts, or None if the spend has been charged before.
        `owed` keeps the last round's reservation, for a background response whose cost is not known yet.
        """
        is_due, kept = True, replace(self._reservation, rounds=0) if owed else NOTHING

        async def posting(tx: Transaction) -> Sequence[Alert]:
            nonlocal is_due
            alerts = await write(tx) if write else ()
            is_due, now = alerts is not None, time.time()
            if alerts is None:
                return ()
            await accounts.settle(tx, self.payer, record, now)
            if owed:
                await accounts.reserve(tx, self.payer, kept, ReservationState.OWED, now)
            is_keys = exhausted in _KEY_SCOPES
            if exhausted and is_keys and await accounts.is_first_exhaustion(tx, self.payer, exhausted, now):
                return [*alerts, Alert.about(record, AlertKind.KEY_BUDGET)]
            return alerts

        await self._ledger.post(posting)
        if is_due:
            if self._command:
                self._command.settle(self.payer.turn, record.spend)
                if owed:
                    self._command.reserve(self.payer.turn, kept, ReservationState.OWED)
            self._context.services.publish(record)

    def close(self) -> None:
        """Stop renewing the reservation."""
        self._ledger.in_flight.discard(self.id)
