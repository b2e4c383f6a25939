"""Edits to the user's files, and the record by which they are undone.

An edit is recorded before it is made, and each file is replaced in one step, so an interruption loses nothing.
"""

import os
import stat
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from loopstop.cli.setup.documents import Place, Steps, parsed, read, value_at, with_value
from loopstop.defaults import data_folder


class Change(Struct, frozen=True):
    place: Place
    value: Any
    appends: bool = False  # the value joins the list at that place


class Edit(Struct, frozen=True):
    path: str
    found: str | None  # the text that it replaces; None if there is no file
    original: str | None  # the text that undoing brings back
    edited: str
    changes: tuple[Change, ...]

    @property
    def file(self) -> Path:
        return Path(self.path)

    def undone(self, text: str | None) -> str | None:
        """`text` without this edit. Whatever the user has changed since then stays. Raises `ValueError`."""
        if text is None:
            return None
        if text in (self.edited, self.original):
            return self.original
        for change in reversed(self.changes):
            text = self._without(change, text)
        return text

    def _without(self, change: Change, text: str) -> str:
        file, place = self.file, change.place
        original, now = parsed(file, self.original or ""), value_at(parsed(file, text), place)
        if change.appends and isinstance(now, list) and change.value in now:
            text = with_value(file, text, (*place, now.index(change.value)), None)
        elif now == change.value:
            text = with_value(file, text, place, value_at(original, place))
        for length in range(len(place), 0, -1):  # the tables that were made for it, if they are empty now
            if value_at(parsed(file, text), place[:length]) in ({}, []) and value_at(original, place[:length]) is None:
                text = with_value(file, text, place[:length], None)
        return text


class SetupRecord(Struct):
    """All that setup has done. Edits are oldest first."""

    manager: str
    port: int = 0
    config_edits: list[Edit] = []
    agent_edits: list[Edit] = []
    new_folders: list[str] = []
    base_urls: dict[str, str] = {}  # by an agent's file: its former base URL, which a later shell may not export

    def save(self) -> None:
        write(record_file(), msgspec.json.encode(self).decode())

    def has_written(self, place: Place, value: object) -> bool:
        return any(Change(place, value) in edit.changes for edit in self.agent_edits)


def setup_folder() -> Path:
    return data_folder().absolute() / "setup"


def record_file() -> Path:
    return setup_folder() / "record.json"


def read_record() -> SetupRecord | None:
    text = read(record_file())
    try:
        return None if text is None else msgspec.json.decode(text, type=SetupRecord)
    except msgspec.DecodeError as error:
        raise ValueError(f"{record_file()}, the record of what setup changed, is damaged: {error}") from None


def edit_of(file: Path, found: str | None, original: str | None, changes: Iterable[Change], heading: str = "") -> Edit:
    """`heading` begins a new file. Raises `ValueError`."""
    if not _is_writable(file):
        raise ValueError(f"{file} is read-only")
    text, changes = heading if original is None else original, tuple(changes)
    for change in changes:
        steps: Steps = change.place
        if change.appends:
            members = value_at(parsed(file, text), change.place)
            steps = (*steps, len(members) if isinstance(members, list) else 0)
        try:
            text = with_value(file, text, steps, change.value)
        except ValueError as error:
            raise ValueError(f"{'.'.join(change.place)} cannot be set in {file}: {error}") from None
    parsed(file, text)  # never write what cannot be read
    return Edit(str(file), found, original, text, changes)


def without_edits(file: Path, edits: list[Edit]) -> str | None:
    """The file's text as undoing would leave it. Raises `ValueError`."""
    text = read(file)
    for edit in reversed(edits):
        if edit.file == file:
            text = edit.undone(text)
    return text


def _is_writable(file: Path) -> bool:
    """A file that its owner made read-only counts as such even for root."""
    target = file.resolve()
    folder = next(folder for folder in target.parents if folder.exists())
    return os.access(folder, os.W_OK) and (not target.exists() or bool(target.stat().st_mode & stat.S_IWUSR))


def write(file: Path, text: str | None, mode: int = 0o600) -> None:
    """None deletes the file. A symbolic link stays one, and an existing file keeps its mode and owner."""
    target = file.resolve()
    if text is None:
        target.unlink(missing_ok=True)
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft = Path(folder, target.name)
        with draft.open("wb") as stream:
            stream.write(text.encode())
            stream.flush()
            os.fsync(stream.fileno())
        with suppress(FileNotFoundError, PermissionError):
            status = target.stat()
            mode = stat.S_IMODE(status.st_mode)
            os.chown(draft, status.st_uid, status.st_gid)
        draft.chmod(mode)
        draft.replace(target)
