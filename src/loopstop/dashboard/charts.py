"""The geometry of the charts, in percent of their width and height, so that they fit any screen."""

from datetime import date, timedelta

from msgspec import Struct

from loopstop.analysis.reports.keys import HISTORY_DAYS, KeySpend
from loopstop.analysis.reports.timeline.rows import TimelineRow
from loopstop.guard.policy import Scope

_FEWEST_SLOTS = 6  # so that a short run's cells are not stretched over the whole width
_MAX_NUMBERED = 30
_SHORTEST_BAR = 3.0


class Cell(Struct, frozen=True):
    entry: TimelineRow
    left: float
    middle: float
    numbered: bool


class Arc(Struct, frozen=True):
    """From a step back to the one that it repeats."""

    start: float
    end: float
    top: float


class Strip(Struct, frozen=True):
    cells: list[Cell]
    arcs: list[Arc]
    width: float  # of one cell
    is_dense: bool  # the cells are too narrow to hold their numbers


class Bar(Struct, frozen=True):
    day: date
    amount: float
    left: float
    height: float
    over: bool


class SpendChart(Struct, frozen=True):
    measure: str
    bars: list[Bar]
    width: float  # of one bar
    peak: float
    limit: float | None  # the day budget
    limit_height: float


def strip(entries: list[TimelineRow]) -> Strip:
    """A run at a glance: one cell for each step."""
    stepped = [entry for entry in entries if entry.step]
    slot = 100 / max(len(stepped), _FEWEST_SLOTS)
    gap = slot * 0.06
    is_dense = len(stepped) > _MAX_NUMBERED
    every = 1 if not is_dense else 10 if len(stepped) <= 100 else 20
    cells = [
        Cell(entry, round(index * slot, 3), round((index + 0.5) * slot - gap / 2, 3), entry.number % every == 0)
        for index, entry in enumerate(stepped)
    ]
    middles = {cell.entry.number: cell.middle for cell in cells}
    pairs = [
        (middles[entry.number], middles[entry.step.repeats])
        for entry in stepped
        if entry.step and entry.step.repeats in middles
    ]
    longest = max((start - end for start, end in pairs), default=0) or 1
    arcs = [Arc(start, end, round(70 - 95 * (abs(start - end) / longest) ** 0.7, 1)) for start, end in pairs]
    return Strip(cells, arcs, round(slot - gap, 3), is_dense)


def spend(key: KeySpend, today: date) -> SpendChart:
    """A key's daily spend, in the unit of its fullest day budget, else month budget, else in dollars or tokens."""
    daily = next((budget for budget in key.budgets if budget.scope is Scope.DAY), None)
    priced = any(day.spend.dollars for day in key.days)
    measure = (daily or key.budgets[0]).measure if key.budgets else "dollars" if priced else "tokens"
    amounts = {day.day: float(getattr(day.spend, measure)) for day in key.days}
    peak = max(amounts.values(), default=0)
    top = max(peak, daily.limit if daily else 0) * 1.05 or 1
    slot = 100 / HISTORY_DAYS
    bars = []
    for index in range(HISTORY_DAYS):
        day = today - timedelta(days=HISTORY_DAYS - 1 - index)
        amount = amounts.get(day, 0)
        height = round(max(100 * amount / top, _SHORTEST_BAR), 2)
        bars.append(Bar(day, amount, round(index * slot, 2), height, daily is not None and amount >= daily.limit))
    limit = daily.limit if daily else None
    return SpendChart(measure, bars, round(slot * 0.75, 2), peak, limit, round(100 * (limit or 0) / top, 2))
