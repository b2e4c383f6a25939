"""Usage as providers report it, in OpenAI's two shapes, in Anthropic's and in Gemini's."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from decimal import Decimal
from typing import Any

from msgspec.structs import replace

from loopstop.dialects.codec import Json, count, mapping, mappings, string
from loopstop.guard.spending.spend import DOLLAR, MAX_MONEY, UNSPECIFIED, Service, Usage, money_of

# LiteLLM gives the cost of a plain answer in a header, and that of a stream in its usage if the request asks for it.
ASK_FOR_COST = (b"x-litellm-include-cost-in-streaming-usage", b"true")
GATEWAY_HEADER = b"x-litellm-call-id"
MODEL_HEADER = b"x-litellm-model-name"  # the model behind an alias
_COST_HEADER = b"x-litellm-response-cost"

_MEDIA = {"audio": "audio_tokens", "image": "image_tokens", "video": "video_tokens"}
_SERVICE_FIELDS = ("service_tier", "speed", "inference_geo", "prompt_cache_options")

# Each of OpenAI's counts is the sum of these, as Gemini's `generateContent` and its Interactions name them.
_GEMINI_COUNTS = {
    "input_tokens": ("promptTokenCount", "toolUsePromptTokenCount", "total_input_tokens", "total_tool_use_tokens"),
    "output_tokens": ("candidatesTokenCount", "thoughtsTokenCount", "total_output_tokens", "total_thought_tokens"),
    "cached_tokens": ("cachedContentTokenCount", "total_cached_tokens"),
    "reasoning_tokens": ("thoughtsTokenCount", "total_thought_tokens"),
    "total_tokens": ("totalTokenCount",),
}
# Likewise for its lists of tokens by modality.
_GEMINI_DETAILS = {
    "input_tokens_details": ("promptTokensDetails", "input_tokens_by_modality"),
    "output_tokens_details": ("candidatesTokensDetails", "output_tokens_by_modality"),
    "cached_tokens_details": ("cacheTokensDetails", "cached_tokens_by_modality"),
}
_VERTEX_TIERS = {"ON_DEMAND_PRIORITY": "priority", "ON_DEMAND_FLEX": "flex"}


def service_in(field: Callable[[str], Any]) -> Service:
    """`field` gives the value of a field of a request, or of an answer's usage."""
    tier, speed, region, caching = values = tuple(map(field, _SERVICE_FIELDS))
    if not any(values):
        return UNSPECIFIED
    return Service(string(tier), string(speed), string(region), mapping(caching).get("ttl") == "12h")


def openai_usage(reported: Any, service_tier: Any = None) -> Usage | None:
    """Chat's or Responses' usage, in which cached tokens are part of the input. The answer's tier stands beside it."""
    if not (usage := mapping(reported)):
        return None
    input_ = _first(usage, "prompt_tokens", "input_tokens")
    output = _first(usage, "completion_tokens", "output_tokens")
    total = _first(usage, "total_tokens")
    if not (input_ or output):
        input_ = total  # embeddings
    if not (input_ or output):
        return None
    # xAI and Gemini count reasoning in the total alone.
    output = max(output, total - input_)
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    inputs = usage | mapping(details or usage.get("input_token_details"))
    outputs = usage | mapping(usage.get("completion_tokens_details") or usage.get("output_tokens_details"))
    read = _first(inputs, "cached_tokens", "prompt_cache_hit_tokens", "cache_read_input_tokens", "num_cached_tokens")
    read = min(read, input_)
    written = min(_first(inputs, "cache_write_tokens", "cache_creation_input_tokens"), input_ - read)
    hour, reasoning = written and min(_hour_writes(usage), written), min(_first(outputs, "reasoning_tokens"), output)
    long = count(mapping(inputs.get("cache_write_tokens_details")).get("ttl_12h_tokens"))
    long, service = long and min(long, written - hour), service_in(({"service_tier": service_tier} | usage).get)
    has_media = any(map(inputs.get, _MEDIA.values())) or outputs.get("audio_tokens")
    media = _media(inputs, outputs, input_ - read - written, read, output - reasoning) if has_media else ()
    return Usage(input_, output, read, written, hour, reasoning, _money(usage), False, long, service, media)


def _media(inputs: Json, outputs: Json, fresh: int, read: int, output: int) -> tuple[tuple[str, int], ...]:
    """Where the provider does not say what it read from its cache, that is taken to be text as far as it can be."""
    media = []
    for medium, name in _MEDIA.items():
        if tokens := _first(inputs, name):
            known = _first(mapping(inputs.get("cached_tokens_details")), name)
            cached = min(max(known, tokens - fresh), tokens, read)
            uncached = min(tokens - cached, fresh)
            media += [(f"input_{medium}", uncached), (f"cache_read_{medium}", cached)]
            fresh, read = fresh - uncached, read - cached
    if spoken := _first(outputs, "audio_tokens"):
        media.append(("output_audio", min(spoken, output)))
    return tuple(media)


def gemini_usage(usage: Json, service_tier: Any = None) -> Usage | None:
    """Gemini's usage, in which thoughts and the prompts of Google's own tools come on top. OpenAI's names count too."""
    counts = {name: sum([_first(usage, each) for each in names]) for name, names in _GEMINI_COUNTS.items()}
    details = {name: _by_modality(usage, lists) for name, lists in _GEMINI_DETAILS.items()}
    tier = service_tier or usage.get("serviceTier") or _VERTEX_TIERS.get(string(usage.get("trafficType")))
    return openai_usage(counts | details | usage, tier)


def _by_modality(usage: Json, lists: Iterable[str]) -> Json:
    return {
        f"{string(each.get('modality')).lower()}_tokens": each.get("tokenCount") or each.get("tokens")
        for name in lists
        for each in mappings(usage.get(name))
    }


def anthropic_usage(usage: Json) -> Usage | None:
    """Messages' usage, in which cached tokens come on top, and the totals omit compaction and advisors."""
    parts = mappings(usage.get("iterations"))

    def total(name: str) -> int:
        return max(sum(_first(part, name) for part in parts), _first(usage, name)) if parts else _first(usage, name)

    read, written = total("cache_read_input_tokens"), total("cache_creation_input_tokens")
    input_, output = total("input_tokens") + read + written, total("output_tokens")
    if not (input_ or output):
        return None
    hour = written and min(max(sum(map(_hour_writes, parts)), _hour_writes(usage)), written)
    reasoning = min(_first(mapping(usage.get("output_tokens_details")), "thinking_tokens"), output)
    whole = Usage(input_, output, read, written, hour, reasoning, _money(usage), service=service_in(usage.get))
    return replace(whole, other_models=_other_models(parts)) if parts else whole


def _other_models(iterations: Iterable[Json]) -> tuple[tuple[str, Usage], ...]:
    """A plain message is the requested model's own, unless the provider fell back on another."""
    fell_back = any(each.get("type") == "fallback_message" for each in iterations)
    others = (each for each in iterations if fell_back or each.get("type") != "message")
    named = ((string(each.get("model")), anthropic_usage(each | {"iterations": None})) for each in others)
    return tuple((model, usage) for model, usage in named if model and usage)


def cost_in(headers: Iterable[tuple[bytes, bytes]]) -> int | None:
    """The money that a gateway reports beside a plain answer. It may report 0 for a model whose price it lacks."""
    for name, value in headers:
        if name == _COST_HEADER:
            with suppress(ValueError):
                return _dollars(float(value)) or None
    return None


def never_zero(usage: Usage) -> tuple[int, int]:
    """The input and output to show in an answer of the proxy's own. Some clients crash on zero."""
    return max(usage.input, 1), max(usage.output, 1)


def _first(counts: Json, *names: str) -> int:
    for name in names:
        if name in counts and (found := count(counts[name])):
            return found
    return 0


def _hour_writes(usage: Json) -> int:
    return _first(mapping(usage.get("cache_creation")), "ephemeral_1h_input_tokens")


def _money(usage: Json) -> int | None:
    if (ticks := count(usage.get("cost_in_usd_ticks"))) is not None:
        return ticks * DOLLAR // 10**10
    if (cost := usage.get("cost")) is None:
        # As DeepInfra and Pydantic's gateway name it.
        return _dollars(usage.get("estimated_cost") or mapping(usage.get("pydantic_ai_gateway")).get("cost_estimate"))
    money = _dollars(cost.get("total_cost") if type(cost) is dict else cost)
    if money is None or not usage.get("is_byok"):
        return money
    # With the user's own provider key, a gateway's cost is only its fee.
    upstream = _dollars(mapping(usage.get("cost_details")).get("upstream_inference_cost"))
    return None if upstream is None else money + upstream


def _dollars(cost: Any) -> int | None:
    if type(cost) in (int, float) and 0 <= cost * DOLLAR <= MAX_MONEY:
        return money_of(Decimal(repr(cost)))
    return None
