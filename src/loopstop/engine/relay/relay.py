"""Sends a conversation's request upstream with the guard's amendments, and tells the guard what came back."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from math import inf

from msgspec.structs import replace

from loopstop import frameworks
from loopstop.config.providers import provider_at
from loopstop.dialects import quirks
from loopstop.dialects.base import Amendments, Choice, Request, TooDeepError, Tool
from loopstop.dialects.codec import mapping
from loopstop.dialects.ids import TRACE
from loopstop.dialects.windows import windows_in
from loopstop.engine.bill import MAX_NAME_LENGTH, Bill
from loopstop.engine.billing.prices import cache_saving, token_prices
from loopstop.engine.cache import CachedLineage
from loopstop.engine.errors import Cause, InterruptError, Problem, UpstreamError, problem_of
from loopstop.engine.meter import Meter
from loopstop.engine.offload import MESSAGE_SIZE, offload
from loopstop.engine.ports import Context
from loopstop.engine.relay import asides
from loopstop.engine.relay.endings import Endings
from loopstop.engine.relay.rejections import log_rejection
from loopstop.engine.relay.rounds import Round
from loopstop.engine.relay.switching import Switching
from loopstop.engine.turn import Turn
from loopstop.guard.commands import (
    REJECTED,
    AllowedTools,
    Answered,
    Ask,
    Ending,
    Failed,
    Fallback,
    GetOpinion,
    Interrupted,
    Judge,
    Release,
)
from loopstop.guard.fallbacks import FALLBACKS, Remember
from loopstop.guard.history.fingerprints import digest, encoded
from loopstop.guard.history.steps import Answer, Judgment
from loopstop.guard.lineage.linking import Linked
from loopstop.guard.lineage.matching import Matcher, session_id
from loopstop.guard.lineage.position import IncomingRequest
from loopstop.guard.lineage.stored import UNKNOWN_INDEX, NoticePosition, outside_folds
from loopstop.guard.outcome import Changes, Delivery
from loopstop.guard.progress.assessments import Opinion
from loopstop.guard.steering import RequestTraits
from loopstop.guard.wording.notices import FINISH_ARGUMENT, FINISH_DESCRIPTION, FINISH_TOOL, JUDGES_QUESTION

_FINISH_SCHEMA = {"type": "object", "properties": {FINISH_ARGUMENT: {"type": "string"}}, "required": [FINISH_ARGUMENT]}
FINISH = Tool(FINISH_TOOL, FINISH_DESCRIPTION, _FINISH_SCHEMA)

_NOTHING: frozenset[Fallback] = frozenset()


async def begin(context: Context, request: Request) -> Turn:
    """Raises `DeniedError` or `TooDeepError`."""
    meter = Meter(context, request.dialect.name, request.model, request.service, request.user)
    try:
        if meter.needs_price:
            await meter.require_price(stream=request.stream)
        relay = Relay(context, request, meter)
        incoming, matcher = await offload(relay.size, _incoming, context, request, meter, relay)
        turn = Turn(context.engine, meter.bill, relay, size=relay.size, with_excerpts=context.config.excerpts)
        await turn.begin(incoming, matcher)
        meter.bill.label = frameworks.label_of(
            request,
            context.headers,
            is_side=incoming.is_side,
            is_first=meter.bill.begins_run,
            folders=context.config.folders,
        )
    except BaseException:
        meter.bill.close()
        raise
    context.sink.shown = turn.shown
    return turn


def _incoming(context: Context, request: Request, meter: Meter, relay: "Relay") -> tuple[IncomingRequest, Matcher]:
    caller, headers, policy = context.caller, context.headers, context.caller.policy
    matcher, agent = matcher_for(context, request, meter.bill), frameworks.subagent_name(headers)
    traits = RequestTraits(
        has_tools=request.has_tools,
        streamed=request.stream,
        can_trim=request.can_trim_tools,
        can_fold=not request.stored and request.is_as_written,
        has_terminal=policy.contract == "always" and bool(frameworks.terminal_tool(request, policy)),
        given_up=relay.known_fallbacks,
        holds_tools=request.holds_tools,
        kept=request.stored or (request.background and not request.stream),
        has_free_text=lambda: request.choice is Choice.AUTO and request.response_schema() is None,
    )
    incoming = IncomingRequest(
        history=matcher.messages,
        traits=traits,
        size=request.text_size(),
        identity=matcher.identity,
        max_output=None if request.max_output is None else request.max_output * request.choices,
        is_side=frameworks.is_side_request(request, headers),
        agent=digest(agent) if agent else 0,
        parent_session=session_id(caller.key, parent)
        if agent and (parent := frameworks.parent_session(headers))
        else "",
        setup=partial(_setup_of, request),
        instructions=request.instructions,
        answers_in_json=lambda: request.response_schema() is not None,
        chained=bool(request.previous),
        may_be_copied=not request.stored,
        account=account_of(context, request) if caller.rotates else None,
        is_automatic=partial(frameworks.is_automatic, request),
        prices=partial(token_prices, meter.rate),
        opinion_prices=meter.opinion_prices,
        cache_saving=cache_saving(meter.rate),
        rescue_model=lambda: relay.switching.model,
        is_named=bool(matcher.name),
    )
    return incoming, matcher


def matcher_for(context: Context, request: Request, bill: Bill) -> Matcher:
    return Matcher(request, context.caller.key, context.session_name, bill.payer.user, bill.at)


def account_of(context: Context, request: Request) -> str:
    """See `IncomingRequest.account`."""
    return f"{context.caller.account} {request.account()}"


def _setup_of(request: Request) -> tuple[int, int]:
    """See `IncomingRequest.setup`. Digits are left out, since a system prompt may hold a clock."""
    instructions = encoded(request.instructions()).translate(None, b"0123456789")
    offered = [*(tool.name for tool in request.tools()), *mapping(mapping(request.response_schema()).get("properties"))]
    return digest(*sorted(offered)), digest(instructions)


class Relay:
    """The `Responder` for one live request."""

    changes: Changes
    faults: list[Exception]

    def __init__(self, context: Context, request: Request, meter: Meter) -> None:
        self.cancel_scope: AbstractContextManager[None] = context.cancel_scope
        self._context, self._request, self._meter = context, request, meter
        self.size = len(request.body) + MESSAGE_SIZE * len(request)  # for `offload`
        for_model = context.source.target.base_url, request.model[:MAX_NAME_LENGTH]
        self._places = {Remember.MODEL: for_model, Remember.KEY: (*for_model, context.caller.key)}
        known = context.engine.given_up
        self.known_fallbacks = _NOTHING
        if known.currsize:
            self.known_fallbacks = _NOTHING.union(*(known.get(place, ()) for place in self._places.values()))
        self._switching: Switching | None = None
        self._round: Round | None = None  # the latest
        self._problem: Problem | None = None  # why that has no answer, if the upstream has not said
        self._is_last_word = self._by_rescue = False
        self._failed: dict[tuple[str | None, bytes], Round] = {}  # each model and body that got an error
        self._rejected: tuple[Round, Amendments] | None = None  # the latest that did not merely meet a server's error

    @property
    def switching(self) -> Switching:
        self._switching = self._switching or Switching(self._context, self._request, self._meter)
        return self._switching

    def start(self, linked: Linked, cached: CachedLineage) -> None:
        request, changes, previous = self._request, self.changes, linked.previous
        request.has_tools = linked.request.traits.has_tools  # the provider may hold them
        if (not previous or previous.bridge) and len(request) > 2 and TRACE in request.body:
            self.changes = changes = replace(changes, scrub=True)  # a history never seen may hold an answer of ours
        self._detour = b""  # from the last answer that the run's own model is sure to accept
        if request.previous and previous:
            own = cached.detour or previous.link.state.detour
            self._detour = own if linked.own_detour is None else linked.own_detour
        # The provider does hold an answer of the stronger model, so its detour is only for when that is rejected.
        is_spare = bool(previous and previous.link.state.by_rescue)
        add_tool = FINISH if changes.has_finish and request.has_tools else None
        self._usual = Amendments(add_tool=add_tool, scrub=changes.scrub, detour=b"" if is_spare else self._detour)
        self._cached_notices, positions = cached.notices, changes.notice_positions
        if positions:
            self._usual = self._with_notices(self._usual, positions)
            if is_spare or any(at.by_rescue for at in positions):
                self.switching.load(positions, self._detour if is_spare else b"")
        self._switch = changes.switch  # for the next round

    async def ask(self, ask: Ask) -> Answered | Failed | Interrupted:
        request, scope, amendments = self._request, self._context.cancel_scope, self._amendments(ask)
        scope.deadline = inf if ask.seconds is None else time.monotonic() + ask.seconds
        self._problem, self._by_rescue = None, ask.model is not None
        try:
            body = await offload(self.size, self._body, amendments)
            if failed := self._failed and self._failed.get((ask.model, body)):  # nothing changes, so its error stands
                sent = self._round = failed
                self._context.sink.reply = failed.reply
            else:
                source = self._context.source.for_model(ask.model) if ask.model else self._context.source
                sent = self._round = Round(self._context, source, self._meter, self._meter.bill.prompt)
                try:
                    with scope:
                        await sent.run(body, partial(request.reader, amendments), ask, stream=request.stream)
                finally:
                    if ask.model:
                        added = self._meter.add(sent.usage(), self.switching.rate, rounds=1, model=ask.model)
                        self._meter.bill.rescue += added
                    else:
                        self._meter.add_round(sent.usage(), sent.reader.model if sent.reader else "", sent.routed_to)
        except (UpstreamError, InterruptError) as error:
            if isinstance(error, InterruptError) and error.cause is Cause.DEADLINE:
                return Interrupted()
            if isinstance(error, InterruptError) and error.cause is not Cause.SILENCE:
                raise
            self._problem = problem_of(error, answering=bool(self._round and self._round.reader))
            return Failed(self._problem.status)
        finally:
            scope.deadline = inf
        if (reader := sent.reader) is None:
            return await self._failure(ask, amendments, body, sent)
        if self._meter.trial and sent.is_whole:
            self._meter.require_cost()
        if ask.model and not (sent.was_cut or reader.broken):
            sent.fitted = self.switching.fitted(ask.model, reader.answers())
            if sent.fitted is None:
                return Failed(502)
        self._note_acceptance(ask, amendments)
        if sent.was_cut:
            return Interrupted()
        answers, policy = sent.answers(), self._context.caller.policy
        self._is_last_word = not (reader.broken or reader.pending) and frameworks.is_last_word(
            request, policy, answers[0]
        )
        acts_again = ask.hold and frameworks.acts_again(request, answers[0])
        return Answered(
            answers, self._meter.bill.last.output, self._is_last_word, reader.broken, time.time(), acts_again
        )

    async def consult(self, aside: GetOpinion | Judge) -> Opinion | Judgment:
        if isinstance(aside, GetOpinion):
            return await asides.opinion(self._context, self._request, self._meter, aside)
        amendments = self._amendments(Ask(notices=(JUDGES_QUESTION,), given_up=self.known_fallbacks))
        amendments = await offload(self.size, self.switching.amended, amendments, self._switch)
        return await asides.judgment(self._context, self._request, self._meter, aside.policy, amendments)

    async def deliver(self, ending: Ending | Exception) -> Delivery:
        sent, request = self._round, self._request
        if isinstance(ending, Release) and ending.delay:
            if request.stream:
                self._context.sink.keep_alive()
            with self.cancel_scope:
                await asyncio.sleep(ending.delay)
        self._context.sink.stop_keeping_alive()  # the form of an error depends on whether the stream has begun
        endings = Endings(self._context, request, self._meter.bill, sent, self._detour)
        delivery = await offload(
            self.size, endings.delivery, ending, self._problem, self._is_last_word, self._by_rescue
        )
        if sent and sent.reply and self._context.caller.is_subscription:
            delivery = replace(delivery, windows=windows_in(sent.reply.headers, sent.replied_at))
        if sent and sent.reader and sent.reader.pending:  # the provider goes on with it, whatever became of the client
            handles = tuple({*delivery.handles, *sent.reader.handles})
            return replace(delivery, answer=delivery.answer or Answer(), handles=handles, owed=True)
        return delivery

    def _amendments(self, ask: Ask) -> Amendments:
        request, usual, given_up = self._request, self._usual, ask.given_up
        if given_up and Fallback.EVERYTHING in given_up:
            return Amendments(detour=usual.detour)
        if fold := ask.fold:
            start = len(request) - fold.messages
            earlier = [at for at in self.changes.notice_positions if at.index < start]
            usual = self._with_notices(usual, earlier)
            folds = (*usual.folds, range(start, len(request))) if fold.messages else ()
            usual = replace(usual, folds=folds, rewind=(fold.handle, fold.call_ids) if fold.handle else None)
        if ask.notices:
            end = len(request)
            joined = usual.joined | {end} if given_up & {Fallback.NOTICE_PLACE, Fallback.NOTICES} else usual.joined
            usual = replace(usual, notices=(*usual.notices, *((end, text) for text in ask.notices)), joined=joined)
        trimmed = ask.tools is AllowedTools.ONLY_FINISH
        return replace(
            usual,
            model=ask.model,
            add_tool=FINISH if ask.add_finish else usual.add_tool,
            only_tool=(frameworks.terminal_tool(request, self._context.caller.policy) or FINISH) if trimmed else None,
            no_tools=ask.tools is AllowedTools.NONE,
            max_output=ask.max_output and max(1, ask.max_output // request.choices),
            ask_usage=request.lacks_usage and not (given_up and Fallback.USAGE_OPTION in given_up),
        )

    def _with_notices(self, amendments: Amendments, positions: Sequence[NoticePosition]) -> Amendments:
        """The provider keeps the notices of a history that it holds, so those are not put back."""
        shown = [at for at in outside_folds(positions) if at.index != UNKNOWN_INDEX and not at.by_rescue]
        shown = [at for at in shown if at.turn in self._cached_notices]  # no fold goes without its notice
        return replace(
            amendments,
            notices=tuple((at.index, text) for at in shown for text in self._cached_notices[at.turn]),
            joined=frozenset(at.index for at in shown if at.joined),
            folds=tuple(range(at.index - at.folded.messages, at.index) for at in shown if at.folded),
        )

    def _body(self, amendments: Amendments) -> bytes:
        if amendments.model or self._switching:
            amendments = self.switching.amended(amendments, self._switch)
        try:
            return self._request.amend(amendments, self._context.source.target.address)
        except TooDeepError:
            raise
        except Exception as fault:
            self.faults.append(fault)
            if amendments.model:
                raise UpstreamError("The request could not be rewritten for another model.") from fault
            return self._request.body

    async def _failure(self, ask: Ask, amendments: Amendments, body: bytes, sent: Round) -> Failed:
        """Tells the guard what of ours may be the cause."""
        is_new = (ask.model, body) not in self._failed
        if is_new and (ask.model or (sent.status in REJECTED and body is not self._request.body)):
            await offload(len(body), log_rejection, self._context, self._request, ask.model, body, sent)
        self._failed[ask.model, body], error = sent, sent.error or b""
        further = self._switching and self._switching.after_rejection(amendments, self._switch, sent.status, error)
        self._switch = further or self.changes.switch
        if sent.status in REJECTED and Fallback.EVERYTHING not in ask.given_up:
            self._rejected = self._rejected if ask.model else (sent, amendments)
        elif sent.status in REJECTED and self._rejected and (self._rejected[1].notices or self._rejected[1].add_tool):
            # Thinking may be signed with those, so only the earlier error is sure to name the client's own mistake.
            self._round, self._context.sink.reply = self._rejected[0], self._rejected[0].reply
        blames_option = amendments.ask_usage and quirks.rejects_usage_option(sent.status, error)
        # llama.cpp and Ollama report that with 500. From a well-known provider, a 500 is only a passing fault.
        may_be_template = sent.status == 500 and not provider_at(self._context.source.target.host)
        return Failed(sent.status, body is not self._request.body, bool(further), blames_option, may_be_template)

    def _note_acceptance(self, ask: Ask, amendments: Amendments) -> None:
        """Later requests must begin as this one did, and need not try what was rejected."""
        has_finish = amendments.add_tool is not None if self._request.has_tools else self.changes.has_finish
        if ask.model:
            self._switch = self.switching.after_answer(ask.model, self._switch)
        self.changes = replace(self.changes, has_finish=has_finish, switch=self._switch)
        if not self._rejected or ask.model:
            return
        cause = ask.given_up - self.known_fallbacks
        if Fallback.EVERYTHING in cause:
            positions = tuple(at for at in self.changes.notice_positions if at.by_rescue)
            self.changes, self._usual = Changes(positions, False, False, self._switch), amendments
            if self._rejected[1] == Amendments(ask_usage=True):
                cause = frozenset({Fallback.USAGE_OPTION})
        # Only the last thing that was given up is known to be the cause.
        fallback, _, whom = next((row for row in reversed(FALLBACKS) if row[0] in cause), FALLBACKS[0])
        if whom:
            known = self._context.engine.given_up
            known[self._places[whom]] = known.get(self._places[whom], _NOTHING) | {fallback}
