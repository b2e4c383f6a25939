"""The connection to the provider. It adds no header but `via`, keeps no cookie, and follows no redirect."""

import secrets
import socket
from collections.abc import AsyncIterator

import aiohttp
from yarl import URL

from loopstop.config.network import proxy_for, ssl_context
from loopstop.proxy.http.replies import ERRORS, HOP_BY_HOP, Headers, Reply, UpstreamError, cause_of
from loopstop.proxy.routing.keys import CREDENTIAL_HEADERS
from loopstop.proxy.routing.routes import Destination

CONNECT_SECONDS = 15.0
MAX_HEADER = 2**16  # bytes
# A probe after each minute of silence, as in Anthropic's SDK. macOS calls the first option TCP_KEEPALIVE.
TCP_KEEP_ALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 60, "TCP_KEEPCNT": 5}

_NOT_SENT_ON = HOP_BY_HOP | {b"host", b"expect", b"x-loopstop-session", b"x-loopstop-user"}
_NOT_SENT_ON_TO_READ = _NOT_SENT_ON | {b"content-length", b"accept-encoding"}
_CREDENTIALS = frozenset(name.encode() for name in CREDENTIAL_HEADERS)

Body = bytes | AsyncIterator[bytes]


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
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=ssl_context(), keepalive_timeout=30, socket_factory=_socket),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS),
            skip_auto_headers=("user-agent", "accept", "accept-encoding", "content-type"),
            max_line_size=MAX_HEADER,
            max_field_size=MAX_HEADER,
        )

    def has_relayed(self, headers: Headers) -> bool:
        """Whether this very process has sent the request on before."""
        return any(name == b"via" and self._via.encode() in value for name, value in headers)

    async def send(
        self, method: str, destination: Destination, headers: Headers, body: Body, *, readable: bool
    ) -> Reply:
        """Raises `UpstreamError`. A `readable` reply comes without a content encoding."""
        dropped = _NOT_SENT_ON_TO_READ if readable else _NOT_SENT_ON
        if destination.credentials is not None:
            dropped |= _CREDENTIALS
        sent = [(name.decode(), value.decode(errors="replace")) for name, value in headers if name not in dropped]
        sent += [*(destination.credentials or {}).items(), ("via", self._via)]
        if readable:
            sent.append(("accept-encoding", "identity"))
        try:
            url = URL(destination.url, encoded=True)
            response = await self._session.request(
                method,
                url,
                headers=sent,
                data=body or None,
                allow_redirects=False,
                auto_decompress=readable,
                proxy=proxy_for(url),
            )
        except ERRORS as error:
            raise UpstreamError(f"Loopstop could not reach {destination.host}: {cause_of(error)}") from None
        return Reply(destination.host, response, decoded=readable)

    async def close(self) -> None:
        await self._session.close()
