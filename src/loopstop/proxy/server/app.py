"""Puts the proxy together, and sends each request to the gateway, the MCP relay or the operator's routes."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Protocol

from msgspec import Struct

from loopstop.config import ConfigSource
from loopstop.embeddings.embedder import Embedder
from loopstop.engine.billing.command_budget import CommandBudget
from loopstop.engine.billing.ledger import Ledger
from loopstop.engine.cache import LineageCache
from loopstop.engine.engine import Engine
from loopstop.guard.records import Record
from loopstop.proxy import budget_route
from loopstop.proxy.gateway import Gateway
from loopstop.proxy.http.asgi import App, HTTPScope, Receive, Send
from loopstop.proxy.http.upstream import UpstreamClient
from loopstop.proxy.requests import Services
from loopstop.proxy.server.housekeeping import run_housekeeping
from loopstop.proxy.server.operator_routes import OPERATOR_PATHS, OperatorRoutes
from loopstop.proxy.server.warm_up import WarmUp
from loopstop.proxy.websocket.endpoint import WebSocketEndpoint
from loopstop.store import Store, opened_store
from loopstop.telemetry.telemetry import Telemetry


class Handler(Protocol):
    async def __call__(self, scope: HTTPScope, receive: Receive, send: Send) -> None: ...

    async def drain(self) -> None:
        """Wait for the open requests, and then end those that are left."""


class Apps(Struct, frozen=True):
    http: App
    websocket: Callable[[], asyncio.Protocol]  # for a socket that begins with a handshake


# Makes the handler of /mcp/NAME. The MCP relay is built on the proxy, so whoever starts the proxy passes it in.
McpFactory = Callable[[ConfigSource, Store, UpstreamClient], Handler]


@asynccontextmanager
async def running_app(
    source: ConfigSource,
    on_record: Callable[[Record], None] | None = None,
    command_budget: CommandBudget | None = None,
    mcp: McpFactory | None = None,
    *,
    preload: bool = False,
) -> AsyncIterator[Apps]:
    """Everything is closed in the reverse of this order, so requests drain first and the store goes last.

    `preload` loads the price list before the app is given out. Otherwise the first request may have to wait for it.
    """
    config = source.current
    async with opened_store(config.db) as store, AsyncExitStack() as stack:
        embedder = Embedder(config.embedder)
        stack.callback(embedder.close)
        telemetry = Telemetry(source, store, lambda: embedder.status)
        stack.push_async_callback(telemetry.close)
        upstream = UpstreamClient()
        stack.push_async_callback(upstream.close)
        ledger = Ledger(store, telemetry.alert)
        stack.push_async_callback(ledger.close)
        for job in (ledger.keep(), source.watch(), run_housekeeping(source, store, telemetry)):
            stack.push_async_callback(_cancel, asyncio.create_task(job))

        def publish(record: Record) -> None:
            telemetry.publish(record)
            embedder.expect_requests()
            if on_record:
                on_record(record)

        operator_routes = OperatorRoutes(source, store, telemetry)
        export_trace = telemetry.export_trace if telemetry.traces else None
        engine = Engine(ledger, LineageCache(config.cache_bytes), embedder, publish, command_budget, export_trace)
        services = Services(source, engine, store, upstream)
        gateway = Gateway(services)
        tools = mcp(source, store, upstream) if mcp else gateway
        warm_up = WarmUp(embedder)
        websockets = WebSocketEndpoint(services, warm_up.wait)
        stack.push_async_callback(_drain, {gateway, tools, websockets})
        stack.push_async_callback(warm_up.close)
        if preload:
            await warm_up.wait()

        async def app(scope: HTTPScope, receive: Receive, send: Send) -> None:
            path = scope["path"]
            if path.endswith(budget_route.PATH):
                await budget_route.serve(source, engine, store, scope, send)
                return
            if path in OPERATOR_PATHS or path.startswith("/loopstop/"):
                await operator_routes(scope, receive, send)
                return
            if not warm_up.is_done:
                await warm_up.wait()
            await (tools if path.startswith("/mcp/") else gateway)(scope, receive, send)

        yield Apps(app, websockets.protocol)


async def _drain(handlers: set[Handler | WebSocketEndpoint]) -> None:
    await asyncio.gather(*(handler.drain() for handler in handlers))


async def _cancel(task: asyncio.Task[None]) -> None:
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task
