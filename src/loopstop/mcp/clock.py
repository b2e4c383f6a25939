"""The timeout of one try, and the waits for the user that stop it.

Before 2026-07-28 a server asks the user by a request of its own, which names no call. Since then it answers the call
with `input_required` and the client sends it again, so no clock runs in between.
"""

import asyncio
from collections.abc import Callable, Iterable

from msgspec import Struct

from loopstop.mcp.messages import CANCELLED, Id, RpcMessage, as_known, id_of

# A user may have to approve a sampling request, and its time is the client's in any case.
_ASKING = ("elicitation/create", "sampling/createMessage")
_COMPLETE = "notifications/elicitation/complete"


class Clock:
    """Expires after `total` seconds, or after `silence` seconds without progress. Neither passes while it is paused."""

    def __init__(self, total: float, silence: float, on_expiry: Callable[[float, bool], None]) -> None:
        """`on_expiry` gets the limit that was reached, and whether that was the one on silence."""
        self._loop = asyncio.get_running_loop()
        self._total = total
        self._silence = silence
        self._on_expiry: Callable[[float, bool], None] | None = on_expiry
        self._started_at = self._progress_at = self._paused_at = self._loop.time()
        self._pauses: set[object] = set()  # the causes
        self._timer = self._loop.call_at(self._due(), self._on_timer, self._due())

    def progress(self) -> None:
        self._progress_at = self._paused_at if self._pauses else self._loop.time()

    def pause(self, cause: object) -> None:
        """Pauses may overlap. The clock stands until each cause has called `resume`."""
        if not self._pauses:
            self._paused_at = self._loop.time()
            self._timer.cancel()
        self._pauses.add(cause)

    def resume(self, cause: object) -> None:
        if self._pauses == {cause}:
            paused_for = self._loop.time() - self._paused_at
            self._started_at += paused_for
            self._progress_at += paused_for
            self._set_timer()
        self._pauses.discard(cause)

    def stop(self) -> None:
        self._on_expiry = None
        self._timer.cancel()

    def _set_timer(self) -> None:
        if self._on_expiry:
            self._timer = self._loop.call_at(self._due(), self._on_timer, self._due())

    def _on_timer(self, due: float) -> None:
        if self._due() > due:  # progress does not move the timer, so it may fire early
            self._set_timer()
        elif on_expiry := self._on_expiry:
            self.stop()
            is_silence = due < self._started_at + self._total
            on_expiry(self._silence if is_silence else self._total, is_silence)

    def _due(self) -> float:
        return min(self._started_at + self._total, self._progress_at + self._silence)


class _Wait(Struct):
    clocks: set[Clock]
    elicitation: Id | None  # its id, if it sends the user to a web page
    is_at_page: bool = False  # the user has agreed to go there


class InputWaits:
    def __init__(self) -> None:
        self._waits: dict[Id, _Wait] = {}  # by the id of the server's request

    def from_server(self, message: RpcMessage, running: Iterable[Clock | None]) -> None:
        """`running` are the clocks of the calls that the message may be about."""
        elicitation = id_of(message.params.elicitation_id)
        if message.method in _ASKING and message.id is not None:
            self._end(message.id)
            if clocks := set(filter(None, running)):
                self._waits[message.id] = _Wait(clocks, elicitation)
            for clock in clocks:
                clock.pause(message.id)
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
                clock.resume(id)
