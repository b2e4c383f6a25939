"""Why a request gets no answer."""

from enum import Enum, auto

from msgspec import Struct

from loopstop.dialects.base import TooDeepError
from loopstop.guard.records import Failure


class DeniedError(Exception):
    """The request must not go upstream. The message is for the client."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message


class UpstreamError(Exception):
    """The provider could not be reached, or broke off. The message names the cause."""


class Cause(Enum):
    DEADLINE = auto()
    SILENCE = auto()  # the upstream sends nothing, or the client reads nothing
    CLIENT_LEFT = auto()
    SHUTDOWN = auto()


class InterruptError(Exception):
    def __init__(self, cause: Cause) -> None:
        self.cause = cause


REQUEST_ERRORS = (DeniedError, TooDeepError, UpstreamError, InterruptError)


class Problem(Struct, frozen=True):
    """An error of our own, to be sent in the API's shape."""

    status: int
    code: str
    message: str
    failure: Failure = Failure.NONE


def problem_of(
    error: DeniedError | TooDeepError | UpstreamError | InterruptError, *, answering: bool = False
) -> Problem:
    """`answering` says that the upstream had begun to answer."""
    failure = Failure.UPSTREAM_BROKE_OFF if answering else Failure.UPSTREAM_UNREACHABLE
    if isinstance(error, DeniedError):
        return Problem(error.status, error.code, error.message)
    if isinstance(error, TooDeepError):
        return Problem(400, "request_too_deep", str(error))
    if isinstance(error, UpstreamError):
        return Problem(502, failure.value, str(error), failure)
    if error.cause is Cause.CLIENT_LEFT:
        return Problem(499, "client_left", "The client went away.", Failure.CLIENT_LEFT)
    if error.cause is Cause.SHUTDOWN:
        return Problem(503, "shutting_down", "Loopstop is shutting down. Send the request again.")
    return Problem(504, "upstream_timeout", "No data came for longer than Loopstop's upstream_timeout.", failure)
