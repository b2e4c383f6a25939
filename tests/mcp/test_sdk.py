"""The official SDK as client and as server, over both transports and both generations of the protocol."""

import asyncio
import contextlib
import socket
import sys
import tomllib
from itertools import product
from pathlib import Path

import httpx2
import pytest
import uvicorn
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from mcp.server.streamable_http import EventMessage, EventStore
from mcp.types import ElicitResult

from tests.commands import environment
from tests.mcp.sdk_server import make_server
from tests.processes import until

SERVER = str(Path(__file__).with_name("sdk_server.py"))
VERSIONS = {"auto": "2026-07-28", "legacy": "2025-11-25"}
SETTINGS = """
[policy.tools.sleep]
timeout = "300ms"
[policy.tools.poll]
timeout = "1s"
[policy.tools.greet]
timeout = "500ms"
[policy.tools."*"]
attempts = 3
backoff = "10ms"
breaker = { outages = 2, cooldown = "500ms" }
"""


class Events(EventStore):
    def __init__(self):
        self.kept = []

    async def store_event(self, stream_id, message):
        self.kept.append((stream_id, message))
        return str(len(self.kept))

    async def replay_events_after(self, last_event_id, send_callback):
        stream = self.kept[int(last_event_id) - 1][0]
        for number, (other, message) in enumerate(self.kept, 1):
            if number > int(last_event_id) and other == stream and message:
                await send_callback(EventMessage(message, str(number)))
        return stream


@contextlib.asynccontextmanager
async def http_server(**options):
    server = uvicorn.Server(uvicorn.Config(make_server().streamable_http_app(**options), log_config=None))
    server.capture_signals = contextlib.nullcontext
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        serving = asyncio.create_task(server.serve([listener]))
        await until(lambda: server.started)
        try:
            yield url
        finally:
            server.should_exit = True
            await serving


@pytest.fixture
def connect(relay_to, tmp_path):
    """`async with connect("stdio", "legacy") as client`."""

    async def slow_user(context, params):
        await asyncio.sleep(0.6)
        return ElicitResult(action="accept", content={"name": "Ada"})

    @contextlib.asynccontextmanager
    async def connect(transport, mode, settings=SETTINGS, **server_options):
        async with contextlib.AsyncExitStack() as stack:
            if transport == "stdio":
                (config := tmp_path / "loopstop.toml").write_text(settings)
                arguments = ["-m", "loopstop", "mcp", "--config", str(config), "--", sys.executable, SERVER]
                server = StdioServerParameters(command=sys.executable, args=arguments, env=environment())
            else:
                url = await stack.enter_async_context(http_server(json_response=transport == "json", **server_options))
                relayed = await relay_to(url, tables=tomllib.loads(settings))
                stack.push_async_callback(relayed.stop)
                limits = httpx2.Limits(max_connections=None)
                http = await stack.enter_async_context(httpx2.AsyncClient(limits=limits, timeout=60, trust_env=False))
                server = streamable_http_client(relayed.url, http_client=http)
            client = await stack.enter_async_context(Client(server, mode=mode, elicitation_callback=slow_user))
            assert client.protocol_version == VERSIONS[mode]
            yield client

    return connect


async def said(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    return f"{'error: ' * result.is_error}{result.content[0].text}"


async def wait_for_cancellations(client, count):
    async with asyncio.timeout(10):
        while await said(client, "times", what="cancelled") != str(count):
            await asyncio.sleep(0.02)


async def an_outage_is_retried_only_where_that_is_safe(client):
    progress = []

    async def note(value, total, message):
        progress.append(value)

    found = await client.call_tool("search", {"failures": 2}, progress_callback=note)  # nobody has listed the tools
    assert (found.is_error, await said(client, "times", what="search")) == (False, "3")
    assert len(progress) <= 1
    assert "503" in await said(client, "order", failures=9)
    assert await said(client, "times", what="order") == "1"


async def a_breaker_opens_and_one_probe_closes_it(client):
    assert "503" in await said(client, "order", failures=9)
    assert "Try again in 1 second" in await said(client, "order", failures=0)
    await asyncio.sleep(0.5)
    assert [await said(client, "order", failures=0) for _ in range(2)] == ["done", "done"]
    assert await said(client, "times", what="order") == "4"


@pytest.mark.parametrize(("transport", "mode"), [*product(["stdio", "stream"], VERSIONS), ("json", "legacy")])
async def test_tools_that_hang_or_fail_are_contained(connect, transport, mode):
    async with connect(transport, mode) as client:
        await an_outage_is_retried_only_where_that_is_safe(client)
        await a_breaker_opens_and_one_probe_closes_it(client)

        hung = await said(client, "sleep", seconds=60)
        assert hung.startswith("error: sleep timed out after 0.3 seconds") and "may still have taken effect" in hung
        await wait_for_cancellations(client, 1)

        if transport != "json":  # that has no stream on which to ask
            assert await said(client, "greet") == "Hello, Ada."
        assert await said(client, "echo", text="naïve \u2028 😀") == "naïve \u2028 😀"

        if transport == "stdio":
            assert "exited with status 3" in await said(client, "crash")


@pytest.mark.parametrize("mode", VERSIONS)
@pytest.mark.parametrize("transport", ["stdio", "stream"])
async def test_of_200_calls_at_once_only_those_that_hang_time_out(connect, transport, mode):
    settings = '[policy.tools.sleep]\ntimeout = "1s"\nbreaker = { outages = 0 }'
    async with connect(transport, mode, settings) as client:
        await client.list_tools()
        calls = [said(client, "echo", text=str(n)) if n % 10 else said(client, "sleep", seconds=60) for n in range(200)]
        answers = await asyncio.gather(*calls)

        assert [answer for n, answer in enumerate(answers) if n % 10] == [str(n) for n in range(200) if n % 10]
        assert all(answer.startswith("error: sleep timed out") for answer in answers[::10])
        await wait_for_cancellations(client, 20)


async def test_a_call_whose_stream_the_server_closes_keeps_its_timeout(connect):
    async with connect("stream", "legacy", event_store=Events(), retry_interval=20) as client:
        assert await said(client, "poll", seconds=0.1) == "awake"
        assert "timed out" in await said(client, "poll", seconds=60)
        await wait_for_cancellations(client, 1)


@pytest.mark.parametrize("mode", VERSIONS)
async def test_a_clients_own_cancellation_reaches_the_server(connect, mode):
    async with connect("stream", mode, "") as client:
        with pytest.raises(MCPError, match=r"timed out|Timed out"):
            await client.call_tool("sleep", {"seconds": 60}, read_timeout_seconds=0.3)
        await wait_for_cancellations(client, 1)


async def test_the_client_shows_why_the_proxy_refused_it(relay_to, provider):
    relayed = await relay_to(provider.url, tables={"unknown_keys": "refuse"})
    with pytest.raises(ExceptionGroup) as raised:
        async with Client(relayed.url):
            pass
    assert raised.group_contains(MCPError, match="x-loopstop-key")
