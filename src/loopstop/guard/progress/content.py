"""Finds what is new in a result: first the pieces that the lineage has not seen, and then the new words in those.

A piece is a line or a clause. A place is a position in a piece, identified by the two known words before it. When a
repeated call's result differs in only a few places, such as a process id, those places count as noise from then on.
"""

import re
from binascii import crc_hqx
from collections.abc import Iterator
from collections.abc import Set as AbstractSet
from fnmatch import translate
from functools import lru_cache
from zlib import crc32

from msgspec import Struct

from loopstop.guard.history.fingerprints import digest, encoded
from loopstop.guard.history.steps import ATTACHMENT
from loopstop.guard.progress.words import is_figure, words_in

MAX_END = 8_000  # characters at each end of a result that are cut into pieces; all between is one piece
LONG_LINE = 200  # bytes; a longer line is prose or JSON, and is cut into clauses
FEW_LINES = 3  # a result with no more lines than this is cut into clauses too
NOISY_WORDS = 4  # more new words than this in one place are a sentence, and never noise
NOISY_FIGURES = 24  # more new figures than this are data; an id with a date and a time has about a dozen

_LINE_NUMBER = re.compile(rb"\n *+\d++(?:\t|:(?!\d\d\b)| ?\||\xe2\x86\x92)")
_LINE_END = re.compile(r"\n|\\n")  # also inside a JSON string
_BRACKETS = bytes.maketrans(b"{}[]", b"\n\n\n\n")
# What ends a clause. Each comes with its rarest byte, since a text without that byte needs no search.
_CLAUSE_ENDS = tuple(
    (re.compile(re.escape(end)).sub, end[at])
    for end, at in ((b"\\n", 0), (b", ", 0), (b". ", 0), (b"; ", 0), (b',"', 1), (b",'", 1))
)
_WIDE_CLAUSE_ENDS = tuple((re.compile(end).sub, end[0]) for end in map(str.encode, "\u3001\u3002\uff0c\uff1b"))


class Content(Struct, frozen=True):
    """One result, compared with the pieces that the lineage has seen."""

    data: bytes  # its text in lower case
    digest: int
    size: int  # bytes in all its pieces
    unseen: dict[int, bytes]  # the new pieces, by their digests
    new_size: int  # bytes in the new pieces

    @property
    def has_new_attachment(self) -> bool:
        return any(each[1:-1] in piece for each in ATTACHMENT.findall(self.data) for piece in self.unseen.values())


class Novelty(Struct, frozen=True):
    """How much a result says that is new, apart from noise and from echoes of the call."""

    count: int  # new words and figures; a few figures in one place count as one
    words: int = 0  # new words alone
    places: frozenset[int] = frozenset()  # the places with so little that is new that it could be noise


def content_of(result: str, seen: set[int], ignore_lines: tuple[str, ...] = (), *, is_message: bool = False) -> Content:
    """`is_message` says that the text comes from the user's side."""
    if ignore_lines:
        is_ignored = _any_of(ignore_lines).match
        result = "\n".join(line for line in _lines(result) if not is_ignored(line.strip()))
    text = _shortened(result) if len(result) > 2 * MAX_END + LONG_LINE else result
    data, pieces = (_cut_message if is_message else _cut)(text)
    new_size = size = sum(map(len, pieces.values()))
    if known := seen.intersection(pieces):
        pieces = pieces.copy()
        new_size -= sum(map(len, map(pieces.pop, known)))
    return Content(data, crc32(data), size, pieces, new_size)


def novelty_of(content: Content, known: AbstractSet[int], noise: AbstractSet[int], shape: int, enough: int) -> Novelty:
    """Counts the words whose codes are not `known`, and stops when it has found more than `enough`.

    Places at the start of a piece are keyed by the call's `shape`, so that one call's noise hides nothing of another's.
    """
    words: dict[int, set[bytes]] = {}  # by place
    figures: dict[int, int] = {}  # by place, the most new figures that one piece has there
    outside_noise = 0
    for piece in content.unseen.values():
        last, place = shape, shape * 32 % 2**16  # as if the two words before the piece were both `shape`
        in_piece: dict[int, int] = {}  # new figures, by place
        for word in words_in(piece):
            code = crc_hqx(word, 0)
            if is_figure(word):
                if code not in known:
                    in_piece[place] = in_piece.get(place, 0) + 1
                    figures[place] = max(figures.get(place, 0), in_piece[place])
            elif code in known:
                last, place = code, (last * 31 + code) % 2**16
            elif word not in (there := words.setdefault(place, set())):
                there.add(word)
                if (outside_noise := outside_noise + (place not in noise)) > enough:
                    return Novelty(outside_noise, outside_noise)
    sentences = {place for place, there in words.items() if len(there) > NOISY_WORDS}
    data = {place for place, count in figures.items() if count > NOISY_FIGURES}
    places = (words.keys() | figures.keys()).difference(noise) | sentences | data
    new_words = sum(len(words.get(place, ())) for place in places)
    new_figures = sum(figures[place] if place in data else 1 for place in places.intersection(figures))
    return Novelty(new_words + new_figures, new_words, frozenset(places - sentences - data))


def _cut(text: str) -> tuple[bytes, dict[int, bytes]]:
    """The text in lower case, and its pieces by their digests. Long lines, and texts of few lines, give clauses."""
    data = encoded(text).lower()
    lines = (unnumbered := _LINE_NUMBER.sub(b"\n", b"\n" + data)).split(b"\n")
    if len(lines) <= FEW_LINES + 1:
        lines = _clauses(unnumbered)
    elif max(map(len, lines)) > LONG_LINE:
        long = [line for line in lines if len(line) > LONG_LINE]
        lines = [line for line in lines if len(line) <= LONG_LINE] + _clauses(b"\n".join(long))
    pieces = list(filter(None, map(bytes.strip, lines)))
    return data, dict(zip(map(crc32, pieces), pieces, strict=True))


_cut_message = lru_cache(maxsize=1)(_cut)  # a message is read twice: to tell whether it starts a run, and to assess it


@lru_cache(maxsize=64)
def _any_of(patterns: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(translate(pattern.strip()) for pattern in patterns), re.IGNORECASE)


def _lines(text: str) -> Iterator[str]:
    """One by one, since splitting a huge text in one go would stop every thread."""
    start = 0
    for end in _LINE_END.finditer(text):
        yield text[start : end.start()]
        start = end.end()
    yield text[start:]


def _shortened(text: str) -> str:
    """A long text's two ends, cut at line ends where there are any, around a digest of the rest."""
    start = max(text.find("\n", MAX_END, MAX_END + LONG_LINE), MAX_END)
    end = max(text.find("\n", -MAX_END, LONG_LINE - MAX_END), len(text) - MAX_END)
    return f"{text[:start]}\n{digest(text[start:end]):_}\n{text[end:]}"


def _clauses(data: bytes) -> list[bytes]:
    data = data.translate(_BRACKETS)
    for substitute, rare in _CLAUSE_ENDS if data.isascii() else _CLAUSE_ENDS + _WIDE_CLAUSE_ENDS:
        if rare in data:
            data = substitute(b"\n", data)
    return data.split(b"\n")
