"""Usage as providers report it, in OpenAI's two shapes and in Anthropic's."""

from collections.abc import Callable
from decimal import Decimal
from typing import Any

from loopstop.dialects.codec import Json, count, mapping, mappings, string
from loopstop.guard.spending.spend import DOLLAR, UNSPECIFIED, Service, Usage, money_of

_MAX_DOLLARS = 10**6  # beyond it a reported cost is nonsense, and would overflow the store
_SERVICE_FIELDS = ("service_tier", "speed", "inference_geo", "prompt_cache_options")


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
    inputs = usage | mapping(usage.get("prompt_tokens_details") or usage.get("input_tokens_details"))
    outputs = usage | mapping(usage.get("completion_tokens_details") or usage.get("output_tokens_details"))
    read = _first(inputs, "cached_tokens", "prompt_cache_hit_tokens", "cache_read_input_tokens", "num_cached_tokens")
    read = min(read, input_)
    written = min(_first(inputs, "cache_write_tokens", "cache_creation_input_tokens"), input_ - read)
    hour, reasoning = written and min(_hour_writes(usage), written), min(_first(outputs, "reasoning_tokens"), output)
    long = count(mapping(inputs.get("cache_write_tokens_details")).get("ttl_12h_tokens"))
    long, service = long and min(long, written - hour), service_in(({"service_tier": service_tier} | usage).get)
    return Usage(input_, output, read, written, hour, reasoning, _money(usage), cache_write_12h=long, service=service)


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
    return Usage(input_, output, read, written, hour, reasoning, _money(usage), service=service_in(usage.get))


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
        return None
    money = _dollars(cost.get("total_cost") if type(cost) is dict else cost)
    if money is None or not usage.get("is_byok"):
        return money
    # With the user's own provider key, a gateway's cost is only its fee.
    upstream = _dollars(mapping(usage.get("cost_details")).get("upstream_inference_cost"))
    return None if upstream is None else money + upstream


def _dollars(cost: Any) -> int | None:
    if type(cost) in (int, float) and 0 <= cost < _MAX_DOLLARS:
        return money_of(Decimal(repr(cost)))
    return None
