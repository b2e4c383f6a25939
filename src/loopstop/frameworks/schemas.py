"""Puts a partial answer into the JSON object that a client expects, without inventing a value."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
from msgspec import UNSET, Struct, field

from loopstop.dialects.codec import object_of

# A field holds prose if the last word of its name is one of these. Earlier words are preferred.
PROSE = (
    *("answer", "summary", "message", "response", "result", "output", "text", "reply", "report", "content"),
    *("conclusion", "explanation", "reason", "reasoning", "notes", "note", "details", "comment", "description"),
)
# A field with such a name says whether the task was done...
OUTCOME = re.compile(
    r"(task |is |was )?(success|successful|succeeded|complete|completed|solved|verified|status|outcome)( status)?"
)
# ...and these are the ways to say that it was not, the closest first.
UNFINISHED = ("partial", "incomplete", "stopped", "aborted", "false", "no", "failure", "failed", "error")

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")


class Schema(Struct, frozen=True, rename="camel"):
    """The part of JSON Schema that decides where text may go."""

    type: str | tuple[str, ...] = ()
    properties: "dict[str, Schema | bool]" = {}
    required: tuple[str, ...] = ()
    items: "Schema | bool | tuple[Any, ...]" = True
    any_of: "tuple[Schema, ...]" = ()
    one_of: "tuple[Schema, ...]" = ()
    all_of: tuple[Any, ...] = ()
    enum: tuple[Any, ...] = ()
    const: Any = UNSET
    pattern: str = ""
    format: str = ""
    min_length: int = 0
    max_length: int | None = None
    ref: str = field(default="", name="$ref")
    defs: "dict[str, Schema]" = field(default={}, name="$defs")
    definitions: "dict[str, Schema]" = {}

    def allows(self, kind: str) -> bool:
        return kind in ((self.type,) if isinstance(self.type, str) else self.type)

    @property
    def is_free_text(self) -> bool:
        if self.enum or self.const is not UNSET or self.pattern or self.format or self.all_of or self.ref:
            return False
        return self.allows("string") or not self.type


class ObjectSchema:
    """The fields of one object, each with the alternatives that its schema allows."""

    def __init__(self, schema: Mapping[str, Any] | Schema, part: Schema | None = None) -> None:
        """`part` is an object inside `schema`, whose fields are meant."""
        try:
            self._root = schema if isinstance(schema, Schema) else msgspec.convert(schema, Schema)
        except msgspec.ValidationError:
            self._root = Schema()  # no fields, so no place for text
        top = self._resolve(part or self._root)
        self.required = top.required
        self._fields = {name: self._alternatives(each) for name, each in top.properties.items()}

    def only_reports(self, *, skip_nullable: bool = False) -> bool:
        """Whether all that it requires is prose or an outcome, as opposed to something to act on.

        `skip_nullable` is for a strict schema, which lists its optional fields as required, and lets them be null.
        """
        needed = (name for name in self.required if not (skip_nullable and self._may_be_null(name)))
        return all(map(_is_report, needed))

    def takes_only_a_report(self) -> bool:
        """Whether it requires prose, and has no field, not even an optional one, that names something to act on."""
        has_prose = any(_prose_rank(name) is not None for name in self.required)
        return has_prose and all(map(_is_report, self._fields))

    def text_field(self) -> str | None:
        """The field where a reader would look for the answer."""
        free = [name for name, options in self._fields.items() if any(each.is_free_text for each in options)]
        prose = [name for name in free if _prose_rank(name) is not None]
        if prose:
            return min(prose, key=lambda name: (name not in self.required, _prose_rank(name)))
        return free[0] if len(free) == 1 and set(self.required) <= set(free) else None

    def fill(self, text: str, given: Mapping[str, Any], *, keep: int, stopped: bool) -> dict[str, Any] | None:
        """The model's own values in `given`, with `text` in the text field; None if that is not enough.

        A length limit may shorten the text down to `keep` characters.
        """
        name = self.text_field()
        if name is None:
            return None
        limits = next(each for each in self._fields[name] if each.is_free_text)
        text = text[: limits.max_length]
        if len(text) < max(keep, limits.min_length):
            return None
        values = {other: given[other] for other in self._fields if other in given}
        if stopped:
            values |= self._unfinished_values()
        return self.completed(values | {name: text})

    def actions(self) -> Iterator[tuple[str, str, "ObjectSchema"]]:
        """Where a field lists actions, each an object with its name as the key: that field, a name and its fields."""
        for listing, options in self._fields.items():
            entries = (option.items for option in options if isinstance(option.items, Schema))
            for choice in (choice for entry in entries for choice in self._alternatives(entry)):
                for name, action in choice.properties.items():
                    if set(choice.required) <= {name}:
                        parts = (each for each in self._alternatives(action) if each.properties)
                        yield from ((listing, name, ObjectSchema(self._root, part)) for part in parts)

    def completed(self, values: dict[str, Any]) -> dict[str, Any] | None:
        """With null for each required field that is missing; None if one of them cannot be null."""
        for missing in (other for other in self.required if other not in values):
            if not self._may_be_null(missing):
                return None
            values[missing] = None
        return values

    def _may_be_null(self, name: str) -> bool:
        return any(each.allows("null") for each in self._fields.get(name, ()))

    def _unfinished_values(self) -> dict[str, Any]:
        """For each field that reports the outcome, the value that says "not done"."""
        values: dict[str, Any] = {}
        for name in filter(_is_outcome, self._fields):
            options = self._fields[name]
            offered = {str(value).lower(): value for each in options for value in each.enum}
            if word := next((word for word in UNFINISHED if word in offered), None):
                values[name] = offered[word]
            elif any(each.allows("boolean") for each in options):
                values[name] = False
        return values

    def _alternatives(self, schema: Schema | bool) -> tuple[Schema, ...]:
        if isinstance(schema, bool):
            return (Schema(),) if schema else ()
        schema = self._resolve(schema)
        options = map(self._resolve, schema.any_of or schema.one_of or (schema,))
        return tuple(each for each in options if not (each.any_of or each.one_of))

    def _resolve(self, schema: Schema) -> Schema:
        if not schema.ref:
            return schema
        return (self._root.defs or self._root.definitions).get(schema.ref.rpartition("/")[2], schema)


def json_object(text: str) -> dict[str, Any]:
    """The object that a model wrote; empty if it wrote anything else."""
    return object_of(text.encode(errors="replace"))


def words_of(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def _prose_rank(name: str) -> int | None:
    words = words_of(name)
    return PROSE.index(words[-1]) if words and words[-1] in PROSE else None


def _is_report(name: str) -> bool:
    return _prose_rank(name) is not None or _is_outcome(name)


def _is_outcome(name: str) -> bool:
    return OUTCOME.fullmatch(" ".join(words_of(name))) is not None
