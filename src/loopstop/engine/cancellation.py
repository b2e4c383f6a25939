"""Interrupts a request's work: at its deadline, on silence, when the client leaves, or at shutdown."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from math import inf

from loopstop.engine.errors import Cause, InterruptError
from loopstop.waiting import wait_until

TICK = 0.05  # seconds between checks of all open requests, which is cheaper than a timer for each
SETTLE_SECONDS = 5.0  # what interrupted requests get at shutdown to end their streams and settle


class CancelScope:
    """Work inside `with cancel_scope:` may end in `InterruptError`. Work outside, such as settling, always finishes."""

    def __init__(self, max_silence: float) -> None:
        self.deadline = inf  # by `time.monotonic`
        self._max_silence = max_silence  # seconds
        self._active_at = 0.0
        self._cause: Cause | None = None
        self._task: asyncio.Task[object] | None = None  # set while inside
        self._disconnected: Callable[[], Awaitable[object]] | None = None
        self._listener: asyncio.Task[None] | None = None

    def moved(self) -> None:
        self._active_at = time.monotonic()

    def listen(self, disconnected: Callable[[], Awaitable[object]]) -> None:
        """Interrupt when `disconnected` returns. Waiting for it takes a task, so that begins at the next tick."""
        self._disconnected = disconnected

    def close(self) -> None:
        if self._listener:
            self._listener.cancel()

    async def _listen(self, disconnected: Callable[[], Awaitable[object]]) -> None:
        await disconnected()
        self.interrupt(Cause.CLIENT_LEFT)

    def interrupt(self, cause: Cause) -> None:
        """From outside the block, this takes effect when it is next entered."""
        if self._cause is None:
            self._cause = cause
            if self._task:
                self._task.cancel()

    def check(self, now: float) -> None:
        if self._disconnected and not self._listener:
            self._listener = asyncio.create_task(self._listen(self._disconnected))
        if self._task and now >= self.deadline:
            self.interrupt(Cause.DEADLINE)
        elif self._task and now >= self._active_at + self._max_silence:
            self.interrupt(Cause.SILENCE)

    def afresh(self) -> "CancelScope":
        """Clear the interruption and the deadline, so that an ending can be sent."""
        self._cause, self.deadline = None, inf
        return self

    def __enter__(self) -> None:
        if self._cause:
            raise InterruptError(self._cause)
        self._task, self._active_at = asyncio.current_task(), time.monotonic()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        task, self._task = self._task, None
        if (cause := self._cause) and task and kind is asyncio.CancelledError and not task.uncancel():
            if cause in (Cause.DEADLINE, Cause.SILENCE):
                self.afresh()
            raise InterruptError(cause) from None


class CancelScopes:
    """The cancel scopes of all open requests, checked by one timer."""

    def __init__(self) -> None:
        self.open: set[CancelScope] = set()
        self._ticking = False

    def add(self, cancel_scope: CancelScope) -> None:
        self.open.add(cancel_scope)
        if not self._ticking:
            self._tick()

    async def drain(self, seconds: float) -> None:
        """Wait for the open requests, and then end those that are left."""
        await wait_until(lambda: not self.open, seconds)
        for cancel_scope in self.open:
            cancel_scope.interrupt(Cause.SHUTDOWN)
        await wait_until(lambda: not self.open, SETTLE_SECONDS)

    def _tick(self) -> None:
        now = time.monotonic()
        for cancel_scope in self.open:
            cancel_scope.check(now)
        self._ticking = bool(self.open)
        if self._ticking:
            asyncio.get_running_loop().call_later(TICK, self._tick)
