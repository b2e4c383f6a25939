"""What all the requests of a process share."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from cachetools import TTLCache
from msgspec import Struct, field

from loopstop.engine.billing.command_budget import CommandBudget
from loopstop.engine.billing.ledger import Ledger
from loopstop.engine.billing.unlisted import UnlistedPrices
from loopstop.engine.cache import Briefs, LineageCache
from loopstop.engine.trace import RequestTrace
from loopstop.guard.commands import Fallback
from loopstop.guard.records import Record
from loopstop.guard.signals.base import Vectors

MAX_REMEMBERED = 1024
REMEMBER_SECONDS = 3600.0  # the model behind a name can change


class Embedding(Protocol):
    @property
    def status(self) -> str: ...

    async def embed(self, texts: Sequence[str]) -> "Vectors | None": ...


class Clock(Protocol):
    def time(self) -> float: ...

    def monotonic(self) -> float: ...


class Engine(Struct, frozen=True):
    ledger: Ledger
    lineages: LineageCache
    embedder: Embedding
    publish: Callable[[Record], None] = lambda _: None
    command_budget: CommandBudget | None = None
    export_trace: Callable[[RequestTrace], None] | None = None
    clock: Clock = time
    briefs: Briefs = field(default_factory=Briefs)
    unlisted: UnlistedPrices = field(default_factory=UnlistedPrices)
    # The fallbacks that have worked, by upstream and model, or by those and a key.
    given_up: TTLCache[tuple[str, ...], frozenset[Fallback]] = field(
        default_factory=partial(TTLCache, MAX_REMEMBERED, REMEMBER_SECONDS)
    )
