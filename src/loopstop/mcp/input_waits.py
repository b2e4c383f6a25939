"""Stops the clocks of calls while their server waits for the user.

Before 2026-07-28 a server asks by a request of its own, which names no call. Since then it answers the call with
`input_required` and the client sends it again, so no clock runs in between.
"""

from collections.abc import Iterable

from msgspec import Struct

from loopstop.mcp.calls import PendingCall
from loopstop.mcp.clock import Clock
from loopstop.mcp.messages import CANCELLED, Id, RpcMessage, as_known, id_of

# A user may have to approve a sampling request, and its time is the client's in any case.
_ASKING = ("elicitation/create", "sampling/createMessage")
_COMPLETE = "notifications/elicitation/complete"


class _Wait(Struct):
    clocks: set[Clock]
    elicitation: Id | None  # its id, if it sends the user to a web page
    is_at_page: bool = False  # the user has agreed to go there


class InputWaits:
    def __init__(self) -> None:
        self._waits: dict[Id, _Wait] = {}  # by the id of the server's request

    def from_server(self, message: RpcMessage, calls: Iterable[PendingCall]) -> None:
        """`calls` are those that the message may be about."""
        elicitation = id_of(message.params.elicitation_id)
        if message.method in _ASKING and message.id is not None:
            self._end(message.id)
            if clocks := {call.clock for call in calls if call.clock}:
                self._waits[message.id] = _Wait(clocks, elicitation)
            for clock in clocks:
                clock.pause()
        elif message.method == CANCELLED:
            self._end(id_of(message.params.request_id))
        elif message.method == _COMPLETE and elicitation is not None:
            for id in [id for id, wait in self._waits.items() if wait.elicitation == elicitation]:
                self._end(id)

    def from_client(self, id: Id, response: RpcMessage) -> None:
        id = as_known(id, self._waits)
        if (wait := self._waits.get(id)) and wait.elicitation is not None and response.result.action == "accept":
            wait.is_at_page = True
        else:
            self._end(id)

    def try_ended(self, clock: Clock) -> None:
        """A server need not say that the user is back from its page, so an answer is taken to show it."""
        for id, wait in [*self._waits.items()]:
            if clock in wait.clocks:
                wait.clocks.remove(clock)
                if wait.is_at_page or not wait.clocks:
                    self._end(id)

    def _end(self, id: Id | None) -> None:
        if id is not None and (wait := self._waits.pop(id, None)):
            for clock in wait.clocks:
                clock.resume()
