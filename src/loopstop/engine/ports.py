"""What a transport gives the engine for one request: a source of answers, and a sink for them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from msgspec import Struct

from loopstop.config import Config, Upstream
from loopstop.dialects.reader import Reader
from loopstop.engine.billing.prices import Target
from loopstop.engine.caller import Caller
from loopstop.engine.cancellation import CancelScope
from loopstop.engine.engine import Engine
from loopstop.engine.ownership import Ownership
from loopstop.engine.trace import RequestTrace
from loopstop.guard.records import Shown


class Reply(Protocol):
    """A provider's response, whose body is still to come."""

    status: int
    headers: Sequence[tuple[bytes, bytes]]  # with names in lower case

    def is_stream(self, asked: bool) -> bool: ...

    def is_drained(self) -> bool: ...

    async def read(self, most: int | None = None) -> bytes:
        """What has arrived; nothing at the end. Raises `UpstreamError`."""

    def close(self) -> None:
        """Before the end, this cancels the request."""


class Source(Protocol):
    """The upstream, with the path and the key that a request has there."""

    @property
    def target(self) -> Target: ...

    async def send(self, body: bytes, *, asks_for_cost: bool = False) -> Reply:
        """Raises `UpstreamError`. `asks_for_cost` has a gateway report what a stream cost."""

    def for_model(self, model: str) -> "Source":
        """For the client's request, sent to another model."""

    def beside(self, kind: str, model: str | None) -> "Source | None":
        """For an aside of this kind. None with a subscription's sign-in, which only its client may use."""

    def elsewhere(self, kind: str, upstream: Upstream, path: str) -> "Source":
        """For an aside with the key that we hold, and no header of the client's. Raises `DeniedError`."""


class Sink(Protocol):
    """The client, until its answer is complete. The end of that answer is the `Delivery`."""

    reply: Reply | None  # whose status and headers the client gets
    stream: Reader | None  # the one whose events the client is getting; any ending must go through it
    begun: bool  # something has been sent, if only a keep-alive
    shown: Callable[[], Shown] | None  # asked when it begins

    async def pass_on(self, reader: Reader) -> int:
        """Send the events that the reader lets pass. Returns their size."""

    def keep_alive(self) -> None:
        """Events are being held back. Until more pass, send a keep-alive now and then."""

    def stop_keeping_alive(self) -> None: ...


class Context(Struct, frozen=True):
    engine: Engine
    ownership: Ownership
    config: Config
    caller: Caller
    path: str  # decoded
    headers: Mapping[str, str]  # in which a client says what it is
    session_name: str | None
    source: Source
    sink: Sink
    cancel_scope: CancelScope
    trace: RequestTrace | None
