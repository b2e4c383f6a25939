"""Splits a stream into lines. Of one that is too long, only the two ends are kept."""

import re

from loopstop.mcp.messages import MAX_MESSAGE, RpcMessage

KEPT = 1024  # bytes at each end

# The members of an object that hold neither an object nor an array, at its start and at its end.
_MEMBER = rb'\s*+"\w++"\s*+:\s*+(?:"(?:[^"\\]|\\.)*+"|[-+.\w]++)\s*+'
_FIRST_MEMBERS = re.compile(rb"\s*+\{((?:%b,)*+)" % _MEMBER)
_LAST_MEMBERS = re.compile(rb"((?:,%b)++)\}\s*+\Z" % _MEMBER)


class Oversized:
    """A line that was over the limit."""

    def __init__(self, head: bytes, tail: bytes) -> None:
        first, last = _FIRST_MEMBERS.match(head), _LAST_MEMBERS.search(tail)
        # Its id and method, if it has them: SDKs write these before the large part, or after it.
        self.envelope = RpcMessage(b'{%b"":0%b}' % (first[1] if first else b"", last[1] if last else b""))


class LineSplitter:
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
