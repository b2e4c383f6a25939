"""Which of a server's tools are safe to retry: those that its list declares read-only or idempotent."""

import asyncio
import time
from contextlib import suppress

from cachetools import FIFOCache

from loopstop.mcp.calls import PendingCall
from loopstop.mcp.messages import LIST, RESERVED, Id, RpcMessage, mapping, message_of, objects_in, own_id

MAX_TOOLS = 20_000
FRESH_FOR = 300.0  # seconds; a client that does not listen for changes of the list never shows us one
ASK_SECONDS = 2.0  # how long a failed call waits for the list


class ToolList:
    def __init__(self) -> None:
        self._tools: FIFOCache[str, tuple[bool, float]] = FIFOCache(MAX_TOOLS)  # whether it is safe, and as of when
        self._asking = asyncio.Lock()  # of many calls that fail together, one asks
        self._asked: dict[Id, asyncio.Future[RpcMessage]] = {}

    def add(self, page: RpcMessage) -> None:
        for tool in objects_in(page.result.tools):
            hints = mapping(tool.get("annotations"))
            is_safe = hints.get("readOnlyHint") is True or hints.get("idempotentHint") is True
            self._tools[str(tool.get("name"))] = (is_safe, time.monotonic())

    def clear(self) -> None:
        self._tools.clear()

    def knows(self, call: PendingCall) -> bool:
        if call.settings.idempotent:
            return True
        return call.tool in self._tools and time.monotonic() - self._tools[call.tool][1] < FRESH_FOR

    def is_safe(self, call: PendingCall) -> bool:
        """An old declaration stands while the server cannot be asked for a new one."""
        return call.settings.idempotent or (call.tool in self._tools and self._tools[call.tool][0])

    async def learn_about(self, call: PendingCall) -> None:
        """Ask the server if need be. The client may have the list from a cache, or through another worker."""
        if not self.knows(call):
            with suppress(TimeoutError):
                async with asyncio.timeout(ASK_SECONDS), self._asking:
                    await self._ask(call)

    def answered(self, id: Id, response: RpcMessage) -> None:
        """Takes any response to a request of the relay's own."""
        if (asked := self._asked.get(id)) and not asked.done():
            self.add(response)
            asked.set_result(response)

    async def _ask(self, call: PendingCall) -> None:
        params: dict[str, object] = {}
        if call.request.is_stateless:
            meta = mapping(call.request.params.meta)
            params["_meta"] = {name: value for name, value in meta.items() if name.startswith(RESERVED)}
        while not self.knows(call):
            id = own_id()
            self._asked[id] = asyncio.Future()
            try:
                call.channel.send(message_of(id=id, method=LIST, params=params))
                page = await self._asked[id]
            finally:
                del self._asked[id]
                call.channel.drop(id)
            if page.error:
                return
            params["cursor"] = page.result.next_cursor
            if not page.result.next_cursor and not self.knows(call):
                self._tools[call.tool] = (False, time.monotonic())
