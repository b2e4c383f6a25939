"""Takes each request of an agent: checks its key, and hands it to the engine as a conversation or `unguarded`."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from urllib.parse import unquote

import structlog

from loopstop import frameworks
from loopstop.config import ConfigSource
from loopstop.config.providers import BEDROCK
from loopstop.config.upstreams import AGENT_UPSTREAM
from loopstop.dialects import DIALECTS, dialect_at
from loopstop.dialects.base import Dialect, TooDeepError, UnreadableError
from loopstop.dialects.metered.paths import PathKind, path_kind_of
from loopstop.engine.bill import MAX_NAME_LENGTH
from loopstop.engine.cancellation import CancelScope, CancelScopes
from loopstop.engine.engine import Engine
from loopstop.engine.errors import REQUEST_ERRORS, DeniedError, InterruptError, Problem, problem_of
from loopstop.engine.offload import offload
from loopstop.engine.ownership import Ownership
from loopstop.engine.ports import Context
from loopstop.engine.relay.relay import begin
from loopstop.engine.trace import RequestTrace
from loopstop.engine.turn import Turn
from loopstop.proxy import unguarded
from loopstop.proxy.http import bodies
from loopstop.proxy.http.asgi import HTTPScope, Receive, Send
from loopstop.proxy.http.response import JSON, ClientResponse, stream_headers
from loopstop.proxy.http.source import HttpSource
from loopstop.proxy.http.upstream import Headers, UpstreamClient
from loopstop.proxy.routing import keys
from loopstop.proxy.routing.clouds import cloud_of
from loopstop.proxy.routing.mcp_clients import refuse_mcp_request
from loopstop.proxy.routing.router import Router
from loopstop.store import Store

# Clients that try a WebSocket first fall back to HTTP at once on this status.
NO_WEBSOCKET = 426, "websocket_unsupported", "Loopstop relays a WebSocket only after a valid handshake on /responses."

_NAMED = re.compile(r"/s/([^/]+)(/.*)", re.DOTALL)
_WITH_UPSTREAM = re.compile(rf"/({AGENT_UPSTREAM.pattern})(/.*)", re.DOTALL)

log = structlog.get_logger()


class Gateway:
    def __init__(self, source: ConfigSource, engine: Engine, store: Store, upstream: UpstreamClient) -> None:
        self._source, self._engine, self._upstream = source, engine, upstream
        self._ownership = Ownership(engine.ledger)
        self._router = Router(store)
        self._scopes = CancelScopes()
        self._held = bodies.HeldBytes()

    async def __call__(self, scope: HTTPScope, receive: Receive, send: Send) -> None:
        config, method, raw_headers = self._source.current, scope["method"], list(scope["headers"])
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in raw_headers}
        upstream, name, path = split_path(scope["raw_path"].decode("latin-1"))
        name = name or frameworks.session_name(headers)
        meant = unquote(path)  # as the provider will read it
        posted = dialect_at(meant) if method == "POST" else None
        dialect = posted or _dialect_for_errors(meant, headers)
        response = ClientResponse(send, partial(keep_alive_for, dialect, headers))
        cancel_scope = CancelScope(config.upstream_timeout)
        body = bodies.RequestBody(receive, cancel_scope, self._held)
        trace = RequestTrace(meant, headers, name) if self._engine.export_trace else None
        self._scopes.add(cancel_scope)
        try:
            if headers.get("upgrade", "").lower() == "websocket":  # a handshake that lost its `Connection` header
                raise DeniedError(*NO_WEBSOCKET)
            check_headers(self._upstream, headers, raw_headers)
            if not posted:
                refuse_mcp_request(meant, headers, config.mcp)
            query = scope["query_string"].decode("latin-1")
            caller, to = await self._router.route(config, method, path, query, headers, upstream)
            kind = PathKind.CONVERSATION if posted else path_kind_of(method, meant)
            is_upload = not (posted or caller.issued) and unguarded.is_upload(kind, headers)
            sent, plain = (b"", b"") if is_upload else await body.read(headers)
            if caller.issued:
                await self._ownership.check(caller.key, method, meant, plain)
            source = HttpSource(self._upstream, to, to.target, method, raw_headers, headers, plain, sent)
            name = name and name[:MAX_NAME_LENGTH]
            context = Context(
                self._engine,
                self._ownership,
                config,
                caller,
                meant,
                headers,
                name,
                source,
                response,
                cancel_scope,
                trace,
            )
            if posted and (turn := await begin_turn(context, posted, plain, query)):
                delivery = (await turn.run()).delivery
                if delivery.own and delivery.status >= 300:
                    response.fail(delivery.status)
                elif delivery.own:
                    response.replace_body(stream_headers(posted.framing.content_type) if delivery.is_stream else JSON)
                is_late = delivery.is_stream and response.begun
                rest = response.with_late_headers(posted, delivery.body) if is_late else delivery.body
            else:
                relayed = await unguarded.relay(context, source, response, kind, body.chunks() if is_upload else sent)
                if relayed.problem:
                    await _refuse(response, dialect, relayed.problem, trace)
                    return
                rest = relayed.rest
            with suppress(InterruptError), cancel_scope.afresh():  # a client that reads nothing is given up on
                await response.end(rest)
        except REQUEST_ERRORS as error:
            await _refuse(response, dialect, problem_of(error), trace)
        except bodies.ClientLeftError:
            pass
        finally:
            self._scopes.open.discard(cancel_scope)
            body.close()
            cancel_scope.close()
            response.close()
            if trace and self._engine.export_trace:
                self._engine.export_trace(trace)

    async def drain(self) -> None:
        await self._scopes.drain(self._source.current.drain)


def _dialect_for_errors(path: str, headers: Mapping[str, str]) -> Dialect:
    if cloud_of(path) is BEDROCK:
        return DIALECTS["bedrock"]
    return DIALECTS["messages" if "anthropic-version" in headers else "chat"]


def split_path(path: str) -> tuple[str | None, str | None, str]:
    """The upstream and the session that a client names in its base URL, and the rest of the path."""
    upstream = name = None
    if chosen := _WITH_UPSTREAM.fullmatch(path):
        upstream, path = chosen.groups()
    if named := _NAMED.fullmatch(path):
        path, name = named[2], unquote(named[1])
    return upstream, name, path


def check_headers(upstream: UpstreamClient, headers: Mapping[str, str], raw_headers: Headers) -> None:
    """Raises `DeniedError`."""
    if "via" in headers and upstream.has_relayed(raw_headers):
        message = "Loopstop's upstream is Loopstop itself. Start it with --upstream set to the provider's URL."
        raise DeniedError(508, "upstream_is_loopstop", message)
    if len(headers) < len(raw_headers):
        # The budget must be that of the very key that the provider sees.
        names = [name.decode("latin-1") for name, _ in raw_headers]
        if repeated := next((name for name in keys.CREDENTIAL_HEADERS if names.count(name) > 1), None):
            raise DeniedError(400, "repeated_credentials", f"The request has more than one {repeated} header.")


def keep_alive_for(dialect: Dialect, headers: Mapping[str, str], has_passed: bool) -> bytes:
    return dialect.keep_alive if has_passed or frameworks.is_codex(headers) else dialect.first_keep_alive


async def begin_turn(context: Context, dialect: Dialect, body: bytes, query: str = "") -> Turn | None:
    """None for a request that cannot be guarded."""
    try:
        request = await offload(len(body), lambda: frameworks.as_it_happened(dialect.read(context.path, body, query)))
        return await begin(context, request)
    except UnreadableError:
        return None
    except (DeniedError, TooDeepError):
        raise
    except Exception:
        log.exception("the guard failed on a request, which is relayed unguarded")
        return None


async def _refuse(response: ClientResponse, dialect: Dialect, problem: Problem, trace: RequestTrace | None) -> None:
    """Once a response has begun, the server closes its connection, so that the client sees the break."""
    if trace:
        trace.problem = problem
    if not response.begun:
        response.fail(problem.status)
        await response.end(dialect.error_body(problem.status, problem.code, problem.message))
