"""Writes to the store for requests: renews their reservations, and queues what they write while it is down."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TypeVar
from weakref import WeakSet

import structlog

from loopstop.config.owners import Team
from loopstop.guard.records import Alert
from loopstop.store import accounts, teams
from loopstop.store.base import StatementError, Store, StoreError, Transaction

T = TypeVar("T")
Posting = Callable[[Transaction], Awaitable[Sequence[Alert]]]

MAX_WAITING = 50_000  # postings kept in memory while the store is down, at about 3 KB each
BATCH = 100  # of them in one transaction
RETRY_SECONDS = 0.25


log = structlog.get_logger()


class Ledger:
    def __init__(self, store: Store | None = None, on_alert: Callable[[Alert], None] = lambda _: None) -> None:
        """Without a store nothing is written, and requests go by memory."""
        self.store = store
        self.in_flight: set[int] = set()  # the turns whose reservations this process keeps alive
        self.on_alert = on_alert
        self._waiting: deque[Posting] = deque()
        self._caught_up: WeakSet[Team] = WeakSet()  # each reload of the configuration makes its teams anew

    @property
    def is_down(self) -> bool:
        return bool(self._waiting or (self.store and self.store.problem))

    async def attempt(self, work: Callable[[Transaction], Awaitable[T]]) -> T | None:
        """The result of `work`, or None if the store is down or has refused it. The store logs either."""
        if self._waiting or not self.store:  # until every waiting posting is in, the store knows less than memory does
            return None
        try:
            return await self.store.write(work)
        except StoreError:
            return None

    async def catch_up_with(self, team: Team) -> None:
        """Before a team's cap is first checked, see that it counts what its keys have spent without it."""

        async def work(tx: Transaction) -> bool:
            if team not in self._caught_up:
                await teams.catch_up(tx, team, time.time())
            return True

        if team not in self._caught_up and await self.attempt(work):
            self._caught_up.add(team)

    async def post(self, posting: Posting) -> None:
        """Write now if the store is up, and otherwise as soon as it is."""
        if self.store and (self._waiting or not await self._written(posting)):
            if len(self._waiting) < MAX_WAITING:
                self._waiting.append(posting)
            else:
                log.error("the store is down and memory is full: a request goes unrecorded")

    async def keep(self) -> None:
        """Runs until cancelled."""
        renewed = time.monotonic()
        while True:
            await asyncio.sleep(RETRY_SECONDS)
            await self._catch_up()
            if self.in_flight and time.monotonic() - renewed > accounts.LEASE / 3:
                renewed = time.monotonic()
                await self._written(self._renewal)

    async def close(self) -> None:
        await self._catch_up()
        if self._waiting:
            log.error("the store is still down: requests go unrecorded", requests=len(self._waiting))

    async def _renewal(self, tx: Transaction) -> Sequence[Alert]:
        await accounts.renew(tx, sorted(self.in_flight), time.time())
        return ()

    async def _catch_up(self) -> None:
        """In batches, to outrun new requests. Once the last has left the queue, those go to the store again."""
        while self.store and self._waiting:
            batch = [self._waiting.popleft() for _ in range(min(len(self._waiting), BATCH))]
            try:
                alerts = await self.store.write(partial(_together, batch))
            except Exception:
                # If the store is up, one of them is at fault, and must not take the others with it.
                while batch and not self.store.problem and await self._written(batch[0]):
                    del batch[0]
                self._waiting.extendleft(reversed(batch))
                if batch:
                    return
            else:
                for alert in alerts:
                    self.on_alert(alert)

    async def _written(self, posting: Posting) -> bool:
        """False if it should be tried again."""
        assert self.store
        try:
            alerts = await self.store.write(posting)
        except Exception as error:
            if isinstance(error, StoreError) and not isinstance(error, StatementError):
                return False
            log.exception("a request could not be recorded")
            return True
        for alert in alerts:
            self.on_alert(alert)
        return True


async def _together(postings: Sequence[Posting], tx: Transaction) -> list[Alert]:
    return [alert for posting in postings for alert in await posting(tx)]
