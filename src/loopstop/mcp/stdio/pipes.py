"""Reads and writes lines on the event loop. asyncio's own pipes refuse a file, which a standard stream may be."""

import asyncio
import os
import re
import select
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from loopstop.mcp.messages import MAX_MESSAGE, RpcMessage

KEPT = 1024  # bytes at each end

# The members of an object that hold neither an object nor an array, at its start and at its end.
_MEMBER = rb'\s*+"\w++"\s*+:\s*+(?:"(?:[^"\\]|\\.)*+"|[-+.\w]++)\s*+'
_FIRST_MEMBERS = re.compile(rb"\s*+\{((?:%b,)*+)" % _MEMBER)
_LAST_MEMBERS = re.compile(rb"((?:,%b)++)\}\s*+\Z" % _MEMBER)

READ_SIZE = 2**16  # bytes, which is what a pipe holds


class Oversized:
    """A line that was over the limit."""

    def __init__(self, head: bytes, tail: bytes) -> None:
        first, last = _FIRST_MEMBERS.match(head), _LAST_MEMBERS.search(tail)
        # Its id and method, if it has them: SDKs write these before the large part, or after it.
        self.envelope = RpcMessage(b'{%b"":0%b}' % (first[1] if first else b"", last[1] if last else b""))


class LineSplitter:
    """Splits a stream into lines. Of one that is too long, only the two ends are kept."""

    def __init__(self, most: int = MAX_MESSAGE) -> None:
        self._most = most
        self._parts: list[bytes] = []  # of the line so far
        self._size = 0
        self._head = self._tail = b""

    def feed(self, data: bytes) -> list[bytes | Oversized]:
        """The lines that are now complete, each with its line end."""
        lines, start = [], 0
        while end := data.find(b"\n", start) + 1:
            self._add(data[start:end])
            lines.append(self._take())
            start = end
        if start < len(data):
            self._add(data[start:])
        return lines

    def rest(self) -> list[bytes | Oversized]:
        """The last line, if the stream ended without a line end."""
        return [self._take()] if self._size else []

    def _add(self, part: bytes) -> None:
        self._parts.append(part)
        self._size += len(part)
        if self._size > self._most:
            self._head = self._head or b"".join(each[:KEPT] for each in self._parts[:KEPT])[:KEPT]
            self._tail = b"".join([self._tail, *(each[-KEPT:] for each in self._parts[-KEPT:])])[-KEPT:]
            self._parts.clear()

    def _take(self) -> bytes | Oversized:
        line = Oversized(self._head, self._tail) if self._size > self._most else b"".join(self._parts)
        self._parts, self._size, self._head, self._tail = [], 0, b"", b""
        return line


class PipeReader:
    def __init__(
        self, descriptor: int, on_line: Callable[[bytes | Oversized], None], on_end: Callable[[], None]
    ) -> None:
        self.has_ended = False
        self._descriptor = descriptor
        self._on_line = on_line
        self._on_end = on_end
        self._splitter = LineSplitter()
        self._is_reading = False
        self.set_reading(True)

    def set_reading(self, wanted: bool) -> None:
        if wanted != self._is_reading and not self.has_ended:
            self._is_reading = wanted
            if wanted:
                asyncio.get_running_loop().add_reader(self._descriptor, self._read)
            else:
                asyncio.get_running_loop().remove_reader(self._descriptor)

    def finish(self, most: int) -> None:
        """Read up to this many bytes that have arrived, and end there even if someone keeps the other end open."""
        for _ in range(0, most, READ_SIZE):
            if not self.has_ended and select.select([self._descriptor], [], [], 0)[0]:
                self._read()
        if not self.has_ended:
            self._end()

    def _read(self) -> None:
        try:
            data = os.read(self._descriptor, READ_SIZE)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        for line in self._splitter.feed(data):
            self._on_line(line)
        if not data:
            self._end()

    def _end(self) -> None:
        self.set_reading(False)
        self.has_ended = True
        for line in self._splitter.rest():
            self._on_line(line)
        self._on_end()


class PipeWriter:
    """Never waits: what the other end has not taken is kept, and `on_change` hears when that amount changes."""

    def __init__(self, descriptor: int, on_change: Callable[[], None]) -> None:
        self.unsent = 0  # bytes
        self.is_broken = False
        self._descriptor = descriptor
        self._on_change = on_change
        self._queue: deque[memoryview] = deque()
        self._is_mid_line = False
        # A terminal's mode is shared with the shell and with the server's standard error, and it never blocks for long.
        self._was_blocking = os.get_blocking(descriptor) and not os.isatty(descriptor)
        if self._was_blocking:
            os.set_blocking(descriptor, False)

    def write(self, data: bytes) -> None:
        if not data or self.is_broken:
            return
        self._is_mid_line = not data.endswith(b"\n")
        self._queue.append(memoryview(data))
        self.unsent += len(data)
        if len(self._queue) == 1:
            self._send()
            if self._queue:
                asyncio.get_running_loop().add_writer(self._descriptor, self._send_more)
        if self._queue or self.is_broken:
            self._on_change()

    def write_line(self, message: bytes) -> None:
        """On a line of its own, even after one that was cut short."""
        self.write(b"\n" * self._is_mid_line + message.removesuffix(b"\n") + b"\n")

    def has_reader(self) -> bool:
        poll = select.poll()
        poll.register(self._descriptor, select.POLLOUT)
        return not self.is_broken and not any(events & (select.POLLERR | select.POLLHUP) for _, events in poll.poll(0))

    def release(self) -> None:
        """Write no more, and leave the descriptor as it was found."""
        asyncio.get_running_loop().remove_writer(self._descriptor)
        self.is_broken = True
        if self._was_blocking:
            with suppress(OSError):
                os.set_blocking(self._descriptor, True)
        self._was_blocking = False

    def _send_more(self) -> None:
        self._send()
        if not self._queue:
            asyncio.get_running_loop().remove_writer(self._descriptor)
        self._on_change()

    def _send(self) -> None:
        try:
            while self._queue:
                sent = os.write(self._descriptor, self._queue[0])
                self.unsent -= sent
                if rest := self._queue.popleft()[sent:]:
                    self._queue.appendleft(rest)
                    return
        except BlockingIOError:
            pass
        except OSError:
            self.is_broken, self.unsent = True, 0
            self._queue.clear()
