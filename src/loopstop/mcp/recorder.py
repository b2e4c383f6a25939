"""Collects what the relay records, and writes it to the store in the background, so that no call waits for that."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import islice

import structlog

from loopstop.guard.tools.breaker import Breaker
from loopstop.store import Store, StoreError
from loopstop.store.accounts import day_of
from loopstop.store.tools import breakers, tool_events
from loopstop.store.tools.breakers import Change, Key
from loopstop.store.tools.tool_events import Counted, ToolEvent

log = structlog.get_logger()

WRITE_EVERY = 0.2  # seconds
RETRY_AFTER = 2.0  # seconds, while the store is down
CLOSE_SECONDS = 1.0  # for the last write; clients kill a server that takes two seconds to exit
MAX_UNWRITTEN = 10_000  # distinct counts, and breakers, that wait for the store
BATCH = 200  # rows in a transaction
MAX_NAME = 128  # characters, as the specification advises for a tool


class Recorder:
    def __init__(self, store: Callable[[], Awaitable[Store]]) -> None:
        """`store` is called before each write, and may raise `StoreError`."""
        self._store = store
        self._counts: Counter[Counted] = Counter()
        self._breakers: dict[Key, Change] = {}
        self._writer: asyncio.Task[None] | None = None
        self._closing = asyncio.Event()
        self._is_failing = False

    def add(self, server: str, tool: str, event: ToolEvent, enforced: bool) -> None:
        counted = Counted(day_of(time.time()), server[:MAX_NAME], tool[:MAX_NAME], event, enforced)
        if len(self._counts) < MAX_UNWRITTEN or counted in self._counts:
            self._counts[counted] += 1
        if event is not ToolEvent.CALL:
            log.info("tool", kind=event.value, server=counted.server, tool=counted.tool, enforced=enforced)
        self._start_writing()

    def copy_breaker(self, key: Key, breaker: Breaker | None) -> None:
        """Replace the store's copy of a breaker. None removes it."""
        if len(self._breakers) < MAX_UNWRITTEN or key in self._breakers:
            self._breakers[key] = lambda _: breaker
        self._start_writing()

    async def close(self) -> None:
        self._closing.set()
        if writer := self._writer:
            await asyncio.wait([writer], timeout=CLOSE_SECONDS)
            writer.cancel()

    def _start_writing(self) -> None:
        if self._writer is None:
            self._writer = asyncio.create_task(self._keep_writing())

    async def _keep_writing(self) -> None:
        while self._counts or self._breakers:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), RETRY_AFTER if self._is_failing else WRITE_EVERY)
            try:
                await self._write()
                self._is_failing = False
            except StoreError as error:
                if not self._is_failing:
                    log.warning("tool calls go on, but cannot be recorded for now", cause=str(error))
                self._is_failing = True
                if self._closing.is_set():
                    break
        self._writer = None

    async def _write(self) -> None:
        store = await self._store()
        for _ in range(0, len(self._counts), BATCH):
            batch = Counter(dict(islice(self._counts.items(), BATCH)))
            await tool_events.add(store, batch)
            self._counts -= batch
        if written := self._breakers.copy():
            await store.write(lambda tx: breakers.change_in_relay(tx, [*written.items()]))
            self._breakers = {key: change for key, change in self._breakers.items() if change is not written.get(key)}
