"""A server on the official SDK. Run as a script, it speaks stdio."""

import asyncio
import os
from collections import Counter
from typing import Annotated

from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import BaseModel


class Name(BaseModel):
    name: str


def ask_name():
    return Elicit("Who are you?", Name)


def make_server():
    server, seen = MCPServer("library", log_level="CRITICAL"), Counter()

    def fail(tool, times):
        seen[tool] += 1
        if seen[tool] <= times:
            raise ToolError("503 Service Unavailable")
        return "done"

    @server.tool()
    async def echo(text: str) -> str:
        return text

    @server.tool()
    async def sleep(seconds: float) -> str:
        try:
            await asyncio.sleep(seconds)
        except asyncio.CancelledError:
            seen["cancelled"] += 1
            raise
        return "awake"

    @server.tool(annotations=ToolAnnotations(read_only_hint=True))
    async def search(failures: int, ctx: Context) -> str:
        await ctx.report_progress(1)
        return fail("search", failures)

    @server.tool()
    async def order(failures: int) -> str:
        return fail("order", failures)

    @server.tool()
    async def greet(who: Annotated[Name, Resolve(ask_name)]) -> str:
        return f"Hello, {who.name}."

    @server.tool()
    async def poll(seconds: float, ctx: Context) -> str:
        await ctx.close_sse_stream()
        return await sleep(seconds)

    @server.tool()
    async def crash() -> str:
        os._exit(3)

    @server.tool()
    async def times(what: str) -> int:
        return seen[what]

    return server


if __name__ == "__main__":
    make_server().run()
