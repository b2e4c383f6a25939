"""Counts of what became of the calls that passed an MCP relay. No argument and no result is kept."""

from collections import Counter
from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple

from loopstop.store.base import Store, Transaction


class ToolEvent(StrEnum):
    CALL = "call"  # the agent made one; each of the others comes on top of this
    TIMEOUT = "timeout"
    RETRY = "retry"
    OUTAGE = "outage"  # the call ended in one, after any retries; a timeout is not counted here again
    BREAKER_OPENED = "breaker_opened"
    REFUSAL = "refusal"  # an open breaker answered the call


class Counted(NamedTuple):
    day: str
    server: str
    tool: str
    event: ToolEvent
    enforced: bool  # False under `observe`: the event is what would have happened


Totals = Mapping[tuple[str, bool], int]  # by event, and by whether it was enforced


async def add(store: Store, counts: Mapping[Counted, int]) -> None:
    sums: Counter[tuple[ToolEvent, bool]] = Counter()
    for counted, times in counts.items():
        sums[counted.event, counted.enforced] += times

    # Every process takes the rows in the same order, so that no two wait for each other.
    async def work(transaction: Transaction) -> None:
        for (day, server, tool, event, enforced), times in sorted(counts.items()):
            await transaction.fetch(
                """INSERT INTO tool_days (day, server, tool, event, enforced, times) VALUES (?, ?, ?, ?, ?, ?)
                ON CONFLICT (day, server, tool, event, enforced)
                DO UPDATE SET times = tool_days.times + excluded.times""",
                *(day, server, tool, event.value, int(enforced), times),
            )
        for (event, enforced), times in sorted(sums.items()):
            await transaction.fetch(
                """INSERT INTO tool_totals (event, enforced, times) VALUES (?, ?, ?)
                ON CONFLICT (event, enforced) DO UPDATE SET times = tool_totals.times + excluded.times""",
                *(event.value, int(enforced), times),
            )

    await store.write(work)


async def totals(store: Store) -> Totals:
    rows = await store.read("SELECT event, enforced, times FROM tool_totals")
    return {(event, bool(enforced)): times for event, enforced, times in rows}
