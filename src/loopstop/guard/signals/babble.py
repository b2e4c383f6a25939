"""Babble: text, reasoning or arguments that repeat without end inside one answer.

A few sentences over and over, in any order, are cut early. Anything else may be wanted data, and is cut later: one
unit that repeats exactly at `UNIT_LIMIT`, and grids, figures and mixed rows at `DATA_LIMIT`. Text with rising numbers
is never cut, since numbered rows look the same.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable

from loopstop.guard.progress.assessments import Progress, StepAssessment
from loopstop.guard.progress.words import codes_of, unpacked, without_figures, words_of
from loopstop.guard.signals.base import Signal
from loopstop.guard.verdicts import Finding, Reason, State, Verdict

Tail = Callable[[int], str]  # gives the last so many characters of the answer

# In characters at the end of the answer.
FIRST_LOOK = 2_400  # healthy text is checked only this far; it spans a repeated passage of 2,000 characters
PROSE_LIMIT = 8_000  # longer than a song
LONG_LIMIT = 32_000  # for long passages, for words of the task, and for a run of words or signs with no rows
UNIT_LIMIT = 80_000  # 1,000 identical lines of ordinary length still fit
DATA_LIMIT = 1_000_000  # a 256 by 256 grid at 15 characters a cell still fits
SAMPLE = 1_000
PROBE = 16  # only where these have come often before is a unit sought

MIN_REPEATS = 8  # of the average sentence, of a unit, or of a row's average cell
MAX_DICTATED = 12_000  # repeats of a unit in the task's own words, which leaves room for "write it 10,000 times"
MAX_SENTENCES = 40  # enough for a few paragraphs; numbered rows and sentences from a template come to more
MIN_PROSE = 0.25  # of the characters: two recorded runaways quote code between sentences, which make up 0.3 or more
MIN_LETTERS = 0.6  # of a line: sentences have about 0.8, and maps drawn with dots far less

_BASE64_ZERO = "A"
_LONGEST_ESCAPE = len(r"\ud83d\ude00")
_STOPS = "\u3002\uff01\uff1f\uff0e\uff61\u0964\u0965\u061f\u06d4\u0589\u1362\u104b\u17d4\u0f0d\u2026"  # beyond ASCII
_THAI = "\u0e01-\u0eff"  # with Lao: these end a sentence with a space, so a long run of letters shows one
_TOKEN = re.compile(rf"\d{{1,12}}|[^\s\d.{_STOPS}]{{1,5}}")  # short, because many languages do not mark words
_BREAK = re.compile(rf"[\n.!?{_STOPS}]|(?<=[{_THAI}]) ")
_SENTENCE = re.compile(rf"\S[.!?](?:\s|$)|[{_STOPS}]|[{_THAI}]{{12}}")
# What marks a row: separators, markup, quoted values, a label or list dash, columns, or a run of one letter.
_ROW = re.compile(r"""[\t|{}<>]|[,;]\S|\.[,;]|["'][,:] ?(?:["'\d\[]|$)|^\[|^[^.,:]{1,24}: |^ *- |\w  |(\w)\1{3}""")
_STRUCTURE = re.compile(r"[\n\t,;|\[{<]")


class Babble(Signal):
    spans_runs = True  # so that it is told of the task

    _task: bytes = b""  # its word codes

    def add(self, assessment: StepAssessment) -> None:
        if assessment.progress is Progress.TASK:
            self._task = assessment.names

    def verdict_on_stream(self, written: int, tail: Tail) -> Verdict | None:
        if not (size := self._nothing_new(written, tail) or self._one_unit(written, tail)):
            return None
        finding = Finding("The last {size:,} characters of the answer only repeated themselves.", {"size": size})
        return Verdict(Reason.BABBLE, State.STOPPED, finding)

    def _nothing_new(self, written: int, tail: Tail) -> int:
        """For how many characters the answer has had no new word, if that is too many for what it looks like."""
        if not (_if_repeating(tail, FIRST_LOOK) and (text := _if_repeating(tail, PROSE_LIMIT))):
            return 0
        if text.isspace() or (_is_dithering(text) and self._words_outside_task(text)):
            return PROSE_LIMIT
        if not (text := _if_repeating(tail, LONG_LIMIT)):
            return 0
        has_no_rows = not _STRUCTURE.search(text) and text.strip(_BASE64_ZERO)
        if (has_no_rows or _is_dithering(text)) and not self._is_dictated(_unit_of(text), written):
            return LONG_LIMIT
        if written < DATA_LIMIT or len(text := tail(DATA_LIMIT)) < DATA_LIMIT:
            return 0
        # Twenty samples stand for the whole, which would hold up the event loop for tens of milliseconds.
        samples = (text[end - SAMPLE : end] for end in range(DATA_LIMIT, LONG_LIMIT, -DATA_LIMIT // 20))
        return DATA_LIMIT if all(_is_known(sample, text[:LONG_LIMIT]) for sample in samples) else 0

    def _one_unit(self, written: int, tail: Tail) -> int:
        """`UNIT_LIMIT`, if so many characters have been one unit over and over, whatever its script or separators."""
        if written < UNIT_LIMIT or tail(UNIT_LIMIT).count(tail(PROBE)) < MIN_REPEATS:
            return 0
        unit = _unit_of(_last(tail, UNIT_LIMIT))
        return UNIT_LIMIT if unit and not (_is_data(unit) or self._is_dictated(unit, written)) else 0

    def _is_dictated(self, unit: str, written: int) -> bool:
        """Whether the task may have asked for this unit, and for as many of it."""
        is_in_task = bool(words_of(unit)) and not self._words_outside_task(unit * 4)
        return is_in_task and written < MAX_DICTATED * len(unit)

    def _words_outside_task(self, text: str) -> set[int]:
        """The first and the last word are left out, since they may be cut."""
        return codes_of(words_of(text)[1:-1]) - set(unpacked(self._task))


def _last(tail: Tail, size: int) -> str:
    """The last `size` characters, if there are so many."""
    text = _unescape(written := tail(size))
    if len(written) == size and len(text) < 0.9 * size:  # an escape counts as the one character that it stands for
        size = size * size // len(text)
        text = _unescape(written := tail(size))
    return text if len(written) == size else ""


def _if_repeating(tail: Tail, size: int) -> str:
    """The same, if their last tenth has nothing new."""
    text = _last(tail, size)
    return text if _is_known(text[-len(text) // 10 :], text[: -len(text) // 10]) else ""


def _unit_of(text: str) -> str:
    """The shortest piece that makes up all of the text, if need be with its blanks evened out. Empty if none does."""
    text = text[_LONGEST_ESCAPE:-_LONGEST_ESCAPE]  # an escape may be cut at either end
    return _period_of(text) or _period_of(" ".join(text.split()))


def _period_of(text: str) -> str:
    period = text.find(text[: len(text) // 2], 1)
    return text[:period] if 0 < period <= len(text) // MIN_REPEATS and text.startswith(text[period:]) else ""


def _is_data(unit: str) -> bool:
    """Whether it is only figures, or a grid's row: regular row ends show that the output is deliberate."""
    words, cells = words_of(unit * 4), _TOKEN.findall(unit)
    is_figures = bool(words) and not without_figures(words[1:-1] or words)
    return is_figures or len(cells) >= MIN_REPEATS * len(set(cells))


def _is_dithering(text: str) -> bool:
    sentences = {sentence.strip() for sentence in _BREAK.split(text)[1:-1]} - {""}
    is_few = len(sentences) <= MAX_SENTENCES and MIN_REPEATS * sum(map(len, sentences)) <= len(text)
    return is_few and _is_prose(text)


def _unescape(text: str) -> str:
    """Reads JSON's escapes, in a piece of text that may start or end in the middle of one."""
    if "\\" not in text:
        return text
    text = text.encode("raw_unicode_escape").decode("raw_unicode_escape", "replace")
    return text.replace("\\n", "\n").replace("\\r", "\r").replace("\\t", "\t").replace('\\"', '"')


def _is_known(text: str, earlier: str) -> bool:
    """Whether `text` has no word or number that `earlier` lacks."""
    return all(token in earlier for token in set(_TOKEN.findall(text)))


def _is_prose(text: str) -> bool:
    lines = Counter(text.splitlines(keepends=True))
    # A line's first 500 characters show what it is, and an answer can be one long line.
    prose = sum(len(line) * count for line, count in lines.items() if _is_prose_line(line[:500].rstrip()))
    return prose >= MIN_PROSE * len(text)


def _is_prose_line(line: str) -> bool:
    if not _SENTENCE.search(line) or _ROW.search(line) or (line.isascii() and " " not in line):
        return False
    return sum(unicodedata.category(char)[0] in "LM" for char in line) >= MIN_LETTERS * len(line)
