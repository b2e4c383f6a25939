"""What was spent on each day, by key, end user and model.

A row without an end user has all requests, those of named users too. So only a report by user has to read the users'
rows, and deleting one takes nothing from the totals but a name.
"""

from collections.abc import Iterable

from msgspec import Struct

from loopstop.guard.spending.spend import Spend
from loopstop.store.accounts import MEASURES, day_of
from loopstop.store.base import Transaction
from loopstop.store.payers import Payer

PRIMARY_KEY = "end_user, key, day, model, team"

_MEASURES = ("requests", "estimated", *MEASURES)
_ROW = f"({', '.join('?' * (5 + len(_MEASURES)))})"
_ADD_ONE, _ADD_TWO = (
    f"""INSERT INTO spend_days ({PRIMARY_KEY}, {", ".join(_MEASURES)}) VALUES {rows} ON CONFLICT ({PRIMARY_KEY})
    DO UPDATE SET {", ".join(f"{name} = spend_days.{name} + excluded.{name}" for name in _MEASURES)}"""
    for rows in (_ROW, f"{_ROW}, {_ROW}")
)


class Charge(Struct, frozen=True):
    """One request to a provider."""

    model: str  # empty for the one that the client asked for
    rounds: int
    tokens: int
    money: int
    is_priced: bool
    is_estimated: bool
    is_notional: bool


async def add(tx: Transaction, payer: Payer, model: str, spend: Spend, charges: Iterable[Charge], now: float) -> None:
    """`spend` is that of the whole turn. Its tool calls and its time go with the first charge."""
    tool_calls, seconds = spend.tool_calls, spend.seconds
    team = ", ".join(team.name for team in payer.teams) if payer.teams else ""
    for each in charges:
        row = (
            *(payer.key, day_of(now), each.model or model, team, 1, each.money * each.is_estimated),
            *(each.rounds, tool_calls, each.tokens, each.money, seconds),
            *(0 if each.is_priced else each.tokens, each.money * each.is_notional),
        )
        if payer.user:
            await tx.fetch(_ADD_TWO, "", *row, payer.user, *row)
        else:
            await tx.fetch(_ADD_ONE, "", *row)
        tool_calls, seconds = 0, 0.0
