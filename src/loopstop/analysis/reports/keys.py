"""What each key has spent, beside its budgets. Totals come from `key_days`: forks would count twice in `runs`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from datetime import date

from msgspec import Struct
from msgspec.structs import replace

from loopstop.analysis.reports.key_names import KeyStatus, NamedKey
from loopstop.analysis.reports.units import Totals, each_totals, midnight, moment, sums, totals_of
from loopstop.guard.policy import Policy, Scope
from loopstop.guard.spending.budgets import NEARLY_SPENT
from loopstop.guard.spending.spend import DOLLAR
from loopstop.store import accounts
from loopstop.store.base import Store, among

HISTORY_DAYS = 30
SPENT = 0.98  # the share at which a budget counts as spent, since requests stop just short of a limit
# A budget with no room for this many average requests is nearly spent. A run needs room for two more, and its last
# requests are twice its average.
LAST_REQUESTS = 5


class Budget(Struct, frozen=True):
    scope: Scope  # day or month
    measure: str  # a field of `Totals`
    limit: float
    used: float

    @property
    def share(self) -> float:
        return self.used / self.limit if self.limit else 1.0


class Day(Struct, frozen=True):
    day: date
    spend: Totals


class KeySpend(Struct, frozen=True, kw_only=True):
    key: str  # its name, or the start of its SHA-256
    sha256: str
    status: KeyStatus
    profile: str
    enforced: bool
    period: Totals
    today: Totals
    month: Totals
    budgets: list[Budget]  # the fullest first
    spent: Budget | None  # one of them that has run out
    days: list[Day] = []  # of the last `HISTORY_DAYS`, those with any spend


async def read_keys(store: Store, names: Mapping[str, NamedKey], now: float, since: date) -> list[KeySpend]:
    """Every key used this month or since `since`, without `days`. Sorted by the fullest budget, then by cost."""
    today = moment(now).date()
    month = today.replace(day=1)
    columns = ", ".join(sums(f"day >= '{start}'") for start in (since, today, month))
    rows = await store.read(f"SELECT key, {columns} FROM key_days WHERE day >= ? GROUP BY key", str(min(since, month)))
    keys: dict[str, NamedKey] = {}
    spent: defaultdict[str, list[Totals]] = defaultdict(lambda: [Totals()] * 3)
    for sha256, *spend in rows:
        key = names.get(sha256) or NamedKey(sha256)
        keys[key.sha256] = key
        spent[key.sha256] = [one + other for one, other in zip(spent[key.sha256], each_totals(spend), strict=True)]
    stopped = await store.read(
        """SELECT key FROM key_days WHERE day = ? AND exhausted = 1 UNION SELECT key FROM runs
        WHERE stopped_at >= ? AND (stop_scope = 'month' OR (stop_scope = 'day' AND stopped_at >= ?))""",
        *(str(today), midnight(month), midnight(today)),
    )
    met_limit = {names[sha256].sha256 for (sha256,) in stopped if sha256 in names}
    return sorted((_spend_of(key, spent[sha256], sha256 in met_limit) for sha256, key in keys.items()), key=_urgency)


async def with_days(store: Store, names: Mapping[str, NamedKey], keys: list[KeySpend], since: date) -> list[KeySpend]:
    days: dict[str, defaultdict[str, Totals]] = {key.sha256: defaultdict(Totals) for key in keys}
    if hashes := [sha256 for sha256, key in names.items() if key.sha256 in days]:
        sql = f"SELECT key, day, {accounts.TOTALS} FROM key_days WHERE key {among(hashes)} AND day >= ? ORDER BY day"
        for sha256, day, *spend in await store.read(sql, *hashes, str(since)):
            days[names[sha256].sha256][day] += totals_of(spend)
    return [
        replace(key, days=[Day(date.fromisoformat(day), spend) for day, spend in days[key.sha256].items()])
        for key in keys
    ]


def _spend_of(key: NamedKey, spent: list[Totals], met_limit: bool) -> KeySpend:
    period, today, month = spent
    budgets = [*_budgets(key.policy, Scope.DAY, today), *_budgets(key.policy, Scope.MONTH, month)]
    budgets = [] if key.status is KeyStatus.REVOKED else sorted(budgets, key=lambda budget: -budget.share)
    rounds = {Scope.DAY: today.rounds, Scope.MONTH: month.rounds}
    return KeySpend(
        key=key.label,
        sha256=key.sha256,
        status=key.status,
        profile=key.policy.profile,
        enforced=key.policy.enforce,
        period=period,
        today=today,
        month=month,
        budgets=budgets,
        spent=next((each for each in budgets if _is_spent(each, rounds[each.scope], met_limit)), None),
    )


def _is_spent(budget: Budget, rounds: int, met_limit: bool) -> bool:
    """Having met a limit is not enough, since the limit may have been raised afterwards."""
    usual_request = budget.used / max(rounds, 1)
    is_nearly_spent = budget.share >= NEARLY_SPENT or budget.used + LAST_REQUESTS * usual_request > budget.limit
    return budget.share >= SPENT or (met_limit and is_nearly_spent)


def _budgets(policy: Policy, scope: Scope, used: Totals) -> Iterator[Budget]:
    limits = policy.limits(scope)
    if limits.money is not None:
        yield Budget(scope, "dollars", limits.money / DOLLAR, used.dollars)
    for measure in ("tokens", "rounds", "tool_calls", "seconds"):
        if (limit := getattr(limits, measure)) is not None:
            yield Budget(scope, measure, limit, getattr(used, measure))


def _urgency(key: KeySpend) -> tuple[float, float, int, str]:
    return -key.budgets[0].share if key.budgets else 1.0, -key.period.dollars, -key.period.tokens, key.key
