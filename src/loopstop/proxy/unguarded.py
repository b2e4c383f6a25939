"""Requests that are no guarded conversation: what may cost money is metered, and the rest passes unread."""

from collections.abc import Mapping
from functools import partial

from loopstop.dialects.metered.paths import PathKind, fetched_response
from loopstop.engine.bill import MAX_NAME_LENGTH
from loopstop.engine.cancellation import CancelScope
from loopstop.engine.metered import Metered, relay_fetch, relay_metered
from loopstop.engine.ports import Context
from loopstop.proxy.http import bodies
from loopstop.proxy.http.response import ClientResponse
from loopstop.proxy.http.source import HttpSource
from loopstop.proxy.http.upstream import Body
from loopstop.proxy.routing.mcp_clients import refuse_mcp_message
from loopstop.telemetry.events import log_gap

_FREE = (PathKind.FREE, PathKind.MODEL_LIST, PathKind.TOKEN_COUNT)


def is_upload(kind: PathKind, headers: Mapping[str, str]) -> bool:
    """Whether the body passes unread: its path has no known cost, and it is no JSON or could be too large to read."""
    if kind not in _FREE and kind is not PathKind.UNKNOWN:
        return False
    size = int(headers.get("content-length", 0))
    is_json = "json" in headers.get("content-type", "").lower()
    return "transfer-encoding" in headers or size > (bodies.MAX_BYTES if is_json else 0)


async def relay(context: Context, source: HttpSource, response: ClientResponse, kind: PathKind, body: Body) -> Metered:
    refuse_mcp_message(source.plain)
    pass_unread = partial(_pass_unread, source, response, context.cancel_scope, body)
    if kind in _FREE:  # it passes whatever has been spent or stopped
        with context.cancel_scope:
            await pass_unread()
        return Metered(b"", None)
    if isinstance(body, bytes) and (fetched := fetched_response(source.method, context.path)):
        return await relay_fetch(context, source.plain, fetched)
    relayed = await relay_metered(context, kind, source.plain if isinstance(body, bytes) else pass_unread)
    if relayed.record and relayed.record.gap:
        log_gap(relayed.record, source.method, context.path[:MAX_NAME_LENGTH])
    return relayed


async def _pass_unread(source: HttpSource, response: ClientResponse, cancel_scope: CancelScope, body: Body) -> None:
    """Stream both ways, whatever the size. The response is left to be ended."""
    reply = await source.client.send(source.method, source.destination, source.raw_headers, body, readable=False)
    response.reply = reply
    try:
        await response.begin(as_it_is=True)
        while data := await reply.read():
            cancel_scope.moved()
            await response.write(data)
    finally:
        reply.close()
