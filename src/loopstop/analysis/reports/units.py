"""Turns the store's amounts and times into those that people and JSON use: dollars, dates and whole days in UTC."""

from datetime import UTC, date, datetime, timedelta

from msgspec import Struct
from msgspec.structs import astuple

from loopstop.guard.spending.spend import DOLLAR
from loopstop.store.accounts import MEASURES
from loopstop.store.base import Row

# Sorts a run's turns. With a plain `id`, PostgreSQL may walk the whole table in that order to find them.
IN_ORDER = "ORDER BY id + 0"


class Totals(Struct, frozen=True):
    rounds: int = 0
    tool_calls: int = 0
    tokens: int = 0
    dollars: float = 0.0
    seconds: float = 0.0
    unpriced_tokens: int = 0  # of `tokens`, those that `dollars` leaves out since their price is not known
    notional_dollars: float = 0.0  # of `dollars`, those that a subscription covers

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(*(own + added for own, added in zip(astuple(self), astuple(other), strict=True)))


def sums(condition: str = "1 = 1") -> str:
    """SQL that adds up the columns of spend of the rows that meet a condition."""
    return ", ".join(f"SUM(CASE WHEN {condition} THEN {column} ELSE 0 END)" for column in MEASURES)


def totals_of(row: Row) -> Totals:
    """Reads the columns of spend, or their sums. A sum is null over no rows, and a decimal on PostgreSQL."""
    rounds, tool_calls, tokens, money, seconds, unpriced, notional = (value or 0 for value in row)
    counts = int(rounds), int(tool_calls), int(tokens)
    return Totals(*counts, int(money) / DOLLAR, float(seconds), int(unpriced), int(notional) / DOLLAR)


def each_totals(row: Row) -> list[Totals]:
    """Reads a row that has several sets of those columns, one after another."""
    return [totals_of(row[start : start + len(MEASURES)]) for start in range(0, len(row), len(MEASURES))]


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def first_day(now: float, days: int) -> date:
    """Periods are whole days in UTC, today included, as key budgets are."""
    return moment(now).date() - timedelta(days=days - 1)


def midnight(day: date) -> float:
    return datetime(day.year, day.month, day.day, tzinfo=UTC).timestamp()
