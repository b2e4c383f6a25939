"""The one way to pay. Every request that can cost money is admitted and settled through a `Bill`."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from loopstop.engine.caller import Caller
from loopstop.engine.engine import Engine
from loopstop.engine.errors import DeniedError
from loopstop.engine.trace import RequestTrace
from loopstop.guard.plays import Preview
from loopstop.guard.policy import NO_PERIOD_LIMITS, PeriodLimits, Scope
from loopstop.guard.records import Alert, Record, RunLabel
from loopstop.guard.spending.budgets import Allowance, CostEstimate, ReservationState, allow
from loopstop.guard.spending.spend import MAX_MONEY, MAX_TOKENS, NOTHING, Spend, Usage
from loopstop.guard.verdicts import OPERATORS_STOP
from loopstop.store import accounts, budget_alerts, skipped, spend_days, teams, turns
from loopstop.store.base import Transaction, new_id
from loopstop.store.payers import Payer
from loopstop.store.spend_days import Charge

T = TypeVar("T")

MAX_WAIT = 300.0  # seconds that a request waits for others to settle
MAX_NAME_LENGTH = 200  # characters of a model's or a session's name that are kept


class Bill:
    def __init__(
        self,
        engine: Engine,
        caller: Caller,
        dialect: str,
        model: str,
        user: str = "",
        user_limits: PeriodLimits = NO_PERIOD_LIMITS,
    ) -> None:
        self.id, self.at, self.model = new_id(), engine.clock.time(), model
        self.payer = Payer(
            self.id,
            caller.key,
            caller.name,
            caller.policy,
            caller.issued,
            caller.rotates,
            caller.teams,
            user,
            user_limits,
        )
        self.prompt = 0  # tokens, as estimated for the next round
        self.metered = NOTHING
        self.rescue = NOTHING  # the part of that which went to a stronger model
        self.last = Usage()  # of the latest round
        self.label = RunLabel()
        self.trace: RequestTrace | None = None
        self.preview: Preview | None = None  # of an observed request outside any run
        self.on_close: Callable[[], None] | None = None
        self._charges: list[Charge] = []
        self._estimated = self._closed = self._has_reserved = False
        self._paid_money = self._unpriced_tokens = 0
        self._started = engine.clock.monotonic()  # which stands still while the machine sleeps
        self._reservation = NOTHING  # for the latest round
        self._engine, self._caller, self._dialect = engine, caller, dialect

    @property
    def begins_run(self) -> bool:
        """A run has the id of its first turn."""
        return self.payer.run is not None and self.payer.run.id == self.id

    def spend(self, tool_calls: int = 0) -> Spend:
        """So far."""
        seconds = self.payer.gap + self._engine.clock.monotonic() - self._started
        return replace(self.metered, tool_calls=tool_calls, seconds=seconds)

    async def transact(self, work: Callable[[Transaction], Awaitable[T]]) -> T | None:
        """The result of `work`, or None if there is no store to be had and this key may go on from memory."""
        for team in self.payer.teams:
            await self._engine.ledger.catch_up_with(team)
        result = await self._engine.ledger.attempt(work)
        if result is None and self.payer.periods(self.at) and self.payer.policy.enforce:
            if not self._engine.ledger.is_down:
                message = "Loopstop could not check this key's budget for this request. Its log has the cause."
                raise DeniedError(500, "store_error", message)
            message = "Loopstop's store is down, so this key's budget cannot be checked. Try again shortly."
            raise DeniedError(503, "store_unavailable", message)
        return result

    async def weigh(
        self, tx: Transaction | None, payer: Payer, estimate: CostEstimate, *, alone: bool = False
    ) -> Allowance:
        """Weigh the request against every budget, and set aside what it could use. Without a store, go by memory.

        It replaces any earlier reservation, so a transaction may repeat it. `alone` says that no other request of its
        run is in flight.
        """
        command, now = self._engine.command_budget, self._engine.clock.time()
        unsettled = replace(self.metered, seconds=payer.gap + self._engine.clock.monotonic() - self._started)
        found = payer.accounts(now)
        # Where only the run's own budget applies, what was read with the run is enough.
        from_memory = tx is None or (alone and all(account.scope is Scope.RUN for account in found))
        if tx and not from_memory:
            await accounts.lock(tx, payer)
            found = await accounts.read(tx, payer, found, now)
        found = [replace(each, spent=each.spent + unsettled) for each in found if not (from_memory and each.begins)]
        if command:
            found.insert(0, command.account(self.id, unsettled))
        allowance = allow(found, estimate, tell=payer.policy.tell_budget)
        if self._closed:  # the transaction has outlived its request, and nothing would free the reservation
            return allowance
        waiting = None if unsettled.tokens else allowance.crowded
        self._reservation = allowance.reservation if waiting or not allowance.crowded else NOTHING
        reserved = unsettled + self._reservation
        state = waiting or ReservationState.IN_FLIGHT
        if command:
            command.reserve(self.id, reserved, state)
        # A retry that overtakes a negligible request does reserve, so together they stay within a hundredth.
        if tx and (reserved.tokens or reserved.rounds) and not (from_memory and allowance.is_negligible):
            self._has_reserved = True
            self._engine.ledger.in_flight.add(self.id)
            await accounts.reserve(tx, payer, reserved, state, now)
        return allowance

    async def reserve(self, estimate: CostEstimate) -> Allowance:
        """A request that only others' reservations keep out waits for them to settle, in its turn."""
        # Two requests that have each spent something would wait for each other.
        estimate = replace(estimate, may_wait=self.payer.policy.enforce and not self.metered.tokens)
        pause, give_up = 0.02, time.monotonic() + MAX_WAIT
        while (allowance := await self.try_to_reserve(estimate)).crowded:
            if time.monotonic() > give_up:
                message = "What is left of this budget is reserved by other requests in flight. Try again shortly."
                raise DeniedError(503, "budget_reserved", message)
            await asyncio.sleep(pause * random.uniform(0.5, 1.5))
            pause = min(pause * 1.5, 0.25)
        return allowance

    async def try_to_reserve(self, estimate: CostEstimate) -> Allowance:
        """An operator may have stopped the session since the request came."""

        async def work(tx: Transaction) -> Allowance:
            if self.payer.session and await accounts.is_stopped(tx, self.payer.session):
                return Allowance(OPERATORS_STOP)
            return await self.weigh(tx, self.payer, estimate)

        return await self.transact(work) or await self.weigh(None, self.payer, estimate)

    async def left(self) -> list[dict[str, object]]:
        """What is left under each limit for a day or a month, as the key's holder is told. Raises `DeniedError`."""
        periods = self.payer.periods(self.at)
        found = await self.transact(partial(accounts.read, payer=self.payer, accounts=periods, now=self.at))
        if found is None and periods:
            raise DeniedError(503, "store_unavailable", "Loopstop's store is down. Try again shortly.")
        return [bound.as_fields() for account in found or () for bound in account.bounds()]

    def add(self, usage: Usage, rounds: int = 0, *, model: str = "", is_paid: bool = False) -> Spend:
        """`usage` has its money, unless that is not known. `model` is given where it is not the client's own.

        `is_paid` says that it went on a key that we hold.
        """
        added = Spend(rounds, 0, min(usage.input + usage.output, MAX_TOKENS), min(usage.money or 0, MAX_MONEY))
        self.metered += added
        self.last = usage if rounds else self.last
        self._paid_money += added.money if is_paid else 0
        self._unpriced_tokens += added.tokens if usage.money is None else 0
        self._estimated |= usage.estimated
        kinds = usage.money is not None, usage.estimated, self._caller.is_subscription and not is_paid
        self._charges.append(Charge(model[:MAX_NAME_LENGTH], rounds, added.tokens, added.money, *kinds))
        if self.trace:
            self.trace.charge(usage, added)
        return added

    def record(self, spend: Spend = NOTHING, **others: Any) -> Record:
        """`others` has the fields that do not say who paid, and at which price."""
        payer = self.payer
        return Record(
            turn=self.id,
            run=payer.run.id if payer.run else 0,
            session=payer.session.id if payer.session else "",
            key=payer.key,
            key_name=payer.key_name,
            user=payer.user,
            teams=tuple(team.name for team in payer.teams) if payer.teams else (),
            dialect=self._dialect,
            model=self.model[:MAX_NAME_LENGTH],
            at=self.at,
            label=self.label,
            enforced=payer.policy.enforce,
            notional=self._caller.is_subscription,
            paid_money=self._paid_money if spend.money else 0,
            estimated=self._estimated,
            unpriced_tokens=self._unpriced_tokens if spend.tokens else 0,
            spend=spend,
            **others,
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
            if not record.run and not await accounts.is_first_charge(tx, self.id):
                return ()
            alerts = await write(tx) if write else ()
            is_due, now = alerts is not None, time.time()
            if alerts is None:
                return ()
            payer = self.payer
            if self._has_reserved or payer.turn != self.id:  # a background response's is that of an earlier turn
                await accounts.release(tx, payer.turn)
            await accounts.settle(tx, payer, record, now)
            await spend_days.add(tx, payer, record.model, record.spend, self._charges, now)
            if self.preview:
                await skipped.add(tx, 0, self.preview, record)
            for team in payer.teams:
                await teams.charge(tx, team, record.spend, now)
            if owed:
                await accounts.reserve(tx, payer, kept, ReservationState.OWED, now)
            if payer.periods(now):
                alerts = [*alerts, *await budget_alerts.claim(tx, payer, record, exhausted, now)]
            return [await turns.named(tx, alert) for alert in alerts]

        await self._engine.ledger.post(posting)
        if is_due:
            if command := self._engine.command_budget:
                command.settle(self.payer.turn, record.spend)
                if owed:
                    command.reserve(self.payer.turn, kept, ReservationState.OWED)
            if self.trace:
                self.trace.record = record
            self._engine.publish(record)

    def close(self) -> None:
        """Stop renewing the reservation."""
        self._closed = True
        self._engine.ledger.in_flight.discard(self.id)
        if self.on_close:
            self.on_close()
