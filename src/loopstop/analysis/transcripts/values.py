"""Cuts a file into JSON values, and says where one is damaged."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Raw, Struct
from msgspec.json import Decoder
from msgspec.structs import replace

from loopstop.analysis.transcripts import files
from loopstop.analysis.transcripts.base import UnreadablePart
from loopstop.dialects import codec

T = TypeVar("T")

MAX_PROBLEMS = 20  # damaged lines that are named for one session's file; the rest are only counted

_ANYTHING = Decoder(Raw)
_TRANSCRIPT_MARK = re.compile(rb'"role"\s*:\s*"(?:system|developer|user|assistant|model)"|"ATIF-v|"session_meta"')


class Value(Struct, frozen=True):
    place: str
    json: bytes


class SessionLines:
    """The lines of a file that an agent may still be adding to."""

    def __init__(self, lines: Iterable[bytes], path: Path) -> None:
        self.path, self._lines = path, lines
        self._problems: list[UnreadablePart] = []
        self._unnamed = 0

    def decoded(self, decoder: Decoder[T]) -> Iterator[T]:
        """Damaged lines are noted as problems. Lines of unknown kinds, and an unfinished last line, are skipped."""
        try:
            for number, line in enumerate(self._lines, 1):
                if (value := codec.read(decoder, line)) is not None:
                    yield value
                elif line.endswith(b"\n") and not _is_blank(line):
                    self._note(_parsed(line, str(self.path), number))
        except files.READ_ERRORS as error:
            self._problems.append(files.problem_of(self.path, error))

    def problems(self) -> Iterator[UnreadablePart]:
        more = [UnreadablePart(str(self.path), f"{self._unnamed:,} more lines are damaged")] if self._unnamed else []
        return (replace(problem, is_certain=True) for problem in self._problems + more)

    def _note(self, found: Value | UnreadablePart) -> None:
        if isinstance(found, Value):
            return
        if len(self._problems) < MAX_PROBLEMS:
            self._problems.append(found)
        else:
            self._unnamed += 1


def values_in(lines: Iterator[bytes], name: str) -> Iterator[Value | UnreadablePart]:
    """The JSON values in a file: one to a line, or one over many lines."""
    head: list[bytes] = []
    for line in lines:
        head.append(line)
        if line.strip():
            break
    if head and isinstance(_parsed(head[-1], name, 1), UnreadablePart):
        size = 0
        while size <= files.MAX_LINE_LENGTH and (line := next(lines, b"")):
            head.append(line)
            size += len(line)
        whole = _parsed(b"".join(head), name, 1)
        if not isinstance(whole, UnreadablePart):
            head.clear()
            yield Value(name, whole.json)
            return
        if not _are_json_lines(head):
            too_large = f"over {files.MAX_LINE_LENGTH >> 20} MB; use JSON Lines"
            yield replace(whole, place=name, cause=too_large) if size > files.MAX_LINE_LENGTH else whole
            return
    for number, line in enumerate(chain(head, lines), 1):
        if not _is_blank(line):
            yield _parsed(line, name, number)


def unreadable(place: str, cause: str, data: bytes) -> UnreadablePart:
    """`data` is what could not be read. It shows whether this was meant to be a transcript."""
    return UnreadablePart(place, cause, is_certain=_TRANSCRIPT_MARK.search(data) is not None)


def _is_blank(line: bytes) -> bool:
    return not line.startswith(b"{") and not line.strip().strip(BOM_UTF8)


def _are_json_lines(lines: Sequence[bytes]) -> bool:
    """Whether this is JSON Lines with a bad first line. In one indented value, few lines are whole objects."""
    records = sum(line.startswith((b'{"', b"[{")) and line.rstrip().endswith((b"}", b"]")) for line in lines)
    return 4 * records >= sum(bool(line.strip()) for line in lines)


def _parsed(data: bytes, name: str, number: int) -> Value | UnreadablePart:
    try:
        try:
            return Value(f"{name}:{number}", bytes(_ANYTHING.decode(data)))
        except codec.MALFORMED:
            data = codec.mend(data)
            return Value(f"{name}:{number}", bytes(_ANYTHING.decode(data)))
    except RecursionError:
        return unreadable(f"{name}:{number}", "nested too deeply", data)
    except msgspec.DecodeError as error:
        cause, _, offset = str(error).removeprefix("JSON is malformed: ").partition(" (byte ")
        number += data.rstrip().count(b"\n", 0, int(offset.rstrip(")") or len(data)))
        return unreadable(f"{name}:{number}", f"not JSON in UTF-8: {cause.lower()}", data)
