"""The limits that a run needs."""

import glob
from math import ceil

from msgspec.structs import astuple

from loopstop.analysis.limit_values import as_toml, rounded_up
from loopstop.analysis.reports.key_names import NamedKey
from loopstop.analysis.reports.runs import Run
from loopstop.analysis.reports.units import IN_ORDER
from loopstop.config import Config
from loopstop.config.policies import LIMIT_FIELDS
from loopstop.config.tables import SettingPath
from loopstop.guard.policy import BALANCED, UNLIMITED, Scope
from loopstop.guard.spending.budgets import MEASURES, SUBJECTS, Account, CostEstimate, to_go_on
from loopstop.guard.spending.spend import DOLLAR, NOTHING, Spend
from loopstop.guard.verdicts import BUDGET_REASONS, Reason
from loopstop.store.accounts import SUMS
from loopstop.store.base import Store
from loopstop.store.links import decode_turn_state
from loopstop.store.payers import OF_TEAM, OF_USER, Payer, period_of
from loopstop.store.rotations import HAS_FIRST_KEY

Settings = dict[SettingPath, str]  # values as TOML spells them, by their place in a policy or in `OWNERS`

# A finished run gets MARGIN times what it needed. An unfinished one gets AMPLE times what it had needed so far, capped
# at the default limit, but never less than AT_LEAST times.
MARGIN = 1.5
AMPLE = 20
AT_LEAST = 2

OWNERS = ("users", "teams")  # the tables that are in no policy
UNKNOWN_USER = "NAME"


async def higher_limits(store: Store, config: Config | None, key: NamedKey, run: Run) -> Settings:
    """The limit that stopped the run, and each other limit that it would meet next."""
    if not (run.reason in BUDGET_REASONS or run.finished):
        return {}
    scope, needs = run.stop_scope or Scope.RUN, astuple(await _needs(store, run))
    own_limits = UNLIMITED if scope is Scope.COMMAND else key.policy.final_run
    checkpoints, finals = astuple(key.policy.checkpoints), astuple(key.policy.final_run)
    met = Account(scope, UNLIMITED, NOTHING, owner=_owner_of_stop(run))
    shared = [(each, astuple(await _used(store, key, run, each))) for each in _shared_accounts(config, key, run, met)]
    settings: Settings = {}
    for at, (measure, need, default) in enumerate(zip(MEASURES, needs, astuple(BALANCED.run), strict=True)):
        # A need of 0 means that it is not known, such as the dollars of a model that never answered.
        room = MARGIN * need if run.finished else max(AT_LEAST * need, min(AMPLE * need or default, default))
        for account, used in shared:
            limit = astuple(account.limits)[at]
            if (account is met and measure is run.reason) or (limit is not None and limit < used[at] + need):
                settings[*_table_of(account), measure.value] = _spelled(measure, used[at] + room)
        if checkpoints[at] and scope is Scope.RUN:  # a written limit is final, so it must allow no less than they did
            room = max(room, finals[at])
        if (limit := astuple(own_limits)[at]) is not None and limit < (need if run.finished or not need else room):
            settings[Scope.RUN.value, measure.value] = _spelled(measure, room)
        if measure is run.reason and scope in (Scope.RUN, Scope.COMMAND):
            settings[scope.value, measure.value] = _spelled(measure, room)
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


def _owner_of_stop(run: Run) -> str:
    """The end user or the team whose budget stopped it. Of a key's teams, only the finding says which it was."""
    if run.stop_scope in OF_TEAM:
        before, after = SUBJECTS[run.stop_scope].split("{owner}")
        return run.finding.removeprefix(before).rpartition(after)[0]
    return run.user


def _shared_accounts(config: Config | None, key: NamedKey, run: Run, met: Account) -> list[Account]:
    """Those that the run shares with others, if a budget stopped it. Without a configuration, only `met` is known."""
    if run.reason not in BUDGET_REASONS or met.scope is Scope.COMMAND:
        return []
    accounts = [Account(Scope.SESSION, key.policy.session, NOTHING)]
    if config:
        teams, user_limits = config.owners.teams_of(key.name), config.owners.limits_of(run.user, key.policy.user)
        payer = Payer(0, key.sha256, key.name, key.policy, teams=teams, user=run.user, user_limits=user_limits)
        accounts += payer.periods(run.last_at.timestamp())
    return accounts if met.scope is Scope.RUN else [*accounts, met]


def _table_of(account: Account) -> SettingPath:
    """An end user gets an exception, which outranks any other. Its name is escaped, or "*" would cover everyone."""
    owner, period = str(account.owner), account.scope.rpartition(".")[2]
    if account.scope in OF_USER:
        return "users", glob.escape(owner) or UNKNOWN_USER, period
    return ("teams", owner, period) if account.scope in OF_TEAM else (period,)


async def _used(store: Store, key: NamedKey, run: Run, account: Account) -> Spend:
    """What has been spent in the run's session, or by the account's owner on the day or in the month of its stop."""
    period = [*map(str, period_of(account.scope, (run.stopped_at or run.last_at).timestamp()))]
    in_period, keys = "day >= ? AND day < ?", (run.key_sha256, key.name, key.sha256)
    of_key = f"(key = ? OR key IN (SELECT sha256 FROM issued_keys WHERE name = ?) OR {HAS_FIRST_KEY})"
    if account.scope is Scope.SESSION:
        rows, arguments = "sessions WHERE id = ?", [run.session]
    elif account.scope in OF_TEAM:
        rows, arguments = f"team_days WHERE team = ? AND {in_period}", [str(account.owner), *period]
    elif account.scope in OF_USER:
        rows, arguments = f"spend_days WHERE end_user = ? AND {of_key} AND {in_period}", [run.user, *keys, *period]
    else:
        rows, arguments = f"key_days WHERE {of_key} AND {in_period}", [*keys, *period]
    (row,) = await store.read(f"SELECT {SUMS} FROM {rows}", *arguments)
    return Spend(*map(ceil, row))


def _spelled(measure: Reason, amount: float) -> str:
    limit = rounded_up(amount)
    if measure is Reason.TIME:
        limit = ceil(limit / 60) * 60  # whole minutes
    return as_toml(LIMIT_FIELDS.get(measure, measure), limit)
