"""Reads saved conversations, with one module for each format: `plain`, `claude_code`, `codex` and `atif`.

`files` finds the files and opens them, and `values` cuts one into JSON values. `lineage` puts an agent's lines
together as answers. The format is told from the content. Nothing here raises for what is in a file.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path

from msgspec import Struct

from loopstop.analysis.recording import Pricing
from loopstop.analysis.transcripts import atif, claude_code, codex, plain
from loopstop.analysis.transcripts.base import Origin, Transcript, UnreadablePart
from loopstop.analysis.transcripts.files import READ_ERRORS, lines_in, problem_of
from loopstop.analysis.transcripts.values import SessionLines, Value, values_in
from loopstop.dialects.base import TooDeepError
from loopstop.dialects.codec import Json, fields_of

__all__ = ["Origin", "SessionFile", "Transcript", "UnreadablePart", "Value", "parts_of", "transcripts_in"]

# A session's file must show its format within this many lines, and this many bytes.
HEAD_LINES = 1_000
HEAD_SIZE = 16 * 2**20

SessionReader = Callable[[SessionLines, Pricing], Iterator[Transcript]]


class SessionFile(Struct, frozen=True):
    """An open file that a coding agent wrote. It makes sense only as a whole."""

    reader: SessionReader
    lines: SessionLines


Part = SessionFile | Value | UnreadablePart


def parts_of(path: Path, advance: Callable[[int], None]) -> Iterator[Part]:
    """The parts of a file that can be read apart from each other. `advance` is told of the bytes just read."""
    try:
        with lines_in(path, advance) as lines:
            head: list[bytes] = []
            if reader := _session_reader(lines, head):
                yield SessionFile(reader, SessionLines(chain(head, lines), path))
            else:
                yield from plain.conversations_in(values_in(chain(head, lines), str(path)), str(path))
    except READ_ERRORS as error:
        yield problem_of(path, error)


def transcripts_in(part: Part, pricing: Pricing) -> Iterator[Transcript | UnreadablePart]:
    """Go through each one's turns before taking the next."""
    if isinstance(part, UnreadablePart):
        yield part
    elif isinstance(part, SessionFile):
        yield from part.reader(part.lines, pricing)
        yield from part.lines.problems()
    elif atif.is_trajectory(fields := fields_of(part.json)):
        yield from atif.read(part, pricing)
    else:
        yield plain.read(part, fields)


def _session_reader(lines: Iterable[bytes], head: list[bytes]) -> SessionReader | None:
    """Read into `head` until a line shows the format. Lines of unknown kinds may come first."""
    size = 0
    for line in lines:
        head.append(line)
        fields = _fields(line)
        if claude_code.is_line(fields):
            return claude_code.read
        if codex.is_line(fields):
            return codex.read
        size += len(line)
        if plain.is_line(fields) or atif.is_trajectory(fields) or len(head) == HEAD_LINES or size > HEAD_SIZE:
            break
    return None


def _fields(line: bytes) -> Json:
    """The fields of a line that is a JSON object. An indented line is part of a larger value, and has none."""
    try:
        return {} if line.startswith((b"  ", b"\t")) else fields_of(line)
    except TooDeepError:
        return {}
