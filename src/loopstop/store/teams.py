"""What each team has spent on each day. A row of its own keeps a request's cost the same however many keys it has.

It is what its keys have spent as members, and what they brought when they joined. `brought_days` has the second part,
so that nothing is brought twice.
"""

from msgspec.structs import astuple

from loopstop.config.owners import Team
from loopstop.guard.policy import Scope
from loopstop.guard.spending.spend import NOTHING, Spend
from loopstop.store.accounts import COLUMNS, SUMS, day_of
from loopstop.store.base import Transaction, among
from loopstop.store.payers import period_of

KEYS_AT_ONCE = 500

_MEASURES = Spend.__struct_fields__
_ADD = f"""INSERT INTO team_days (team, day, {COLUMNS}) {{}} ON CONFLICT (team, day)
    DO UPDATE SET {", ".join(f"{name} = team_days.{name} + excluded.{name}" for name in _MEASURES)}"""
_CHARGE = _ADD.format("VALUES (?, ?, ?, ?, ?, ?, ?)")
_ADD_BROUGHT, _SUBTRACT_BROUGHT = (
    _ADD.format(f"""SELECT team, day, {", ".join(f"{sign}SUM({name})" for name in _MEASURES)}
        FROM brought_days WHERE team = ? AND day >= ? GROUP BY team, day""")
    for sign in "+-"
)
# REPLACE leaves a list of teams as it is if this one is not in it. In SQLite, LIKE would ignore letter case.
_BRING = f"""INSERT INTO brought_days (team, key, day, {COLUMNS}) SELECT ?, key, day, {SUMS} FROM spend_days
    WHERE end_user = '' AND day >= ? AND REPLACE(', ' || team || ', ', ?, '') = ', ' || team || ', ' AND key {{}}
    GROUP BY key, day ON CONFLICT (team, key, day)
    DO UPDATE SET {", ".join(f"{name} = excluded.{name}" for name in _MEASURES)}"""


async def charge(tx: Transaction, team: Team, spend: Spend, now: float) -> None:
    await tx.fetch(_CHARGE, team.name, day_of(now), *astuple(spend))


async def catch_up(tx: Transaction, team: Team, now: float) -> None:
    """A key that joins brings what it has spent this month. One that leaves takes nothing away."""
    await charge(tx, team, NOTHING, now)  # which locks today's row, so that only one process does this at a time
    first = str(period_of(Scope.MONTH, now)[0])
    used = await tx.fetch("SELECT DISTINCT key, key_name FROM key_days WHERE day >= ?", first)
    keys = [key for key, name in used if team.has(team.key_names.get(key, name))]
    await tx.fetch(_SUBTRACT_BROUGHT, team.name, first)
    for start in range(0, len(keys), KEYS_AT_ONCE):
        some = keys[start : start + KEYS_AT_ONCE]
        await tx.fetch(_BRING.format(among(some)), team.name, first, f", {team.name}, ", *some)
    await tx.fetch(_ADD_BROUGHT, team.name, first)
