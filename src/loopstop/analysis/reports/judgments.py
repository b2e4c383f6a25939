"""Whether the recorded agents acted on their own judgment."""

import asyncio
from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from loopstop.analysis.judgments import Chance, Delta, History, delta, finishing_by_streak
from loopstop.analysis.reports.runs import in_period
from loopstop.analysis.reports.units import first_day, midnight
from loopstop.store.base import Row, Store


class Judgments(Struct, frozen=True):
    runs: int
    by_streak: list[Chance]
    delta: Delta | None


async def read_judgments(store: Store, now: float, days: int) -> Judgments:
    """Forks are left out, since their first steps are their parents'."""
    rows = await store.read(
        f"""SELECT judgments, finished, CASE enforced WHEN 1 THEN stopped_step END, COUNT(*) FROM runs
        WHERE {in_period(midnight(first_day(now, days)))}
        AND judgments <> '' AND forked_from IS NULL GROUP BY 1, 2, 3"""
    )
    return await asyncio.to_thread(_judgments_of, rows)


def _judgments_of(rows: Sequence[Row]) -> Judgments:
    histories: Counter[History] = Counter()
    for judgments, finished, stopped_step, runs in rows:
        histories[_own_choices(judgments, finished, stopped_step)] += runs
    return Judgments(histories.total(), finishing_by_streak(histories), delta(histories))


def _own_choices(judgments: str, finished: int, stopped_step: int | None) -> History:
    """At the step where the guard ended a run, the agent had no choice to make."""
    if stopped_step is None:
        return History(judgments, bool(finished))
    return History(judgments[: max(stopped_step - 1, 0)], finished=False)
