"""Switches a conversation to a rescue's model and back, leaving out what one model cannot read of the other's.

A request first goes with only the changes that `dialects.adapting` knows of, since Anthropic and OpenAI themselves skip
reasoning that a model cannot read. Where an upstream rejects that, the request goes without the other model's
reasoning, and so do all later ones to that model.
"""

from collections.abc import Sequence
from functools import partial

import structlog
from msgspec.structs import replace
from propcache import cached_property

from loopstop.dialects.base import Adaptation, Amendments, Request
from loopstop.dialects.quirks import output_limit_in
from loopstop.engine.billing.prices import Rate, cache_saving, token_prices
from loopstop.engine.meter import Meter
from loopstop.engine.ports import Context
from loopstop.guard.commands import REJECTED
from loopstop.guard.history.steps import Answer, Role
from loopstop.guard.lineage.stored import NoticePosition, Stripped, Switch
from loopstop.guard.rescue import RescueEnd, RescueModel

MAY_BE_SWITCH = (*REJECTED, 404)  # the last is for reasoning that the provider has not stored

log = structlog.get_logger()


class Switching:
    """For one request."""

    def __init__(self, context: Context, request: Request, meter: Meter) -> None:
        self.rate: Rate | None = None  # the stronger model's
        self._context, self._request, self._meter = context, request, meter
        self._rescued: frozenset[int] = frozenset()  # the answers of the stronger model in the history
        self._way_round = b""  # a detour past those of its answers that the provider holds
        self._adaptations: dict[str, Adaptation] = {}  # by model

    def load(self, positions: Sequence[NoticePosition], way_round: bytes) -> None:
        self._rescued = frozenset(at.index for at in positions if at.by_rescue and at.index >= 0)
        self._way_round = way_round

    @cached_property
    def model(self) -> RescueModel | None:
        source, request, policy = self._context.source, self._request, self._context.caller.policy
        if not (name := policy.rescue.model_for(source.target.deployment or request.model)):
            return None
        rate = self.rate = self._meter.rate_of(name, self._adaptation(name).service, source.for_model(name).target)
        obstacle = RescueEnd.NONE
        if request.stored or request.background:
            obstacle = RescueEnd.STORED
        elif self._meter.bill.payer.needs_price and (rate is None or rate.missing):
            obstacle = RescueEnd.NO_PRICE
        return RescueModel(name, partial(token_prices, rate), cache_saving(rate), obstacle)

    def amended(self, amendments: Amendments, switch: Switch) -> Amendments:
        """`amendments.model` says that the request goes to the stronger model."""
        if amendments.model:
            limit = min(filter(None, (amendments.max_output, switch.max_output)), default=None)
            first = 0 if switch.plain else self._adaptation(amendments.model).first_changed
            foreign = frozenset() if first is None else self._answers(first) - self._rescued
            return replace(amendments, max_output=limit, untuned=switch.plain, foreign=foreign)
        if switch.stripped and self._is_mixed:
            foreign = self._answers() if switch.stripped is Stripped.ALL else self._rescued
            return replace(amendments, foreign=foreign, detour=self._way_round or amendments.detour)
        return amendments

    def after_rejection(self, amendments: Amendments, switch: Switch, status: int, error: bytes) -> Switch | None:
        """What to try next, if the switch may be the cause."""
        if status not in MAY_BE_SWITCH:
            return None
        if not amendments.model:
            may_help = self._is_mixed and switch.stripped < Stripped.ALL
            return replace(switch, stripped=Stripped(switch.stripped + 1)) if may_help else None
        if switch.max_output is None and (limit := output_limit_in(error, self._request.max_output)):
            return replace(switch, max_output=limit)
        return None if switch.plain else replace(self._without_rescuers_reasoning(switch), plain=True)

    def after_answer(self, model: str, switch: Switch) -> Switch:
        """What later requests need, once the stronger model has answered."""
        return switch if self._adaptation(model).first_changed is None else self._without_rescuers_reasoning(switch)

    def fitted(self, model: str, answers: Sequence[Answer]) -> Answer | None:
        """The stronger model's first answer, in the form that the client asked for. None if it cannot have that."""
        fitted = list(map(self._adaptation(model).fitted, answers))
        if None in fitted or (len(answers) > 1 and fitted != list(answers)):  # only a single choice can be replaced
            log.warning("rejected", model=model, reason="The answer lacks the form that the client asked for.")
            return None
        return fitted[0]

    def _without_rescuers_reasoning(self, switch: Switch) -> Switch:
        """For when its thinking is signed with a history that the run's own model does not get."""
        return switch if self._request.previous else replace(switch, stripped=max(switch.stripped, Stripped.RESCUERS))

    def _adaptation(self, model: str) -> Adaptation:
        if model not in self._adaptations:
            self._adaptations[model] = self._request.adaptation(model)
        return self._adaptations[model]

    @property
    def _is_mixed(self) -> bool:
        return bool(self._rescued or self._way_round)

    def _answers(self, first: int = 0) -> frozenset[int]:
        request = self._request
        return frozenset(at for at in range(first, len(request)) if request.message(at).role is Role.ASSISTANT)
