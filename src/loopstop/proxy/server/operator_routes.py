"""The operator's side of the port: /healthz, /metrics and the dashboard."""

import asyncio
from contextlib import suppress

import msgspec
import structlog

from loopstop.config import ConfigError, ConfigSource
from loopstop.config.urls import ROOT
from loopstop.dashboard.token import admin_token
from loopstop.proxy.http.asgi import App, HTTPScope, Receive, Send
from loopstop.store import Store, StoreError
from loopstop.store.tools import tool_events
from loopstop.telemetry.metrics import CONTENT_TYPE
from loopstop.telemetry.telemetry import Telemetry

OPERATOR_PATHS = frozenset({"/", "/healthz", "/metrics", "/favicon.ico", ROOT})  # and all paths under ROOT
SCRAPE_READ_SECONDS = 1.0  # for which a scrape waits for the store


class OperatorRoutes:
    """Litestar is large and slow to import, so the dashboard is built at its first request. Probes do without it."""

    def __init__(self, source: ConfigSource, store: Store, telemetry: Telemetry) -> None:
        self._source, self._store, self._telemetry = source, store, telemetry
        self._dashboard: App | None = None
        self._building = asyncio.Lock()
        try:
            admin_token(source.current)
        except ConfigError as error:
            structlog.get_logger().warning("the dashboard is closed", problem=str(error))

    async def __call__(self, scope: HTTPScope, receive: Receive, send: Send) -> None:
        if scope["path"] not in ("/healthz", "/metrics"):
            async with self._building:
                self._dashboard = self._dashboard or await asyncio.to_thread(self._build_dashboard)
            await self._dashboard(scope, receive, send)
        elif scope["method"] not in ("GET", "HEAD"):
            await _respond(send, 405, "text/plain", b"Use GET.\n")
        elif scope["path"] == "/healthz":
            await _respond(send, 200, "application/json", msgspec.json.encode(self._telemetry.health().summary()))
        else:
            await _respond(send, 200, CONTENT_TYPE, await self._metrics())

    def _build_dashboard(self) -> App:
        from loopstop.dashboard.app import create_app

        return create_app(self._source, self._store, self._telemetry.health)

    async def _metrics(self) -> bytes:
        """While the store is down, a scrape gets the counts of MCP events that were last read."""
        metrics = self._telemetry.metrics
        with suppress(StoreError, TimeoutError):
            async with asyncio.timeout(SCRAPE_READ_SECONDS):
                metrics.tool_events.totals = await tool_events.totals(self._store)
        return await asyncio.to_thread(metrics.exposition)


async def _respond(send: Send, status: int, content_type: str, body: bytes) -> None:
    headers = {"content-type": content_type, "content-length": str(len(body)), "allow": "GET, HEAD"}
    encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": status, "headers": encoded})
    await send({"type": "http.response.body", "body": body, "more_body": False})
