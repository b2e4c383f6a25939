"""Request bodies: read and decompressed within a limit for each, and a limit for all that the process holds."""

import asyncio
import gzip
import io
import zlib
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from functools import partial

from msgspec import Struct

from loopstop.dialects.zstd import ZstdError, ZstdFile
from loopstop.engine.cancellation import CancelScope
from loopstop.engine.errors import DeniedError
from loopstop.proxy.http.asgi import Receive

MAX_BYTES = 64 * 2**20  # of one body, as sent and after decompression
MAX_TOTAL = 256 * 2**20  # of all bodies, counting a compressed one in both forms
LARGE = 4 * 2**20  # about a million tokens of text
MAX_TOTAL_LARGE = 2 * MAX_BYTES  # of the large ones, so that they leave room for the others
PART = 2**20  # bytes that are decompressed before they are counted


def _inflate(body: bytes) -> Iterator[bytes]:
    stream = zlib.decompressobj()
    while not stream.eof and (part := stream.decompress(body, PART)):
        yield part
        body = stream.unconsumed_tail


def _parts(read: Callable[[int], bytes]) -> Iterator[bytes]:
    return iter(partial(read, PART), b"")


_DECODERS: Mapping[str, Callable[[bytes], Iterator[bytes]]] = {
    "gzip": lambda body: _parts(gzip.GzipFile(fileobj=io.BytesIO(body)).read),
    "deflate": _inflate,
    "zstd": lambda body: _parts(ZstdFile(io.BytesIO(body)).read),
}


class ClientLeftError(Exception):
    """The client went away before it had sent its whole request."""


class _HeldBytes(Struct):
    total: int = 0
    large: int = 0


_held = _HeldBytes()  # by the whole process: over HTTP, on WebSockets and for the MCP relay


class HeldBody:
    """One body's share of the held bytes."""

    _size = 0

    def hold(self, sent: int, plain: int = 0) -> None:
        if max(sent, plain) > MAX_BYTES:
            message = f"The request is over Loopstop's limit of {MAX_BYTES >> 20} MB."
            raise DeniedError(413, "request_too_large", message)
        self._resize(sent + plain)
        if _held.total > MAX_TOTAL or _held.large > MAX_TOTAL_LARGE:
            self.close()
            message = "Loopstop is holding too many large requests at once. Try again shortly."
            raise DeniedError(503, "overloaded", message)

    def close(self) -> None:
        self._resize(0)

    def _resize(self, size: int) -> None:
        _held.total += size - self._size
        _held.large += (size if size > LARGE else 0) - (self._size if self._size > LARGE else 0)
        self._size = size


class RequestBody(HeldBody):
    """What is read whole counts among the held bytes until `close`."""

    def __init__(self, receive: Receive, cancel_scope: CancelScope) -> None:
        self._receive = receive
        self._cancel_scope = cancel_scope
        self._is_whole = False

    async def chunks(self) -> AsyncIterator[bytes]:
        while not self._is_whole:
            yield await self._next_chunk()

    async def read(self, headers: Mapping[str, str]) -> tuple[bytes, bytes]:
        """The body as it was sent, and decompressed. If its encoding is unknown or damaged, the two are the same."""
        if (declared := int(headers.get("content-length", 0))) > LARGE:
            # A length that is only declared can be refused, but takes no room from others.
            self.hold(declared)
            self.close()
        buffer = io.BytesIO()
        with self._cancel_scope:
            while not self._is_whole:
                chunk = await self._next_chunk()
                self.hold(buffer.tell() + len(chunk))
                buffer.write(chunk)
        sent = buffer.getvalue()
        decode = _DECODERS.get(headers.get("content-encoding", "").strip().lower())
        if decode is None:
            return sent, sent
        parts, buffer = decode(sent), io.BytesIO()
        try:
            while part := await asyncio.to_thread(next, parts, b""):
                self.hold(len(sent), buffer.tell() + len(part))
                buffer.write(part)
        except (OSError, EOFError, zlib.error, ZstdError):
            return sent, sent
        return sent, buffer.getvalue()

    async def _next_chunk(self) -> bytes:
        event = await self._receive()
        if event["type"] != "http.request":
            raise ClientLeftError
        self._cancel_scope.moved()
        if not event["more_body"]:
            self._is_whole = True
            self._cancel_scope.listen(self._receive)
        return event["body"]
