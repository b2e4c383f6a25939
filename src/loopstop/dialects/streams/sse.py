"""Server-sent events, split and written as bytes."""

import re
from codecs import BOM_UTF8
from itertools import pairwise

from loopstop.dialects.codec import Json, encode

COMMENT = b": keep-alive\n\n"  # the readers of OpenAI's and Anthropic's streams skip it

_LF, _CR = b"\n\r"  # as numbers, which are quicker to search for
_LF_END = re.compile(rb"\n\n")  # several times quicker to search for than the general form
_CRLF_END = re.compile(rb"\n\r?\n")  # so is this
_CR_END = re.compile(rb"\r\r")
_ANY_END = re.compile(rb"\n\r?\n|\r\r")


class Splitter:
    """Splits a stream into events, each with its closing blank line. No byte is searched more than twice.

    `feed` does it all. A reader that takes several events at once uses `resume`, `end` and `keep` itself.
    """

    def __init__(self) -> None:
        self._buffer = bytearray()
        self.end = _LF_END  # what ends an event in this stream

    def feed(self, data: bytes) -> list[bytes]:
        data = self.resume(data)
        ends = [0, *(found.end() for found in self.end.finditer(data))]
        self.keep(data[ends[-1] :])
        return [data[start:end] for start, end in pairwise(ends)]

    def resume(self, data: bytes) -> bytes:
        """What was kept, followed by `data`. If that still ends no event, it is all kept, and nothing is returned."""
        buffer = self._buffer
        if _CR in data and self.end is not _ANY_END:
            has_cr_end = _CR_END.search(data) or _CR_END.match(buffer[-1:] + data[:1])
            self.end = _ANY_END if has_cr_end else _CRLF_END
        if not buffer:
            return data
        searched = max(len(buffer) - 2, 0)
        buffer += data
        return self.rest() if self.end.search(buffer, searched) else b""

    def keep(self, unfinished: bytes) -> None:
        """Keep the start of an event until its end comes."""
        self._buffer += unfinished

    def rest(self) -> bytes:
        """Take what no blank line has closed."""
        rest = bytes(self._buffer)
        self._buffer.clear()
        return rest


def data_of(event: bytes) -> bytes:
    """An event's data, perhaps with white space around it. A comment has none."""
    before, _, data = event.partition(b"data:")
    if data.find(_LF) == len(data) - 2 and (not before or before[-1] == _LF) and _CR not in data:
        return data
    lines = event.removeprefix(BOM_UTF8).splitlines()
    return b"\n".join([line[5:] for line in lines if line.startswith(b"data:")])


def frame(data: Json) -> bytes:
    return b"data: %b\n\n" % encode(data)


def named_frame(data: Json) -> bytes:
    return b"event: %b\n%b" % (data["type"].encode(), frame(data))
