"""What the three kinds of request share: a JSON object around a history that is left as bytes."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar

from msgspec import Raw, Struct
from msgspec.json import Decoder
from xxhash import xxh3_64_intdigest

from loopstop.dialects import codec
from loopstop.dialects.base import Amendments, Choice, Dialect, Request, TooDeepError, Tool, UnreadableError
from loopstop.dialects.codec import ABSENT, MALFORMED, Json, elements_of, mapping, mappings, object_of, string
from loopstop.dialects.content import Inserted, inline_excess
from loopstop.dialects.switching import untuned
from loopstop.dialects.usage import service_in
from loopstop.guard.history.steps import Message, Role

_CACHE_CONTROL = re.compile(rb'"cache_control":(?:null|(?:"(?:type|ttl|scope)":"\w*")*)')
_ANYTHING = Decoder(Raw)


class Envelope(Struct, kw_only=True):
    """The fields of every request. They take any value, so that an odd one does not slip past the guard."""

    model: Any = None
    stream: Any = None
    tools: Raw = ABSENT
    tool_choice: Any = None
    service_tier: Any = None
    speed: Any = None
    inference_geo: Any = None
    prompt_cache_options: Any = None
    safety_identifier: Any = None
    user: Any = None
    metadata: Raw = ABSENT


E = TypeVar("E", bound=Envelope)


class JsonRequest(Request):
    _history: Sequence[Raw]  # the entries as written

    def _open(self, dialect: Dialect, body: bytes, decoder: Decoder[E]) -> E:
        """Decode the envelope, and take from it what all dialects have."""
        self.dialect = dialect
        self.body = self._readable = body
        self._messages: dict[int, Message] = {}
        try:
            try:
                envelope = decoder.decode(body)
            except MALFORMED:
                self._readable = codec.mend(body)
                _ANYTHING.decode(self._readable)  # whatever its shape, absurd nesting is refused
                envelope = decoder.decode(self._readable)
        except RecursionError:
            raise TooDeepError from None
        except MALFORMED as error:
            raise UnreadableError(str(error)) from None
        self.model = string(envelope.model)
        self.stream = envelope.stream is True
        self.service = service_in(partial(getattr, envelope))
        self.user = string(envelope.safety_identifier) or string(envelope.user) or _user_in(envelope.metadata)
        self._tools = envelope.tools
        self.has_tools = is_filled(envelope.tools)
        self.choice = choice_of(envelope.tool_choice)
        return envelope

    def __len__(self) -> int:
        return len(self._history)

    def message(self, index: int) -> Message:
        if (message := self._messages.get(index)) is None:
            try:
                message = self._decode(index)
            except RecursionError:
                message = Message(Role.SYSTEM)
            self._messages[index] = message
        return message

    def prefix(self, count: int) -> int:
        return self._digest(count)

    def text_size(self) -> int:
        return len(self.body) - inline_excess(self.body)

    def tools(self) -> Sequence[Tool]:
        return self._declared

    @abstractmethod
    def _decode(self, index: int) -> Message: ...

    @abstractmethod
    def _tools_in(self, declaration: Json) -> Iterable[Tool]:
        """The tools in one entry of `tools` that the client runs."""

    @abstractmethod
    def _declaration(self, tool: Tool) -> Json: ...

    def _preamble(self) -> bytes | Raw:
        """What the model reads before the history."""
        return b""

    def _entries(self) -> Sequence[bytes | Raw]:
        return self._history

    @cached_property
    def _declared(self) -> Sequence[Tool]:
        return [tool for declaration in self._declarations() for tool in self._tools_in(declaration)]

    def _declarations(self) -> Iterable[Json]:
        return mappings(codec.value_of(self._tools))

    @cached_property
    def _comparable(self) -> Sequence[bytes | Raw]:
        """The preamble and the entries, in a form that stays the same when the client moves its `cache_control`."""
        written = [self._preamble(), *self._entries()]
        if b'"cache_control"' not in b"\0".join(written[-2:]):
            return written
        # A text with `cache_control` is a list of one part, and may turn into a string once that has moved on.
        bare = _CACHE_CONTROL.sub(b"", b"\0".join(written).translate(None, b"{}[], \t\r\n"))
        return bare.replace(b'"type":"text"', b"").replace(b'"text":', b"").split(b"\0")

    def _digest(self, entries: int) -> int:
        return xxh3_64_intdigest(b"\0".join(self._comparable[: entries + 1])) - 2**63

    def _leading_instructions(self) -> list[str]:
        texts = []
        for index in range(len(self)):
            if self.message(index).role is not Role.SYSTEM:
                break
            texts.append(self.message(index).text)
        return texts

    def _by_message(self, amendments: Amendments) -> dict[int, Inserted]:
        """The notices by the message that they precede."""
        by_index: dict[int, Inserted] = {}
        for index, text in amendments.notices:
            if (place := self._place_for(index)) is not None:
                inserted = by_index.setdefault(place, Inserted([], index in amendments.joined))
                inserted.texts.append(codec.encodable(text))
        return by_index

    def _place_for(self, index: int) -> int | None:
        """No notice goes after a prefill, or between a call and its result. None means that there is no place yet."""
        index = min(index, len(self))
        while index and (before := self.message(index - 1)).role is Role.ASSISTANT and not before.is_summary:
            index -= 1
        while index < len(self) and self.message(index).role is Role.TOOL:
            index += 1
        return index

    def _amended_tools(self, amendments: Amendments) -> list[Raw | Json] | None:
        """The new list of tools, if there is one."""
        if only := amendments.only_tool:
            for declaration in elements_of(self._tools):
                if any(tool.name == only.name for tool in self._tools_in(object_of(declaration))):
                    return [declaration]
            return [self._declaration(only)]
        if (added := amendments.add_tool) and all(tool.name != added.name for tool in self.tools()):
            return [*elements_of(self._tools), self._declaration(added)]
        return None

    def _lowered(self, limit: int | None, least: int = 1) -> int | None:
        """The output limit to set, if it is below the client's own."""
        if limit is None:
            return None
        limit = max(limit, least)
        return limit if self.max_output is None or limit < self.max_output else None

    def _model_changes(self, amendments: Amendments) -> Json:
        changes = untuned(codec.fields_of(self._readable)) if amendments.untuned else {}
        return changes | {"model": amendments.model} if amendments.model else changes

    def _rewritten(self, changes: Json) -> bytes:
        """The body with these fields set, or removed for None. All other values keep their bytes."""
        if not changes:
            return self.body
        fields = codec.fields_of(self._readable) | changes
        body = codec.encode({name: value for name, value in fields.items() if value is not None})
        return body if self._readable is self.body else codec.restore_surrogates(body)


def _user_in(metadata: Raw) -> str:
    return "" if metadata is ABSENT else string(object_of(metadata).get("user_id"))


def is_filled(array: Raw) -> bool:
    """Whether this is a list with an object in it."""
    return bytes(memoryview(array)[:256]).translate(None, b" \t\r\n").startswith(b"[{")


def choice_of(choice: Any) -> Choice:
    if type(choice) is dict:
        # Under `allowed_tools` the mode decides: Chat nests it, Responses does not.
        choice = mapping(choice.get("allowed_tools") or choice).get("mode") or choice.get("type") or "required"
    if choice is None or choice == "auto":
        return Choice.AUTO
    return Choice.NONE if choice == "none" else Choice.REQUIRED


def tool_of(declaration: Json, schema_field: str) -> Tool:
    name, description = string(declaration.get("name")), string(declaration.get("description"))
    return Tool(name, description, mapping(declaration.get(schema_field)))


def schema_of(format_: Json) -> Json | None:
    """The schema in a response format. Chat nests it one level deeper than the others."""
    if format_.get("type") not in ("json_schema", "json_object"):
        return None
    return mapping(mapping(format_.get("json_schema") or format_).get("schema"))
