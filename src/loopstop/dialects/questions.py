"""A question of the proxy's own, put in the place of a request's conversation.

It keeps only the request's fields that are listed here. Any other could carry the conversation or shape the answer.
"""

import re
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
from loopstop.dialects.thinking import little_thinking
from loopstop.dialects.usage import service_in

MAX_OUTPUT = 2048  # tokens: one word, and room for a model that reasons first
PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}

_KEPT = (
    # Who is asking, for the provider's abuse checks and a gateway's accounts.
    "user user_id safety_identifier user_security_context metadata litellm_metadata client_metadata tags",
    # Where the text may go, and how long it may be kept: OpenAI, Anthropic, vLLM, Perplexity and Venice.
    "store prompt_cache_retention inference_geo cache_salt disable_search venice_parameters",
    # The same, and the choice of a provider, at OpenRouter, Vercel and Requesty. `usage` asks for the cost.
    "provider models route preset session_id usage providerOptions requesty",
    # The same at LiteLLM, whose clients may bring the provider's address and key.
    "no-log turn_off_message_logging cache guardrails disable_fallbacks api_base base_url api_key api_version",
    "custom_llm_provider user_config extra_headers",
    # Bedrock and Vertex take these in the body.
    "anthropic_version anthropic_beta",
    # A project may be confined to one tier.
    "service_tier",
)
_KEPT_FIELDS = frozenset(" ".join(_KEPT).split())
_SLOW_TIERS = ("flex",)  # an answer may take minutes
_LIMIT_FIELDS = {"max_tokens", "max_completion_tokens"}


class Question:
    def __init__(self, text: str, model: str, dialect: str, original: Request | None) -> None:
        """`original` is the request whose listed fields it keeps."""
        self.dialect = dialect
        self._text, self._model = encodable(text), model
        self._given = fields_of(original.body) if original else {}
        self._kept: Json = {name: value for name, value in self._given.items() if name in _KEPT_FIELDS}
        if self._value("service_tier") in _SLOW_TIERS:
            del self._kept["service_tier"]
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
            fields |= little_thinking(self._value, self.dialect, host, self._model)
        for name, value in self._demanded().items():
            fields[name] = mapping(fields.get(name)) | value if isinstance(value, dict) else value
        if self.dialect == "chat" and self._value("store"):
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

    def _demanded(self) -> Json:
        """Under Codex's "responses-lite" header, which the question keeps, OpenAI rejects a request without these."""
        fields: Json = {}
        if self.dialect == "responses":
            if context := mapping(self._value("reasoning")).get("context"):
                fields["reasoning"] = {"context": context}
            if self._value("parallel_tool_calls") is False:
                fields["parallel_tool_calls"] = False
        return fields

    def _value(self, name: str) -> Any:
        return value_of(self._given.get(name, ABSENT))
