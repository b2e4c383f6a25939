"""Reads and writes lines on the event loop. asyncio's own pipes refuse a file, which a standard stream may be."""

import asyncio
import os
import re
import select
from collections.abc import Callable, Iterator
from contextlib import suppress
from io import BytesIO

from loopstop.mcp.messages import MAX_MESSAGE, RpcMessage

KEPT = 1024  # bytes that are kept at each end of a line that is too long

# The members of an object that hold neither an object nor an array, at its start and at its end.
_MEMBER = rb'\s*+"\w++"\s*+:\s*+(?:"(?:[^"\\]|\\.)*+"|[-+.\w]++)\s*+'
_FIRST_MEMBERS = re.compile(rb"\s*+\{((?:%b,)*+)" % _MEMBER)
_LAST_MEMBERS = re.compile(rb"((?:,%b)++)\}\s*+\Z" % _MEMBER)

READ_SIZE = 2**16  # bytes, which is what a pipe usually holds
MAX_IN_PIPE = 2**20  # bytes, the most that Linux lets a pipe hold by default

Line = bytes | RpcMessage  # in place of a line that is over the limit, a message with only its id and method


class LineSplitter:
    """Splits a stream into lines. Of one that is too long, only the two ends are kept."""

    def __init__(self, most: int = MAX_MESSAGE) -> None:
        self._most = most
        self._line = bytearray()
        self._size = 0  # of the line so far, with what has been left out

    def feed(self, data: bytes) -> Iterator[Line]:
        """The lines that are now complete, each with its line end. No data is the end of the stream."""
        for part in BytesIO(data):
            self._line += part
            self._size += len(part)
            if self._size > self._most:
                del self._line[KEPT:-KEPT]
            if part.endswith(b"\n"):
                yield self._take()
        if self._size and not data:
            yield self._take()

    def _take(self) -> Line:
        line, size = bytes(self._line), self._size
        self._line, self._size = bytearray(), 0
        if size <= self._most:
            return line
        # SDKs write the id and the method before the large part, or after it.
        first, last = _FIRST_MEMBERS.match(line[:KEPT]), _LAST_MEMBERS.search(line[-KEPT:])
        return RpcMessage(b'{%b"":0%b}' % (first[1] if first else b"", last[1] if last else b""))


class PipeReader:
    def __init__(self, descriptor: int, on_line: Callable[[Line], None], on_end: Callable[[], None]) -> None:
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

    def finish(self) -> None:
        """Read what has arrived, and end there even if someone keeps the other end open."""
        for _ in range(0, MAX_IN_PIPE, READ_SIZE):
            if not self.has_ended and select.select([self._descriptor], [], [], 0)[0]:
                self._read()
        if not self.has_ended:
            self._take(b"")

    def _read(self) -> None:
        try:
            data = os.read(self._descriptor, READ_SIZE)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self._take(data)

    def _take(self, data: bytes) -> None:
        if not data:
            self.set_reading(False)
            self.has_ended = True
        for line in self._splitter.feed(data):
            self._on_line(line)
        if not data:
            self._on_end()


class PipeWriter:
    """Never waits: what the other end has not taken is kept, and `on_change` hears when that amount changes."""

    def __init__(self, descriptor: int, on_change: Callable[[], None]) -> None:
        self.unsent = bytearray()
        self.is_broken = False
        self._descriptor = descriptor
        self._on_change = on_change
        self._is_mid_line = False
        # A terminal's mode is shared with the shell and with the server's standard error, and it never blocks for long.
        self._was_blocking = os.get_blocking(descriptor) and not os.isatty(descriptor)
        if self._was_blocking:
            os.set_blocking(descriptor, False)

    def write(self, data: bytes) -> None:
        if not data or self.is_broken:
            return
        self._is_mid_line = not data.endswith(b"\n")
        was_waiting = bool(self.unsent)
        self.unsent += data
        if not was_waiting:
            self._send()
            if self.unsent:
                asyncio.get_running_loop().add_writer(self._descriptor, self._send_more)
        if self.unsent or self.is_broken:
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
        if not self.unsent:
            asyncio.get_running_loop().remove_writer(self._descriptor)
        self._on_change()

    def _send(self) -> None:
        try:
            del self.unsent[: os.write(self._descriptor, self.unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self.is_broken = True
            self.unsent.clear()
