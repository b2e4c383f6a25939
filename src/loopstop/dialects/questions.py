"""A question of the proxy's own, put in the place of a request's conversation.

Providers and gateways have privacy and routing fields that we have never heard of, so every field stays, except those
that are known to carry the conversation or to shape its answer.
"""

import re
from collections.abc import Iterator
from typing import Any

from loopstop.dialects.base import Reader, Request
from loopstop.dialects.chat.reader import ChatReader
from loopstop.dialects.chat.writer import ChatWriter
from loopstop.dialects.codec import ABSENT, Json, encodable, encode, fields_of, mapping, value_of
from loopstop.dialects.messages.reader import MessagesReader
from loopstop.dialects.messages.writer import MessagesWriter
from loopstop.dialects.quirks import quirks_of
from loopstop.dialects.responses.reader import ResponsesReader
from loopstop.dialects.responses.writer import ResponsesWriter
from loopstop.dialects.usage import service_in

MAX_OUTPUT = 2048  # tokens: one word, and room for a model that reasons first
PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}

_CONVERSATION = """messages input instructions system prompt previous_response_id conversation thread container
    documents data_sources context_management truncation include prediction cache_control prompt_cache_key
    prompt_cache_options cached_content"""
_TOOLS = """tools functions tool_choice function_call parallel_tool_calls max_tool_calls mcp_servers plugins
    web_search_options search_parameters"""
_ANSWER = """stream stream_options background n best_of stop stop_sequences max_tokens max_completion_tokens
    max_output_tokens min_tokens response_format text output_format output_config guided_json guided_regex guided_choice
    guided_grammar structured_outputs grammar json_schema modalities audio logprobs top_logprobs logit_bias temperature
    top_p top_k frequency_penalty presence_penalty verbosity speed tool_stream thinking_budget
    continue_final_message add_generation_prompt"""
_THINKING = ("thinking", "reasoning", "reasoning_effort", "enable_thinking")
_DROPPED = frozenset({*f"{_CONVERSATION} {_TOOLS} {_ANSWER}".split(), *_THINKING})
_LIMIT_FIELDS = {"max_tokens", "max_completion_tokens"}
_LOW_EFFORTS = ("none", "minimal", "low")


class Question:
    def __init__(self, text: str, model: str, dialect: str, original: Request | None) -> None:
        """`original` is the request whose other fields it keeps."""
        self.dialect = dialect
        self._text, self._model = encodable(text), model
        self._given = fields_of(original.body) if original else {}
        self._kept: Json = {name: value for name, value in self._given.items() if name not in _DROPPED}
        self.service = service_in(lambda name: value_of(self._kept.get(name, ABSENT)))

    def body(self, host: str, rejection: bytes | None = None) -> bytes:
        """`rejection` is the upstream's error for the first try. The second leaves out what that may be about."""
        fields = self._kept | {"model": self._model}
        fields["input" if self.dialect == "responses" else "messages"] = [{"role": "user", "content": self._text}]
        # An error with a word of our question in it quotes the whole request, so the fields in it mean nothing.
        complaint = "" if rejection is None or b"STUCK" in rejection else rejection.decode(errors="replace")
        named = set(re.findall(r"\w+", complaint))
        fields |= dict.fromkeys(self._limit_fields(host, named), MAX_OUTPUT)
        if rejection is None:
            fields |= dict(self._little_thinking())
        if self.dialect == "chat" and value_of(self._given.get("store", ABSENT)):
            fields.pop("metadata", None)  # OpenAI takes it only for what it stores
        # Responses are stored unless they say otherwise. A server that does not know the field stores nothing.
        if "store" in fields or (self.dialect == "responses" and "store" not in named):
            fields["store"] = False
        return encode(fields)

    def reader(self, streamed: bool) -> Reader:
        if self.dialect == "chat":
            writer = ChatWriter(self._model, stream=False, choices=1, usage_chunk=True, legacy=False)
            return ChatReader(writer, streamed, hides_usage=False)
        if self.dialect == "responses":
            return ResponsesReader(ResponsesWriter(), streamed)
        return MessagesReader(MessagesWriter(self._model, stream=False), streamed)

    def _limit_fields(self, host: str, named: set[str]) -> list[str]:
        """The usual field for the output limit. If a rejection has `named` it: the one that it suggests, or none."""
        if self.dialect == "messages":
            return ["max_tokens"]
        usual = quirks_of(host, self._model).limit_field if self.dialect == "chat" else "max_output_tokens"
        return [usual] if usual not in named else list(named & _LIMIT_FIELDS - {usual})[:1]

    def _little_thinking(self) -> Iterator[tuple[str, Any]]:
        """For each thinking field that the client has set, the lowest value that the model is known to accept."""
        given = {name: value_of(self._given[name]) for name in _THINKING if name in self._given}
        if "reasoning_effort" in given:
            yield "reasoning_effort", _lowered(given["reasoning_effort"])
        if (reasoning := mapping(given.get("reasoning"))).get("enabled") is False:
            yield "reasoning", {"enabled": False}
        elif reasoning.get("effort"):
            yield "reasoning", {"effort": _lowered(reasoning["effort"])}
        if mapping(given.get("thinking")).get("type") == "disabled":
            yield "thinking", given["thinking"]
        if "enable_thinking" in given:  # Qwen thinks only in a stream
            yield "enable_thinking", False


def _lowered(effort: object) -> object:
    return effort if effort is None or effort in _LOW_EFFORTS else "low"
