"""Cuts huge JSON into pieces, since one call of native code on all of it would stop every thread."""

import re
from collections.abc import Iterator

from msgspec import Raw

PIECE = 2**20  # bytes

# A place that is not inside a character, an escape or a pair of surrogates.
_BOUNDARY = re.compile(rb"(?<=[^\\]{6})[^\x80-\xbf]|(?<!\\)\\(?!u[dD][c-fC-F])")


def pieces_of(data: bytes | memoryview | Raw) -> Iterator[bytes]:
    view, start = memoryview(data), 0
    while start < len(view):
        found = _BOUNDARY.search(view, start + PIECE)
        end = found.start() if found else len(view)
        yield bytes(view[start:end])
        start = end


def long_strings(data: bytes | Raw) -> Iterator[tuple[int, int]]:
    """The start and the end of the text of each string that fills a whole piece."""
    offset = latest = marks = 0
    for piece in pieces_of(data):
        plain = piece.replace(b"\\\\", b"__").replace(b'\\"', b"__") if b'"' in piece else piece
        if (first := plain.find(b'"')) >= 0:
            if marks % 2 and offset + first - latest > PIECE:
                yield latest + 1, offset + first
            latest, marks = offset + plain.rfind(b'"'), marks + plain.count(b'"')
        offset += len(piece)
