"""Puts the proxy together. Litestar serves the operator's pages, and agents go straight to the gateway."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Protocol

from litestar.types import HTTPScope, Receive, Send

from loopstop import dashboard
from loopstop.config import ConfigSource
from loopstop.embeddings.embedder import Embedder
from loopstop.guard.records import Record
from loopstop.proxy.billing.command_budget import CommandBudget
from loopstop.proxy.billing.ledger import Ledger
from loopstop.proxy.context import Services
from loopstop.proxy.gateway import Gateway
from loopstop.proxy.http.upstream import UpstreamClient
from loopstop.proxy.routing.ownership import Ownership
from loopstop.proxy.server.housekeeping import run_housekeeping
from loopstop.proxy.sessions.cache import LineageCache
from loopstop.store import Store, StoreError, opened_store, tool_events
from loopstop.telemetry import Telemetry
from loopstop.telemetry.health import Health, OpinionHealth

_OPERATOR_PATHS = frozenset({"/", "/healthz", "/metrics", "/favicon.ico", "/loopstop"})
SCRAPE_READ_SECONDS = 1.0  # for which a scrape waits for the store

App = Callable[[HTTPScope, Receive, Send], Awaitable[None]]


class Handler(Protocol):
    async def __call__(self, scope: HTTPScope, receive: Receive, send: Send) -> None: ...

    async def drain(self) -> None:
        """Wait for the open requests, and then end those that are left."""


# Makes the handler of /mcp/NAME. The MCP relay is built on the proxy, so whoever starts the proxy passes it in.
McpFactory = Callable[[ConfigSource, Store, UpstreamClient], Handler]


@asynccontextmanager
async def running_app(
    source: ConfigSource,
    on_record: Callable[[Record], None] | None = None,
    command_budget: CommandBudget | None = None,
    mcp: McpFactory | None = None,
) -> AsyncIterator[App]:
    """Everything is closed in the reverse of this order, so requests drain first and the store goes last."""
    config = source.current
    async with opened_store(config.db) as store, AsyncExitStack() as stack:
        embedder = Embedder(config.embedder)
        embedder.start()
        stack.callback(embedder.close)

        opinions = OpinionHealth()

        def health() -> Health:
            return Health(embedder.status, store.problem, opinions.is_failing)

        telemetry = Telemetry(source, health)
        stack.push_async_callback(telemetry.close)
        upstream = UpstreamClient()
        stack.push_async_callback(upstream.close)
        ledger = Ledger(store, telemetry.alert)
        stack.push_async_callback(ledger.close)
        for job in (ledger.keep(), source.watch(), run_housekeeping(source, store, telemetry)):
            stack.push_async_callback(_cancel, asyncio.create_task(job))

        def publish(record: Record) -> None:
            opinions.add(record.opinion)
            telemetry.publish(record)
            if on_record:
                on_record(record)

        pages = dashboard.create_app(source, store, telemetry, health)
        cache = LineageCache(config.cache_bytes)
        services = Services(ledger, Ownership(ledger), cache, upstream, embedder, publish, command_budget)
        gateway = Gateway(source, services)
        tools = mcp(source, store, upstream) if mcp else gateway
        stack.push_async_callback(_drain, {gateway, tools})

        async def app(scope: HTTPScope, receive: Receive, send: Send) -> None:
            path = scope["path"]
            if path in _OPERATOR_PATHS or path.startswith("/loopstop/"):
                if path == "/metrics":
                    await _read_tool_events(store, telemetry)
                await pages(scope, receive, send)
            else:
                await (tools if path.startswith("/mcp/") else gateway)(scope, receive, send)

        yield app


async def _drain(handlers: set[Handler]) -> None:
    await asyncio.gather(*(handler.drain() for handler in handlers))


async def _read_tool_events(store: Store, telemetry: Telemetry) -> None:
    """While the store is down, a scrape gets the counts that were last read."""
    with suppress(StoreError, TimeoutError):
        async with asyncio.timeout(SCRAPE_READ_SECONDS):
            telemetry.metrics.tool_events.totals = await tool_events.totals(store)


async def _cancel(task: asyncio.Task[None]) -> None:
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task
