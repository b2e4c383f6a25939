"""What the parts of the proxy share about one request: who sent it, where it goes, and what serves it."""

from collections.abc import Callable, Mapping

from msgspec import Struct, field

from loopstop.config import Config
from loopstop.dialects.base import Dialect, TooDeepError
from loopstop.embeddings.embedder import Embedder
from loopstop.guard.records import Failure, Record
from loopstop.proxy.billing.command_budget import CommandBudget
from loopstop.proxy.billing.ledger import Ledger
from loopstop.proxy.billing.unlisted import UnlistedPrices
from loopstop.proxy.http.cancellation import CancelScope, Cause, InterruptError
from loopstop.proxy.http.rejections import Rejections
from loopstop.proxy.http.replies import Headers, UpstreamError
from loopstop.proxy.http.response import JSON, ClientResponse
from loopstop.proxy.http.upstream import UpstreamClient
from loopstop.proxy.routing.keys import Caller, DeniedError
from loopstop.proxy.routing.ownership import Ownership
from loopstop.proxy.routing.routes import Destination
from loopstop.proxy.sessions.cache import LineageCache

MAX_NAME_LENGTH = 200  # characters of a model's or a session's name that are kept


class Services(Struct, frozen=True):
    """What lives as long as the process."""

    ledger: Ledger
    ownership: Ownership
    lineages: LineageCache
    upstream: UpstreamClient
    embedder: Embedder
    publish: Callable[[Record], None]
    command_budget: CommandBudget | None
    rejections: Rejections = field(default_factory=Rejections)
    unlisted: UnlistedPrices = field(default_factory=UnlistedPrices)


class ErrorResponse(Struct, frozen=True):
    """An error of the proxy's own, to be sent in the API's shape."""

    status: int
    code: str
    message: str
    failure: Failure = Failure.NONE

    def prepare(self, response: ClientResponse, dialect: Dialect) -> bytes:
        """Give the response this error's status and headers, and return its body."""
        response.status = self.status
        # A fault may pass. Anything else would be refused again, and a retry storm helps nobody.
        response.headers = JSON if self.status in (502, 503, 504) else (*JSON, (b"x-should-retry", b"false"))
        return dialect.error_body(self.status, self.code, self.message)


def error_response(
    error: DeniedError | TooDeepError | UpstreamError | InterruptError, *, answering: bool = False
) -> ErrorResponse:
    """`answering` says that the upstream had begun to answer."""
    failure = Failure.UPSTREAM_BROKE_OFF if answering else Failure.UPSTREAM_UNREACHABLE
    if isinstance(error, DeniedError):
        return ErrorResponse(error.status, error.code, error.message)
    if isinstance(error, TooDeepError):
        return ErrorResponse(400, "request_too_deep", str(error))
    if isinstance(error, UpstreamError):
        return ErrorResponse(502, failure.value, str(error), failure)
    if error.cause is Cause.CLIENT_LEFT:
        return ErrorResponse(499, "client_left", "The client went away.", Failure.CLIENT_LEFT)
    if error.cause is Cause.SHUTDOWN:
        return ErrorResponse(503, "shutting_down", "Loopstop is shutting down. Send the request again.")
    return ErrorResponse(504, "upstream_timeout", "No data came for longer than Loopstop's upstream_timeout.", failure)


class RequestContext(Struct, frozen=True):
    services: Services
    config: Config
    caller: Caller
    destination: Destination
    method: str
    path: str  # decoded
    raw_headers: Headers
    headers: Mapping[str, str]
    session_name: str | None
    dialect: Dialect  # whose shape errors take
    response: ClientResponse
    cancel_scope: CancelScope

    async def end(self, rest: bytes) -> None:
        """Send the rest of the response. A client that reads nothing is given up on."""
        try:
            with self.cancel_scope.afresh():
                await self.response.end(rest)
        except InterruptError:
            return

    async def refuse(self, problem: ErrorResponse) -> None:
        """Once a response has begun, the server closes its connection, so that the client sees the break."""
        if not self.response.begun:
            await self.end(problem.prepare(self.response, self.dialect))
