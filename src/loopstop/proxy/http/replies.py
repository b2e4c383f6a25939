"""A provider's response, as aiohttp delivers it."""

import asyncio
from collections.abc import Sequence

import aiohttp

Headers = Sequence[tuple[bytes, bytes]]

HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer transfer-encoding"
    b" upgrade http2-settings".split()
)
_NOT_RETURNED_DECODED = HOP_BY_HOP | {b"content-encoding", b"content-length"}
ERRORS = (aiohttp.ClientError, OSError, ValueError, RuntimeError)
CHECK_SECONDS = 0.5  # between checks that an unfinished reply still has its connection


class UpstreamError(Exception):
    """The provider could not be reached, or broke off. The message names the cause."""


def cause_of(error: Exception) -> str:
    """Without any URL, whose query may hold a secret."""
    if isinstance(error, TimeoutError):
        return "the connection timed out"
    if isinstance(error, aiohttp.InvalidURL):
        return "the URL is invalid"
    detail = error.message if isinstance(error, aiohttp.ClientResponseError) else str(error)
    return " ".join(detail.partition("://")[0].split())[:200] or type(error).__name__


class Reply:
    """A response whose body is still to come."""

    def __init__(self, host: str, response: aiohttp.ClientResponse, *, decoded: bool) -> None:
        dropped = _NOT_RETURNED_DECODED if decoded else HOP_BY_HOP
        self.status = response.status
        self.headers = [(low, value) for name, value in response.raw_headers if (low := name.lower()) not in dropped]
        self._host = host
        self._response = response
        self._content = response.content
        self._timer: asyncio.TimerHandle | None = None
        self._check_connection()

    def is_stream(self, asked: bool) -> bool:
        """Some providers send a stream without naming its type, and some send JSON where one was asked for."""
        content_type = dict(self.headers).get(b"content-type", b"").lower()
        return b"event-stream" in content_type or (asked and b"json" not in content_type)

    @property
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
