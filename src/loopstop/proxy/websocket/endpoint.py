"""The handshake. A client's WebSocket is accepted only once the provider has accepted ours."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

from aiohttp import WSCloseCode, web

from loopstop import frameworks
from loopstop.config.urls import site_problem
from loopstop.dialects import dialect_at
from loopstop.dialects.responses import RESPONSES
from loopstop.engine.errors import DeniedError, UpstreamError, problem_of
from loopstop.proxy.http.bodies import MAX_BYTES
from loopstop.proxy.http.upstream import HOP_BY_HOP, MAX_HEADER, HandshakeError, Headers, by_name
from loopstop.proxy.requests import NO_WEBSOCKET, Services, check_headers
from loopstop.proxy.websocket.connection import Connection
from loopstop.waiting import wait_until

CLOSE_SECONDS = 1.0  # for a client to confirm that the connection is closed

_OF_ONE_HOP = HOP_BY_HOP | {b"origin", b"content-length", b"content-encoding"}


class WebSocketEndpoint:
    def __init__(self, services: Services, until_ready: Callable[[], Awaitable[None]]) -> None:
        self._services, self._until_ready = services, until_ready
        self._connections: set[Connection] = set()
        # Makes the protocol for a socket that begins with a handshake.
        self.protocol = web.Server(self._handle, access_log=None, max_line_size=MAX_HEADER, max_field_size=MAX_HEADER)

    async def drain(self) -> None:
        """Let the running turns end, as requests do, and close each connection."""
        for connection in self._connections:
            connection.end(WSCloseCode.SERVICE_RESTART)
        await self._services.scopes.drain(self._services.source.current.drain)
        await wait_until(lambda: not self._connections, CLOSE_SECONDS)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        socket = web.WebSocketResponse(timeout=CLOSE_SECONDS, compress=False, max_msg_size=MAX_BYTES, decode_text=False)
        raw_headers = [(name.lower(), value) for name, value in request.raw_headers]
        headers = by_name(raw_headers)
        connection = Connection(self._services, socket, request.raw_path, _passed(raw_headers))
        self._connections.add(connection)
        try:
            if dialect_at(connection.path) is not RESPONSES or not socket.can_prepare(request):
                raise DeniedError(*NO_WEBSOCKET)
            self._check_origin(headers)
            check_headers(self._services.upstream, headers, raw_headers)
            await self._until_ready()
            socket.headers.extend(_decoded(await connection.connect()))
            with suppress(ConnectionError):
                await socket.prepare(request)
                await connection.serve()
            return socket
        except (DeniedError, UpstreamError) as error:
            return _refusal(error, is_codex=frameworks.is_codex(headers))
        finally:
            self._connections.discard(connection)
            connection.close()

    def _check_origin(self, headers: dict[str, str]) -> None:
        """Any web page may open a WebSocket to any address, and its browser names the page's site."""
        config, origin = self._services.source.current, headers.get("origin")
        if origin is not None and (problem := site_problem(config, headers.get("host", ""), origin)):
            raise DeniedError(403, "other_site", problem)


def _refusal(error: DeniedError | UpstreamError, *, is_codex: bool) -> web.Response:
    """Codex falls back to HTTP at once only on 426. If the cause is not the WebSocket, it hears of it there."""
    if isinstance(error, HandshakeError) and error.status >= 400:
        response = web.Response(status=error.status, body=error.body, headers=_decoded(error.headers))
    else:
        problem = problem_of(error)
        body = RESPONSES.error_body(problem.status, problem.code, problem.message)
        response = web.Response(status=problem.status, body=body, content_type="application/json")
    if is_codex:
        response.set_status(426)
    response.force_close()  # the socket has left the HTTP server for good
    return response


def _passed(headers: Headers) -> Headers:
    return [each for each in headers if each[0] not in _OF_ONE_HOP and not each[0].startswith(b"sec-websocket-")]


def _decoded(headers: Headers) -> list[tuple[str, str]]:
    return [(name.decode(), value.decode(errors="replace")) for name, value in _passed(headers)]
