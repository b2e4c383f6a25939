"""The results of the safety checks that a request asks the provider to run on its answer's calls.

Claude Code takes an answer without them to mean that the checks do not run in its session. So the proxy's own answers
have them too. A verdict is only ever the provider's, on the very same call.
"""

from collections.abc import Sequence
from typing import Any

from msgspec import Raw, Struct

from loopstop.dialects.codec import ABSENT, Json, mapping, mappings, string, value_of
from loopstop.guard.history.steps import Call

_UNCHECKED = {"type": "unavailable", "reason": "error"}  # no verdict, for this one call only


class Safeguards(Struct, frozen=True):
    asked: Raw = ABSENT  # the request's `safeguards`
    results: Any = None  # the provider's `safeguard_results`, if its answer got that far...
    checked: Sequence[Call] = ()  # ...and that answer's calls

    def fields_for(self, calls: Sequence[Call]) -> Json:
        """The fields that an answer with these calls needs."""
        kinds = [string(each.get("type")) for each in mappings(value_of(self.asked))]
        results = [{"type": kind, "status": self._status(kind, calls)} for kind in kinds]
        return {"safeguard_results": results} if results else {}

    def _status(self, kind: str, calls: Sequence[Call]) -> Json:
        given = next((mapping(each.get("status")) for each in mappings(self.results) if each.get("type") == kind), {})
        if given and given.get("type") != "available":
            return given
        verdicts = mapping(given.get("tool_uses"))
        kept = {call.id: verdicts[call.id] for call in calls if call.id in verdicts and self._was_checked(call)}
        return given | {"type": "available", "tool_uses": {call.id: kept.get(call.id, _UNCHECKED) for call in calls}}

    def _was_checked(self, call: Call) -> bool:
        return _meaning(call) in map(_meaning, self.checked)


def _meaning(call: Call) -> tuple[str, str, Any]:
    return call.id, call.tool, value_of(call.arguments.encode())
