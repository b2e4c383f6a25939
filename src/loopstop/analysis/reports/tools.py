"""What became of the calls that passed an MCP relay."""

from msgspec import Struct

from loopstop.analysis.reports.units import first_day
from loopstop.store.base import Store
from loopstop.store.tools.tool_events import ToolEvent

# In the order of the fields of `ToolCalls`.
_EVENTS = (
    ToolEvent.CALL,
    ToolEvent.TIMEOUT,
    ToolEvent.RETRY,
    ToolEvent.OUTAGE,
    ToolEvent.BREAKER_OPENED,
    ToolEvent.REFUSAL,
)


class ToolCalls(Struct, frozen=True):
    server: str
    tool: str
    enforced: bool  # False under `observe`: the timeouts, retries and refusals are those that there would have been
    calls: int
    timeouts: int
    retries: int
    outages: int  # calls that ended in one, after any retries; timeouts are not among them
    breakers_opened: int
    refusals: int  # calls that an open breaker answered


class Tools(Struct, frozen=True):
    tools: list[ToolCalls]  # those with the most trouble first, and then the busiest
    total: int  # how many there are, listed or not


async def read_tools(store: Store, now: float, days: int, limit: int = 20) -> Tools:
    sums = ", ".join(f"SUM(CASE WHEN event = '{event}' THEN times ELSE 0 END)" for event in _EVENTS)
    rows = await store.read(
        f"""SELECT COUNT(*) OVER (), server, tool, enforced, {sums} FROM tool_days WHERE day >= ?
        GROUP BY server, tool, enforced
        ORDER BY SUM(CASE WHEN event = '{ToolEvent.CALL}' THEN 0 ELSE times END) DESC, SUM(times) DESC, 2, 3, 4
        LIMIT ?""",
        first_day(now, days).isoformat(),
        limit,
    )
    tools = [ToolCalls(server, tool, bool(enforced), *map(int, counts)) for _, server, tool, enforced, *counts in rows]
    return Tools(tools, rows[0][0] if rows else 0)
