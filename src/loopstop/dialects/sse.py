"""The framing of server-sent events. A burst is events that arrive together, and are the same but for their token."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from io import BytesIO
from itertools import islice, takewhile
from operator import itemgetter, methodcaller

from msgspec.json import Decoder

from loopstop.dialects.codec import MALFORMED, Json, encode
from loopstop.dialects.reader import Framing, Splitter

MIN_BURST = 4  # events: fewer are quicker to read one by one
MAX_BURST = 2**16  # bytes that are looked at in one go
MAX_MISSES = 4  # after which a stream is taken to have no bursts
GROWTH = 4  # how many times as long as the last burst the next may be
COMMENT = b": keep-alive\n\n"  # the readers of OpenAI's and Anthropic's streams skip it

_LF, _CR = b"\n\r"  # as numbers, which are quicker to search for
_LF_END = re.compile(rb"\n\n")  # several times quicker to search for than the general form
_CRLF_END = re.compile(rb"\n\r?\n")  # so is this
_CR_END = re.compile(rb"\r\r")
_ANY_END = re.compile(rb"\n\r?\n|\r\r")
_TOKEN = re.compile(
    rb'"(?:content|reasoning_content|arguments|text|thinking|partial_json|delta)": ?"((?:[^"\\]|\\.)*+)"'
)
# OpenAI numbers its events, and pads them to hide the length of each token. The patterns for "sequence_number" and
# "obfuscation" begin at a rare letter, which is found far sooner than a quotation mark.
_VARYING = re.compile(rb'quence_number": ?\d++'), re.compile(rb'bfuscation": ?"\w*+"')
_STRINGS = Decoder(list[str])


class EventSplitter(Splitter):
    """Each event comes with its closing blank line. No byte is searched more than twice."""

    def __init__(self) -> None:
        self._buffer = bytearray()  # the start of an event, until its end comes
        self._ending = _LF_END  # what ends an event in this stream
        self._data, self._start, self._end = b"", 0, 0  # for `burst`: what is being split, and its last event
        self._misses = 0  # searches for a burst that found none, in a row
        self._reach = MAX_BURST  # bytes that the next search looks at; few after a short burst, since each costs time

    def events(self, data: bytes) -> Iterator[tuple[bytes, bytes, bool]]:
        if self._buffer or _CR in data:
            data = self._resume(data)
        start, size = 0, len(data)
        while start < size:
            if not (found := self._ending.search(data, start)):
                self._buffer += data[start:]
                return
            end = found.end()
            event = data[start:end]
            before, _, payload = event.partition(b"data:")
            if payload.find(_LF) != len(payload) - 2 or _CR in payload or (before and before[-1] != _LF):
                payload = data_of(event)  # it is not just one line of data
            if size - end < MIN_BURST * (end - start) or self._misses == MAX_MISSES:
                yield event, payload, False
                start = end
            else:
                self._data, self._start, self._end = data, start, end
                yield event, payload, True
                start = self._end

    def burst(self) -> tuple[bytes, list[str]]:
        data, start, end = self._data, self._start, self._end
        tokens, size = burst_after(data[start:end], data[end : end + self._reach])
        self._misses = 0 if tokens else self._misses + 1
        self._reach = min(GROWTH * (size + MIN_BURST * (end - start)), MAX_BURST)
        self._end += size
        return data[end : self._end], tokens

    def rest(self) -> tuple[bytes, bytes]:
        rest, self._buffer = bytes(self._buffer), bytearray()
        return rest, rest and data_of(rest)

    def _resume(self, data: bytes) -> bytes:
        """What was kept, followed by `data`. If that still ends no event, it is all kept, and nothing is returned."""
        buffer = self._buffer
        if _CR in data and self._ending is not _ANY_END:
            has_cr_end = _CR_END.search(data) or _CR_END.match(buffer[-1:] + data[:1])
            self._ending = _ANY_END if has_cr_end else _CRLF_END
        searched = max(len(buffer) - 2, 0)
        buffer += data
        if not self._ending.search(buffer, searched):
            return b""
        self._buffer = bytearray()
        return bytes(buffer)


def data_of(event: bytes) -> bytes:
    """An event's data, perhaps with white space around it. A comment has none."""
    lines = event.removeprefix(BOM_UTF8).splitlines()
    return b"\n".join([line[5:] for line in lines if line.startswith(b"data:")])


def burst_after(first: bytes, later: bytes) -> tuple[list[str], int]:
    """The tokens of the burst with which `later` begins, if any, and the size of their events in bytes.

    `first` is an event that only brought a token. The burst's last event is left out, to be read in full, since its
    number counts.
    """
    blank_line = first[len(first.rstrip(b"\r\n")) :]
    stripped = later = later[: later.rfind(blank_line) + len(blank_line)]
    for field in _VARYING:
        if field.search(first):
            first, stripped = field.sub(b"", first), field.sub(b"", stripped)
    found = list(_TOKEN.finditer(first))
    if len(found) != 1 or not first.endswith(b"\n"):
        return [], 0
    opening, closing = first[: found[0].start(1)], first[found[0].end(1) :]
    written = _tokens_between(opening, closing, stripped)[:-1]
    events = b"".join((opening, (closing + opening).join(written), closing))
    if not stripped.startswith(events):
        return [], 0
    try:
        tokens = _STRINGS.decode(b'["%b"]' % b'","'.join(written))
    except MALFORMED:
        return [], 0
    if len(tokens) != len(written):
        return [], 0
    if len(stripped) == len(later):
        return tokens, len(events)
    return tokens, _size_without_last_lines(later, stripped.count(b"\n", len(events)))


def _tokens_between(opening: bytes, closing: bytes, events: bytes) -> list[bytes]:
    """A guess, for the caller to check: it looks at only one line of each event, and at the start of that."""
    lines_per_event = (opening + closing).count(b"\n")
    line_start, line_end = opening.rpartition(b"\n")[2], closing[: closing.index(b"\n") + 1]
    lines = islice(BytesIO(events), opening.count(b"\n"), None, lines_per_event)
    alike = takewhile(methodcaller("startswith", line_start), lines)
    return list(map(itemgetter(slice(len(line_start), -len(line_end))), alike))


def _size_without_last_lines(data: bytes, lines: int) -> int:
    return len(data.rsplit(b"\n", lines + 1)[0]) + 1


def _frame(data: Json) -> bytes:
    return b"data: %b\n\n" % encode(data)


def _named_frame(data: Json) -> bytes:
    return b"event: %b\n%b" % (data["type"].encode(), _frame(data))


SSE = Framing(b"text/event-stream", EventSplitter, _frame)
NAMED_SSE = Framing(b"text/event-stream", EventSplitter, _named_frame)  # each event is named for its `type`
