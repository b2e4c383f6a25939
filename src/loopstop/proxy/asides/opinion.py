"""Gets a second opinion: one small request, reserved and charged like any other."""

import asyncio

import structlog

from loopstop.dialects import DIALECTS
from loopstop.dialects.base import Dialect
from loopstop.dialects.questions import MAX_OUTPUT, Question
from loopstop.guard.commands import REJECTED, GetOpinion
from loopstop.guard.progress.assessments import Opinion
from loopstop.guard.spending.budgets import CostEstimate
from loopstop.guard.spending.spend import tokens_in
from loopstop.guard.wording.question import opinion_in
from loopstop.proxy.asides.routing import at_upstream, beside_the_request
from loopstop.proxy.billing.prices import token_prices
from loopstop.proxy.http.replies import UpstreamError
from loopstop.proxy.rounds import Aside, Round
from loopstop.proxy.routing.keys import DeniedError
from loopstop.proxy.sessions.loading import GuardedRequest

KIND = "opinion"

_NO_SUCH_PATH = (404, 405)

log = structlog.get_logger()


class _NotAskedError(Exception):
    """No question may be sent. The message says why."""


async def get_opinion(guarded: GuardedRequest, command: GetOpinion) -> Opinion:
    """A failure of the upstream is `Opinion.FAILED`, and no exception: without an opinion, the leash decides."""
    context = guarded.context
    if guarded.request.stream:
        context.response.keep_alive()
    try:
        # It ends before the upstream's silence would end the client's request.
        async with asyncio.timeout(min(command.policy.timeout, 0.9 * context.config.upstream_timeout)):
            asked = await _OpinionRequest(guarded, command).run()
        if asked.reader is None:
            raise UpstreamError(f"status {asked.status}")
        if (opinion := opinion_in(asked.reader.answers()[0].text)) is Opinion.FAILED:
            raise UpstreamError("the answer was neither STUCK nor WORKING")
    except _NotAskedError as cause:
        log.info("no opinion was sought", cause=str(cause))
        return Opinion.NOT_ASKED
    except (TimeoutError, UpstreamError, DeniedError) as error:
        log.warning("an opinion failed", cause=str(error) or "timeout")
        return Opinion.FAILED
    return opinion


class _OpinionRequest:
    def __init__(self, guarded: GuardedRequest, command: GetOpinion) -> None:
        self._context, self._request, self._bill = guarded.context, guarded.request, guarded.bill
        self._text, self._upstream = command.question, command.policy.upstream
        self._model = command.policy.model_for(guarded.request.model)

    async def run(self) -> Round:
        request = self._request
        if self._upstream is not None:
            asked = await self._ask_elsewhere(self._upstream, request.dialect)
            lacks_dialect = asked.status in _NO_SUCH_PATH and request.dialect.name != "chat"
            return await self._ask_elsewhere(self._upstream, DIALECTS["chat"]) if lacks_dialect else asked
        aside = beside_the_request(self._context, KIND, None if self._model == request.model else self._model)
        if aside is None:
            raise _NotAskedError("the key is a subscription's sign-in; name an upstream under [policy.opinion]")
        return await self._ask(aside, request.dialect.question(self._text, self._model, request))

    async def _ask_elsewhere(self, upstream: str, dialect: Dialect) -> Round:
        aside = at_upstream(self._context.config.upstreams[upstream], KIND, dialect.path)
        # The request's privacy and routing fields mean something only to the provider that they were written for.
        is_same = aside.destination.base_url == self._context.destination.base_url and dialect is self._request.dialect
        return await self._ask(aside, dialect.question(self._text, self._model, self._request if is_same else None))

    async def _ask(self, aside: Aside, question: Question) -> Round:
        """Once, or twice where the upstream rejects a field."""
        prompt = tokens_in(len(self._text.encode()))
        rate = self._bill.rate_of(self._model, question.service, at=aside.destination)
        rejection = None
        while True:
            allowance = await self._bill.try_to_reserve(CostEstimate(prompt, MAX_OUTPUT, *token_prices(rate, prompt)))
            if allowance.refusal or allowance.crowded or allowance.output.amount < MAX_OUTPUT:
                raise _NotAskedError("the budget has no room for it, or an operator has stopped the session")
            asked = Round(self._context, prompt, aside=aside)
            try:
                await asked.run(question.body(aside.destination.address, rejection), question.reader, as_sent=False)
            finally:
                self._bill.add(asked.usage, rate, is_paid=self._upstream is not None)
            if asked.status not in REJECTED or rejection is not None:
                return asked
            rejection = asked.error or b""
