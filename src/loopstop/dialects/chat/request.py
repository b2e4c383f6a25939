"""A Chat Completions request, and the amendments to it."""

import re
from collections.abc import Iterable, Mapping
from math import inf
from typing import Any

from msgspec import Raw
from msgspec.json import Decoder
from propcache import cached_property

from loopstop.dialects.amending import AmendableRequest
from loopstop.dialects.base import Amendments, Choice, Dialect, Envelope, Tool, choice_of, is_filled, schema_of, tool_of
from loopstop.dialects.chat.history import message_of, scrubbed, with_notices, without_reasoning
from loopstop.dialects.chat.reader import ChatReader
from loopstop.dialects.chat.writer import ChatWriter
from loopstop.dialects.codec import ABSENT, Json, count, encode, mapping, object_of
from loopstop.dialects.content import NO_REASONING
from loopstop.dialects.ids import TRACE
from loopstop.dialects.quirks import Quirks, quirks_of
from loopstop.dialects.reader import Reader, Rendered
from loopstop.guard.history.steps import Answer
from loopstop.guard.spending.spend import Usage

_UNAMENDED, _ONLY_USAGE = Amendments(), Amendments(ask_usage=True)
_MAX_CHOICES = 128  # OpenAI's limit
_REASONING_CONTENT = re.compile(rb'"reasoning_content"\s*:\s*"')
_LIMIT_FIELDS = ("max_completion_tokens", "max_tokens")


class _ChatEnvelope(Envelope):
    messages: list[Raw]
    functions: Raw = ABSENT
    function_call: Any = None
    max_completion_tokens: Any = None
    max_tokens: Any = None
    n: Any = None
    stream_options: Any = ABSENT
    response_format: Raw = ABSENT


_ENVELOPE = Decoder(_ChatEnvelope)


class ChatRequest(AmendableRequest):
    _not_aside = ("stream", "stream_options", "store", "metadata", "response_format", "n", "prediction", "stop")
    can_trim_tools = True

    def __init__(self, dialect: Dialect, path: str, body: bytes) -> None:
        envelope = self._envelope = self._open(dialect, body, _ENVELOPE)
        self._set_history(envelope.messages, message_of)
        self._legacy = not self.has_tools and is_filled(envelope.functions)
        if self._legacy:
            self._tools, self.has_tools, self.choice = envelope.functions, True, choice_of(envelope.function_call)
            self._tools_field, self._choice_field = "functions", "function_call"
        self.max_output = count(envelope.max_completion_tokens) or count(envelope.max_tokens) or None
        self.choices = min(count(envelope.n) or 1, _MAX_CHOICES)
        self._stream_options = mapping(envelope.stream_options)
        self.lacks_usage = self.stream and not self._stream_options.get("include_usage")

    def response_schema(self) -> Mapping[str, Any] | None:
        format_ = self._envelope.response_format
        return None if format_ is ABSENT else schema_of(object_of(format_))

    def amend(self, amendments: Amendments, provider: str) -> bytes:
        if amendments == _ONLY_USAGE and (changes := self._usage_changes(quirks_of(provider, self.model))):
            return self._rewritten(changes)
        return self.body if amendments == _UNAMENDED else super().amend(amendments, provider)

    def reader(self, amendments: Amendments, streamed: bool) -> Reader:
        return ChatReader(self._writer(), streamed, hides_usage=amendments.ask_usage and self.lacks_usage)

    def synthesize(self, answer: Answer, usage: Usage, replaced: Reader | None = None) -> Rendered:
        reasoning = replaced.answers()[0].reasoning if replaced and replaced.has_reasoning_content else ""
        if not reasoning and self._has_reasoning_content:
            reasoning = NO_REASONING
        return self._writer().whole(answer, usage, reasoning)

    def _tools_in(self, declaration: Json) -> Iterable[Tool]:
        tool = tool_of(mapping(declaration.get("function") or declaration.get("custom") or declaration), "parameters")
        return [tool] if tool.name else []

    def _declaration(self, tool: Tool) -> Json:
        function = {"name": tool.name, "description": tool.description, "parameters": tool.schema}
        return function if self._legacy else {"type": "function", "function": function}

    def _writer(self) -> ChatWriter:
        return ChatWriter(self.model, self.stream, self.choices, not self.lacks_usage, self._legacy)

    def _changes(self, amendments: Amendments, provider: str) -> Json:
        quirks = quirks_of(provider, amendments.model or self.model)
        changes = self._history_changes(amendments, quirks) | self._limit_changes(amendments.max_output, quirks)
        if amendments.untuned or (amendments.model and quirks != quirks_of(provider, self.model)):
            changes |= self._limit_moved(amendments.max_output, quirks)
        return changes | self._usage_changes(quirks) if amendments.ask_usage else changes

    def _usage_changes(self, quirks: Quirks) -> Json:
        may_ask = self.lacks_usage and quirks.takes_usage_option
        return {"stream_options": self._stream_options | {"include_usage": True}} if may_ask else {}

    def _rewritten(self, changes: Json) -> bytes:
        if changes == {"stream_options": {"include_usage": True}} and self._envelope.stream_options is ABSENT:
            # Most streamed requests need only this, so it is spliced in without a second parse.
            return self.body[: self.body.rindex(b"}")] + b',"stream_options":{"include_usage":true}}'
        return super()._rewritten(changes)

    def _unnamed_choice(self) -> Any:
        if type(self._tool_choice or self._envelope.function_call) is not dict:
            return None
        return "required" if self.choice is Choice.REQUIRED and not self._legacy else "auto"

    def _history_changes(self, amendments: Amendments, quirks: Quirks) -> Json:
        history = self._history
        if amendments.scrub and TRACE in self.body:
            history = [self._scrubbed(index) for index in range(len(self))]
        if amendments.foreign:
            history = [without_reasoning(raw) if at in amendments.foreign else raw for at, raw in enumerate(history)]
        if not amendments.notices and history == self._history:
            return {}
        return {"messages": with_notices(*self._arranged(history, amendments), quirks.notice_style)}

    def _scrubbed(self, index: int) -> Raw:
        raw = self._history[index]
        plain = TRACE in bytes(raw) and scrubbed(raw, self.message(index), with_reasoning=self._has_reasoning_content)
        return Raw(encode(plain)) if plain else raw

    @cached_property
    def _has_reasoning_content(self) -> bool:
        """Whether the client sends that field back. Providers that do not know it may reject it."""
        return _REASONING_CONTENT.search(self.body) is not None

    def _limit_moved(self, max_output: int | None, quirks: Quirks) -> Json:
        """The output limit in the one field that another model takes."""
        limit = min(filter(None, (max_output, self.max_output)), default=None)
        return dict.fromkeys(_LIMIT_FIELDS) | {quirks.limit_field: limit}

    def _limit_changes(self, max_output: int | None, quirks: Quirks) -> Json:
        if max_output is None:
            return {}
        own = {field: count(getattr(self._envelope, field)) for field in _LIMIT_FIELDS}
        fields = [field for field in _LIMIT_FIELDS if own[field]]
        if quirks.only_limit_field or not fields:
            fields.append(quirks.limit_field)
        limit = max(max_output, 1)
        return {field: limit for field in fields if limit < (own[field] or inf)}
