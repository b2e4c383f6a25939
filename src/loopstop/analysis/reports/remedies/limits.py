"""The limits that a run needs."""

from math import ceil

from msgspec.structs import astuple

from loopstop.analysis.limit_values import as_toml, rounded_up
from loopstop.analysis.reports.key_names import NamedKey
from loopstop.analysis.reports.runs import Run
from loopstop.analysis.reports.units import IN_ORDER
from loopstop.config.policies import LIMIT_FIELDS
from loopstop.config.tables import SettingPath
from loopstop.guard.policy import BALANCED, UNLIMITED, Scope
from loopstop.guard.spending.budgets import CostEstimate, to_go_on
from loopstop.guard.spending.spend import DOLLAR, Spend
from loopstop.guard.verdicts import BUDGET_REASONS, Reason
from loopstop.store.accounts import SUMS, day_of
from loopstop.store.base import Store
from loopstop.store.links import decode_turn_state
from loopstop.store.rotations import HAS_FIRST_KEY

Settings = dict[SettingPath, str]  # values as TOML spells them, by their place in a policy

# A finished run gets MARGIN times what it needed. An unfinished one gets AMPLE times what it had needed so far, capped
# at the default limit, but never less than AT_LEAST times.
MARGIN = 1.5
AMPLE = 20
AT_LEAST = 2

# In the order of `Spend` and `Limits`. Each value is the name of the setting.
_MEASURES = (Reason.ROUNDS, Reason.TOOL_CALLS, Reason.TOKENS, Reason.DOLLARS, Reason.TIME)


async def higher_limits(store: Store, key: NamedKey, run: Run) -> Settings:
    """The limit that stopped the run, and each other limit on a run that it would meet next."""
    if not (run.reason in BUDGET_REASONS or run.finished):
        return {}
    scope, needs = run.stop_scope or Scope.RUN, astuple(await _needs(store, run))
    own_limits = UNLIMITED if scope is Scope.COMMAND else key.policy.final_run
    checkpoints, finals = astuple(key.policy.checkpoints), astuple(key.policy.final_run)
    settings: Settings = {}
    for at, (measure, need, default) in enumerate(zip(_MEASURES, needs, astuple(BALANCED.run), strict=True)):
        # A need of 0 means that it is not known, such as the dollars of a model that never answered.
        room = MARGIN * need if run.finished else max(AT_LEAST * need, min(AMPLE * need or default, default))
        if checkpoints[at] and scope is Scope.RUN:  # a written limit is final, so it must allow no less than they did
            room = max(room, finals[at])
        if (limit := astuple(own_limits)[at]) is not None and limit < (need if run.finished or not need else room):
            settings[Scope.RUN.value, measure.value] = _spelled(measure, room)
        if measure is run.reason:
            used = astuple(await _used_with_others(store, key, run, scope))[at]
            settings[scope.value, measure.value] = _spelled(measure, used + room)
    if scope is not Scope.COMMAND and (Scope.RUN, Reason.DOLLARS) in settings and _had_default_dollars(key, run):
        settings["needs_price",] = "false"  # or the new limit would turn away models without a price
    return settings


def _had_default_dollars(key: NamedKey, run: Run) -> bool:
    """Whether the run had the default dollar limit. Its spend must fit that, since no --config may have been given."""
    default = BALANCED.run.money or 0
    was_near = AT_LEAST * run.spend.dollars * DOLLAR > default
    return was_near and key.policy.run.money == default and not key.policy.needs_price


async def _needs(store: Store, run: Run) -> Spend:
    """What it spent, and what the guard would want to be left for one more step like its largest."""
    ((tokens, price, seconds, trail),) = await store.read(
        f"""SELECT MAX(tokens), MAX(money / NULLIF(tokens, 0)), MAX(seconds),
            (SELECT trail FROM turns WHERE run = ? {IN_ORDER} DESC LIMIT 1) FROM turns WHERE run = ?""",
        *[int(run.id)] * 2,
    )
    # A request that was turned away spent nothing, but the size of its prompt is known.
    prompt = max(tokens or 0, decode_turn_state(trail).prompt if trail else 0)
    more = to_go_on(CostEstimate(prompt, None, price or 0, price or 0, growth=prompt, step_seconds=seconds or 0))
    spend = run.spend
    return Spend(spend.rounds, spend.tool_calls, spend.tokens, ceil(spend.dollars * DOLLAR), spend.seconds) + more


async def _used_with_others(store: Store, key: NamedKey, run: Run, scope: Scope) -> Spend:
    """What has been spent in the run's session, or on the day or in the month of its stop."""
    if scope is Scope.SESSION:
        (row,) = await store.read(f"SELECT {SUMS} FROM sessions WHERE id = ?", run.session)
    elif scope in (Scope.DAY, Scope.MONTH):
        day = day_of((run.stopped_at or run.last_at).timestamp())
        (row,) = await store.read(
            f"""SELECT {SUMS} FROM key_days WHERE day LIKE ?
            AND (key = ? OR key IN (SELECT sha256 FROM issued_keys WHERE name = ?) OR {HAS_FIRST_KEY})""",
            *(day if scope is Scope.DAY else f"{day[:7]}%", run.key_sha256, key.name, key.sha256),
        )
    else:
        return Spend()
    return Spend(*map(ceil, row))


def _spelled(measure: Reason, amount: float) -> str:
    limit = rounded_up(amount)
    if measure is Reason.TIME:
        limit = ceil(limit / 60) * 60  # whole minutes
    return as_toml(LIMIT_FIELDS.get(measure, measure), limit)
