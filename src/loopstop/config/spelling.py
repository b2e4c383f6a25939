"""Writes a policy back as TOML, with every setting spelled out."""

import json
from collections.abc import Iterator
from decimal import Decimal

from msgspec import Struct
from msgspec.structs import asdict

from loopstop.config.policies import LIMIT_FIELDS
from loopstop.config.schema import LIMITS
from loopstop.config.tables import SettingPath, dotted, quoted
from loopstop.guard.policy import DEFAULT_TOOL, Policy
from loopstop.guard.spending.spend import dollars_of

LIMIT_SETTINGS = {LIMIT_FIELDS.get(name, name): name for name in LIMITS}  # by field
_DURATIONS = ("seconds", "backoff", "timeout", "window", "cooldown")


def policy_as_toml(policy: Policy, place: SettingPath = ("policy",)) -> str:
    fields = asdict(policy)
    del fields["written_limits"], fields["waives_price"]  # no settings: they tell what was written
    if not (policy.needs_price or policy.waives_price):  # written down, it would hold for end users and teams too
        del fields["needs_price"]
    tools = dict(fields.pop("tools"))
    tools.setdefault("*", DEFAULT_TOOL)
    lines = [f"[{dotted(place)}]", *_assignments(fields)]
    if defaults := [LIMIT_SETTINGS[name] for name, limit in asdict(policy.checkpoints).items() if limit]:
        lines += [f"# These limits of a run are defaults, and become final if you copy them: {', '.join(defaults)}"]
    for pattern, tool in tools.items():
        lines += ["", f"[{dotted((*place, 'tools', pattern))}]", *_assignments(asdict(tool))]
    return "\n".join(lines)


def _assignments(fields: dict[str, object]) -> Iterator[str]:
    for field, value in fields.items():
        if (field, value) != ("declaration", None):  # that default has no spelling, since it depends on the key
            yield f"{LIMIT_SETTINGS.get(field, field)} = {_value(field, value)}"


def _value(field: str, value: object) -> str:
    if value is None:
        return "{ enabled = false }" if field == "judge" else '"none"'
    if field == "model" and isinstance(value, tuple):
        entries = (f"{quoted(pattern)} = {quoted(model)}" for pattern, model in value)
        return f"{{ {', '.join(entries)} }}" if value else '"none"'
    if isinstance(value, Struct):
        return f"{{ {', '.join(_assignments(asdict(value)))} }}"
    if isinstance(value, float) and field in _DURATIONS:
        length, unit = next(((n, u) for n, u in ((3600, "h"), (60, "m")) if value and not value % n), (1, "s"))
        return f'"{Decimal(repr(value / length)).normalize():f}{unit}"'
    if field == "plan_reserve":
        return f'"{Decimal(repr(value)).normalize():f}%"'
    if type(value) is int:
        return f"{dollars_of(value):f}" if field == "money" else f"{value:_}"
    return json.dumps(sorted(value) if isinstance(value, frozenset) else value, ensure_ascii=False)
