"""Makes a policy of its layers: a profile, the global settings, and a key's own."""

from fnmatch import fnmatchcase
from functools import reduce

from msgspec.structs import replace

from loopstop.config.tables import Table, merged, specificity
from loopstop.guard.policy import (
    BALANCED,
    NO_PERIOD_LIMITS,
    POLICY_SCOPES,
    PROFILES,
    BreakerPolicy,
    JudgePolicy,
    Limits,
    PeriodLimits,
    Policy,
    ToolPolicy,
)
from loopstop.guard.tool_patterns import split_pattern

# The file speaks of dollars and time, the guard of its own units.
LIMIT_FIELDS = {"dollars": "money", "time": "seconds"}


def layered(*layers: Table) -> Policy:
    """Later layers win, and whatever is written wins over the profile."""
    settings: Table = reduce(merged, layers, {})
    profile = PROFILES[settings.get("profile", BALANCED.profile)]
    settings["waives_price"] = settings.get("needs_price") is False
    settings.setdefault(
        "needs_price", any(settings.get(scope, {}).get("dollars") is not None for scope in POLICY_SCOPES)
    )
    settings["written_limits"] = profile.written_limits | {
        LIMIT_FIELDS.get(name, name) for name in settings.get("run", ())
    }
    for scope in POLICY_SCOPES:
        settings[scope.value] = _limits(settings.get(scope, {}), profile.limits(scope))
    settings["user"] = period_limits(settings.get("user", {}))
    if "judge" in settings:
        judge = dict(settings["judge"])
        settings["judge"] = JudgePolicy(**judge) if judge.pop("enabled", True) else None
    # An observed key changes nothing, so it spends nothing either, unless it says so.
    by_default = profile.opinion.enabled and settings.get("enforce", profile.enforce)
    settings["opinion"] = replace(profile.opinion, **{"enabled": by_default} | settings.get("opinion", {}))
    settings["rescue"] = replace(profile.rescue, **settings.get("rescue", {}))
    patterns = sorted(settings.get("tools", ()), key=_tool_specificity, reverse=True)
    settings["tools"] = tuple((pattern, _tool(pattern, layers)) for pattern in patterns)
    return replace(profile, **settings)


def period_limits(settings: Table, below: PeriodLimits = NO_PERIOD_LIMITS) -> PeriodLimits:
    return PeriodLimits(_limits(settings.get("day", {}), below.day), _limits(settings.get("month", {}), below.month))


def _limits(settings: Table, below: Limits) -> Limits:
    return replace(below, **{LIMIT_FIELDS.get(name, name): limit for name, limit in settings.items()})


def _tool(pattern: str, layers: tuple[Table, ...]) -> ToolPolicy:
    """A name or pattern inherits from each wider pattern that covers it."""
    settings: Table = {}
    for layer in layers:
        tools = layer.get("tools", {})
        for wider in sorted(tools, key=_tool_specificity):
            if wider == pattern or (_covers(wider, pattern) and _tool_specificity(wider) < _tool_specificity(pattern)):
                settings = merged(settings, tools[wider])
    breaker = BreakerPolicy(**settings.pop("breaker", {}))
    return ToolPolicy(breaker=breaker, **settings)


def _covers(wider: str, pattern: str) -> bool:
    outer, inner = split_pattern(wider), split_pattern(pattern)
    if outer.argument is not None and (inner.argument is None or not fnmatchcase(inner.argument, outer.argument)):
        return False
    return outer.fingerprints <= inner.fingerprints and fnmatchcase(inner.name, outer.name)


def _tool_specificity(pattern: str) -> tuple[object, ...]:
    """An entry with fingerprints comes before any without, and so does one with a pattern for an argument."""
    entry = split_pattern(pattern)
    argument = entry.argument
    return len(entry.fingerprints), argument is not None, specificity(entry.name), specificity(argument or "")
