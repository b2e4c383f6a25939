"""The relay's counts, as an operator sees them."""

import json
import time

from loopstop.store import opened_store, tool_events
from loopstop.store.accounts import day_of
from loopstop.store.tool_events import Counted, ToolEvent
from tests.admin import token, visitor
from tests.commands import loopstop


async def test_the_report_and_the_dashboard_show_a_tools_timeouts_and_its_name_as_text(proxy):
    counted = Counted(day_of(time.time()), "library", "<b>search\x1b", ToolEvent.TIMEOUT, enforced=False)
    async with opened_store(proxy.db) as store:
        await tool_events.add(store, {counted: 17, counted._replace(event=ToolEvent.CALL): 40})

    text, written = [(await loopstop("report", "--db", proxy.db, *options)).out for options in ((), ("--json",))]
    async with visitor(proxy, headers={"authorization": f"Bearer {token()}"}) as operator:
        page = (await operator.get("")).text

    assert "<b>search\\x1b 40 17 0 0 0 0 library (observed)" in " ".join(text.split())
    assert json.loads(written)["mcp"]["tools"][0]["timeouts"] == 17
    assert "&lt;b&gt;search" in page and 'data-label="timeouts">17<' in page
