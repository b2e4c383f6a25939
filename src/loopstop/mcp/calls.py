"""A call in flight, and the channel by which the relay reaches its two ends."""

import asyncio
from abc import ABC, abstractmethod
from functools import cached_property
from math import inf

from loopstop.guard.history.fingerprints import arguments_of, circuit_of
from loopstop.guard.history.steps import Call
from loopstop.guard.policy import DEFAULT_TOOL, Policy
from loopstop.mcp.clock import Clock
from loopstop.mcp.messages import Id, RpcMessage, error_result
from loopstop.mcp.wording import MAY_HAVE_RUN
from loopstop.store.base import new_id


class Channel(ABC):
    """What a transport offers: the pipes of a process, or one HTTP request with its response. No method may wait."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.calls: set[PendingCall] = set()  # those whose client is waiting on this channel
        self.can_send = True

    @abstractmethod
    def answer(self, response: RpcMessage) -> None:
        """Send the client a response that does not come straight from the server."""

    @abstractmethod
    def send(self, request: RpcMessage) -> None:
        """Send the server a request of the relay's own."""

    @abstractmethod
    def cancel(self, request: RpcMessage, reason: str) -> None:
        """Tell the server to give up a request."""

    def drop(self, id: Id | None) -> None:  # noqa: B027
        """Wait no longer for the answer to this request. Where all answers share a pipe, there is nothing to close."""

    def call_ended(self) -> None:  # noqa: B027
        """`calls` has lost one."""


class PendingCall:
    def __init__(self, request: RpcMessage, id: Id, channel: Channel) -> None:
        self.request = request  # as the client sent it
        self.id = id
        self.channel = channel
        self.number = new_id()  # in order of arrival; a breaker knows its probe by this
        self.tool: str = request.params.name
        self.progress_token = request.progress_token
        self.enforced = channel.policy.enforce
        self.settings = channel.policy.for_call(self._as_call()) if channel.policy.tools else DEFAULT_TOOL
        self.tries = 0
        self.gave_up_waiting = False  # the tool answered the latest try, to say that a wait of its own ran out
        self.sent = request  # the latest try, which may have another id
        self.clock: Clock | None = None  # while a try is out
        self.progress: float = -inf  # the highest that the client has been told
        self.retry: asyncio.Task[None] | None = None  # between two tries
        self.failure: RpcMessage | None = None  # the response that the client gets if no other try follows

    def for_client(self, response: RpcMessage) -> RpcMessage:
        """The response to the latest try, under the client's id."""
        return response if self.sent is self.request else response.with_id(self.id)

    def unanswered(self, why: str) -> RpcMessage:
        """What the client gets if the call was sent, and no answer will come."""
        return error_result(self.request, f"{why} {MAY_HAVE_RUN}")

    @cached_property
    def circuit(self) -> int:
        return circuit_of(self.tool, self.arguments)

    @property
    def arguments(self) -> dict[str, object]:
        return arguments_of(self._as_call())

    def _as_call(self) -> Call:
        return Call("", self.tool, str(self.request.params.arguments, "utf-8", "replace"))
