"""One server, as one client sees it: which calls its breakers admit, and what is recorded under its name."""

import time
from functools import cached_property, partial

from loopstop.guard.history.fingerprints import fingerprint_of
from loopstop.guard.progress.assessments import CallAssessment, CallOutcome
from loopstop.guard.tools.breaker import Breaker, after_result, with_probe, without_probe
from loopstop.mcp.breakers import Breakers
from loopstop.mcp.calls import PendingCall
from loopstop.mcp.recorder import MAX_NAME, Recorder
from loopstop.store.tools.breakers import Change
from loopstop.store.tools.tool_events import ToolEvent


class Server:
    def __init__(self, name: str, recorder: Recorder, breakers: Breakers, client: str) -> None:
        """`client` is a digest or a random id. Each client has breakers of its own."""
        self.name = name
        self._recorder = recorder
        self._breakers = breakers
        self._client = client

    @cached_property
    def _owner(self) -> str:
        """Reports read the server's name from this. It stays the same if the server gives another name later."""
        return f"{self._client}/{self.name[:MAX_NAME]}"

    def record(self, call: PendingCall, event: ToolEvent) -> None:
        self._recorder.add(self.name, call.tool, event, call.enforced)

    def breaker_if_open(self, call: PendingCall) -> Breaker | None:
        if call.settings.exempt or not call.settings.breaker.outages:
            return None
        breaker = self._breaker(call)
        return breaker if breaker and breaker.is_open else None

    def admit(self, call: PendingCall) -> Breaker | None:
        """The breaker that refuses this call, if one does. The call may become the probe."""
        breaker, now = self.breaker_if_open(call), time.time()
        if breaker is None or not breaker.may_probe(now):
            return breaker

        def probe(breaker: Breaker | None) -> Breaker | None:
            if breaker and breaker.may_probe(now):  # another process may have been quicker
                return with_probe(breaker, call.number, call.settings, now)
            return breaker

        self._change(call, probe)
        return None

    def count(self, call: PendingCall, outcome: CallOutcome | None) -> None:
        """Count how a call ended, after all its tries. None says nothing of the tool, as when it was cancelled."""
        if outcome is not CallOutcome.OUTAGE and not self._breaker(call):
            return
        if outcome is CallOutcome.OUTAGE and call.gave_up_waiting:
            self._restart_unless_repeated(call)
        now = time.time()
        if outcome is None:
            self._change(call, lambda breaker: breaker and without_probe(breaker, call.number, now))
        else:
            assessment = CallAssessment(call.tool[:MAX_NAME], 0, 0, call.circuit, outcome)
            counted = partial(after_result, call=assessment, run=call.number, policy=call.settings, now=now)
            self._change(call, partial(counted, enforced=call.enforced))

    def _restart_unless_repeated(self, call: PendingCall) -> None:
        """The tool was reached, and waited for something in this call, so only the same call adds to the count."""
        key, fingerprint = (self._owner, call.circuit), fingerprint_of(call.tool, call.arguments)
        if self._breakers.last_waits.get(key) != fingerprint:
            self.count(call, CallOutcome.FAILURE)
        self._breakers.last_waits[key] = fingerprint

    def _breaker(self, call: PendingCall) -> Breaker | None:
        """Usually no tool has a breaker, and then the call's arguments need not be read."""
        return self._breakers.current.get((self._owner, call.circuit)) if self._breakers.current else None

    def _change(self, call: PendingCall, change: Change) -> None:
        self._breakers.change((self._owner, call.circuit), change, partial(self.record, call, ToolEvent.BREAKER_OPENED))
