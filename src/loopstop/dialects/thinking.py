"""The fields that keep a model's thinking short, so that a one-word answer comes in time."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from loopstop.dialects.codec import Json, count, mapping
from loopstop.dialects.quirks import MAX_NAME

MAX_BUDGET = 1024  # tokens of thinking

_LOW_EFFORTS = ("none", "minimal", "low")

# For models that think at length unless they are told otherwise: patterns for the host and the model, and the fields.
ThinkingRule = tuple[str, str, Json]

DEEPSEEK = r"deepseek-(v[4-9]|flash|pro)"  # its default effort is high, and it takes each dialect's own field
# OpenAI's reasoning models and Gemini take OpenAI's fields. GPT's `chat` and `pro` variants reject a low effort.
TAKES_OPENAI_EFFORT = rf"{DEEPSEEK}|(^|/)(o\d|gpt-oss|gpt-[5-9](?!.*-(chat|pro))|gemini-(2\.5|[3-9]))"


def little_thinking(field: Callable[[str], Any], rules: Iterable[ThinkingRule], host: str, model: str) -> Json:
    """`field` gives the value of a field of the client's request. Its fields come first, as they are known to work."""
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
