"""What each key and team has spent, beside its budgets. Totals are daily ones: forks would count twice in `runs`."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import date
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import astuple, replace

from loopstop.analysis.reports.key_names import KeyNames, KeyStatus, NamedKey
from loopstop.analysis.reports.units import Totals, each_totals, moment, sums, totals_of
from loopstop.analysis.wording import amount
from loopstop.config import Config
from loopstop.config.owners import Team
from loopstop.guard.policy import BALANCED, Scope
from loopstop.guard.spending.budgets import NEARLY_SPENT, Account
from loopstop.guard.spending.spend import DOLLAR, Spend
from loopstop.guard.verdicts import Reason
from loopstop.store import accounts
from loopstop.store.base import Store, among
from loopstop.store.budget_alerts import measure_run_out
from loopstop.store.payers import DAILY, OF_TEAM, Payer

HISTORY_DAYS = 30
KEYS_AT_ONCE = 100  # so that very many keys do not hold up streams
TOO_LITTLE = "had too little left for a request"

_NOTHING = (Totals(),) * 3  # in the period, today and this month


class Budget(Struct, frozen=True):
    scope: Scope  # day or month
    measure: str  # a field of `Totals`
    limit: float
    used: float
    team: str = ""  # empty for a key's own

    @property
    def share(self) -> float:
        return self.used / self.limit if self.limit else 1.0

    @property
    def has_room(self) -> bool:
        """One that has turned a large request away may still have room for smaller ones."""
        return self.share < NEARLY_SPENT

    def __str__(self) -> str:
        return f"{self.share:.0%} of {amount(self.limit, self.measure)} a {self.scope}"


class Day(Struct, frozen=True):
    day: date
    spend: Totals


class Spender(Struct, frozen=True, kw_only=True):
    enforced: bool
    period: Totals
    today: Totals
    month: Totals
    budgets: list[Budget] = []  # its own, the fullest first
    spent: Budget | None = None  # of those that have run out, the one that resets last; for a key it may be a team's
    resets: date | None = None  # the day on which that one does

    @property
    def state(self) -> str:
        """Empty unless a budget has run out."""
        if not self.spent:
            return ""
        whose = f"Team {self.spent.team}'s" if self.spent.team else "Its"
        what = TOO_LITTLE if self.spent.has_room else "is spent"
        return f"{whose} {self.spent.scope} {what}. {effect(self.enforced, self.resets)}"


class KeySpend(Spender, frozen=True, kw_only=True):
    key: str  # its name, or the start of its SHA-256
    sha256: str
    status: KeyStatus
    profile: str
    teams: list[str]
    days: list[Day] = []  # of the last `HISTORY_DAYS`, those with any spend


class TeamSpend(Spender, frozen=True, kw_only=True):
    team: str
    keys: list[str]  # the names and patterns that it lists


S = TypeVar("S", bound=Spender)


def effect(enforced: bool, resets: date | None) -> str:
    """Of a budget that has run out."""
    if enforced:
        return f"Requests that do not fit are turned away until {resets} at 00:00 UTC."
    return "It is only observed, so its requests still pass."


async def read_keys(
    store: Store, config: Config, names: KeyNames, now: float, since: date, also: Iterable[NamedKey] = ()
) -> tuple[list[KeySpend], list[TeamSpend]]:
    """Every team, and every key used this month or since `since`, without `days`. The fullest budget comes first."""
    today = moment(now).date()
    month = today.replace(day=1)
    columns, first = ", ".join(sums(f"day >= '{start}'") for start in (since, today, month)), str(min(since, month))
    spent: dict[str, tuple[NamedKey, Sequence[Totals]]] = {key.sha256: (key, _NOTHING) for key in also}
    for sha256, *spend in await store.read(f"SELECT key, {columns} FROM key_days WHERE day >= ? GROUP BY key", first):
        key = names[sha256]
        spent[key.sha256] = key, _added([spent.get(key.sha256, (key, _NOTHING))[1], each_totals(spend)])
    teams = {}
    for name, team in config.owners.teams.items():
        sql = f"""SELECT {columns} FROM (SELECT *, 0 AS unpriced, 0 AS notional FROM team_days) own
            WHERE team = ? AND day >= ?"""
        (charged,) = await store.read(sql, name, first)
        members = [(key, totals) for key, totals in spent.values() if team.has(key.name)]
        teams[name] = await _team_spend(store, config, team, each_totals(charged), members, now)
    keys = []
    for key, totals in spent.values():
        own_teams = [teams[team.name] for team in config.owners.teams_of(key.name)]
        keys.append(await _key_spend(store, key, totals, own_teams, now))
        if len(keys) % KEYS_AT_ONCE == 0:
            await asyncio.sleep(0)
    return sorted(keys, key=lambda key: (_urgency(key), key.key)), sorted(teams.values(), key=_urgency)


def first_keys(keys: list[KeySpend], count: int) -> list[KeySpend]:
    """The one that cost most is always among them."""
    top = max(keys, key=lambda key: (key.period.dollars, key.period.tokens), default=None)
    return [*keys[: count - 1], top] if count and top and top not in keys[:count] else keys[:count]


async def with_days(store: Store, names: KeyNames, keys: list[KeySpend], since: date) -> list[KeySpend]:
    days: dict[str, defaultdict[str, Totals]] = {key.sha256: defaultdict(Totals) for key in keys}
    if hashes := [sha256 for sha256, key in names.items() if key.sha256 in days]:
        sql = f"SELECT key, day, {accounts.TOTALS} FROM key_days WHERE key {among(hashes)} AND day >= ? ORDER BY day"
        for sha256, day, *spend in await store.read(sql, *hashes, str(since)):
            days[names[sha256].sha256][day] += totals_of(spend)
    return [
        replace(key, days=[Day(date.fromisoformat(day), spend) for day, spend in days[key.sha256].items()])
        for key in keys
    ]


async def _team_spend(
    store: Store,
    config: Config,
    team: Team,
    charged: Sequence[Totals],
    members: Sequence[tuple[NamedKey, Sequence[Totals]]],
    now: float,
) -> TeamSpend:
    # A key that joins brings its spend only at the team's next request. The team will then have at least this much.
    period, today, month = (
        Totals(*map(max, astuple(own), astuple(brought)))
        for own, brought in zip(charged, _added(totals for _, totals in members), strict=True)
    )
    enforced = any(key.policy.enforce for key, _ in members) if members else config.policy.enforce
    found = TeamSpend(
        team=team.name, keys=list(team.keys.entries), enforced=enforced, period=period, today=today, month=month
    )
    return await _with_budgets(store, found, Payer(0, "", "", BALANCED, teams=(team,)).periods(now))


async def _key_spend(
    store: Store, key: NamedKey, totals: Sequence[Totals], teams: Sequence[TeamSpend], now: float
) -> KeySpend:
    period, today, month = totals
    found = KeySpend(
        key=key.label,
        sha256=key.sha256,
        status=key.status,
        profile=key.policy.profile,
        teams=[team.team for team in teams],
        enforced=key.policy.enforce,
        period=period,
        today=today,
        month=month,
    )
    if key.status is KeyStatus.REVOKED:
        return found
    payer = Payer(0, key.sha256, key.name, key.policy, is_issued=key.status is KeyStatus.ISSUED)
    found = await _with_budgets(store, found, payer.periods(now))
    last = max((found, *teams), key=lambda each: each.resets or date.min)
    return found if last is found else replace(found, spent=last.spent, resets=last.resets)


async def _with_budgets(store: Store, spender: S, periods: Iterable[Account]) -> S:
    """`periods` are the accounts that its requests are weighed against, the day before the month."""
    budgets: list[Budget] = []
    for account in periods:
        scope, used = (Scope.DAY, spender.today) if account.scope in DAILY else (Scope.MONTH, spender.month)
        spend = Spend(used.rounds, used.tool_calls, used.tokens, round(used.dollars * DOLLAR), used.seconds)
        team, own = str(account.owner) if account.scope in OF_TEAM else "", {}
        for bound in account.bounds():
            measure = "seconds" if bound.reason is Reason.TIME else bound.reason.value
            limit = bound.limit / DOLLAR if bound.reason is Reason.DOLLARS else bound.limit
            own[bound.reason] = Budget(scope, measure, limit, getattr(used, measure), team)
        budgets += own.values()
        if reason := await measure_run_out(store, replace(account, spent=spend)):
            spender = replace(spender, spent=own[reason], resets=date.fromisoformat(account.resets))
    return replace(spender, budgets=sorted(budgets, key=lambda budget: -budget.share)) if budgets else spender


def _added(spends: Iterable[Sequence[Totals]]) -> list[Totals]:
    return [sum(rest, first) for first, *rest in zip(_NOTHING, *spends, strict=True)]


def _urgency(spender: Spender) -> tuple[float, float, int]:
    return -spender.budgets[0].share if spender.budgets else 1.0, -spender.period.dollars, -spender.period.tokens
