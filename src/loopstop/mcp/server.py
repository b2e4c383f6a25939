"""What the relay knows of one server, as one credential sees it: its breakers, and which tools are safe to retry."""

import asyncio
import time

from loopstop.guard.breaker import Breaker, after_result, with_probe, without_probe
from loopstop.guard.progress.assessments import CallAssessment, Outcome
from loopstop.mcp.calls import Call
from loopstop.mcp.messages import Result, object_of, objects_in
from loopstop.mcp.recent import Recent
from loopstop.mcp.recorder import Recorder
from loopstop.store.tool_events import ToolEvent

MAX_BREAKERS = 1_000
MAX_TOOLS = 20_000
LIST_FRESH_FOR = 300.0  # seconds; a client that does not listen for changes of the list never shows us one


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


class ToolList:
    """Which tools declare themselves read-only or idempotent, from the lists that the server has sent."""

    def __init__(self) -> None:
        self.asking = asyncio.Lock()  # of many calls that fail together, one asks for the list
        self._tools: Recent[str, tuple[bool, float]] = Recent(MAX_TOOLS)  # whether it is safe, and when that was said

    def add(self, page: Result) -> None:
        for tool in objects_in(page.tools):
            hints = object_of(tool.get("annotations"))
            self.put(str(tool.get("name")), hints.get("readOnlyHint") is True or hints.get("idempotentHint") is True)

    def put(self, tool: str, is_safe: bool) -> None:
        self._tools.put(tool, (is_safe, time.monotonic()))

    def clear(self) -> None:
        self._tools.clear()

    def knows(self, tool: str) -> bool:
        return tool in self._tools and time.monotonic() - self._tools[tool][1] < LIST_FRESH_FOR

    def is_safe(self, tool: str) -> bool:
        """An old declaration stands while the server cannot be asked for a new one."""
        return tool in self._tools and self._tools[tool][0]
