"""The timeout of one try."""

import asyncio
from collections.abc import Callable
from math import inf


class Clock:
    """Expires after `total` seconds, or after `silence` seconds without progress. Neither passes while it is paused."""

    def __init__(self, total: float, silence: float, on_expiry: Callable[[float, bool], None]) -> None:
        """`on_expiry` gets the limit that was reached, and whether that was the one on silence."""
        self._loop = asyncio.get_running_loop()
        self._total = total
        self._silence = silence
        self._on_expiry: Callable[[float, bool], None] | None = on_expiry
        self._started_at = self._progress_at = self._paused_at = self._loop.time()
        self._pauses = 0
        self._timer: asyncio.TimerHandle | None = None
        self._set_timer()

    def progress(self) -> None:
        self._progress_at = self._paused_at if self._pauses else self._loop.time()

    def pause(self) -> None:
        """Pauses may overlap, and each needs its own `resume`."""
        if not self._pauses:
            self._paused_at = self._loop.time()
            self._cancel_timer()
        self._pauses += 1

    def resume(self) -> None:
        self._pauses -= 1
        if not self._pauses:
            paused_for = self._loop.time() - self._paused_at
            self._started_at += paused_for
            self._progress_at += paused_for
            self._set_timer()

    def stop(self) -> None:
        self._on_expiry = None
        self._cancel_timer()

    def _set_timer(self) -> None:
        """Progress does not move the timer, so it may fire early, and is then set again."""
        if self._on_expiry and (due := self._due()) < inf:
            self._timer = self._loop.call_at(due, self._on_timer, due)

    def _on_timer(self, due: float) -> None:
        if self._due() > due:
            self._set_timer()
        elif on_expiry := self._on_expiry:
            self.stop()
            is_silence = due < self._started_at + self._total
            on_expiry(self._silence if is_silence else self._total, is_silence)

    def _due(self) -> float:
        return min(self._started_at + self._total, self._progress_at + self._silence)

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
