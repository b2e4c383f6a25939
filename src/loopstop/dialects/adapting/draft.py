"""A request on its way to another model, as the rows of the table change it."""

from collections.abc import Callable, Sequence
from typing import Any

from loopstop.dialects.codec import ABSENT, Json, elements_of, encode, mapping, object_of, value_of
from loopstop.guard.history.steps import Answer


class Draft:
    """A path such as "reasoning.effort" names a field, or a field inside one. What is not changed keeps its bytes."""

    def __init__(self, written: Json, changes: Json) -> None:
        """`written` has the client's fields, and `changes` the amendments to them. None removes a field."""
        self.changes = dict(changes)
        self.first_changed: int | None = None  # the first message whose prefix is no longer the client's
        self.demands: list[Callable[[Answer], bool]] = []  # the client's, which the provider no longer enforces
        self.stop: list[str] = []  # the same for its stop sequences
        self._written = written

    def get(self, path: str) -> Any:
        return self._value(self._written | self.changes, path)

    def as_written(self, path: str) -> Any:
        return self._value(self._written, path)

    def set(self, path: str, value: Any) -> None:
        if self.get(path) == value:
            return
        name, _, inner = path.partition(".")
        if inner:
            fields = mapping(self.get(name)) | {inner: value}
            value = {key: each for key, each in fields.items() if each is not None} or None
        self.changes[name] = value

    def edit(self, name: str, edited: Callable[[Json], Sequence[Json]]) -> int | None:
        """Replace each object in a list by what `edited` gives for it. Returns the index of the first that changed."""
        entries: list[Any] = []
        first = None
        for index, raw in enumerate(elements_of(encode((self._written | self.changes).get(name)))):
            entry = object_of(raw)
            if not entry or (new := edited(entry)) == [entry]:
                entries.append(raw)
                continue
            entries += new
            first = index if first is None else first
        if first is not None:
            self.changes[name] = entries
        return first

    def mark_changed(self, index: int | None) -> None:
        """Thinking from this message on is signed with a prefix that only one of the two models gets."""
        if index is not None and (self.first_changed is None or index < self.first_changed):
            self.first_changed = index

    @staticmethod
    def _value(fields: Json, path: str) -> Any:
        name, _, inner = path.partition(".")
        value = value_of(encode(fields.get(name, ABSENT)))
        return mapping(value).get(inner) if inner else value


Change = Callable[[Draft], None]
