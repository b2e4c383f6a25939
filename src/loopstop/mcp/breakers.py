"""Where the relay's breakers are kept: in one process's memory, or shared with others through the store."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from cachetools import FIFOCache
from msgspec import Struct

from loopstop.guard.tools.breaker import Breaker, has_opened
from loopstop.mcp.recorder import Recorder
from loopstop.store import Store, StoreError
from loopstop.store.tools import breakers
from loopstop.store.tools.breakers import Change, Key

MAX_BREAKERS = 1_000
SYNC_EVERY = 0.1  # seconds
IDLE_EVERY = 5.0  # the same while no MCP server is configured
FORGET_AFTER = 86_400.0  # seconds without a change


class Breakers:
    """A circuit has a breaker only while its latest call was an outage."""

    def __init__(self) -> None:
        self.current: FIFOCache[Key, Breaker] = FIFOCache(MAX_BREAKERS)
        self.last_waits: FIFOCache[Key, int] = FIFOCache(MAX_BREAKERS)  # the latest call whose own wait ran out

    def change(self, key: Key, change: Change, on_open: Callable[[], None]) -> None:
        if self._apply(key, change):
            on_open()

    def _apply(self, key: Key, change: Change) -> bool:
        """Returns whether the change opened the breaker."""
        before = self.current.pop(key, None)
        if after := change(before):
            self.current[key] = after
        return has_opened(before, after)


class ProcessBreakers(Breakers):
    """Those of one `loopstop mcp` process. The store gets a copy of each open one, only so that reports can list it."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def change(self, key: Key, change: Change, on_open: Callable[[], None]) -> None:
        before = self.current.get(key)
        super().change(key, change, on_open)
        after = self.current.get(key)
        if (before and before.is_open) or (after and after.is_open):
            self._recorder.copy_breaker(key, after)

    def close(self) -> None:
        """The breakers end with the process, so their copies are removed."""
        for key, breaker in self.current.items():
            if breaker.is_open:
                self._recorder.copy_breaker(key, None)


class _Unsaved(Struct, frozen=True):
    key: Key
    change: Change
    on_open: Callable[[], None]
    opened_here: bool


class SharedBreakers(Breakers):
    """Calls look only at memory, so none waits for the store. Each change is then made again to the store's copy,
    which replaces the one in memory. While the store is down, each process counts by itself.
    """

    def __init__(self, store: Store) -> None:
        super().__init__()
        self._store = store
        self._unsaved: list[_Unsaved] = []
        self._changed = asyncio.Event()

    def change(self, key: Key, change: Change, on_open: Callable[[], None]) -> None:
        self._unsaved.append(_Unsaved(key, change, on_open, self._apply(key, change)))
        self._changed.set()

    async def keep_in_sync(self, is_wanted: Callable[[], bool]) -> None:
        """Runs until it is cancelled."""
        while True:
            self._changed.clear()
            with suppress(StoreError):
                if self._unsaved:
                    await self._save()
                if is_wanted() and not self._store.problem:
                    await self._load()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), SYNC_EVERY if is_wanted() else IDLE_EVERY)

    async def _save(self) -> None:
        saving, self._unsaved = self._unsaved, []
        opened = [each.opened_here for each in saving]
        try:
            changes = [(each.key, each.change) for each in saving]
            # The store says which change opened a breaker, so that only one process reports it.
            opened = await self._store.write(lambda tx: breakers.change_in_relay(tx, changes))
        finally:
            for each, is_reported_here in zip(saving, opened, strict=True):
                if is_reported_here:
                    each.on_open()

    async def _load(self) -> None:
        stored = await breakers.of_relays(self._store, time.time() - FORGET_AFTER, MAX_BREAKERS)
        self.current.clear()
        self.current.update(stored)
        for each in self._unsaved:
            self._apply(each.key, each.change)
