"""Reads a burst in one go: events that arrive together, and are the same but for their token."""

import re
from io import BytesIO
from itertools import islice, takewhile
from operator import itemgetter, methodcaller

from msgspec.json import Decoder

from loopstop.dialects.codec import MALFORMED

MIN_BURST = 4  # events: fewer are quicker to read one by one
MAX_BURST = 2**16  # bytes that are looked at in one go

_TOKEN = re.compile(
    rb'"(?:content|reasoning_content|arguments|text|thinking|partial_json|delta)": ?"((?:[^"\\]|\\.)*+)"'
)
# OpenAI numbers its events, and pads them to hide the length of each token. The patterns for "sequence_number" and
# "obfuscation" begin at a rare letter, which is found far sooner than a quotation mark.
_VARYING = re.compile(rb'quence_number": ?\d++'), re.compile(rb'bfuscation": ?"\w*+"')
_STRINGS = Decoder(list[str])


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
