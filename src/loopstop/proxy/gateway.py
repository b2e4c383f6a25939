"""Takes each request of an agent: checks its key, and hands it to the relay or passes it through."""

import asyncio
import re
from collections.abc import Mapping
from functools import partial
from urllib.parse import unquote

import structlog

from loopstop import frameworks
from loopstop.config import ConfigSource
from loopstop.dialects import DIALECTS, dialect_at
from loopstop.dialects.base import Dialect, TooDeepError, UnreadableError
from loopstop.dialects.metered.paths import PathKind, fetched_response, path_kind_of
from loopstop.proxy.context import MAX_NAME_LENGTH, RequestContext, Services, error_response
from loopstop.proxy.http import bodies
from loopstop.proxy.http.asgi import HTTPScope, Receive, Send
from loopstop.proxy.http.cancellation import CancelScope, CancelScopes, Cause, InterruptError, wait_until
from loopstop.proxy.http.replies import UpstreamError
from loopstop.proxy.http.response import ClientResponse
from loopstop.proxy.metered import relay_fetch, relay_metered
from loopstop.proxy.passthrough import relay_free
from loopstop.proxy.relay import Relay
from loopstop.proxy.routing import keys
from loopstop.proxy.routing.keys import DeniedError
from loopstop.proxy.routing.mcp_clients import refuse_mcp_message, refuse_mcp_request
from loopstop.proxy.routing.router import Router

SETTLE_SECONDS = 5.0  # what interrupted requests get at shutdown to end their streams and settle
LARGE_BODY = 2**20  # bytes

_NAMED = re.compile(r"/s/([^/]+)(/.*)", re.DOTALL)
_FREE = (PathKind.FREE, PathKind.MODEL_LIST, PathKind.TOKEN_COUNT)

log = structlog.get_logger()


class Gateway:
    def __init__(self, source: ConfigSource, services: Services) -> None:
        self._source = source
        self._services = services
        self._router = Router(services.ledger.store)
        self._scopes = CancelScopes()
        self._held = bodies.HeldBytes()

    async def __call__(self, scope: HTTPScope, receive: Receive, send: Send) -> None:
        config, method, raw_headers = self._source.current, scope["method"], list(scope["headers"])
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in raw_headers}
        path, name = scope["raw_path"].decode("latin-1"), frameworks.session_name(headers)
        query = scope["query_string"].decode("latin-1")
        if named := _NAMED.fullmatch(path):
            path, name = named[2], unquote(named[1])
        meant = unquote(path)  # as the provider will read it
        kind = dialect_at(meant) if method == "POST" else None
        dialect = kind or DIALECTS["messages" if "anthropic-version" in headers else "chat"]
        response = ClientResponse(send, partial(_keep_alive, dialect, headers))
        cancel_scope = CancelScope(config.upstream_timeout)
        body = bodies.RequestBody(receive, cancel_scope, self._held)
        self._scopes.add(cancel_scope)
        try:
            self._check(headers, raw_headers)
            if not kind:
                refuse_mcp_request(meant, headers, config.mcp)
            caller, destination = await self._router.route(config, method, path, query, headers)
            name = name and name[:MAX_NAME_LENGTH]
            context = RequestContext(
                self._services,
                config,
                caller,
                destination,
                method,
                meant,
                raw_headers,
                headers,
                name,
                dialect,
                response,
                cancel_scope,
            )
            await _dispatch(context, kind, body)
        except (DeniedError, TooDeepError, UpstreamError, InterruptError) as error:
            if not response.begun:  # otherwise the server closes the connection, so that the client sees the break
                await response.end(error_response(error).prepare(response, dialect))
        except bodies.ClientLeftError:
            pass
        finally:
            self._scopes.open.discard(cancel_scope)
            body.close()
            cancel_scope.close()
            response.close()

    async def drain(self) -> None:
        """Wait for the open requests, and then end those that are left."""
        await wait_until(lambda: not self._scopes.open, self._source.current.drain)
        for cancel_scope in self._scopes.open:
            cancel_scope.interrupt(Cause.SHUTDOWN)
        await wait_until(lambda: not self._scopes.open, SETTLE_SECONDS)

    def _check(self, headers: dict[str, str], raw_headers: list[tuple[bytes, bytes]]) -> None:
        if headers.get("upgrade", "").lower() == "websocket":
            # Clients that try a WebSocket first fall back to HTTP at once on this status.
            raise DeniedError(426, "websocket_unsupported", "Loopstop does not relay WebSockets. Use HTTP.")
        if "via" in headers and self._services.upstream.has_relayed(raw_headers):
            message = "Loopstop's upstream is Loopstop itself. Start it with --upstream set to the provider's URL."
            raise DeniedError(508, "upstream_is_loopstop", message)
        if len(headers) < len(raw_headers):
            # The budget must be that of the very key that the provider sees.
            names = [name.decode("latin-1") for name, _ in raw_headers]
            if repeated := next((name for name in keys.CREDENTIAL_HEADERS if names.count(name) > 1), None):
                raise DeniedError(400, "repeated_credentials", f"The request has more than one {repeated} header.")


def _keep_alive(dialect: Dialect, headers: Mapping[str, str], has_passed: bool) -> bytes:
    return dialect.keep_alive if has_passed or frameworks.is_codex(headers) else dialect.first_keep_alive


async def _dispatch(context: RequestContext, kind: Dialect | None, body: bodies.RequestBody) -> None:
    method, path = context.method, context.path
    path_kind = PathKind.CONVERSATION if kind else path_kind_of(method, path)
    is_free = path_kind in _FREE
    if (is_free or path_kind is PathKind.UNKNOWN) and not context.caller.issued and _is_upload(context.headers):
        await (relay_free(context, body.chunks()) if is_free else relay_metered(context, path_kind, body.chunks()))
        return
    sent, plain = await body.read(context.headers)
    await context.services.ownership.check(context.caller, method, path, plain)
    if kind and (relay := await _relay_for(context, kind, sent, plain)):
        await relay.run()
        return
    refuse_mcp_message(plain)
    if is_free:
        await relay_free(context, sent)
    elif fetched := fetched_response(method, path):
        await relay_fetch(context, sent, fetched)
    else:
        await relay_metered(context, path_kind, sent, plain)


def _is_upload(headers: Mapping[str, str]) -> bool:
    """Whether there is a body that is no JSON, or that could be too large to read."""
    size = int(headers.get("content-length", 0))
    is_json = "json" in headers.get("content-type", "").lower()
    return "transfer-encoding" in headers or size > (bodies.MAX_BYTES if is_json else 0)


async def _relay_for(context: RequestContext, kind: Dialect, sent: bytes, plain: bytes) -> Relay | None:
    """The relay for a request that can be guarded."""
    try:
        request = frameworks.as_it_happened(kind.read(context.path, plain))
        await _make_way(plain)
        relay = Relay(context, request, sent)
        await _make_way(plain)
        await relay.load()
        await _make_way(plain)
    except UnreadableError:
        return None
    except (DeniedError, TooDeepError):
        raise
    except Exception:
        log.exception("the guard failed on a request, which is relayed unguarded")
        return None
    return relay


async def _make_way(body: bytes) -> None:
    """Each pass over a large body takes milliseconds, so other streams get their turn in between."""
    if len(body) > LARGE_BODY:
        await asyncio.sleep(0.001)
