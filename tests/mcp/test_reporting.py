"""The relay's counts, as an operator sees them."""

import json
import time
from types import SimpleNamespace

from aiohttp import web
from aiohttp.test_utils import RawTestServer

from loopstop.store import opened_store
from loopstop.store.accounts import day_of
from loopstop.store.tools import tool_events
from loopstop.store.tools.tool_events import Counted, ToolEvent
from tests.admin import token, visitor
from tests.commands import loopstop
from tests.mcp.stored import open_breakers
from tests.mcp.wire import call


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


async def test_an_observed_breaker_is_listed_as_one(relay_to, http, db):
    async with RawTestServer(is_down) as server:
        relayed = await relay_to(str(server.make_url("/")), db=db, profile="observe", breaker={"outages": 1})
        await http.post(relayed.url, json=call(1))

    assert [each.enforced for each in await open_breakers(db, 1)] == [False]


async def test_an_open_breaker_of_an_http_server_is_listed_once_for_all_its_clients(relay_to, http, db):
    async with RawTestServer(is_down) as server:
        relayed = await relay_to(str(server.make_url("/")), db=db, attempts=1, breaker={"outages": 1})
        for credential in ("one", "other"):
            await http.post(relayed.url, json=call(1), headers={"authorization": credential})
        await http.post(relayed.url, json=call(1, "read"))

    read, search = await open_breakers(db, 2)
    async with visitor(SimpleNamespace(url=relayed.origin), headers={"authorization": f"Bearer {token()}"}) as operator:
        page = (await operator.get("")).text

    assert [(each.tool, each.server, each.clients) for each in (read, search)] == [
        ("read", "library", 1),
        ("search", "library", 2),
    ]
    assert "<code>search</code> in MCP server library, for 2 clients" in page


async def is_down(request):
    return web.Response(status=503)
