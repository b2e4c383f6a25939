"""Takes each request to /mcp/NAME: checks it, and gives it an exchange with the configured server."""

import asyncio
from collections.abc import Mapping
from math import inf

from cachetools import LRUCache

from loopstop.config import Config, ConfigSource
from loopstop.engine.cancellation import CancelScope, CancelScopes
from loopstop.engine.errors import Cause, DeniedError, InterruptError
from loopstop.mcp.breakers import SharedBreakers
from loopstop.mcp.http import access
from loopstop.mcp.http.exchange import Exchange
from loopstop.mcp.http.outbox import McpSession
from loopstop.mcp.http.upstream import McpUpstream
from loopstop.mcp.messages import INTERNAL_ERROR, INVALID_REQUEST, error_response
from loopstop.mcp.recorder import Recorder
from loopstop.mcp.relay import ToolRelay
from loopstop.mcp.server import Server
from loopstop.mcp.tool_list import ToolList
from loopstop.proxy.http.asgi import HTTPScope, Receive, Send
from loopstop.proxy.http.bodies import ClientLeftError, RequestBody
from loopstop.proxy.http.response import JSON, ClientResponse
from loopstop.proxy.http.upstream import UpstreamClient
from loopstop.store import Store
from loopstop.waiting import wait_until

PREFIX = "/mcp/"
MAX_SESSIONS = 10_000  # also the most clients without a session whose lists of tools are kept
END_RESPONSE_SECONDS = 1.0  # that an interrupted request gets at shutdown to end its response
_SHUTTING_DOWN = "Loopstop is shutting down, and did not wait for the answer."


class Endpoint:
    def __init__(self, source: ConfigSource, store: Store, client: UpstreamClient) -> None:
        async def opened() -> Store:
            return store

        self._source = source
        self._store = store
        self._client = client
        self._recorder = Recorder(opened)
        self._breakers = SharedBreakers(store)
        self._sharing = asyncio.create_task(self._breakers.keep_in_sync(lambda: bool(source.current.mcp)))
        self._tools: LRUCache[str, ToolList] = LRUCache(MAX_SESSIONS)  # by client, for requests without a session
        self._sessions: LRUCache[tuple[str, str], McpSession] = LRUCache(MAX_SESSIONS)
        self._scopes = CancelScopes()
        self._exchanges: set[Exchange] = set()
        self._notifying: set[asyncio.Task[None]] = set()

    async def __call__(self, scope: HTTPScope, receive: Receive, send: Send) -> None:
        # No limit on silence: a stream of notifications is mostly silent, and each call has its own timeout.
        response, cancel_scope = ClientResponse(send), CancelScope(inf)
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        body = RequestBody(receive, cancel_scope)
        self._scopes.add(cancel_scope)
        try:
            try:
                exchange = await self._exchange_for(scope, headers)
                sent, plain = await body.read(headers)
                exchange.start(scope["method"], sent, plain, headers.get("last-event-id", "").encode("latin-1"))
                rest = await self._respond(exchange, response, cancel_scope)
            except DeniedError as error:
                code = INVALID_REQUEST if error.status < 500 else INTERNAL_ERROR
                response.status, response.headers = error.status, JSON
                rest = error_response(None, error.message, code).data
            with cancel_scope:
                await response.end(rest)
        except (ClientLeftError, InterruptError):
            pass
        finally:
            self._scopes.open.discard(cancel_scope)
            body.close()
            cancel_scope.close()

    async def drain(self) -> None:
        """Wait for the open requests. A stream of notifications would never end, so nothing waits for those."""
        await wait_until(lambda: all(each.is_listening for each in self._exchanges), self._source.current.drain)
        for cancel_scope in self._scopes.open:
            cancel_scope.interrupt(Cause.SHUTDOWN)
        await wait_until(lambda: not (self._scopes.open or self._notifying), END_RESPONSE_SECONDS)
        self._sharing.cancel()
        await asyncio.wait([self._sharing])
        await self._recorder.close()

    async def _exchange_for(self, scope: HTTPScope, headers: Mapping[str, str]) -> Exchange:
        """Raises `DeniedError`."""
        config, raw_headers = self._source.current, list(scope["headers"])
        access.check_site(config, headers)
        if "via" in headers and self._client.has_relayed(raw_headers):
            raise DeniedError(508, "server_is_loopstop", "The url under [mcp.NAME] leads back to Loopstop itself.")
        policy = await access.policy_for(config, headers, self._store)
        name, url = _server_at(config, scope)
        client = access.client_of(name, url, raw_headers)
        session = self._session_of(name, client, headers.get("mcp-session-id", ""))
        upstream = McpUpstream(self._client, url, access.headers_for_server(config, raw_headers), name, self._notifying)
        return Exchange(policy, session, upstream)

    def _session_of(self, name: str, client: str, session_id: str) -> McpSession:
        """A request without a session's id gets one to itself, since other clients use the same request ids."""
        server = Server(name, self._recorder, self._breakers, client)
        if not session_id:
            return McpSession(ToolRelay(server, self._tools.setdefault(client, ToolList())))
        if (key := (client, session_id)) not in self._sessions:  # each session may have other tools
            self._sessions[key] = McpSession(ToolRelay(server, ToolList()))
        return self._sessions[key]

    async def _respond(self, exchange: Exchange, response: ClientResponse, cancel_scope: CancelScope) -> bytes:
        self._exchanges.add(exchange)
        try:
            with cancel_scope:
                return await exchange.respond(response)
        except InterruptError as error:
            if error.cause is not Cause.SHUTDOWN:
                raise
            cancel_scope.afresh()
            if not (exchange.has_had_calls or response.begun):
                raise DeniedError(503, "shutting_down", _SHUTTING_DOWN) from None
            exchange.session.relay.end_calls(exchange, _SHUTTING_DOWN, None)
            return exchange.rest(response)
        finally:
            self._exchanges.remove(exchange)
            exchange.leave()


def _server_at(config: Config, scope: HTTPScope) -> tuple[str, str]:
    """Its name and URL. Nothing of the request's own path or query reaches it. Raises `DeniedError`."""
    name = scope["path"].removeprefix(PREFIX).removesuffix("/")
    if name not in config.mcp:
        advice = f"Each one is served at exactly {PREFIX}NAME, and needs a url under [mcp.NAME] in the configuration."
        raise DeniedError(404, "unknown_server", f"Loopstop has no MCP server at {scope['path'][:200]}. {advice}")
    if scope["query_string"]:  # it may ask for less, as in `?read_only=true`, so it cannot just be left out
        raise DeniedError(400, "query", "This path takes no query. Put it in the server's url under [mcp.NAME].")
    return name, config.mcp[name]
