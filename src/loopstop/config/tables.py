"""Checks nested tables against a description of them, and says where a mistake is."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from msgspec import Struct

from loopstop.config.values import Reader, suggestion

Table: TypeAlias = dict[str, Any]
SettingPath: TypeAlias = tuple[str, ...]
Shape: TypeAlias = "Mapping[str, Shape] | Named | Reader[object]"


class Named(Struct, frozen=True):
    """A table of entries whose names the user chooses."""

    entry: Mapping[str, Shape]


class Liftable(dict[str, Shape]):
    """A table of limits. "none" in its place lifts them all."""


class SettingError(Exception):
    def __init__(self, place: SettingPath, problem: str) -> None:
        super().__init__(f"{dotted(place)}: {problem}")
        self.place = place
        self.problem = problem


def dotted(place: SettingPath) -> str:
    """The path of a setting as TOML spells it, such as `keys.ci.policy`."""
    return ".".join(name if re.fullmatch(r"[\w-]+", name, re.ASCII) else quoted(name) for name in place)


def quoted(text: str) -> str:
    """A TOML string that is safe to print. TOML has no surrogate pairs, which JSON writes for what is not ASCII."""
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in json.dumps(text, ensure_ascii=False))


def checked(top: Mapping[str, Shape], settings: Mapping[str, object]) -> Table:
    """`settings` with each one under its proper name, and read by its reader."""
    table: Table = _checked(top, top, settings, ())
    return table


def _checked(
    top: Mapping[str, Shape], shape: Shape, value: object, place: SettingPath, *, is_entry: bool = False
) -> Any:
    if callable(shape):
        try:
            return shape(value)
        except ValueError as error:
            raise SettingError(place, str(error)) from None
    if isinstance(shape, Liftable) and isinstance(value, str) and value.strip().lower() == "none":
        value = dict.fromkeys(shape, value)
    if not isinstance(value, Mapping):
        example = f"{dotted(place)}.NAME" if isinstance(shape, Named) else dotted(place)
        raise SettingError(place, f"expected a table; write [{example}] with its settings below")
    if isinstance(shape, Named):
        if "" in value:
            raise SettingError((*place, ""), "a name cannot be empty")
        return {name: _checked(top, shape.entry, entry, (*place, name), is_entry=True) for name, entry in value.items()}
    table: Table = {}
    for written, setting in value.items():
        name = written.lower().replace("-", "_")
        if name not in shape:
            advice = _advice(top, shape, name, setting if is_entry else None, place)
            raise SettingError((*place, written), f"unknown setting; {advice}")
        if name in table:
            raise SettingError((*place, written), "is set twice, in different spellings; remove one")
        table[name] = _checked(top, shape[name], setting, (*place, name))
    return table


def merged(below: Table, above: Table) -> Table:
    return below | {
        name: merged(below[name], value) if isinstance(value, dict) and name in below else value
        for name, value in above.items()
    }


def specificity(pattern: str) -> tuple[bool, int]:
    """Sorts a plain name above any pattern, and a pattern with more fixed letters above one with fewer."""
    fixed = re.sub(r"[*?]|\[.*?\]", "", pattern)
    return fixed == pattern, len(fixed)


def _advice(
    top: Mapping[str, Shape], shape: Mapping[str, Shape], name: str, setting: object, place: SettingPath
) -> str:
    """`setting` is given only in an entry whose name the user chose."""
    if further_in := next(_places_of(name, shape), None):
        return f"did you mean {dotted(place + further_in)}?"
    if callable(top.get(name)):
        return f"did you mean {name}, above the first [table]?"
    if isinstance(setting, Mapping) and setting.keys() & shape.keys():
        return f"a name with a dot needs quotes: [{dotted((*place[:-1], f'{place[-1]}.{name}'))}]"
    return suggestion(name, shape)


def _places_of(name: str, shape: Mapping[str, Shape]) -> Iterator[SettingPath]:
    for outer, inner in shape.items():
        if outer == name:
            yield (name,)
        elif isinstance(inner, Mapping):
            yield from ((outer, *place) for place in _places_of(name, inner))
