"""Every setting of the file, with its reader. The defaults stand in `settings` and `guard.policy`."""

from collections.abc import Mapping

from loopstop.config import aws, values
from loopstop.config.tables import Liftable, Named, Shape, specificity
from loopstop.config.values import choice, count, dollars, duration, each, flag, or_none, text, timeout
from loopstop.guard.policy import POLICY_SCOPES, PROFILES


def _signals(value: object) -> frozenset[str]:
    from loopstop.guard.signals import SIGNALS  # most commands never need the signals' dependencies

    # "unmoved" names the part of "loop" that asks about a long stretch of changes with nothing new read.
    # "subagents" names the checkpoint at a number of sub-agents.
    return frozenset(each(choice(*SIGNALS, "unmoved", "subagents"))(value))


def _models(value: object) -> tuple[tuple[str, str], ...]:
    """One model, or a table of them by a pattern for the run's own."""
    if not isinstance(value, Mapping):
        return (("*", model),) if (model := or_none(text)(value)) else ()
    if any(isinstance(model, Mapping) for model in value.values()):
        raise ValueError('a name with a dot needs quotes, as in { "gpt-5.5" = "gpt-5.4-mini" }')
    return tuple((pattern, text(value[pattern])) for pattern in sorted(value, key=specificity, reverse=True))


LIMITS = Liftable(
    rounds=or_none(count()),
    tool_calls=or_none(count()),
    tokens=or_none(count()),
    dollars=or_none(dollars),
    time=or_none(duration),
)

PERIODS = Liftable(day=LIMITS, month=LIMITS)

TOOL: dict[str, Shape] = {
    "attempts": count(1),
    "backoff": duration,
    "timeout": or_none(timeout),
    "breaker": {"outages": count(), "window": timeout, "cooldown": duration, "scope": choice("session", "key")},
    "polling": flag,
    "exempt": flag,
    "backup": or_none(text),
    "ignore_lines": each(text),
    "idempotent": flag,
}

POLICY: dict[str, Shape] = {
    "profile": choice(*PROFILES),
    "enforce": flag,
    **{scope.value: LIMITS for scope in POLICY_SCOPES},
    "user": PERIODS,
    "needs_price": flag,
    "tell_budget": flag,
    "plan_reserve": or_none(values.percent),
    "contract": choice("when_needed", "always"),
    "on_stop": choice("answer", "error"),
    "stop_message": or_none(values.paragraph),
    "terminal_tool": or_none(text),
    "stop_word": or_none(text),
    "useless_streak": count(1),
    "identical_calls": or_none(count(1)),
    "failures_running": or_none(count(1)),
    "judge": {"enabled": flag, "model": or_none(text), "timeout": timeout},
    "opinion": {"enabled": flag, "model": _models, "upstream": or_none(text), "timeout": timeout, "declaration": flag},
    "fold": flag,
    "rescue": {"model": _models, "steps": count()},
    "signals_off": _signals,
    "tools": Named(TOOL),
}

UPSTREAM: dict[str, Shape] = {
    "url": values.base_url,
    "provider": lambda value: text(value).lower(),
    "key_env": values.variable,
    "key_file": text,
    "key_header": values.header,
    "aws_credentials": aws.source,
    "aws_region": text,
}

PRICE: dict[str, Shape] = {
    **dict.fromkeys(("input", "output", "reasoning"), dollars),
    **dict.fromkeys(("cache_read", "cache_write", "cache_write_hour", "cache_write_12h"), dollars),
    **dict.fromkeys(("input_audio", "input_image", "input_video", "output_audio"), dollars),
    **dict.fromkeys(("cache_read_audio", "cache_read_image"), dollars),
    "same_as": text,
    "multipliers": values.multipliers,
}

FILE: dict[str, Shape] = {
    "host": text,
    "port": count(0, 65535),
    "db": values.database,
    "upstream": values.name_or_base_url,
    "anthropic_upstream": values.name_or_base_url,
    "unknown_keys": choice("forward", "refuse"),
    "upstream_timeout": timeout,
    "drain": duration,
    "cache": values.size,
    "retention": or_none(values.age),
    "excerpts": flag,
    "folders": flag,
    "webhook": or_none(values.url),
    "notify": flag,
    "on_alert": values.program,
    "policy": POLICY,
    "keys": Named({"sha256": values.sha256, "upstream": text, "policy": POLICY}),
    "teams": Named({"keys": each(text), **PERIODS}),
    "users": Named(PERIODS),
    "upstreams": Named(UPSTREAM),
    "mcp": Named({"url": values.url}),
    "prices": Named(PRICE),
    "embedder": {"model": text, "backend": choice("onnx", "sentence-transformers", "off")},
    "dashboard": {"hosts": each(lambda value: text(value).lower()), "token_file": text, "url": values.url},
}
