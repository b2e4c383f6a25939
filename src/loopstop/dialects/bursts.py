"""Reads a burst in one go: events that arrive together, and are the same but for their token."""

import re
from collections.abc import Sequence
from itertools import takewhile
from operator import methodcaller

from msgspec.json import Decoder

from loopstop.dialects.codec import MALFORMED

MIN_BURST = 4  # events: fewer are quicker to read one by one

_TOKEN = re.compile(rb'"(?:content|reasoning_content|arguments|text|thinking|partial_json)": ?"((?:[^"\\]|\\.)*+)"')
_STRINGS = Decoder(list[str])


def tokens_like(first: bytes, later: Sequence[bytes]) -> list[str]:
    """The tokens of the burst with which `later` begins, if any. `first` is an event that only brought a token."""
    found = list(_TOKEN.finditer(first))
    if len(found) != 1:
        return []
    opening, closing = first[: found[0].start(1)], first[found[0].end(1) :]
    if not later[0].endswith(closing):  # as where the provider pads each event
        return []
    alike = takewhile(methodcaller("startswith", opening), later)
    written = [event.removeprefix(opening).removesuffix(closing) for event in alike]
    try:
        # An event with another closing still has its line breaks, which no JSON string can hold.
        tokens = _STRINGS.decode(b'["%b"]' % b'","'.join(written))
    except MALFORMED:
        return []
    return tokens if len(tokens) == len(written) else []
