"""Finds the prices for one request, and adds what it uses to its bill."""

import asyncio

from msgspec.structs import replace

from loopstop import frameworks
from loopstop.engine.bill import MAX_NAME_LENGTH, MAX_WAIT, Bill
from loopstop.engine.billing import prices
from loopstop.engine.billing.prices import Rate, Target
from loopstop.engine.billing.unlisted import Trial, name_at
from loopstop.engine.errors import DeniedError
from loopstop.engine.ports import Context
from loopstop.guard.policy import PeriodLimits
from loopstop.guard.spending.spend import NOTHING, UNSPECIFIED, Service, Spend, Usage


class Meter:
    def __init__(
        self, context: Context, dialect: str, model: str, service: Service = UNSPECIFIED, user: str = ""
    ) -> None:
        """`user` is the end user that the request's body names."""
        caller, user = context.caller, frameworks.end_user(user, context.headers)
        self._config, self._target, self._unlisted = context.config, context.source.target, context.engine.unlisted
        self._policy = caller.policy
        self.bill = Bill(context.engine, caller, dialect, model, user, self.limits_of(user))
        self.bill.trace = context.trace
        self.trial: Trial | None = None  # while it is open whether the upstream reports this model's cost
        self.needs_price = caller.policy.enforce and self.bill.payer.needs_price
        self._has_unpriced = False
        self.rate = self.rate_of(model, service)

    @property
    def asks_for_cost(self) -> bool:
        """Whether the upstream may be a gateway that knows the cost better than we do."""
        is_gateway = self._target.base_url in self._unlisted.gateways
        return bool(self.trial) or (is_gateway and (self.rate is None or self.rate.estimated))

    def limits_of(self, user: str) -> PeriodLimits:
        return self._config.owners.limits_of(user, self._policy.user)

    def rate_of(self, model: str, service: Service = UNSPECIFIED, at: Target | None = None) -> Rate | None:
        """A dollar budget that somebody has set never relies on a price that is guessed from the model's name."""
        at = at or self._target
        rate = prices.rate_of(self._config, at, model, service) or self._unlisted.learned_rate(at, model)
        return rate if rate or self.needs_price else self._unlisted.family_rate(at, model, service)

    def opinion_prices(self, prompt: int) -> tuple[float, float]:
        opinion = self._policy.opinion
        at = prices.target_of(self._config.upstreams[opinion.upstream]) if opinion.upstream else None
        return prices.token_prices(self.rate_of(opinion.model_for(self.bill.model), at=at), prompt)

    def require(self, model: str, rate: Rate | None) -> None:
        """Raises `DeniedError` for a model whose cost a dollar budget could not count."""
        if self.needs_price and (rate is None or rate.missing):
            raise DeniedError(400, "model_without_price", prices.what_to_configure(model[:MAX_NAME_LENGTH], rate))

    async def require_price(self, *, stream: bool = False, may_try: bool = True) -> None:
        """`require` for the request's own model, unless a trial can begin."""
        at, unlisted, model = self._target, self._unlisted, self.bill.model
        if self.needs_price and self.rate is None and may_try and unlisted.may_report_cost(at, model):
            trial = Trial(self.bill.payer.key, at.base_url, name_at(at, model), stream)
            try:
                async with asyncio.timeout(MAX_WAIT):
                    await unlisted.wait_for(trial)
            except TimeoutError:
                message = "This model's price is not known until an earlier request has ended. Try again shortly."
                raise DeniedError(503, "budget_reserved", message) from None
            self.rate = unlisted.learned_rate(at, model)
            if self.rate is None and unlisted.begin(trial):
                self.trial, self.bill.on_close = trial, self._end_trial
                return
        self.require(model, self.rate)

    def require_cost(self) -> None:
        """Call it once a whole answer has been added. Raises `DeniedError` if that was a trial, and had no cost."""
        if self.trial:
            self._end_trial(is_conclusive=True)
            self.require(self.bill.model, None)

    def price_as(self, model: str) -> None:
        """For a request whose model only its answer names."""
        self.bill.model, self.rate = model, self._rate_after_use(model, UNSPECIFIED)

    def add_round(self, usage: Usage | None, served: str = "", routed_to: str = "") -> None:
        """One request to the request's own model, whether or not the client gets its answer, which names `served`."""
        if self.rate is None and self.bill.model.startswith("arn:") and (rate := self.rate_of(served)):
            self.rate = replace(rate, estimated=True)  # an inference profile of one's own does not show its model
        if routed_to and usage and usage.money is None:
            usage = self._at_list_price(usage, routed_to)
        self.add(usage, self.rate, rounds=1)
        if usage and usage.money is not None:
            self._unlisted.gateways.add(self._target.base_url)
            if self.rate is None or self.rate.estimated:
                self._unlisted.learn(self._target, self.bill.model, usage)
                self.rate = self._unlisted.learned_rate(self._target, self.bill.model)
                self._end_trial()

    def add(
        self, usage: Usage | None, rate: Rate | None, rounds: int = 0, *, model: str = "", is_paid: bool = False
    ) -> Spend:
        """Returns what it has added."""
        if not usage:
            return NOTHING
        if usage.money is None and rate:
            money, estimated = prices.cost_of(usage, rate.as_served(usage), self._rate_after_use)
            usage = replace(usage, money=money, estimated=usage.estimated or estimated)
        self._has_unpriced |= usage.money is None and usage.tokens > 0
        return self.bill.add(usage, rounds, model=model, is_paid=is_paid)

    def _at_list_price(self, usage: Usage, model: str) -> Usage:
        """In place of the cost that a gateway did not report. Its alias may well be the name of another model."""
        own, rate = self.rate, prices.rate_of(self._config, self._target, model)
        if not rate or (own and not own.estimated and (own.entry or own.model == rate.model)):
            return usage
        return replace(usage, money=rate.as_served(usage).cost(usage), estimated=True)

    def _rate_after_use(self, model: str, service: Service) -> Rate | None:
        """Once the tokens are spent, a guess is better than no price."""
        return self.rate_of(model, service) or self._unlisted.family_rate(self._target, model, service)

    def _end_trial(self, *, is_conclusive: bool = False) -> None:
        if trial := self.trial:
            self.trial = None
            if self.rate is None and (is_conclusive or self._has_unpriced):
                self._unlisted.fail(trial, is_conclusive=is_conclusive)
            self._unlisted.end(trial)
