"""What the relay knows of one server, as one credential sees it: its name and its breakers."""

import time

from loopstop.guard.breaker import Breaker, after_result, with_probe, without_probe
from loopstop.guard.progress.assessments import CallAssessment, Outcome
from loopstop.mcp.calls import Call
from loopstop.mcp.recent import Recent
from loopstop.mcp.recorder import Recorder
from loopstop.store.tool_events import ToolEvent

MAX_BREAKERS = 1_000


class Server:
    def __init__(self, name: str, recorder: Recorder) -> None:
        self.name = name
        self._recorder = recorder
        self._breakers: Recent[int, Breaker] = Recent(MAX_BREAKERS)  # by circuit; only those with outages running

    def record(self, call: Call, event: ToolEvent) -> None:
        self._recorder.add(self.name, call.tool, event, call.enforced)

    def open_breaker(self, call: Call) -> Breaker | None:
        breaker = self._breakers.get(call.circuit) if self._breakers and not call.settings.exempt else None
        return breaker if breaker and breaker.open_until is not None else None

    def admit(self, call: Call) -> Breaker | None:
        """The breaker that refuses this call, if one does. The call may become the probe."""
        breaker, now = self.open_breaker(call), time.monotonic()
        if breaker is None or not breaker.may_probe(now):
            return breaker
        self._breakers.put(call.circuit, with_probe(breaker, call.number, call.settings, now))
        return None

    def count(self, call: Call, outcome: Outcome | None) -> None:
        """Count how a call ended, after all its tries. None says nothing of the tool, as when it was cancelled."""
        if not self._breakers and outcome is not Outcome.OUTAGE:
            return
        before, now = self._breakers.pop(call.circuit, None), time.monotonic()
        if outcome is None:
            after = before and without_probe(before, call.number, now)
        else:
            assessment = CallAssessment(call.tool, 0, 0, call.circuit, outcome)
            after = after_result(before, assessment, call.number, call.settings, now)
        if after:
            self._breakers.put(call.circuit, after)
            if after.open_until is not None and (before is None or before.open_until is None):
                self.record(call, ToolEvent.BREAKER_OPENED)
