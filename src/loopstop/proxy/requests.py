"""What is done with a request whether it comes over HTTP or on a WebSocket."""

import re
from collections.abc import Mapping
from urllib.parse import unquote

import structlog

from loopstop import frameworks
from loopstop.config import Config, ConfigSource
from loopstop.config.upstreams import AGENT_UPSTREAM
from loopstop.dialects.base import Dialect, TooDeepError, UnreadableError
from loopstop.engine.bill import MAX_NAME_LENGTH
from loopstop.engine.caller import Caller
from loopstop.engine.cancellation import CancelScope, CancelScopes
from loopstop.engine.engine import Engine
from loopstop.engine.errors import DeniedError, Problem
from loopstop.engine.offload import offload
from loopstop.engine.ownership import Ownership
from loopstop.engine.ports import Context, Source
from loopstop.engine.relay.relay import begin
from loopstop.engine.trace import RequestTrace
from loopstop.engine.turn import Turn
from loopstop.proxy.http.response import KeptAlive
from loopstop.proxy.http.upstream import Headers, UpstreamClient
from loopstop.proxy.routing import keys
from loopstop.proxy.routing.router import Router
from loopstop.store import Store

# Clients that try a WebSocket first fall back to HTTP at once on this status.
NO_WEBSOCKET = 426, "websocket_unsupported", "Loopstop relays a WebSocket only after a valid handshake on /responses."

_NAMED = re.compile(r"/s/([^/]+)(/.*)", re.DOTALL)
_WITH_UPSTREAM = re.compile(rf"/({AGENT_UPSTREAM.pattern})(/.*)", re.DOTALL)

log = structlog.get_logger()


class Services:
    """What all requests share."""

    def __init__(self, source: ConfigSource, engine: Engine, store: Store, upstream: UpstreamClient) -> None:
        self.source, self.engine, self.upstream = source, engine, upstream
        self.ownership, self.router, self.scopes = Ownership(engine.ledger), Router(store), CancelScopes()


class OpenRequest:
    """A request from its arrival until `close`. A drain waits for it."""

    def __init__(
        self, services: Services, sink: KeptAlive, path: str, headers: Mapping[str, str], name: str | None
    ) -> None:
        """`path` is decoded. `name` is that of the session, if the URL has one."""
        self._services, self._sink, self._path, self._headers = services, sink, path, headers
        self._name = name or frameworks.session_name(headers)
        self._trace = RequestTrace(path, headers, self._name) if services.engine.export_trace else None
        self.cancel_scope = CancelScope(services.source.current.upstream_timeout)
        services.scopes.add(self.cancel_scope)

    def context(self, config: Config, caller: Caller, source: Source) -> Context:
        return Context(
            self._services.engine,
            self._services.ownership,
            config,
            caller,
            self._path,
            self._headers,
            self._name and self._name[:MAX_NAME_LENGTH],
            source,
            self._sink,
            self.cancel_scope,
            self._trace,
        )

    def error_body(self, dialect: Dialect, problem: Problem) -> bytes:
        """The trace gets the problem too."""
        if self._trace:
            self._trace.problem = problem
        return dialect.error_body(problem.status, problem.code, problem.message)

    def close(self) -> None:
        self._services.scopes.open.discard(self.cancel_scope)
        self.cancel_scope.close()
        self._sink.close()
        if self._trace and (export := self._services.engine.export_trace):
            export(self._trace)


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
