"""Requests that can cost money but are not guarded, such as embeddings. They pass unchanged, and are charged."""

from functools import partial

from msgspec.structs import replace

from loopstop import frameworks
from loopstop.dialects import dialect_at
from loopstop.dialects.metered.paths import PathKind, is_compaction, may_stream_unannounced
from loopstop.dialects.metered.reader import reader_for
from loopstop.dialects.metered.request import MeteredRequest, read_request
from loopstop.guard.lineage.stored import StoredSession
from loopstop.guard.observe import binding
from loopstop.guard.policy import Policy
from loopstop.guard.records import Action, Failure
from loopstop.guard.spending.budgets import ASSUMED_OUTPUT, NEGLIGIBLE, CostEstimate
from loopstop.guard.spending.spend import Usage
from loopstop.guard.verdicts import Verdict
from loopstop.guard.wording.partial import error
from loopstop.proxy.billing.background import collect
from loopstop.proxy.billing.bill import Bill
from loopstop.proxy.billing.prices import token_prices
from loopstop.proxy.context import MAX_NAME_LENGTH, RequestContext, error_response
from loopstop.proxy.http.cancellation import InterruptError
from loopstop.proxy.http.replies import UpstreamError
from loopstop.proxy.http.upstream import Body
from loopstop.proxy.passthrough import pass_on
from loopstop.proxy.rounds import Round
from loopstop.proxy.routing.keys import DeniedError
from loopstop.proxy.sessions.compaction import link_compaction
from loopstop.proxy.sessions.matching import session_id
from loopstop.store.coverage import Gap
from loopstop.telemetry.log import log_gap


async def relay_metered(context: RequestContext, path_kind: PathKind, sent: Body, plain: bytes = b"") -> None:
    """Also serves a conversation that could not be read. An upload comes as chunks, and passes unread."""
    path, request = context.path, read_request(path_kind, context.path, plain)
    # A conversation that could not be read gets the provider's own error.
    needs_price = bool(request.model) if dialect_at(path) else path_kind is not PathKind.UNKNOWN
    bill = Bill(context, request.model, request.service)
    if needs_price:
        await bill.require_price(may_try=path_kind in (PathKind.EMBEDDING, PathKind.TEXT) or bill.asks_for_cost)
    if name := context.session_name:
        bill.payer = replace(bill.payer, session=StoredSession(session_id(context.caller.key, name), name))
    asked, refusal, failure = Round(context, request.prompt, held_whole=bool(bill.trial)), None, None
    try:
        with context.cancel_scope:
            if refusal := binding(await _reserve(bill, path_kind, request), context.caller.policy):
                status = frameworks.error_status(None, context.headers)
                message = frameworks.final_message(error(refusal.finding), context.headers)
                raise DeniedError(status, "budget_exceeded", message)
            if isinstance(sent, bytes):
                await asked.run(sent, partial(reader_for, path), as_sent=True, as_it_comes=may_stream_unannounced(path))
            else:
                await pass_on(context, sent)
    except (DeniedError, UpstreamError, InterruptError) as raised:
        failure = error_response(raised, answering=asked.reader is not None or context.response.begun)
    except BaseException:
        bill.close()
        raise
    if asked.reader and not request.model:
        bill.price_as(asked.reader.model)
    rest, usage = asked.rest(), _usage(asked, path_kind, request, path)
    try:
        bill.add_round(usage)
        if asked.is_whole:
            bill.require_cost()
    except DeniedError as denied:
        failure = error_response(denied)
    finally:
        bill.close()
    status = failure.status if failure else context.response.status
    cause = failure.failure if failure else Failure.UPSTREAM_STATUS if status >= 300 else Failure.NONE
    record = bill.record(dialect="other", spend=bill.spend(), status=status, failure=cause)
    if refusal:
        record = replace(record, action=Action.STOP, reason=refusal.reason, finding=str(refusal.finding))
    write = partial(link_compaction, context, plain, rest) if asked.reader and is_compaction(path) else None
    was_served = (asked.reader or context.response.begun) and context.response.status < 300
    gap = _gap(bill, path_kind, usage) if was_served else None
    await bill.settle(record, refusal.scope if refusal else None, write, gap=gap)
    if gap:
        log_gap(gap, record, context.method, path[:MAX_NAME_LENGTH])
    await (context.refuse(failure) if failure else context.end(rest))


async def _reserve(bill: Bill, path_kind: PathKind, request: MeteredRequest) -> Verdict | None:
    """Reserve for the request, or say which budget or stop refuses it."""
    if path_kind is PathKind.UNKNOWN and (refusal := (await bill.try_to_reserve(_margin(bill.payer.policy))).refusal):
        return refusal
    prompt, output = request.prompt, _most_output(request)
    if path_kind is PathKind.TRANSCRIPTION:  # a guess from a file's size is good enough to reserve, but not to refuse
        prompt, output = 0, max(prompt, output)
    allowance = await bill.reserve(CostEstimate(prompt, output, *token_prices(bill.rate, prompt)))
    # Its output limit cannot be lowered here, so only its last answer may run past a budget.
    if request.output and (bound := allowance.output.bound) and output - request.output > allowance.output.amount:
        return bound.verdict()
    return allowance.refusal


def _most_output(request: MeteredRequest) -> int:
    return request.answers * (ASSUMED_OUTPUT if request.output is None else request.output)


def _margin(policy: Policy) -> CostEstimate:
    """What must be left for a request of unknown cost. Other requests stop just short of a limit, and not at it."""
    budgets = (policy.session, policy.day, policy.month)
    tokens = int(NEGLIGIBLE * min((each.tokens for each in budgets if each.tokens), default=0)) or 1
    money = NEGLIGIBLE * min((each.money for each in budgets if each.money), default=0)
    return CostEstimate(tokens, 0, money / tokens, may_wait=False)


def _usage(asked: Round, path_kind: PathKind, request: MeteredRequest, path: str) -> Usage | None:
    """What to charge: what the provider reported, or else an estimate if the path is known to cost money."""
    usage, reader = asked.usage, asked.reader
    if reader and reader.usage:
        # An update to something stored, such as a completion's metadata, repeats the usage that it had before.
        is_update = any(part in reader.stored_ids for part in path.split("/") if part)
        return None if path_kind is PathKind.UNKNOWN and is_update else usage
    # No turn stands behind a background response that could not be read, so a later fetch will not charge it.
    if (usage and path_kind is PathKind.IMAGE) or (reader and reader.pending):
        return Usage(request.prompt, _most_output(request), money=asked.cost, estimated=True)
    return None if path_kind is PathKind.UNKNOWN and not asked.cost else usage


def _gap(bill: Bill, path_kind: PathKind, usage: Usage | None) -> Gap | None:
    """What Loopstop could not do for a request that was served: count its cost, or watch it for loops."""
    lacks_price = bill.payer.policy.needs_price and not bill.rate
    if usage is None or (lacks_price and usage.money is None):
        return Gap.UNMETERED
    may_converse = path_kind is PathKind.CONVERSATION or (path_kind is PathKind.UNKNOWN and usage.output)
    return Gap.UNGUARDED if may_converse else None


async def relay_fetch(context: RequestContext, sent: bytes, response_id: str) -> None:
    """Fetches or cancels a stored response. No budget refuses that, since the cost has already been incurred."""
    bill, asked, failure = Bill(context, ""), Round(context, 0), None
    try:
        with context.cancel_scope:
            await asked.run(sent, partial(reader_for, context.path), as_sent=True)
    except (DeniedError, UpstreamError, InterruptError) as raised:
        failure = error_response(raised, answering=asked.reader is not None)
    if asked.reader and not asked.reader.pending:
        bill.price_as(asked.reader.model)
        await collect(bill, response_id, asked.reader)
    await (context.refuse(failure) if failure else context.end(asked.rest()))
