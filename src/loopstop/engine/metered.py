"""Requests that can cost money but are not guarded, such as embeddings. They pass unchanged, and are charged."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from loopstop import frameworks
from loopstop.dialects import DIALECTS, dialect_at
from loopstop.dialects.base import TooDeepError, UnreadableError
from loopstop.dialects.metered.paths import PathKind, is_compaction, may_stream_unannounced
from loopstop.dialects.metered.reader import reader_for
from loopstop.dialects.metered.request import MeteredRequest, read_request
from loopstop.dialects.reader import Reader
from loopstop.engine.bill import Bill
from loopstop.engine.billing.prices import token_prices
from loopstop.engine.errors import REQUEST_ERRORS, DeniedError, Problem, problem_of
from loopstop.engine.meter import Meter
from loopstop.engine.offload import offload
from loopstop.engine.ports import Context
from loopstop.engine.relay.relay import account_of, matcher_for
from loopstop.engine.relay.rounds import Round
from loopstop.guard.commands import Ask
from loopstop.guard.history.fingerprints import digest, without_text
from loopstop.guard.lineage.matching import digest_of_answer, session_id
from loopstop.guard.lineage.rotation import Rotation
from loopstop.guard.lineage.stored import Link, StoredSession
from loopstop.guard.previewing import preview_of_refusal
from loopstop.guard.records import Action, Alert, Failure, Gap, Record, Shown
from loopstop.guard.spending.budgets import ASSUMED_OUTPUT, NEGLIGIBLE, CostEstimate
from loopstop.guard.spending.spend import Usage, tokens_in
from loopstop.guard.verdicts import Reason, Verdict
from loopstop.guard.wording.partial import error
from loopstop.store import accounts, links, turns
from loopstop.store.base import Transaction

DIALECT = "other"  # in records


class Metered(Struct, frozen=True):
    """What became of such a request."""

    rest: bytes  # of the answer, still to be sent
    problem: Problem | None
    record: Record | None = None


async def relay_metered(
    context: Context,
    path_kind: PathKind,
    body: bytes | Callable[[], Awaitable[None]],
    reader: Callable[[bool], Reader] | None = None,
) -> Metered:
    """Also serves a conversation that could not be read. For an upload, `body` is a function that passes it unread.

    `reader` is for an answer that does not come in its path's usual framing.
    """
    path, sink, plain = context.path, context.sink, body if isinstance(body, bytes) else b""
    request = await offload(len(plain), read_request, path_kind, path, plain)
    meter = Meter(context, DIALECT, request.model, request.service, request.user)
    # A conversation that could not be read gets the provider's own error.
    if bool(request.model) if dialect_at(path) else path_kind is not PathKind.UNKNOWN:
        await meter.require_price(may_try=path_kind in (PathKind.EMBEDDING, PathKind.TEXT) or meter.asks_for_cost)
    bill, asked, refusal, problem = meter.bill, Round(context, context.source, meter, request.prompt), None, None
    if name := context.session_name:
        bill.payer = replace(bill.payer, session=StoredSession(session_id(context.caller.key, name), name))
    try:
        try:
            with context.cancel_scope:
                verdict = await _reserve(meter, path_kind, request)
                if refusal := verdict if context.caller.policy.enforce else None:
                    status = frameworks.error_status(None, context.headers)
                    message = frameworks.final_message(
                        error(refusal.finding, bill.payer.policy.stop_message), context.headers
                    )
                    raise DeniedError(status, "budget_exceeded", message)
                bill.preview = preview_of_refusal(verdict) if verdict else None
                if isinstance(body, bytes):
                    await asked.run(
                        body, reader or partial(reader_for, path), Ask(), in_pieces=may_stream_unannounced(path)
                    )
                else:
                    await body()
        finally:
            if asked.reader and not request.model:
                meter.price_as(asked.reader.model)
            rest, usage = asked.rest(), _usage(asked, path_kind, request, path)
            if path_kind is PathKind.WARM_UP:
                meter.add(usage, meter.rate)
            else:
                meter.add_round(usage)
        if asked.is_whole:
            meter.require_cost()
    except REQUEST_ERRORS as raised:
        problem = problem_of(raised, answering=asked.reader is not None or sink.begun)
    finally:
        bill.close()
    answered = sink.reply.status if sink.reply else 200
    failure = problem.failure if problem else Failure.UPSTREAM_STATUS if answered >= 300 else Failure.NONE
    record = bill.record(bill.spend(), status=problem.status if problem else answered, failure=failure)
    if (asked.reader or sink.begun) and answered < 300:
        record = replace(record, gap=_gap(meter, path_kind, usage))
    if refusal:
        record = replace(record, action=Action.STOP, reason=refusal.reason, finding=str(refusal.finding))
    write = partial(_link_compaction, context, plain, rest, bill) if asked.reader and is_compaction(path) else None
    await bill.settle(record, refusal.scope if refusal else None, write)
    return Metered(rest, problem, record)


async def _reserve(meter: Meter, path_kind: PathKind, request: MeteredRequest) -> Verdict | None:
    """Reserve for the request, or say which budget or stop refuses it."""
    bill = meter.bill
    if path_kind is PathKind.UNKNOWN and (refusal := (await bill.try_to_reserve(_margin(bill))).refusal):
        return refusal
    prompt, output = request.prompt, _most_output(request)
    if path_kind is PathKind.TRANSCRIPTION:  # a guess from a file's size is good enough to reserve, but not to refuse
        prompt, output = 0, max(prompt, output)
    allowance = await bill.reserve(CostEstimate(prompt, output, *token_prices(meter.rate, prompt)))
    # Its output limit cannot be lowered here, so only its last answer may run past a budget.
    if request.output and (bound := allowance.output.bound) and output - request.output > allowance.output.amount:
        return bound.verdict()
    return allowance.refusal


def _most_output(request: MeteredRequest) -> int:
    return request.answers * (ASSUMED_OUTPUT if request.output is None else request.output)


def _margin(bill: Bill) -> CostEstimate:
    """What must be left for a request of unknown cost. Other requests stop just short of a limit, and not at it."""
    budgets = [bill.payer.policy.session, *(account.limits for account in bill.payer.periods(bill.at))]
    tokens = int(NEGLIGIBLE * min((each.tokens for each in budgets if each.tokens), default=0)) or 1
    money = NEGLIGIBLE * min((each.money for each in budgets if each.money), default=0)
    return CostEstimate(tokens, 0, money / tokens, may_wait=False)


def _usage(asked: Round, path_kind: PathKind, request: MeteredRequest, path: str) -> Usage | None:
    """What to charge: what the provider reported, or else an estimate if the path is known to cost money."""
    usage, reader = asked.usage(), asked.reader
    if reader and reader.usage:
        # An update to something stored, such as a completion's metadata, repeats the usage that it had before.
        is_update = any(part in reader.stored_ids for part in path.split("/") if part)
        return None if path_kind is PathKind.UNKNOWN and is_update else usage
    if path_kind is PathKind.WARM_UP and reader and asked.is_whole and not reader.written:
        return Usage()  # the provider reports no tokens for it
    # No turn stands behind a background response that could not be read, so a later fetch will not charge it.
    if (usage and path_kind is PathKind.IMAGE) or (reader and reader.pending):
        return Usage(request.prompt, _most_output(request), money=asked.cost, estimated=True)
    return None if path_kind is PathKind.UNKNOWN and not asked.cost else usage


def _gap(meter: Meter, path_kind: PathKind, usage: Usage | None) -> Gap | None:
    """What Loopstop could not do for a request that was served: count its cost, or watch it for loops."""
    lacks_price = meter.bill.payer.needs_price and not meter.rate
    if usage is None or (lacks_price and usage.money is None):
        return Gap.UNMETERED
    may_converse = path_kind is PathKind.CONVERSATION or (path_kind is PathKind.UNKNOWN and usage.output)
    return Gap.UNGUARDED if may_converse else None


async def _link_compaction(
    context: Context, body: bytes, answer: bytes, bill: Bill, tx: Transaction
) -> Sequence[Alert]:
    """The answer replaces the history, so its item becomes a handle of the turn that the request continues."""
    try:
        request = DIALECTS["responses"].read(context.path, body)
        matcher = matcher_for(context, request, bill)
    except (UnreadableError, TooDeepError):
        return ()
    if context.caller.rotates:
        matcher, match = await Rotation(account_of(context, request), matcher).find(links.Stored(tx))
    else:
        match = await matcher.find(links.Stored(tx))
    if (compaction := request.compaction_in(answer)) and match and not match.is_guess:  # a handle counts as knowledge
        await turns.give_handle(tx, digest(matcher.key, compaction), match.link.turn)
        _show_run(context, match.link)
    return ()


def _show_run(context: Context, link: Link) -> None:
    context.sink.shown = partial(Shown, Action.PASS, Reason.NONE, link.session.name, link.run.id)


async def relay_fetch(context: Context, body: bytes, response_id: str) -> Metered:
    """Fetches or cancels a stored response. No budget refuses that, since the cost has already been incurred."""
    meter = Meter(context, DIALECT, "")
    asked, problem, handle = Round(context, context.source, meter, 0), None, digest(context.caller.key, response_id)
    if link := await context.engine.ledger.attempt(lambda tx: links.Stored(tx).by_handle(handle)):
        _show_run(context, link)
    try:
        with context.cancel_scope:
            await asked.run(body, partial(reader_for, context.path), Ask())
    except REQUEST_ERRORS as raised:
        problem = problem_of(raised, answering=asked.reader is not None)
    if asked.reader and asked.reader.ended and not asked.reader.pending:
        await _collect(meter, handle, asked.reader, link.state.prompt if link else 0)
    return Metered(asked.rest(), problem)


async def _collect(meter: Meter, handle: int, reader: Reader, prompt: int) -> None:
    """Charge a background response to the run that started it, the first time that it is fetched whole or cancelled."""
    bill, answer = meter.bill, reader.answers()[0]
    meter.price_as(reader.model)
    usage = reader.usage or Usage(prompt, tokens_in(reader.written), estimated=True)  # a cancelled one reports none
    meter.add(usage, meter.rate)
    record = bill.record(replace(bill.metered, tool_calls=len(answer.calls)))

    async def write(tx: Transaction) -> Sequence[Alert] | None:
        is_first = await turns.collect(tx, handle)
        if not is_first or not (link := await links.Stored(tx).by_handle(handle)):
            return None
        state = replace(link.state, planned=without_text(answer.calls), prompt=usage.input, output=usage.output)
        await turns.complete(tx, replace(link, answer_digest=digest_of_answer(record.key, answer), state=state), record)
        # The request that began it pays, and its reservation is freed.
        user = await accounts.user_of(tx, link.turn)
        bill.payer = replace(
            bill.payer, turn=link.turn, session=link.session, user=user, user_limits=meter.limits_of(user)
        )
        return ()

    await bill.settle(record, write=write)
