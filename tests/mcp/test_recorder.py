import asyncio
import time

from loopstop.analysis.reports.tools import read_tools
from loopstop.config import Options, load
from loopstop.mcp import recorder as recording
from loopstop.mcp.recorder import Recorder
from loopstop.store import StoreError
from loopstop.store.retention import prune
from loopstop.store.tools import tool_events
from loopstop.store.tools.tool_events import Counted, ToolEvent


async def test_counts_wait_for_a_store_that_is_down(store, monkeypatch):
    monkeypatch.setattr(recording, "RETRY_AFTER", 0.01)
    failed = asyncio.Event()

    async def down_at_first():
        if not failed.is_set():
            failed.set()
            raise StoreError("locked")
        return store

    recorder = Recorder(down_at_first)
    recorder.add("library", "search\0\ud83d", ToolEvent.TIMEOUT, True)
    await failed.wait()
    for number in range(450):
        recorder.add("library", f"tool{number % 300}", ToolEvent.CALL, False)
    await recorder.close()

    assert await tool_events.totals(store) == {("timeout", True): 1, ("call", False): 450}
    report = await read_tools(store, time.time(), 1, limit=2)
    assert (report.total, [(each.timeouts, each.calls) for each in report.tools]) == (301, [(1, 0), (0, 2)])


async def test_daily_counts_outlive_the_retention(store):
    today = time.strftime("%Y-%m-%d", time.gmtime())
    await tool_events.add(store, {Counted(day, "a", "b", ToolEvent.RETRY, True): 2 for day in ("2020-01-01", today)})
    assert (await read_tools(store, time.time(), 7)).tools[0].retries == 2

    await prune(store, load(Options()), time.time())

    assert [tuple(row) for row in await store.read("SELECT day FROM tool_days ORDER BY day")] == [
        ("2020-01-01",),
        (today,),
    ]
    assert await tool_events.totals(store) == {("retry", True): 4}
