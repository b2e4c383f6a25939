"""Reads a JSON, TOML or .env file. It changes one value in the text, and leaves the rest as it was written."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit
from tomlkit.exceptions import TOMLKitError

DOTENV = ".env"
_DOTENV_LINE = re.compile(r"""^[ \t]*(?:export[ \t]+)?(\w+)(?:[ \t]*=|: )[ \t]*["'`]?([^\s"'`#]*).*\n?""", re.MULTILINE)
Settings = dict[str, Any]
Place = tuple[str, ...]  # of a setting: the names of its tables, and then its own
Steps = Sequence[str | int]  # to a value: names in objects and tables, or an index in a JSON array

_BOM = "\ufeff"
_TOML_HEADING = re.compile(r"\A(?:(?:#.*\n)+\n|#:schema.*\n|)")  # the comments that must stay first, if any
_PUNCTUATION = re.compile(r"[\s,:]*")


class _Member(NamedTuple):
    name: str | int
    start: int
    value_start: int
    end: int


def read(file: Path) -> str | None:
    """None if there is no such file. Raises `ValueError`."""
    try:
        return file.read_bytes().decode()
    except FileNotFoundError:
        return None
    except UnicodeDecodeError:
        raise ValueError(f"{file} is not saved as UTF-8") from None
    except OSError as error:
        raise ValueError(f"{file} cannot be read: {error.strerror}") from None


def parsed(file: Path, text: str) -> Settings:
    """Raises `ValueError`."""
    text = text.removeprefix(_BOM)
    if file.name == DOTENV:
        return dict(_DOTENV_LINE.findall(text))
    try:  # Codex reads TOML 1.1, which tomllib does not
        settings = json.loads(text.strip() or "{}") if file.suffix == ".json" else tomlkit.parse(text).unwrap()
    except (ValueError, TOMLKitError, RecursionError) as error:
        raise ValueError(f"{file} cannot be parsed: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{file} does not hold an object")
    return settings


def settings_in(file: Path) -> Settings:
    """Raises `ValueError`."""
    return parsed(file, read(file) or "")


def value_at(settings: Any, place: Place) -> Any:
    for name in place:
        settings = settings.get(name) if isinstance(settings, dict) else None
    return settings


def valid_settings_in(file: Path) -> Settings:
    """Empty if the file is broken, which the agent reports itself."""
    try:
        return settings_in(file)
    except ValueError:
        return {}


def with_value(file: Path, text: str, steps: Steps, value: Any) -> str:
    """None removes the value. `text` must be valid. Raises `ValueError` if a step leads to a plain value."""
    bom = _BOM if text.startswith(_BOM) else ""
    newline = "\r\n" if text.count("\r\n") == text.count("\n") > 0 else "\n"
    text = text.removeprefix(bom).replace(newline, "\n")
    if file.suffix == ".json":
        text = text if text.strip() else "{}\n"
        text = _json_with(text, text.index("{"), steps, value)
    elif file.name == DOTENV:
        text = _dotenv_with(text, str(steps[0]), value)
    else:
        text = _toml_with(text, steps, value)
    return bom + text.replace("\n", newline)


def _dotenv_with(text: str, name: str, value: Any) -> str:
    if not (lines := [line for line in _DOTENV_LINE.finditer(text) if line[1] == name]):
        return f"{name}={value}\n{text}"
    start, end = lines[-1].span(0 if value is None else 2)  # the last one counts
    return text[:start] + (value or "") + text[end:]


def _toml_with(text: str, steps: Steps, value: Any) -> str:
    document = tomlkit.parse(text)
    if len(steps) == 1 and steps[0] not in document and any(isinstance(each, dict) for each in document.values()):
        # tomlkit would put it between the first table and the comment on that table.
        heading: str = _TOML_HEADING.findall(text)[0]
        return heading + tomlkit.dumps({str(steps[0]): value}) + text.removeprefix(heading)
    table: Any = document
    while len(steps) > 1 and steps[0] in table:
        table, steps = table[steps[0]], steps[1:]
    if value is None:
        del table[steps[0]]
    else:
        table[steps[0]] = _nested(steps[1:], value)
    return document.as_string()


def _json_with(text: str, start: int, steps: Steps, value: Any) -> str:
    """`start` is at the bracket that opens the object or array."""
    if text[start] != ("[" if isinstance(steps[0], int) else "{"):
        raise ValueError("a setting on the way has an unexpected type")
    members = list(_members(text, start))
    index = {member.name: index for index, member in enumerate(members)}.get(steps[0])
    if index is None:
        return _json_with_new(text, start, members, _nested(steps, value))
    found = members[index]
    if len(steps) > 1:
        return _json_with(text, found.value_start, steps[1:], value)
    if value is not None:
        return text[: found.value_start] + json.dumps(value, ensure_ascii=False) + text[found.end :]
    if index:
        return text[: members[index - 1].end] + text[found.end :]
    if len(members) > 1:
        return text[: found.start] + text[members[1].start :]
    return text[: start + 1] + text[found.end :].lstrip()


def _json_with_new(text: str, start: int, members: list[_Member], container: Any) -> str:
    """Adds the one member of `container` after the others, indented like the file."""
    indents = re.findall(r"\n([ \t]+)", text)
    line = text[text.rfind("\n", 0, start) + 1 : start + 1]
    margin = line.removesuffix(line.lstrip())
    indent = indents[0] if indents else 2
    written = json.dumps(container, indent=indent, ensure_ascii=False).replace("\n", f"\n{margin}")
    if members:
        return f"{text[: members[-1].end]},{written[1:-1].rstrip()}{text[members[-1].end :]}"
    return text[:start] + written[:-1] + text[start + 1 :].lstrip()


def _members(text: str, start: int) -> Iterator[_Member]:
    def after_punctuation(position: int) -> int:
        return found.end() if (found := _PUNCTUATION.match(text, position)) else position

    decode, index, end = json.JSONDecoder().raw_decode, 0, start + 1
    while text[begin := after_punctuation(end)] not in "}]":
        name, end = decode(text, begin) if text[start] == "{" else (index, begin)
        value_start = after_punctuation(end)
        _, end = decode(text, value_start)
        yield _Member(name, begin, value_start, end)
        index += 1


def _nested(steps: Steps, value: Any) -> Any:
    for step in reversed(steps):
        value = [value] if isinstance(step, int) else {step: value}
    return value
