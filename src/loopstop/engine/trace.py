"""What a request did and when, noted for its spans. Nothing here exists unless traces are exported."""

import time
from collections.abc import Mapping

from msgspec import Struct, field

from loopstop.engine.billing.prices import Target
from loopstop.engine.errors import Problem
from loopstop.guard.records import Record
from loopstop.guard.spending.spend import NOTHING, Spend, Usage


class ProviderCall(Struct):
    """One request to a provider. Times are in nanoseconds since the epoch."""

    kind: str  # "round", "fold", "rescue", "opinion" or "judge"
    model: str  # this and `dialect` are empty where they are the client's own
    dialect: str
    target: Target
    is_stream: bool
    started: int = field(default_factory=time.time_ns)
    first_chunk: int = 0
    ended: int = 0
    error: str = ""
    response_id: str = ""
    response_model: str = ""
    finish_reason: str = ""
    usage: Usage | None = None
    charge: Spend = NOTHING


class RequestTrace(Struct):
    """A transport begins one for each request, and gives it to `Engine.export_trace` once the client has its answer."""

    path: str
    headers: Mapping[str, str]
    session_name: str | None
    started: int = field(default_factory=time.time_ns)
    calls: list[ProviderCall] = []
    record: Record | None = None  # once it has been charged
    problem: Problem | None = None

    def charge(self, usage: Usage, charge: Spend) -> None:
        """A request makes its calls one by one, and pays for each before the next."""
        self.calls[-1].usage, self.calls[-1].charge = usage, charge
