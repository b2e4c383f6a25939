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
from loopstop.guard.spending.spend import MAX_MONEY, MAX_TOKENS, NOTHING, UNSPECIFIED, Service, Spend, Usage
from loopstop.guard.verdicts import OPERATORS_STOP
from loopstop.proxy.billing import prices
from loopstop.proxy.billing.unlisted import Trial, name_at
from loopstop.proxy.context import MAX_NAME_LENGTH, RequestContext
from loopstop.proxy.routing.keys import DeniedError
from loopstop.proxy.routing.routes import Destination
from loopstop.store import accounts, coverage
from loopstop.store.accounts import ReservationState
from loopstop.store.base import Transaction
from loopstop.store.coverage import Gap
from loopstop.store.ids import new_id

T = TypeVar("T")

MAX_WAIT = 300.0  # seconds that a request waits for others to settle
_KEY_SCOPES = (Scope.DAY, Scope.MONTH)


class Bill:
    def __init__(self, context: RequestContext, model: str, service: Service = UNSPECIFIED) -> None:
        caller = context.caller
        self.id, self.at, self.model = new_id(), time.time(), model
        self.payer = accounts.Payer(self.id, caller.key, caller.name, caller.policy, caller.issued)
        self.gap = 0.0  # seconds before the request that count as its own
        self.metered = NOTHING
        self.rescue = NOTHING  # the part of that which went to a stronger model
        self.last = Usage()  # of the latest round
        self.trial: Trial | None = None  # while it is open whether the upstream reports this model's cost
        self._estimated = self._closed = False
        self._paid_money = 0
        self._unlisted = context.services.unlisted
        self._unpriced_tokens = 0
        self._started = time.monotonic()  # which stands still while the machine sleeps
        self._reservation = NOTHING  # for the latest round
        self._context = context
        self._ledger, self._command = context.services.ledger, context.services.command_budget
        self._binding = caller.policy.enforce  # otherwise spend is only recorded: nothing is refused or waits
        self._needs_price = self._binding and caller.policy.needs_price
        self.rate = self.rate_of(model, service, required=False)

    @property
    def asks_for_cost(self) -> bool:
        """Whether the upstream may be a gateway that knows the cost better than we do."""
        is_gateway = self._context.destination.base_url in self._unlisted.gateways
        return bool(self.trial) or (is_gateway and (self.rate is None or self.rate.estimated))

    async def require_price(self, *, stream: bool = False, may_try: bool = True) -> None:
        """Raises `DeniedError` for a model whose cost a dollar budget could not count. It may begin a trial."""
        at, unlisted = self._context.destination, self._unlisted
        if self._needs_price and self.rate is None and may_try and unlisted.may_report_cost(at, self.model):
            trial = Trial(self.payer.key, at.base_url, name_at(at, self.model), stream)
            try:
                async with asyncio.timeout(MAX_WAIT):
                    await unlisted.wait_for(trial)
            except TimeoutError:
                message = "This model's price is not known until an earlier request has ended. Try again shortly."
                raise DeniedError(503, "budget_reserved", message) from None
            self.rate = unlisted.learned_rate(at, self.model)
            if self.rate is None and unlisted.begin(trial):
                self.trial = trial
                return
        self._require(self.model, self.rate)

    def require_cost(self) -> None:
        """Call it once a whole answer has been added. Raises `DeniedError` if that was a trial, and had no cost."""
        if self.trial:
            self._end_trial(is_conclusive=True)
            self._require(self.model, None)

    def _end_trial(self, *, is_conclusive: bool = False) -> None:
        if trial := self.trial:
            self.trial = None
            if self.rate is None and (is_conclusive or self._unpriced_tokens):
                self._unlisted.fail(trial, is_conclusive=is_conclusive)
            self._unlisted.end(trial)

    def _require(self, model: str, rate: prices.Rate | None) -> None:
        if self._needs_price and (rate is None or rate.missing):
            raise DeniedError(400, "model_without_price", prices.what_to_configure(model[:MAX_NAME_LENGTH], rate))

    def rate_of(
        self, model: str, service: Service = UNSPECIFIED, *, required: bool = True, at: Destination | None = None
    ) -> prices.Rate | None:
        """A dollar budget that somebody has set is not held to a price that is guessed from the model's name."""
        at = at or self._context.destination
        rate = prices.rate_of(self._context.config, at, model, service) or self._unlisted.learned_rate(at, model)
        if rate is None and not self._needs_price:
            rate = self._unlisted.family_rate(at, model, service)
        if required:
            self._require(model, rate)
        return rate

    def _rate_after_use(self, model: str, service: Service) -> prices.Rate | None:
        """Once the tokens are spent, a guess is better than no price."""
        rate = self.rate_of(model, service, required=False)
        return rate or self._unlisted.family_rate(self._context.destination, model, service)

    def price_as(self, model: str) -> None:
        """For a request whose model only its answer names."""
        self.model, self.rate = model, self._rate_after_use(model, UNSPECIFIED)

    def spend(self, tool_calls: int = 0) -> Spend:
        """So far."""
        return self.metered + Spend(tool_calls=tool_calls, seconds=self.gap + time.monotonic() - self._started)

    async def transact(self, work: Callable[[Transaction], Awaitable[T]]) -> T | None:
        """The result of `work`, or None if the store is down and this key may go on from memory."""
        result = await self._ledger.attempt(work)
        if result is None and self.payer.has_key_budget and self._binding:
            if not self._ledger.is_down:
                message = "Loopstop could not check this key's budget for this request. Its log has the cause."
                raise DeniedError(500, "store_error", message)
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
        if self._closed:  # the transaction has outlived its request, and nothing would free the reservation
            return allowance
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
            self._ledger.in_flight.add(self.id)
            await accounts.reserve(tx, payer, reserved, state, now)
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
        if usage and usage.money is not None:
            at = self._context.destination
            self._unlisted.gateways.add(at.base_url)
            if self.rate is None or self.rate.estimated:
                self._unlisted.learn(at, self.model, usage)
                self.rate = self._unlisted.learned_rate(at, self.model)
                self._end_trial()

    def add_rescue_round(self, usage: Usage | None, rate: prices.Rate | None) -> None:
        self.last = usage or self.last
        self.rescue += self.add(usage, rate, rounds=1)

    def add(self, usage: Usage | None, rate: prices.Rate | None, rounds: int = 0, *, is_paid: bool = False) -> Spend:
        """Returns what it has added. `is_paid` says that it went on a key that the proxy holds."""
        if not usage:
            return NOTHING
        money = usage.money
        if money is None and rate:
            money, estimated = prices.cost_of(usage, rate.as_served(usage), self._rate_after_use)
            self._estimated |= estimated
        added = Spend(rounds, 0, min(usage.tokens, MAX_TOKENS), min(money or 0, MAX_MONEY))
        self.metered += added
        self._paid_money += added.money if is_paid else 0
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
            paid_money=self._paid_money if spend.money else 0,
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
        gap: Gap | None = None,
    ) -> None:
        """Charge the record's spend and publish it. `exhausted` is the budget that stopped the request, if one did.

        `write` runs in the same transaction. It returns its alerts, or None if the spend has been charged before.
        `owed` keeps the last round's reservation, for a background response whose cost is not known yet.
        """
        is_due, kept = True, replace(self._reservation, rounds=0) if owed else NOTHING

        async def posting(tx: Transaction) -> Sequence[Alert]:
            nonlocal is_due
            if not record.run and not await accounts.is_first_charge(tx, self.id):
                return ()
            alerts = await write(tx) if write else ()
            is_due, now = alerts is not None, time.time()
            if alerts is None:
                return ()
            await accounts.settle(tx, self.payer, record, now)
            if gap:
                await coverage.count(tx, record.key, gap, now)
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
        """Stop renewing the reservation, and let the next request have its trial."""
        self._closed = True
        self._ledger.in_flight.discard(self.id)
        self._end_trial()
