"""Rescues: how many there were, what they cost, and what became of their runs."""

from msgspec import Struct

from loopstop.guard.rescue import RescueEnd
from loopstop.guard.spending.spend import DOLLAR
from loopstop.store.base import Store

# What keeps a rescue from beginning, or from going on.
OBSTACLES = (RescueEnd.BUDGET, RescueEnd.NO_PRICE, RescueEnd.STORED, RescueEnd.PROVIDER)


class Rescues(Struct, frozen=True):
    rescues: int
    runs: int
    finished: int  # of those runs, the ones that went on to finish by the agent's own choice
    stopped: int
    steps: int  # this and the next two: of the stronger models
    tokens: int
    dollars: float
    would_begin: int  # under observe
    given_up: dict[RescueEnd, int]  # runs, for each of the `OBSTACLES`


class RescueTurn(Struct, frozen=True):
    """What one request had to do with a rescue."""

    model: str
    began: bool
    end: RescueEnd
    steps: int
    tokens: int
    dollars: float


async def read_rescues(store: Store, condition: str) -> Rescues:
    """Covers the runs that meet an SQL condition."""
    of_runs = f"FROM rescues WHERE EXISTS (SELECT 1 FROM runs WHERE runs.id = rescues.run AND {condition})"
    ((*sums, money, would_begin),) = await store.read(
        f"""SELECT SUM(began), COUNT(*) FILTER (WHERE began > 0),
            COUNT(*) FILTER (WHERE began > 0 AND finished = 1 AND stopped_at IS NULL),
            COUNT(*) FILTER (WHERE began > 0 AND stopped_at IS NOT NULL),
            SUM(own.steps), SUM(own.tokens), SUM(own.money), SUM(would_begin)
        FROM (SELECT run, SUM(began * enforced) AS began, SUM(began * (1 - enforced)) AS would_begin,
            SUM(steps) AS steps, SUM(tokens) AS tokens, SUM(money) AS money
            {of_runs} GROUP BY run) own JOIN runs ON runs.id = own.run"""
    )
    sql = f"SELECT ended, COUNT(DISTINCT run) {of_runs} GROUP BY ended ORDER BY ended"
    given_up = {RescueEnd(end): count for end, count in await store.read(sql) if end in OBSTACLES}
    rescues, runs, finished, stopped, steps, tokens = (int(each or 0) for each in sums)
    dollars = int(money or 0) / DOLLAR
    return Rescues(rescues, runs, finished, stopped, steps, tokens, dollars, int(would_begin or 0), given_up)


async def read_rescue_turns(store: Store, run: int) -> dict[int, RescueTurn]:
    """Maps the id of each turn of this run that had to do with a rescue to what it did."""
    rows = await store.read("SELECT turn, model, began, ended, steps, tokens, money FROM rescues WHERE run = ?", run)
    return {
        turn: RescueTurn(model, bool(began), RescueEnd(end), steps, tokens, money / DOLLAR)
        for turn, model, began, end, steps, tokens, money in rows
    }
