"""Requests that we make for ourselves: the second opinion, and the side-channel judge.

Both are reserved and charged like any other request, though they are no rounds. The client sees nothing of them, and
their failure is never its failure.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from urllib.parse import quote

import structlog
from msgspec import Struct
from msgspec.structs import replace

from loopstop.dialects import DIALECTS
from loopstop.dialects.base import Amendments, Dialect, Request
from loopstop.dialects.questions import MAX_OUTPUT
from loopstop.dialects.reader import Reader
from loopstop.engine.billing.prices import token_prices
from loopstop.engine.errors import DeniedError, UpstreamError
from loopstop.engine.meter import Meter
from loopstop.engine.offload import offload
from loopstop.engine.ports import Context, Source
from loopstop.engine.relay.rounds import Purpose, Round
from loopstop.guard.commands import REJECTED, Ask, GetOpinion
from loopstop.guard.history.steps import Judgment
from loopstop.guard.policy import JudgePolicy
from loopstop.guard.progress.assessments import Opinion
from loopstop.guard.spending.budgets import CostEstimate
from loopstop.guard.spending.spend import Service, tokens_in
from loopstop.guard.wording.question import judgment_in, opinion_in

JUDGES_OUTPUT = 512  # tokens: one word, and room for a model that reasons first

_NO_SUCH_PATH = (404, 405)

log = structlog.get_logger()


class _NotAskedError(Exception):
    """No question may be sent. The message says why."""


class _Aside(Struct, frozen=True, kw_only=True):
    source: Source | None  # None with a subscription's sign-in
    purpose: Purpose
    service: Service
    prompt: int  # tokens, as estimated
    output: int
    body: Callable[[str, bytes | None], bytes]  # for an upstream's address, and its error for the first try
    reader: Callable[[bool], Reader]
    is_paid: bool = False  # with a key that we hold
    size: int = 0  # of the request that `body` copies


async def opinion(context: Context, request: Request, meter: Meter, command: GetOpinion) -> Opinion:
    policy, own = command.policy, context.source
    model, prompt = policy.model_for(request.model), tokens_in(len(command.question.encode()))

    async def ask_in(dialect: Dialect) -> Round:
        if policy.upstream is None:
            source, is_same = own.beside("opinion", None if model == request.model else model), True
        else:
            upstream = context.config.upstreams[policy.upstream]
            is_same = upstream.url == own.target.base_url and dialect is request.dialect
            path = dialect.path_for(dialect.path, model, is_aside=True)
            if dialect.plain_action and (is_same or upstream.provider == own.target.provider != ""):
                path, is_same = dialect.path_for(quote(context.path), model, is_aside=True), True
            elif dialect.variant_of:
                dialect = dialect.variant_of
            source = own.elsewhere("opinion", upstream, path)
        # The request's privacy and routing fields mean something only to the provider that they were written for.
        question = await offload(
            len(request.body), dialect.question, command.question, model, request if is_same else None
        )
        aside = _Aside(
            source=source,
            purpose=Purpose("opinion", model, dialect.name),
            service=question.service,
            prompt=prompt,
            output=MAX_OUTPUT,
            body=question.body,
            reader=question.reader,
            is_paid=policy.upstream is not None,
        )
        return await _ask(context, meter, aside)

    if request.stream:
        context.sink.keep_alive()
    try:
        # It ends before the upstream's silence would end the client's request.
        async with asyncio.timeout(min(policy.timeout, 0.9 * context.config.upstream_timeout)):
            asked = await ask_in(request.dialect)
            if policy.upstream and asked.status in _NO_SUCH_PATH and request.dialect is not DIALECTS["chat"]:
                asked = await ask_in(DIALECTS["chat"])
        if (said := opinion_in(_text_of(asked))) is Opinion.FAILED:
            raise UpstreamError("the answer was neither STUCK nor WORKING")
    except _NotAskedError as cause:
        log.info("no opinion was sought", cause=str(cause))
        return Opinion.NOT_ASKED
    except (TimeoutError, UpstreamError, DeniedError) as error:
        log.warning("an opinion failed", cause=str(error) or "timeout")
        return Opinion.FAILED
    return said


async def judgment(
    context: Context, request: Request, meter: Meter, policy: JudgePolicy, asked: Amendments
) -> Judgment:
    """`asked` adds the question to a copy of the request."""
    amendments = replace(asked, no_tools=request.has_tools, max_output=JUDGES_OUTPUT, aside=True, model=policy.model)
    aside = _Aside(
        source=context.source.beside("judge", policy.model),
        purpose=Purpose("judge", policy.model or request.model, request.dialect.name),
        service=request.service,
        prompt=meter.bill.prompt,
        output=JUDGES_OUTPUT,
        body=lambda address, _: request.amend(replace(amendments, ask_usage=False), address),
        reader=partial(request.reader, amendments),
        size=len(request.body),
    )
    try:
        async with asyncio.timeout(policy.timeout):
            return judgment_in(_text_of(await _ask(context, meter, aside)))
    except (TimeoutError, UpstreamError, DeniedError) as error:
        log.warning("the judge gave no answer", cause=str(error) or "timeout")
    except _NotAskedError:
        pass
    return Judgment.NONE


async def _ask(context: Context, meter: Meter, aside: _Aside) -> Round:
    """Once, or twice where the upstream rejects a field that can be left out."""
    if (source := aside.source) is None:
        raise _NotAskedError("the key is a subscription's sign-in; name an upstream under [policy.opinion]")
    rate = meter.rate_of(aside.purpose.model, aside.service, source.target)
    meter.require(aside.purpose.model, rate)
    estimate = CostEstimate(aside.prompt, aside.output, *token_prices(rate, aside.prompt))

    async def send(body: bytes) -> Round:
        allowance = await meter.bill.try_to_reserve(estimate)
        if allowance.refusal or allowance.crowded or allowance.output.amount < aside.output:
            raise _NotAskedError("the budget has no room for it, or an operator has stopped the session")
        asked = Round(context, source, meter, aside.prompt, aside.purpose)
        try:
            await asked.run(body, aside.reader, Ask(hold=True))
        finally:
            meter.add(asked.usage(), rate, model=aside.purpose.model, is_paid=aside.is_paid)
        return asked

    async def body_after(error: bytes | None) -> bytes:
        return await offload(aside.size, aside.body, source.target.address, error)

    asked = await send(first := await body_after(None))
    if asked.status in REJECTED and (second := await body_after(asked.error or b"")) != first:
        return await send(second)
    return asked


def _text_of(asked: Round) -> str:
    if asked.reader is None:
        raise UpstreamError(f"status {asked.status}")
    return asked.reader.answers()[0].text
