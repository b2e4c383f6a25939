"""Cuts a result into pieces, and finds those that the lineage has not seen."""

import re
from fnmatch import translate
from functools import lru_cache
from zlib import crc32

from msgspec import Struct

from loopstop.guard.history.fingerprints import digest, encoded

HEAD = 12_000  # characters of a long result that are read piece by piece...
TAIL = 4_000  # ...at each end; all between is one piece
LONG_LINE = 200  # bytes
FEW_LINES = 3

_LINE_NUMBER = re.compile(rb"\n *+\d++(?:\t|:(?!\d\d\b)| ?\||\xe2\x86\x92)")
_LINE_END = re.compile(r"\n|\\n")  # also inside a JSON string
_BRACKETS = bytes.maketrans(b"{}[]", b"\n\n\n\n")
# Each with its rarest byte, whose absence is found far sooner. A pattern replaces twice as fast as `bytes.replace`.
_CLAUSE_ENDS = tuple(
    (re.compile(re.escape(end)).sub, end[at])
    for end, at in ((b"\\n", 0), (b", ", 0), (b". ", 0), (b"; ", 0), (b',"', 1), (b",'", 1))
)
_WIDE_CLAUSE_ENDS = tuple((re.compile(end).sub, end[0]) for end in map(str.encode, "\u3001\u3002\uff0c\uff1b"))


class Content(Struct, frozen=True):
    """One result, set against what the lineage has seen."""

    data: bytes  # in lower case
    digest: int
    size: int  # bytes in all its pieces
    unseen: dict[int, bytes]  # pieces, by their digests
    new_size: int  # bytes in those


def content_of(result: str, seen: set[int], ignore_lines: tuple[str, ...] = (), *, is_message: bool = False) -> Content:
    """`is_message` says that it comes from the user's side."""
    if ignore_lines:
        is_ignored = _any_of(ignore_lines).match
        result = "\n".join(line for line in _LINE_END.split(result) if not is_ignored(line.strip()))
    data, pieces = (_cut_message if is_message else _cut)(_sampled(result))
    new_size = size = sum(map(len, pieces.values()))
    if known := seen.intersection(pieces):
        pieces = pieces.copy()
        new_size -= sum(map(len, map(pieces.pop, known)))
    return Content(data, crc32(data), size, pieces, new_size)


def _cut(text: str) -> tuple[bytes, dict[int, bytes]]:
    data = encoded(text).lower()
    return data, pieces_of(data)


_cut_message = lru_cache(maxsize=1)(_cut)  # it is weighed first, to tell whether it starts a run, and then assessed


def pieces_of(data: bytes) -> dict[int, bytes]:
    """Lines by their digests. Where lines are long or few, as in prose and in JSON, clauses."""
    lines = (data := _LINE_NUMBER.sub(b"\n", b"\n" + data)).split(b"\n")
    if len(lines) <= FEW_LINES + 1:
        lines = _clauses(data)
    elif max(map(len, lines)) > LONG_LINE:
        long = [line for line in lines if len(line) > LONG_LINE]
        lines = [line for line in lines if len(line) <= LONG_LINE] + _clauses(b"\n".join(long))
    pieces = list(filter(None, map(bytes.strip, lines)))
    return dict(zip(map(crc32, pieces), pieces, strict=True))


@lru_cache(maxsize=64)
def _any_of(patterns: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(translate(pattern.strip()) for pattern in patterns), re.IGNORECASE)


def _sampled(text: str) -> str:
    """A long text's two ends, cut at line ends where there are any, around a digest of the rest."""
    if len(text) <= HEAD + TAIL + LONG_LINE:
        return text
    start = max(text.find("\n", HEAD, HEAD + LONG_LINE), HEAD)
    end = max(text.find("\n", -TAIL, LONG_LINE - TAIL), len(text) - TAIL)
    return f"{text[:start]}\n{digest(text[start:end]):_}\n{text[end:]}"


def _clauses(data: bytes) -> list[bytes]:
    data = data.translate(_BRACKETS)
    for substitute, rare in _CLAUSE_ENDS if data.isascii() else _CLAUSE_ENDS + _WIDE_CLAUSE_ENDS:
        if rare in data:
            data = substitute(b"\n", data)
    return data.split(b"\n")
