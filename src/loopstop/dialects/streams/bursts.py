"""Reads a burst in one go: events that arrive together, and are the same but for their token."""

import re
from collections.abc import Sequence
from itertools import takewhile
from operator import methodcaller

from msgspec.json import Decoder

from loopstop.dialects.codec import MALFORMED

MIN_BURST = 4  # events: fewer are quicker to read one by one
MAX_BURST = 128  # events that are looked at in one go

_TOKEN = re.compile(
    rb'"(?:content|reasoning_content|arguments|text|thinking|partial_json|delta)": ?"((?:[^"\\]|\\.)*+)"'
)
# OpenAI numbers its events, and pads them to hide the length of each token.
_VARYING = re.compile(rb'"sequence_number": ?\d++'), re.compile(rb'"obfuscation": ?"\w*+"')
_STRINGS = Decoder(list[str])


def tokens_like(first: bytes, later: Sequence[bytes]) -> list[str]:
    """The tokens of the burst with which `later` begins, if any. `first` is an event that only brought a token.

    The burst's last event is left out. It is to be read in full, since its number counts.
    """
    count = len(later)
    for field in _VARYING:
        if field.search(first):
            first, *later = field.sub(b"", b"\0".join([first, *later])).split(b"\0")
    found = list(_TOKEN.finditer(first))
    if len(found) != 1 or len(later) != count:
        return []
    opening, closing = first[: found[0].start(1)], first[found[0].end(1) :]
    if not later[0].endswith(closing):
        return []
    alike = takewhile(methodcaller("startswith", opening), later)
    written = [event.removeprefix(opening).removesuffix(closing) for event in alike][:-1]
    try:
        # An event with another closing still has its line breaks, which no JSON string can hold.
        tokens = _STRINGS.decode(b'["%b"]' % b'","'.join(written))
    except MALFORMED:
        return []
    return tokens if len(tokens) == len(written) else []
