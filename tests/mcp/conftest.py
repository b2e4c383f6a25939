"""A proxy that serves /mcp, and what its store has counted."""

import contextlib
from dataclasses import dataclass

import pytest

from loopstop.config import Options
from loopstop.mcp.http.endpoint import Endpoint
from loopstop.proxy.server.serving import running


@dataclass
class Relayed:
    origin: str
    db: str
    stop: object  # `await relayed.stop()` drains it before the test ends

    @property
    def url(self):
        return f"{self.origin}/mcp/library"


@pytest.fixture
async def relay_to(provider, tmp_path):
    """`await relay_to(url, timeout="1s")`: keywords are settings for all tools, and `tables` those of the file."""
    async with contextlib.AsyncExitStack() as proxies:

        async def start(url, *, profile=None, db=None, tables=None, upstream=provider.url, **settings):
            overrides = {
                "embedder": {"backend": "off"},
                "mcp": {"library": {"url": url}},
                "policy": {"tools": {"*": {"backoff": "10ms"} | settings}},
                "drain": 0,
            }
            db = db or str(tmp_path / "loopstop.db")
            options = Options(upstream=upstream, port=0, db=db, profile=profile, overrides=overrides | (tables or {}))
            own = await proxies.enter_async_context(contextlib.AsyncExitStack())
            serving = await own.enter_async_context(running(options, mcp=Endpoint))
            return Relayed(serving.url, db, own.aclose)

        yield start
