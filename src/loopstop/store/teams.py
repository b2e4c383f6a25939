"""What each team has spent on each day. A row of its own keeps a request's cost the same however many keys it has."""

from collections import defaultdict

from msgspec.structs import astuple

from loopstop.config.owners import Team
from loopstop.guard.policy import Scope
from loopstop.guard.spending.spend import NOTHING, Spend
from loopstop.store.accounts import COLUMNS, SUMS, day_of
from loopstop.store.base import Transaction
from loopstop.store.payers import period_of

_UPSERT = (
    f"INSERT INTO team_days (team, day, {COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (team, day) DO UPDATE SET "
)
_ADD = _UPSERT + ", ".join(f"{name} = team_days.{name} + excluded.{name}" for name in Spend.__struct_fields__)
_RAISE_TO = _UPSERT + ", ".join(
    f"{name} = CASE WHEN excluded.{name} > team_days.{name} THEN excluded.{name} ELSE team_days.{name} END"
    for name in Spend.__struct_fields__
)


async def charge(tx: Transaction, team: Team, spend: Spend, now: float) -> None:
    await tx.fetch(_ADD, team.name, day_of(now), *astuple(spend))


async def catch_up(tx: Transaction, team: Team, now: float) -> None:
    """A key that joins brings what it has spent this month. One that leaves takes nothing away."""
    await charge(tx, team, NOTHING, now)  # which locks today's row, so that no charge is missed meanwhile
    days: defaultdict[str, Spend] = defaultdict(Spend)
    sql = f"SELECT day, key_name, {SUMS} FROM key_days WHERE day >= ? GROUP BY day, key_name"
    for day, key_name, *spend in await tx.fetch(sql, str(period_of(Scope.MONTH, now)[0])):
        if team.has(key_name):
            days[day] += Spend(*spend)
    for day, total in days.items():
        await tx.fetch(_RAISE_TO, team.name, day, *astuple(total))
