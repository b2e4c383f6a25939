"""Prices for models that have none: worked out from the costs that a gateway reports, or taken from their family.

Only an answer shows whether a gateway reports costs. So under a dollar budget one request at a time goes as a trial,
and its answer is passed on only if it has a cost.
"""

import asyncio
import threading
import time
from decimal import Decimal

import structlog
from cachetools import LRUCache
from msgspec import Struct
from msgspec.structs import replace

from loopstop.config import Price
from loopstop.engine.billing import prices
from loopstop.engine.billing.prices import MAX_NAME_LENGTH, Rate, Target, flat_rate, multiplied
from loopstop.guard.spending.spend import DOLLAR, Service, Usage

MAX_REMEMBERED = 1024
MAX_FAILED_TRIALS = 5  # for each key and upstream within `REMEMBER_SECONDS`, since no dollar budget counts them
REMEMBER_SECONDS = 3600.0
# A reported cost is one number. It is split between the kinds of token in the usual proportions, as in Claude's prices.
_USUAL = Price(input=DOLLAR, output=5 * DOLLAR, cache_read=DOLLAR // 10, cache_write=DOLLAR * 5 // 4)
# What a request costs beyond this multiple of that price is taken for a fee, such as that of a search.
_MAX_FACTOR = Decimal(15)

log = structlog.get_logger()


class Trial(Struct, frozen=True):
    key: str
    upstream: str
    model: str
    stream: bool  # a gateway may report the cost of plain answers alone


class UnlistedPrices:
    def __init__(self) -> None:
        self.gateways: set[str] = set()  # the upstreams that are known to report costs
        self._lock = threading.Lock()  # for the next two, since a large request looks up rates in a thread
        self._learned: LRUCache[tuple[str, str], Rate] = LRUCache(MAX_REMEMBERED)
        self._logged: LRUCache[str, None] = LRUCache(MAX_REMEMBERED)
        self._running: dict[tuple[str, str], asyncio.Event] = {}
        # When each failure is forgotten, and its trial, or None if that was cut short and so showed nothing.
        self._failures: LRUCache[tuple[str, str], list[tuple[float, Trial | None]]] = LRUCache(MAX_REMEMBERED)

    def learned_rate(self, at: Target, model: str) -> Rate | None:
        with self._lock:
            return self._learned.get((at.base_url, name_at(at, model)))

    def learn(self, at: Target, model: str, usage: Usage) -> None:
        """Keep a price by which to reserve, and to charge answers that come without a cost."""
        name, money = name_at(at, model), usage.money or 0
        if not money and self.learned_rate(at, model):  # the gateway may have answered from its cache
            return
        factor = min(Decimal(money) / (flat_rate(name, _USUAL).cost(usage) or 1), _MAX_FACTOR)
        rate = flat_rate(name, multiplied(_USUAL, factor))
        with self._lock:
            self._learned[at.base_url, name] = replace(rate, fee=max(money - rate.cost(usage), 0), estimated=True)

    def family_rate(self, at: Target, model: str, service: Service) -> Rate | None:
        name = name_at(at, model)
        rate = prices.family_rate(name, at)
        if rate and name not in self._logged:
            with self._lock:
                self._logged[name] = None
            event = "a model is not in the price list, so its cost is estimated"
            log.warning(event, model=name, charged_as=rate.model, remedy=prices.HOW_TO_UPDATE)
        return rate and rate.for_service(service)

    def may_report_cost(self, at: Target, model: str) -> bool:
        """Whether a trial is worth its price: the model looks like an alias, or the upstream has reported before."""
        name = name_at(at, model)
        is_alias = not prices.provider_at(at.provider, at.base_url) and not prices.family_rate(name, at)
        return bool(name) and (is_alias or at.base_url in self.gateways)

    async def wait_for(self, trial: Trial) -> None:
        """Until no trial of that model is under way."""
        while running := self._running.get((trial.upstream, trial.model)):
            await running.wait()

    def begin(self, trial: Trial) -> bool:
        """False if it has failed lately, or too many others have."""
        failed = [each for _, each in self._recent_failures(trial)]
        if trial in failed or len(failed) >= MAX_FAILED_TRIALS:
            return False
        self._running[trial.upstream, trial.model] = asyncio.Event()
        return True

    def fail(self, trial: Trial, *, is_conclusive: bool) -> None:
        failure = time.monotonic() + REMEMBER_SECONDS, trial if is_conclusive else None
        self._failures[trial.key, trial.upstream] = [*self._recent_failures(trial), failure]

    def end(self, trial: Trial) -> None:
        self._running.pop((trial.upstream, trial.model)).set()

    def _recent_failures(self, trial: Trial) -> list[tuple[float, Trial | None]]:
        return [each for each in self._failures.get((trial.key, trial.upstream), ()) if each[0] > time.monotonic()]


def name_at(at: Target, model: str) -> str:
    return (model or at.deployment or "")[:MAX_NAME_LENGTH].lower()
