"""A question of the proxy's own, put in the place of a request's conversation.

It keeps only the request's fields that are listed here. Any other could carry the conversation or shape the answer.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar

from loopstop.dialects.base import Dialect, Request
from loopstop.dialects.codec import ABSENT, Json, count, encodable, encode, fields_of, mapping, value_of
from loopstop.dialects.quirks import MAX_NAME
from loopstop.dialects.usage import service_in

MAX_OUTPUT = 2048  # tokens: one word, and room for a model that reasons first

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
    # Gemini's labels for billing, and its filters.
    "labels safetySettings safety_settings modelArmorConfig",
    # A project may be confined to one tier.
    "service_tier",
)
_KEPT_FIELDS = frozenset(" ".join(_KEPT).split())
_SLOW_TIERS = ("flex",)  # an answer may take minutes
_LIMIT_FIELDS = {"max_tokens", "max_completion_tokens"}

MAX_BUDGET = 1024  # tokens of thinking
_LOW_EFFORTS = ("none", "minimal", "low")

# For models that think at length unless they are told otherwise: patterns for the host and the model, and the fields.
ThinkingRule = tuple[str, str, Json]

DEEPSEEK = r"deepseek-(v[4-9]|flash|pro)"  # its default effort is high, and it takes each dialect's own field
# OpenAI's reasoning models and Gemini take OpenAI's fields. GPT's `chat` and `pro` variants reject a low effort.
TAKES_OPENAI_EFFORT = rf"{DEEPSEEK}|(^|/)(o\d|gpt-oss|gpt-[5-9](?!.*-(chat|pro))|gemini-(2\.5|[3-9]))"


class Question(ABC):
    thinking_rules: ClassVar[Sequence[ThinkingRule]]

    def __init__(self, dialect: Dialect, text: str, model: str, original: Request | None) -> None:
        self.reader, self._path_names_model = dialect.reader, bool(dialect.plain_action)
        self._asked, self._model = [{"role": "user", "content": encodable(text)}], model
        self._given = fields_of(original.body) if original else {}
        self._kept: Json = {name: value for name, value in self._given.items() if name in _KEPT_FIELDS}
        if self._value("service_tier") in _SLOW_TIERS:
            del self._kept["service_tier"]
        self.service = service_in(lambda name: value_of(self._kept.get(name, ABSENT)))

    def body(self, host: str, rejection: bytes | None = None) -> bytes:
        """`rejection` is the upstream's error for the first try. The second leaves out what that may be about."""
        fields = self._kept | ({} if self._path_names_model else {"model": self._model})
        if "store" in fields:
            fields["store"] = False
        if rejection is None:
            fields |= little_thinking(self._value, self.thinking_rules, host, self._model)
        # An error with a word of our question in it quotes the whole request, so the fields in it mean nothing.
        complaint = "" if rejection is None or b"STUCK" in rejection else rejection.decode(errors="replace")
        return encode(self._completed(fields, host, set(re.findall(r"\w+", complaint))))

    @abstractmethod
    def _completed(self, fields: Json, host: str, named: set[str]) -> Json:
        """With the question, its output limit, and what else the format needs. `named` has a rejection's words."""

    def _limit(self, usual: str, named: set[str]) -> Json:
        """In its usual field. If a rejection has `named` that: in the one that it suggests, or in none."""
        return dict.fromkeys([usual] if usual not in named else list(named & _LIMIT_FIELDS - {usual})[:1], MAX_OUTPUT)

    def _value(self, name: str) -> Any:
        return value_of(self._given.get(name, ABSENT))


def little_thinking(field: Callable[[str], Any], rules: Iterable[ThinkingRule], host: str, model: str) -> Json:
    """The fields that keep a model's thinking short, so that a one-word answer comes in time.

    `field` gives the value of a field of the client's request. Its fields come first, as they are known to work.
    """
    if lowered := dict(_lowered_fields(field)):
        return lowered
    for host_pattern, model_pattern, fields in rules:
        if re.search(host_pattern, host) and re.search(model_pattern, model[:MAX_NAME], re.IGNORECASE):
            return fields
    return {}


def _lowered_fields(field: Callable[[str], Any]) -> Iterator[tuple[str, Any]]:
    """For each thinking field that the client has set, the lowest value that the model is known to accept."""
    if effort := field("reasoning_effort"):
        yield "reasoning_effort", _lowered(effort)
    if effort := mapping(field("output_config")).get("effort"):
        yield "output_config", {"effort": _lowered(effort)}
    if (reasoning := mapping(field("reasoning"))).get("enabled") is False:
        yield "reasoning", {"enabled": False}
    elif reasoning.keys() & {"effort", "enabled", "max_tokens"}:  # the last two are OpenRouter's
        yield "reasoning", {"effort": _lowered(reasoning.get("effort"))}
    if (kind := mapping(field("thinking")).get("type")) in ("disabled", "between_tools"):
        yield "thinking", {"type": kind}
    if field("enable_thinking") is not None:  # Qwen thinks only in a stream
        yield "enable_thinking", False
    elif (budget := count(field("thinking_budget"))) is not None:
        yield "thinking_budget", min(budget, MAX_BUDGET)
    for name in ("chat_template_kwargs", "chat_template_args"):  # vLLM, SGLang and llama.cpp; Baseten
        if switches := mapping(field(name)).keys() & {"enable_thinking", "thinking"}:
            yield name, dict.fromkeys(switches, False)


def _lowered(effort: object) -> object:
    return effort if effort in _LOW_EFFORTS else "low"
