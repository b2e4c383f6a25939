"""Who, which model and which day cost most. It reads daily totals, which outlive the runs."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import date
from enum import StrEnum
from functools import cache
from operator import attrgetter, itemgetter, sub

from msgspec import Struct

from loopstop.analysis.reports.key_names import KeyNames
from loopstop.analysis.wording import count, dollars
from loopstop.config import Config
from loopstop.guard.spending.spend import DOLLAR
from loopstop.store.base import Row, Store

COSTLIEST = 5  # how many of each the overview lists

_FIGURES = ("requests", "tokens", "money", "notional", "estimated", "unpriced")
_SUMS = ", ".join(f"CAST(COALESCE(SUM({column}), 0) AS BIGINT)" for column in _FIGURES)
_IN_PERIOD = "day >= ? AND day <= ?"
_OF_USERS = f"FROM spend_days WHERE {_IN_PERIOD} AND end_user > ''"

Figures = Sequence[int]  # the values of `_FIGURES`
Labels = tuple[str, ...]


class Dimension(StrEnum):
    TEAM = "team"
    KEY = "key"
    USER = "user"
    MODEL = "model"
    DAY = "day"

    def label(self, row: "Cost") -> str:
        return getattr(row, self) or ("(none)" if self is Dimension.TEAM else "(unknown)")


class Period(Struct, frozen=True):
    """Whole days in UTC, both included."""

    since: date
    until: date

    @property
    def days(self) -> tuple[str, str]:
        return str(self.since), str(self.until)


class Cost(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """It has the names that were asked for. An empty one stands for no team, or for an unknown user or model."""

    team: str | None = None  # for a key in several teams, all of them, so that its spend counts once
    key: str | None = None
    user: str | None = None
    model: str | None = None
    day: str | None = None
    requests: int
    tokens: int
    dollars: float
    notional_dollars: float  # of `dollars`, those that a subscription covers
    estimated_dollars: float  # of `dollars`, those for which the provider did not report the tokens
    unpriced_tokens: int  # of `tokens`, those that `dollars` leaves out

    @property
    def caveats(self) -> str:
        """What the dollars include that is not billed or not exact, and what they leave out."""
        parts = ((self.notional_dollars, "notional"), (self.estimated_dollars, "estimated"))
        found = [f"{dollars(part)} {word}" for part, word in parts if part]
        return ", ".join([*found, f"{count(self.unpriced_tokens)} tokens unpriced"] if self.unpriced_tokens else found)


class Breakdown(Struct, frozen=True):
    since: date
    until: date
    by: list[Dimension]
    total: Cost
    rows: list[Cost]  # the costliest first
    rows_total: int


class Costliest(Struct, frozen=True):
    since: date
    until: date
    total: Cost
    by: dict[Dimension, list[Cost]]  # teams and users only if they have a name


def dimensions_of(text: str) -> list[Dimension]:
    """Reads a list such as "key,model". Raises `ValueError` with words for the user."""
    names = dict.fromkeys(name.strip().lower() for name in text.split(","))
    if unknown := [name for name in names if name not in set(Dimension)]:
        raise ValueError(f"by: cannot group by {unknown[0]!r}; choose from {', '.join(Dimension)}, with commas between")
    return [Dimension(name) for name in names]


def period_of(since: str, until: str, today: date) -> Period:
    """Either may be empty. It then ends today, and begins with its last month. Raises `ValueError`, as above."""
    last = _date("until", until) if until else today
    first = _date("since", since) if since else last.replace(day=1)
    if first > last:
        raise ValueError(f"since: {first} is after {'the last day' if until else 'today'}, {last} (UTC)")
    return Period(first, last)


def _date(name: str, text: str) -> date:
    try:
        return date.fromisoformat(text)
    except ValueError:
        raise ValueError(f"{name}: {text!r} is not a date; write one as YYYY-MM-DD, such as 2027-01-31") from None


async def read_spend(
    store: Store,
    config: Config,
    names: KeyNames,
    period: Period,
    by: list[Dimension],
    limit: int | None = None,
) -> Breakdown:
    if by == [Dimension.USER] and limit is not None:
        return await _read_by_user(store, period, limit)
    others = [each for each in by if each is not Dimension.USER]
    # In the order of the table's primary key, which spares SQLite the sorting. A team may be known only by its key.
    needed = {*others, "key"} if Dimension.TEAM in by else {*others}
    columns = [column for column in ("key", "day", "model", "team") if column in needed]
    grouping = ", ".join(["end_user", *columns])
    rows = await store.read(
        f"""SELECT {_SUMS}, {grouping} FROM spend_days
        WHERE {_IN_PERIOD} {"" if Dimension.USER in by else "AND end_user = ''"} GROUP BY {grouping}""",
        *period.days,
    )

    @cache
    def labels(values: tuple[str, ...]) -> tuple[str, ...]:
        found = dict(zip(columns, values, strict=True))
        if "key" in found:
            key = names[found["key"]]
            # What a key spent before it had a team goes to the teams that it has now.
            found |= {
                "key": key.label,
                "team": found.get("team") or ", ".join(each.name for each in config.owners.teams_of(key.name)),
            }
        return tuple(found[each] for each in others)

    def breakdown() -> Breakdown:
        parts, total = _grouped(rows, labels)
        fields = {values: dict(zip(map(str, others), values, strict=True)) for values in parts}
        costs = [
            _cost(figures, user if others != by else None, **fields[values])
            for values in sorted(parts)
            for user, figures in sorted(parts[values].items())
        ]
        return Breakdown(period.since, period.until, by, _cost(total), _ranked(costs)[:limit], len(costs))

    return await asyncio.to_thread(breakdown)  # so that very many users do not hold up streams


async def read_costliest(store: Store, config: Config, names: KeyNames, period: Period) -> Costliest:
    by: dict[Dimension, list[Cost]] = {dimension: [] for dimension in Dimension}
    for dimension in (Dimension.TEAM, Dimension.KEY, Dimension.MODEL, Dimension.DAY):
        found = await read_spend(store, config, names, period, [dimension], COSTLIEST + 1)
        by[dimension] = [row for row in found.rows if row.team != ""][:COSTLIEST]
    by[Dimension.USER] = await _costliest_users(store, period, COSTLIEST)
    return Costliest(period.since, period.until, found.total, by)


async def _read_by_user(store: Store, period: Period, limit: int) -> Breakdown:
    """There may be a million users, so only the costliest leave the store."""
    costs, (total,), (named,), ((users,),) = await asyncio.gather(
        _costliest_users(store, period, limit),
        store.read(f"SELECT {_SUMS} FROM spend_days WHERE {_IN_PERIOD} AND end_user = ''", *period.days),
        store.read(f"SELECT {_SUMS} {_OF_USERS}", *period.days),
        store.read(f"SELECT COUNT(*) FROM (SELECT DISTINCT end_user {_OF_USERS}) users", *period.days),
    )
    unknown = [_cost(rest, "")] if any(rest := _left(total, named)) else []
    rows = _ranked(unknown + costs)[:limit]
    return Breakdown(period.since, period.until, [Dimension.USER], _cost(total), rows, users + len(unknown))


async def _costliest_users(store: Store, period: Period, limit: int) -> list[Cost]:
    # PostgreSQL adds floating-point numbers twice as fast as large integers.
    order = ", ".join(f"SUM(CAST({column} AS DOUBLE PRECISION)) DESC" for column in ("money", "tokens"))
    rows = await store.read(
        f"""SELECT {_SUMS}, end_user FROM spend_days WHERE {_IN_PERIOD} AND end_user IN (
            SELECT end_user {_OF_USERS} GROUP BY end_user ORDER BY {order}, end_user LIMIT {limit:d})
        GROUP BY end_user ORDER BY end_user""",
        *period.days * 2,
    )
    return _ranked([_cost(figures, user) for *figures, user in rows])


def _ranked(costs: list[Cost]) -> list[Cost]:
    """The costliest first. Equals keep their order."""
    return sorted(sorted(costs, key=attrgetter("tokens"), reverse=True), key=attrgetter("dollars"), reverse=True)


def _grouped(
    rows: Sequence[Row], labels: Callable[[Labels], Labels]
) -> tuple[Mapping[Labels, Mapping[str, Figures]], Figures]:
    """Adds up the rows that have the same user and labels, and gives their total too.

    A row without a user is that of all requests. So what the named users leave of it is the unknown user's.
    """
    size = len(_FIGURES)
    parts: defaultdict[Labels, dict[str, Figures]] = defaultdict(dict)
    for row in rows:
        users, user, figures = parts[labels(tuple(row[size + 1 :]))], row[size], row[:size]
        users[user] = _sum([users[user], figures]) if user in users else figures
    total = _sum([users[""] for users in parts.values()])
    for users in parts.values():
        everyone = users.pop("")
        if any(rest := _left(everyone, _sum(users.values()))):
            users[""] = rest
    return parts, total


def _sum(rows: Collection[Figures]) -> Figures:
    return [sum(map(itemgetter(index), rows)) for index in range(len(_FIGURES))]


def _left(whole: Figures, part: Figures) -> Figures:
    return list(map(sub, whole, part))


def _cost(figures: Figures, user: str | None = None, **names: str) -> Cost:
    requests, tokens, money, notional, estimated, unpriced = figures
    return Cost(
        **names,
        user=user,
        requests=requests,
        tokens=tokens,
        dollars=money / DOLLAR,
        notional_dollars=notional / DOLLAR,
        estimated_dollars=estimated / DOLLAR,
        unpriced_tokens=unpriced,
    )
