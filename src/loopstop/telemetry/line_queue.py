"""Writes lines to a pipe, socket or terminal from a thread, so that a reader that pauses holds up nothing."""

import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable

MAX_WAITING = 10_000  # lines, or about 7 MB of decisions
GATHER_SECONDS = 0.01  # between bursts of writes; waking the thread for every line would cost more than the line
PATIENCE_SECONDS = 1.0  # for which `flush` waits for a reader that takes nothing


class LineQueue:
    def __init__(self, descriptor: int, on_dropped: Callable[[int], None]) -> None:
        """`on_dropped` gets the number of lines that found the queue full, once the reader has caught up."""
        self._descriptor, self._on_dropped = descriptor, on_dropped
        self._lines: deque[bytes] = deque()
        self._dropped: int = 0
        self._writes = 0
        self._is_idle = True
        self._changed = threading.Condition()
        threading.Thread(target=self._run, name="log", daemon=True).start()

    def put(self, line: bytes) -> None:
        with self._changed:
            if len(self._lines) < MAX_WAITING:
                self._lines.append(line)
            else:
                self._dropped += 1
            if self._is_idle:
                self._is_idle = False
                self._changed.notify_all()

    def flush(self) -> None:
        """Wait until all is written, for as long as the reader keeps reading."""
        with self._changed:
            writes = -1
            while writes != self._writes:
                writes = self._writes
                self._changed.wait_for(lambda: self._is_idle, PATIENCE_SECONDS)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: not self._is_idle)
            while self._lines:
                self._write(self._take())
            with self._changed:
                dropped, self._dropped = self._dropped, 0
            if dropped:
                self._on_dropped(dropped)
            time.sleep(GATHER_SECONDS)
            with self._changed:
                self._is_idle = not self._lines
                self._changed.notify_all()

    def _take(self) -> bytes:
        """Whole lines, and no more than a pipe takes in one piece, since other workers write to it too."""
        data = self._lines.popleft()
        while self._lines and len(data) + len(self._lines[0]) <= select.PIPE_BUF:
            data += self._lines.popleft()
        return data

    def _write(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
                self._writes += 1
            except BlockingIOError:  # another process that has this pipe made it non-blocking
                time.sleep(GATHER_SECONDS)
            except OSError:  # the reader has gone
                return
