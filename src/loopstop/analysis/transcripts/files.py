"""Finds the files in folders, and reads a file's lines, compressed or not."""

import gzip
import io
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msgspec import Struct

from loopstop.analysis.transcripts.base import UnreadablePart
from loopstop.dialects.zstd import ZstdError, ZstdFile

MAX_LINE_LENGTH = 256 * 2**20  # bytes, after decompression; a file that is one JSON value counts as a line
BUFFER = 2**18  # bytes
READ_ERRORS = (OSError, EOFError, zlib.error, ZstdError)
SESSION_ID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)

_JSON_NAME = re.compile(r"\.(json|jsonl|ndjson)(?:\.(?:gz|zst))?\Z", re.IGNORECASE)
_GZIP_MAGIC, _ZSTD_MAGIC = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
_WIDE_TEXT = re.compile(rb"\xff\xfe|(\0\0)?\xfe\xff|\0{1,3}[\[{\s]|[\[{ ]\0")  # how JSON starts in UTF-16 or UTF-32


class File(Struct, frozen=True):
    path: Path
    size: int
    is_named: bool  # as opposed to found in a folder


def files_in(paths: Iterable[Path]) -> Iterator[File | UnreadablePart]:
    """The files that are named, and those in the folders that may hold JSON. Each comes once."""
    seen = set()
    for path in paths:
        errors: list[OSError] = []
        is_folder, found = path.is_dir(), []
        for each in _walk(path, errors.append) if is_folder else [path]:
            try:
                status = each.stat()
            except OSError as error:
                errors.append(error)
                continue
            if (status.st_dev, status.st_ino) not in seen:
                seen.add((status.st_dev, status.st_ino))
                found.append((_rank(each, status.st_mtime), File(each, status.st_size, not is_folder)))
        yield from (problem_of(Path(error.filename), error) for error in errors)
        yield from (file for _, file in sorted(found, key=lambda pair: pair[0]))


def _walk(folder: Path, on_error: Callable[[OSError], None]) -> Iterator[Path]:
    for parent, _, names in os.walk(folder, onerror=on_error):
        # Opening a pipe would wait for ever.
        yield from filter(os.path.isfile, (Path(parent, name) for name in filter(_JSON_NAME.search, names)))


def _rank(path: Path, modified: float) -> tuple[int, float, str]:
    """Steps that two files share belong to the first, so originals come before what may repeat them."""
    if SESSION_ID.match(path.name):
        return 0, modified, str(path)
    if path.name.startswith("rollout-"):  # and its time
        return 1, 0, path.name
    return 2 + (".json" in map(str.lower, path.suffixes)), 0, str(path)


@contextmanager
def lines_in(path: Path, advance: Callable[[int], None]) -> Iterator[Iterator[bytes]]:
    """Opening and reading raise `READ_ERRORS`. `advance` is called with the number of bytes just read."""
    with path.open("rb", buffering=0) as file:
        stream: io.BufferedIOBase = (buffered := io.BufferedReader(_Counted(file, advance), BUFFER))
        if (start := buffered.peek(len(_ZSTD_MAGIC))).startswith(_GZIP_MAGIC):
            stream = gzip.GzipFile(fileobj=buffered)
        elif start.startswith(_ZSTD_MAGIC):
            stream = ZstdFile(buffered)
        yield _lines(stream)


def problem_of(path: Path, error: Exception) -> UnreadablePart:
    """Nothing shows that a file which cannot be read is of another kind, so this is reported in a folder too."""
    return UnreadablePart(str(path), getattr(error, "strerror", None) or str(error), is_certain=True)


def _lines(stream: io.BufferedIOBase) -> Iterator[bytes]:
    line = stream.readline(MAX_LINE_LENGTH + 1)
    if _WIDE_TEXT.match(line):
        raise OSError("this is UTF-16 or UTF-32; save it as UTF-8")
    while line:
        if len(line) > MAX_LINE_LENGTH:
            raise OSError(f"a line is longer than {MAX_LINE_LENGTH >> 20} MB")
        yield line
        line = stream.readline(MAX_LINE_LENGTH + 1)


class _Counted(io.RawIOBase):
    def __init__(self, file: io.FileIO, advance: Callable[[int], None]) -> None:
        self._file, self._advance = file, advance

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._advance(size := self._file.readinto(buffer) or 0)
        return size
