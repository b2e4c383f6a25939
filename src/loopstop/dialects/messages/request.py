"""A Messages request, and the amendments to it."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from msgspec import Raw
from msgspec.json import Decoder

from loopstop.dialects.amending import AmendableRequest
from loopstop.dialects.base import Amendments, Detour, Dialect, Envelope, Tool, schema_of, tool_of
from loopstop.dialects.codec import ABSENT, Json, count, mapping, object_of, string, value_of, without
from loopstop.dialects.content import text_of
from loopstop.dialects.messages.history import (
    detour_of,
    is_programmatic,
    message_of,
    scrubbed,
    with_cache_mark,
    with_notices,
    without_reasoning,
)
from loopstop.dialects.messages.reader import MessagesReader
from loopstop.dialects.messages.safeguards import Safeguards
from loopstop.dialects.messages.writer import MessagesWriter
from loopstop.dialects.reader import Reader, Rendered
from loopstop.dialects.stored import Route, route_of
from loopstop.guard.history.steps import USERS_SIDE, Answer
from loopstop.guard.spending.spend import Usage

_MIN_THINKING = 1024  # tokens; the budget must also be below `max_tokens`
# Tools that Anthropic defines and the client runs. The other typed ones run on the server.
_CLIENT_TOOL = re.compile(r"custom$|(bash|text_editor|computer|memory)_\d")


class _MessagesEnvelope(Envelope):
    messages: list[Raw]
    system: Raw = ABSENT
    max_tokens: Any = None
    thinking: Any = None
    output_format: Raw = ABSENT
    output_config: Raw = ABSENT
    thread: Any = None
    compaction: Any = None
    safeguards: Raw = ABSENT


_ENVELOPE = Decoder(_MessagesEnvelope)


class MessagesRequest(AmendableRequest):
    _not_aside = ("stream", "stop_sequences", "output_format", "safeguards")

    def __init__(self, dialect: Dialect, path: str, body: bytes) -> None:
        envelope = self._envelope = self._open(dialect, body, _ENVELOPE)
        if dialect.plain_action:  # a cloud's path names the model
            self.model = dialect.model_in(path)
        self._set_history(envelope.messages, message_of)
        self._preamble, self._no_call = envelope.system, {"type": "none"}
        self.max_output = count(envelope.max_tokens)
        self.stored = self.holds_tools = type(envelope.thread) is dict
        self.previous = string(mapping(envelope.thread).get("previous_message_id"))
        self.asks_for_summary = bool(envelope.compaction)

    def instructions(self) -> str:
        return text_of(value_of(self._envelope.system))

    def response_schema(self) -> Mapping[str, Any] | None:
        return schema_of(mapping(self._output_config().get("format") or value_of(self._envelope.output_format)))

    def reader(self, amendments: Amendments, streamed: bool) -> Reader:
        return MessagesReader(self._writer(), streamed)

    def synthesize(self, answer: Answer, usage: Usage, replaced: Reader | None = None) -> Rendered:
        # A thread can be continued only from the answer that the provider holds.
        stored_id = replaced.handles[0] if replaced and replaced.handles and self.stored else ""
        writer = replaced.writer() if isinstance(replaced, MessagesReader) else self._writer()
        return writer.whole(answer, usage, stored_id)

    def account(self) -> str:
        """Claude Code's `user_id` is a JSON object."""
        user = string(object_of(self._envelope.metadata).get("user_id"))
        return string(object_of(user.encode(errors="replace")).get("account_uuid"))

    def detour(self, earlier: bytes, answer: Answer) -> Detour | None:
        """None where no thread is held yet. The provider then does not find it, and the SDKs send it anew."""
        route = route_of(earlier) or Route(self.previous)
        if not route.previous:
            return None
        return detour_of(route.previous, [*route.missed, *map(scrubbed, self._history)], answer)

    def _writer(self) -> MessagesWriter:
        return MessagesWriter(
            self.dialect.framing, self.model, self.stream, self.stored, Safeguards(self._envelope.safeguards)
        )

    def _tools_in(self, declaration: Json) -> Iterable[Tool]:
        tool = tool_of(declaration, "input_schema")
        return [tool] if tool.name and _CLIENT_TOOL.match(string(declaration.get("type")) or "custom") else []

    def _declaration(self, tool: Tool) -> Json:
        return {"name": tool.name, "description": tool.description, "input_schema": tool.schema or {"type": "object"}}

    def _output_config(self) -> Json:
        return object_of(self._envelope.output_config)

    def _changes(self, amendments: Amendments, provider: str) -> Json:
        return self._history_changes(amendments) | self._limit_changes(amendments.max_output)

    def _aside_changes(self) -> Json:
        return super()._aside_changes() | {"output_config": without(self._output_config(), "format") or None}

    def _amended_tools(self, amendments: Amendments) -> list[Raw | Json] | None:
        return None if self.previous else super()._amended_tools(amendments)  # a thread keeps those that it began with

    def _unnamed_choice(self) -> Any:
        return {"type": "any"} if mapping(self._tool_choice).get("type") == "tool" else None

    def _history_changes(self, amendments: Amendments) -> Json:
        history: Sequence[Raw] = self._history
        if amendments.scrub:
            history = [scrubbed(raw) for raw in history]
        if amendments.foreign:
            history = [without_reasoning(raw) if at in amendments.foreign else raw for at, raw in enumerate(history)]
        history, by_index = self._arranged(history, amendments)
        if self.previous and (route := route_of(amendments.detour)):
            thread = self._envelope.thread | {"previous_message_id": route.previous}
            return {"thread": thread, "messages": [*route.missed, *with_notices(history, by_index)]}
        if not by_index and history == self._history:
            return {}
        messages = with_notices(history, by_index)
        if amendments.folds and (fold := amendments.folds[-1]).stop == len(self):
            messages[-1] = with_cache_mark(messages[-1], self._history[fold.start :])
        return {"messages": messages}

    def _place_for(self, index: int) -> int | None:
        """The end of the user's turn that takes a notice meant for `index`. None while no turn can take text."""
        index = super()._place_for(index) or 0
        while index and not self._is_users(index - 1):
            index -= 1
        for end in range(index, len(self) + 1):
            if not end or (self._is_users(end - 1) and not (end > 1 and is_programmatic(self._history[end - 2]))):
                return end
        return None

    def _is_users(self, index: int) -> bool:
        return self.message(index).role in USERS_SIDE

    def _limit_changes(self, max_output: int | None) -> Json:
        if (limit := self._lowered(max_output)) is None:
            return {}
        thinking = mapping(self._envelope.thinking)
        if (count(thinking.get("budget_tokens")) or 0) < limit:
            return {"max_tokens": limit}
        # Half is left for the answer. Only models that take a budget get here, and they can do without thinking.
        lowered = thinking | {"budget_tokens": max(limit // 2, _MIN_THINKING)}
        return {"max_tokens": limit, "thinking": lowered if limit > _MIN_THINKING else None}
