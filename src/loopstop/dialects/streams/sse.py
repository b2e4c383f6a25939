"""Server-sent events, split and written as bytes."""

import re
from codecs import BOM_UTF8
from itertools import pairwise

from loopstop.dialects.codec import Json, encode

_LF_END = re.compile(rb"\n\n")  # several times quicker to search for than the general form
_CRLF_END = re.compile(rb"\n\r?\n")  # so is this
_CR_END = re.compile(rb"\r\r")
_ANY_END = re.compile(rb"\n\r?\n|\r\r")


class Splitter:
    """Splits a stream into events, each with its closing blank line. No byte is searched more than twice."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._end = _LF_END

    def feed(self, data: bytes) -> list[bytes]:
        buffer = self._buffer
        if self._end is not _ANY_END and b"\r" in data:
            has_cr_end = _CR_END.search(data) or _CR_END.match(buffer[-1:] + data[:1])
            self._end = _ANY_END if has_cr_end else _CRLF_END
        if buffer:
            searched = max(len(buffer) - 2, 0)
            buffer += data
            if not self._end.search(buffer, searched):
                return []
            data = self.rest()
        if self._end is _LF_END:
            events = _LF_END.split(data)  # twice as quick as `bytes.split`
            buffer += events.pop()
            return [event + b"\n\n" for event in events]
        ends = [found.end() for found in self._end.finditer(data)]
        buffer += data[ends[-1] :] if ends else data
        return [data[start:end] for start, end in pairwise([0, *ends])]

    def rest(self) -> bytes:
        """Take what no blank line has closed."""
        rest = bytes(self._buffer)
        self._buffer.clear()
        return rest


def data_of(event: bytes) -> bytes:
    """An event's data, perhaps with white space around it. A comment has none."""
    before, _, data = event.partition(b"data:")
    if data.find(b"\n") == len(data) - 2 and (not before or before[-1] == 10) and b"\r" not in data:
        return data
    lines = event.removeprefix(BOM_UTF8).splitlines()
    return b"\n".join([line[5:] for line in lines if line.startswith(b"data:")])


def frame(data: Json) -> bytes:
    return b"data: %b\n\n" % encode(data)


def named_frame(data: Json) -> bytes:
    return b"event: %b\n%b" % (data["type"].encode(), frame(data))
