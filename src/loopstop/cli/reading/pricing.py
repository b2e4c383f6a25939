"""What recorded usage would cost today: by the configuration, or by the price list that is installed."""

from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING

from loopstop.analysis.recording import Charge
from loopstop.config import Config
from loopstop.guard.spending.spend import Service, Usage

if TYPE_CHECKING:
    from loopstop.engine.billing.prices import Rate

MAX_RATES = 256


class RecordedPrices:
    """A `Pricing`. It imports the price list at first use, since that is slow and plain transcripts do not need it."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._rate: Callable[[str, Service], Rate | None] | None = None

    def __call__(self, model: str, usage: Usage) -> Charge:
        from loopstop.engine.billing.prices import cache_saving, cost_of, token_prices

        self._rate = self._rate or lru_cache(MAX_RATES)(self._look_up)
        rate = self._rate(model, usage.service)
        # As in the proxy, the cost that a provider reports wins.
        money = cost_of(usage, rate, self._rate)[0] if rate and usage.money is None else usage.money
        return Charge(money, *token_prices(rate, usage.input), cache_saving(rate))

    def token_prices(self, model: str, prompt: int) -> tuple[float, float]:
        charge = self(model, Usage(prompt))
        return charge.input_price, charge.output_price

    def _look_up(self, model: str, service: Service) -> "Rate | None":
        from loopstop.engine.billing.prices import rate_of, target_of

        return rate_of(self._config, target_of(self._config.upstream), model, service)
