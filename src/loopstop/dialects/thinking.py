"""The fields that keep a model's thinking short, so that a one-word answer comes in time."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from loopstop.dialects.codec import Json, count, mapping
from loopstop.dialects.quirks import MAX_NAME

MAX_BUDGET = 1024  # tokens of thinking

_LOW_EFFORTS = ("none", "minimal", "low")
_LOW_EFFORT: dict[str, Json] = {
    "chat": {"reasoning_effort": "low"},
    "responses": {"reasoning": {"effort": "low"}},
    "messages": {"output_config": {"effort": "low"}},
}
_THINKING_OFF = {"thinking": {"type": "disabled"}}

# Models that think at length unless they are told otherwise: patterns for the host and the model, and the fields for
# each dialect. The first row that fits decides.
_THINK_BY_DEFAULT: tuple[tuple[str, str, dict[str, Json]], ...] = (
    # Several of these reject any attempt to turn thinking off.
    ("", r"claude-(fable|mythos|(opus|sonnet|haiku)-[5-9])", {"messages": _LOW_EFFORT["messages"]}),
    # Its default effort is high, and it takes each dialect's own field.
    ("", r"deepseek-(v[4-9]|flash|pro)", _LOW_EFFORT),
    # OpenAI's reasoning models and Gemini take OpenAI's fields. GPT's `chat` and `pro` variants reject a low effort.
    (
        "",
        r"(^|/)(o\d|gpt-oss|gpt-[5-9](?!.*-(chat|pro))|gemini-(2\.5|[3-9]))",
        {dialect: _LOW_EFFORT[dialect] for dialect in ("chat", "responses")},
    ),
    # These switches are the makers' own, and other hosts of the same models have others.
    (r"\.aliyuncs\.com\b", r"qwen", {"chat": {"enable_thinking": False}}),
    (r"\.(z\.ai|bigmodel\.cn|moonshot\.(ai|cn))\b", r"glm|kimi", {"chat": _THINKING_OFF}),
)


def little_thinking(field: Callable[[str], Any], dialect: str, host: str, model: str) -> Json:
    """`field` gives the value of a field of the client's request. Its fields come first, as they are known to work."""
    if lowered := dict(_lowered_fields(field)):
        return lowered
    for host_pattern, model_pattern, fields in _THINK_BY_DEFAULT:
        if re.search(host_pattern, host) and re.search(model_pattern, model[:MAX_NAME], re.IGNORECASE):
            return fields.get(dialect, {})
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
