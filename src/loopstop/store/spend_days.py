"""What was spent on each day, by key, end user and model."""

from collections.abc import Iterable

from msgspec import Struct

from loopstop.guard.spending.spend import Spend
from loopstop.store.accounts import MEASURES, day_of
from loopstop.store.base import Transaction
from loopstop.store.payers import Payer

_MEASURES = ("requests", "estimated", *MEASURES)
_AFTER_USER = ", ".join(("day", "key", "model", "key_name", "team", *_MEASURES))
_ADD = f"""INSERT INTO spend_days (end_user, {_AFTER_USER}) VALUES ({", ".join("?" * (6 + len(_MEASURES)))})
    ON CONFLICT (day, key, end_user, model) DO UPDATE SET key_name = excluded.key_name, team = excluded.team,
    {", ".join(f"{name} = spend_days.{name} + excluded.{name}" for name in _MEASURES)}"""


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
        # fmt: off
        await tx.fetch(
            _ADD, payer.user, day_of(now), payer.key, each.model or model, payer.key_name, team,
            1, each.money * each.is_estimated, each.rounds, tool_calls, each.tokens, each.money, seconds,
            0 if each.is_priced else each.tokens, each.money * each.is_notional,
        )
        # fmt: on
        tool_calls, seconds = 0, 0.0


async def forget_users(tx: Transaction, before: str, most: int) -> int:
    """Move totals from before this day to the unknown end user. Returns the number of rows moved."""
    key = "day, key, end_user, model"
    named = f"SELECT {key} FROM spend_days WHERE day < ? AND end_user <> '' LIMIT {most:d}"
    rows = await tx.fetch(f"DELETE FROM spend_days WHERE ({key}) IN ({named}) RETURNING {_AFTER_USER}", before)
    for row in rows:
        await tx.fetch(_ADD, "", *row)
    return len(rows)
