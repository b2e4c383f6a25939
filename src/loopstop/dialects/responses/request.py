"""A Responses request, and the amendments to it."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Any

from msgspec import Raw, Struct
from msgspec.json import Decoder

from loopstop.dialects.amending import AmendableRequest
from loopstop.dialects.base import Amendments, Detour, Dialect, Envelope, Tool, UnreadableError, schema_of, tool_of
from loopstop.dialects.codec import ABSENT, Json, count, encode, mapping, mappings, object_of, read, string
from loopstop.dialects.ids import ID_INFIX, TRACE, is_made_up
from loopstop.dialects.reader import Reader, Rendered
from loopstop.dialects.responses.history import (
    FORGOTTEN,
    MORE_TOOLS,
    TRIGGER,
    Head,
    as_text,
    detour_of,
    for_other_calls,
    grouped,
    scrubbed,
    with_notices,
    without_reasoning,
)
from loopstop.dialects.responses.items import BUILT_IN_TOOLS, compaction_in, message_of, runs_on_server, user_item
from loopstop.dialects.responses.reader import ResponsesReader
from loopstop.dialects.responses.writer import ResponsesWriter
from loopstop.dialects.stored import Route, id_of, route_of
from loopstop.guard.history.steps import Answer, Message, Role
from loopstop.guard.spending.spend import Usage

_MIN_OUTPUT = 16  # tokens; the API refuses a lower limit


class _ResponsesEnvelope(Envelope):
    input: list[Raw] | str | None = None
    instructions: Raw = ABSENT
    max_output_tokens: Any = None
    previous_response_id: Any = None
    conversation: Any = None
    store: Any = None
    background: Any = None
    text: Raw = ABSENT


class _Heads(Struct):
    input: list[Head]


_ENVELOPE, _HEADS = Decoder(_ResponsesEnvelope), Decoder(_Heads)
_IDS = attrgetter("id", "call_id")


class ResponsesRequest(AmendableRequest):
    _not_aside: tuple[str, ...] = ("stream", "stream_options", "background", "conversation", "text")

    def __init__(self, dialect: Dialect, path: str, body: bytes) -> None:
        envelope = self._envelope = self._open(dialect, body, _ENVELOPE)
        self._tool_items: list[int] = []  # where the input declares tools
        self._has_made_up_ids = False
        if isinstance(envelope.input, list):
            if (heads := read(_HEADS, self._readable)) is None:
                raise UnreadableError("`input` has an entry that is not an item")
            items = envelope.input
            self._roles, starts = grouped(heads.input, items)
            self._tool_items = [at for at, head in enumerate(heads.input) if head.type == MORE_TOOLS]
            self._has_made_up_ids = ID_INFIX in b"".join(chain.from_iterable(map(_IDS, heads.input)))
            self.asks_for_summary = bool(heads.input) and heads.input[-1].type == TRIGGER
        else:
            items = [] if envelope.input is None else [Raw(encode(user_item(envelope.input)))]
            self._roles, starts = grouped([Head(role="user")] * len(items), items)
        self._set_history(range(len(self._roles)), partial(_message_at, self._roles, starts, items))
        self._history, self._starts, self._preamble = items, starts, envelope.instructions
        self.holds_tools = bool(self._tool_items)
        self.has_tools |= self.holds_tools
        self.max_output = count(envelope.max_output_tokens)
        self._conversation = id_of(envelope.conversation)
        self._previous_response = string(envelope.previous_response_id)
        self.previous = self._previous_response or self._conversation
        self.stored = bool(self._conversation)
        self.background = envelope.background is True

    def response_schema(self) -> Mapping[str, Any] | None:
        return schema_of(mapping(object_of(self._envelope.text).get("format")))

    def reader(self, amendments: Amendments, streamed: bool) -> Reader:
        return ResponsesReader(self._writer(), streamed)

    def synthesize(self, answer: Answer, usage: Usage, replaced: Reader | None = None) -> Rendered:
        return self._writer().whole(answer, usage)

    def error_event(self, status: int, code: str, message: str, sequence: int = 0) -> bytes:
        # The API's event has its fields at the top, but the SDKs raise only on a nested `error`.
        nested = self.dialect.error(status, code, message)
        return self.dialect.framing.frame(nested["error"] | nested | {"type": "error", "sequence_number": sequence})

    def detour(self, earlier: bytes, answer: Answer) -> Detour | None:
        if self._written is not None:
            return self._written.detour(earlier, answer)
        if self._envelope.store is False and not self.previous:
            return None
        route = self._route(earlier)
        items = [item for message in self._sendable(Amendments(scrub=True)) for item in message]
        return detour_of(route.previous, [*route.missed, *items], answer)

    def compaction_in(self, answer: bytes) -> str:
        return compaction_in(list(mappings(object_of(answer).get("output"))))

    def _entries(self) -> Sequence[bytes | Raw]:
        # An input that is a string comes back as a message, in the client's own spelling.
        if self._roles and self._roles[0] is Role.USER:
            return [encode(self.message(0).text), *self._history[1:]]
        return self._history

    def _declarations(self) -> Iterable[Json]:
        added = (object_of(self._history[at]).get("tools") for at in self._tool_items)
        return chain(super()._declarations(), *map(mappings, added))

    def _place_for(self, index: int) -> int | None:
        return super()._place_for(min(index, len(self) - self.asks_for_summary))  # the trigger must stay last

    def _tools_in(self, declaration: Json) -> Iterable[Tool]:
        kind = string(declaration.get("type")).replace("computer_use_preview", "computer")
        if kind == "namespace":
            return [tool_of(member, "parameters") for member in mappings(declaration.get("tools"))]
        if kind in BUILT_IN_TOOLS:
            return [] if runs_on_server(declaration) else [Tool(kind)]
        return [tool_of(declaration, "parameters")] if kind in ("function", "custom") else []

    def _declaration(self, tool: Tool) -> Json:
        described = {"name": tool.name, "description": tool.description, "parameters": tool.schema}
        return {"type": "function", **described, "strict": False}

    def _writer(self) -> ResponsesWriter:
        return ResponsesWriter(self.dialect.framing, self.model, self.stream, self._conversation)

    def _route(self, detour: bytes) -> Route:
        """Where the provider is to continue from. Only a request that refers back needs its detour."""
        if self.previous and (route := route_of(detour)):
            return route
        return FORGOTTEN if is_made_up(self._previous_response) else Route(self._previous_response)

    def _sendable(self, amendments: Amendments) -> list[Sequence[Raw]]:
        """The items of each message, without what the provider does not know."""
        messages = []
        for index, role in enumerate(self._roles):
            items = self._history[self._starts[index] : self._starts[index + 1]]
            plain = []
            if role is Role.TOOL and amendments.aside and self.stored:
                plain = [as_text(object_of(items[0]))]  # a copy cannot join the conversation that has the call
            elif TRACE in b"".join(items):
                plain = scrubbed(role, [object_of(raw) for raw in items], amendments.scrub)
            if index in amendments.foreign and not plain:
                plain = without_reasoning([object_of(raw) for raw in items])
            messages.append([Raw(encode(item)) for item in plain] or items)
        return messages

    def _changes(self, amendments: Amendments, provider: str) -> Json:
        limit = self._lowered(amendments.max_output, _MIN_OUTPUT)
        return self._input_changes(amendments) | ({"max_output_tokens": limit} if limit else {})

    def _aside_changes(self) -> Json:
        return super()._aside_changes() | {"store": False}

    def _input_changes(self, amendments: Amendments) -> Json:
        route = self._route(amendments.detour)
        changes: Json = {}
        if route.previous != self._previous_response:
            changes["previous_response_id"] = route.previous or None
        # An unknown id is an error here, so ids are looked for even if no earlier stop is remembered.
        is_amended = amendments.notices or amendments.scrub or amendments.aside or amendments.foreign
        if not (route.missed or is_amended or self._has_made_up_ids):
            return changes
        items = [*route.missed, *with_notices(*self._arranged(self._sendable(amendments), amendments))]
        if amendments.rewind and not (changes or route.missed or is_made_up(amendments.rewind[0])):
            previous, call_ids = amendments.rewind
            return {"previous_response_id": previous, "input": [for_other_calls(item, call_ids) for item in items]}
        return changes if items == self._history else changes | {"input": items}


def _message_at(roles: Sequence[Role], starts: Sequence[int], items: Sequence[Raw], index: int) -> Message:
    return message_of(roles[index], [object_of(raw) for raw in items[starts[index] : starts[index + 1]]])
