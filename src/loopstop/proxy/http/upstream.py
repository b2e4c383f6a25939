"""The connection to the provider. It adds no header but `via`, keeps no cookie, and follows no redirect."""

import asyncio
import secrets
import socket
from collections.abc import AsyncIterator, Iterable, Sequence
from io import BytesIO
from typing import Any, Literal

import aiohttp
from yarl import URL

from loopstop.config.network import proxy_for, ssl_context
from loopstop.engine.errors import UpstreamError
from loopstop.engine.offload import LARGE
from loopstop.frameworks import LITELLM_CALLER
from loopstop.proxy.http.signing import signed
from loopstop.proxy.routing.keys import CREDENTIAL_HEADERS
from loopstop.proxy.routing.routes import Destination

CONNECT_SECONDS = 15.0
HANDSHAKE_SECONDS = 10.0  # of a WebSocket; less than Codex waits for ours
CHECK_SECONDS = 0.5  # between checks that an unfinished reply still has its connection
MAX_HEADER = 2**16  # bytes
MAX_EVENT = 64 * 2**20  # bytes of a WebSocket's message
# A probe after each minute of silence, as in Anthropic's SDK. macOS calls the first option TCP_KEEPALIVE.
TCP_KEEP_ALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 60, "TCP_KEEPCNT": 5}

HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer transfer-encoding"
    b" upgrade http2-settings".split()
)
_NOT_RETURNED_DECODED = HOP_BY_HOP | {b"content-encoding", b"content-length"}
ERRORS = (aiohttp.ClientError, OSError, ValueError, RuntimeError)
_NOT_SENT_ON = HOP_BY_HOP | {b"host", b"expect", b"x-loopstop-session", b"x-loopstop-user"}
_NOT_SENT_ON_TO_READ = _NOT_SENT_ON | {b"content-length", b"accept-encoding"}
_OF_CALLER = LITELLM_CALLER.encode()  # names, addresses and spend, which are not for the provider
_CREDENTIALS = frozenset(name.encode() for name in CREDENTIAL_HEADERS)
_CLOSING = aiohttp.ClientWSTimeout(ws_close=1.0)

Headers = Sequence[tuple[bytes, bytes]]
Body = bytes | AsyncIterator[bytes]
WebSocket = aiohttp.ClientWebSocketResponse[Literal[False]]  # its messages stay bytes


class HandshakeError(UpstreamError):
    """The provider answered a WebSocket's handshake with an ordinary response."""

    def __init__(self, host: str, status: int, headers: Headers, body: bytes) -> None:
        super().__init__(f"{host} refused a WebSocket with status {status}.")
        self.status, self.headers, self.body = status, headers, body


def by_name(headers: Iterable[tuple[bytes, bytes]]) -> dict[str, str]:
    """Of a header that is repeated, the last value."""
    return {name.decode("latin-1"): value.decode("latin-1") for name, value in headers}


def cause_of(error: Exception) -> str:
    """Without any URL, whose query may hold a secret."""
    if isinstance(error, TimeoutError):
        return "the connection timed out"
    if isinstance(error, aiohttp.InvalidURL):
        return "the URL is invalid"
    detail = error.message if isinstance(error, aiohttp.ClientResponseError) else str(error)
    return " ".join(detail.partition("://")[0].split())[:200] or type(error).__name__


class HttpReply:
    """A `Reply`, as aiohttp delivers it."""

    def __init__(self, host: str, response: aiohttp.ClientResponse, dropped: frozenset[bytes]) -> None:
        """`dropped` has the headers that are not for the client."""
        self.status = response.status
        self.headers: Headers = [
            (low, value) for name, value in response.raw_headers if (low := name.lower()) not in dropped
        ]
        self._host = host
        self._response = response
        self._content = response.content
        self._timer: asyncio.TimerHandle | None = None
        self._check_connection()

    def is_stream(self, asked: bool) -> bool:
        """Some providers send a stream without naming its type, and some send JSON where one was asked for."""
        content_type = dict(self.headers).get(b"content-type", b"").lower()
        is_named = b"event-stream" in content_type or b"eventstream" in content_type  # the second is AWS's
        return is_named or (asked and b"json" not in content_type)

    def is_drained(self) -> bool:
        return self._content.at_eof()

    async def read(self, most: int | None = None) -> bytes:
        """What has arrived; nothing at the end."""
        try:
            return await (self._content.read(most) if most else self._content.readany())
        except Exception as error:
            closed = isinstance(error, aiohttp.ClientConnectionError | RuntimeError)  # see `_check_connection`
            cause = "it was not valid HTTP" if closed else cause_of(error)
            raise UpstreamError(f"The answer from {self._host} broke off: {cause}") from None

    def close(self) -> None:
        """Before the end, this closes the connection, which cancels the request."""
        if self._timer:
            self._timer.cancel()
        self._response.release()

    def _check_connection(self) -> None:
        """On a malformed chunk aiohttp drops the connection, and leaves the reader waiting for ever."""
        connection = self._response.connection
        if connection is None or self._content.is_eof():
            return
        if connection.transport is None:
            self._response.close()
        else:
            self._timer = asyncio.get_running_loop().call_later(CHECK_SECONDS, self._check_connection)


def _socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """With TCP keep-alive, so that a NAT does not drop the connection while a long answer is silent."""
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    for name, value in TCP_KEEP_ALIVE.items():
        if option := getattr(socket, name, None):
            made.setsockopt(socket.IPPROTO_TCP, option, value)
    return made


class UpstreamClient:
    def __init__(self) -> None:
        self._via = f"1.1 loopstop-{secrets.token_hex(4)}"
        self._session = _session(
            aiohttp.TCPConnector(limit=0, ssl=ssl_context(), keepalive_timeout=30, socket_factory=_socket)
        )

    def has_relayed(self, headers: Headers) -> bool:
        """Whether this very process has sent the request on before."""
        return any(name == b"via" and self._via.encode() in value for name, value in headers)

    async def send(
        self, method: str, destination: Destination, headers: Headers, body: Body, *, readable: bool
    ) -> HttpReply:
        """Raises `UpstreamError`. A `readable` reply comes without a content encoding."""
        sent = self._headers_for(destination, headers, _NOT_SENT_ON_TO_READ if readable else _NOT_SENT_ON)
        if destination.signer:
            assert isinstance(body, bytes), "an issued key's request is always read whole"
            sent = await signed(destination.signer, method, destination.url, sent, body)
        if readable:
            sent.append(("accept-encoding", "identity"))
        try:
            url = URL(destination.url, encoded=True)
            response = await self._session.request(
                method,
                url,
                headers=sent,
                # aiohttp would copy bytes in one go, and sends a file piece by piece.
                data=BytesIO(body) if isinstance(body, bytes) and len(body) >= LARGE else body or None,
                allow_redirects=False,
                auto_decompress=readable,
                proxy=proxy_for(url),
            )
        except ERRORS as error:
            raise _unreachable(destination, error) from None
        return HttpReply(destination.target.host, response, _NOT_RETURNED_DECODED if readable else HOP_BY_HOP)

    async def open_websocket(self, destination: Destination, headers: Headers) -> tuple[WebSocket, Headers]:
        """The socket, and the headers of the provider's handshake. Raises `UpstreamError`."""
        answered: list[tuple[bytes, bytes]] = []

        async def check(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
            """aiohttp itself would follow a redirect, and keep the headers and an error's body to itself."""
            response = await send(request)
            answered.extend((name.lower(), value) for name, value in response.raw_headers)
            if response.status == 101:
                return response
            async with response:
                body = await response.content.read(MAX_HEADER)
            raise HandshakeError(destination.target.host, response.status, answered, body)

        sent = [*self._headers_for(destination, headers, _NOT_SENT_ON_TO_READ), ("accept-encoding", "identity")]
        try:
            url = URL(destination.url, encoded=True)
            session = _session(self._session.connector, connector_owner=False, middlewares=[check])
            async with session, asyncio.timeout(HANDSHAKE_SECONDS):
                opened = await session.ws_connect(
                    url, headers=sent, proxy=proxy_for(url), timeout=_CLOSING, max_msg_size=MAX_EVENT, decode_text=False
                )
        except ERRORS as error:
            raise _unreachable(destination, error) from None
        return opened, answered

    async def close(self) -> None:
        await self._session.close()

    def _headers_for(
        self, destination: Destination, headers: Headers, dropped: frozenset[bytes]
    ) -> list[tuple[str, str]]:
        if destination.credentials is not None:
            dropped |= _CREDENTIALS
        sent = [
            (name.decode(), value.decode(errors="replace"))
            for name, value in headers
            if name not in dropped and not name.startswith(_OF_CALLER)
        ]
        return [*sent, *(destination.credentials or {}).items(), ("via", self._via)]


def _session(connector: aiohttp.BaseConnector | None, **options: Any) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=connector,
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS),
        skip_auto_headers=("user-agent", "accept", "accept-encoding", "content-type"),
        max_line_size=MAX_HEADER,
        max_field_size=MAX_HEADER,
        **options,
    )


def _unreachable(destination: Destination, error: Exception) -> UpstreamError:
    return UpstreamError(f"Loopstop could not reach {destination.target.host}: {cause_of(error)}")
