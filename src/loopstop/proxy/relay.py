"""Carries out the guard's commands for one request."""

import asyncio
import time
from functools import partial
from math import inf

import structlog
from msgspec.structs import replace

from loopstop import frameworks
from loopstop.dialects.base import Reader, Request, TooDeepError
from loopstop.guard import commands
from loopstop.guard.commands import Answered, Ask, Commands, Ending, Failed, Interrupted, Release
from loopstop.guard.history.steps import Answer, Judgment
from loopstop.guard.records import Action, Alert, AlertKind, Failure
from loopstop.guard.signals.useless import judgment_of
from loopstop.guard.tools.breaker import Breaker
from loopstop.proxy import endings
from loopstop.proxy.asides.judge import judge
from loopstop.proxy.asides.opinion import get_opinion
from loopstop.proxy.context import ErrorResponse, RequestContext, error_response
from loopstop.proxy.http.cancellation import Cause, InterruptError
from loopstop.proxy.http.replies import UpstreamError
from loopstop.proxy.routing.keys import DeniedError
from loopstop.proxy.sending import Sender
from loopstop.proxy.sessions.loading import GuardedRequest
from loopstop.proxy.sessions.saving import Delivery, TurnWriter
from loopstop.proxy.waiting import Wait
from loopstop.store.tools import breakers

log = structlog.get_logger()


class Relay:
    def __init__(self, context: RequestContext, request: Request, sent: bytes) -> None:
        """`sent` is the body as the client sent it, which may be compressed."""
        self._context, self._request = context, request
        self._policy = context.caller.policy
        self._guarded = GuardedRequest(context, request)
        self._bill = self._guarded.bill
        self._writer = TurnWriter(self._guarded)
        self._sender = Sender(self._guarded, sent)
        self._wait = Wait(self._guarded)
        self._error: ErrorResponse | None = None  # why the latest round has no answer, if the upstream has not said
        self._last_word = False

    async def load(self) -> None:
        try:
            self._commands: Commands = await self._guarded.load()
        except BaseException:
            self._bill.close()
            raise
        self._guard = self._guarded.guard
        self._context.response.own_headers = self._headers

    async def run(self) -> None:
        try:
            try:
                delivery = await self._deliver(await self._follow_commands())
            except (DeniedError, TooDeepError, InterruptError) as error:
                failure = error_response(error, answering=self._sender.round.reader is not None)
                delivery = endings.failed(self._guarded, failure)
            except Exception as fault:
                self._guard.faults.append(fault)
                delivery = self._unguarded()
            # The provider goes on with a background response, whatever became of the client.
            if (reader := self._sender.round.reader) and reader.pending:
                handles = tuple({*delivery.handles, *reader.handles})
                delivery = replace(delivery, answer=delivery.answer or Answer(), handles=handles, owed=True)
            if self._guard.faults:
                log.error(
                    "part of the guard failed on a request, which goes on without it", exc_info=self._guard.faults[0]
                )
            await self._writer.save(delivery)
            if delivery.failure is not Failure.CLIENT_LEFT:
                await self._wait.end()
        finally:
            self._bill.close()
        await self._context.end(delivery.body)

    async def _follow_commands(self) -> Ending:
        reply: object = None
        while not isinstance(command := self._commands.send(reply), Ending):
            match command:
                case Ask():
                    reply = await self._ask(command)
                case commands.Reserve(estimate):
                    with self._context.cancel_scope:
                        reply = await self._bill.reserve(estimate)
                case commands.Embed(texts):
                    reply = await self._context.services.embedder.embed(texts)
                case commands.Judge(policy):
                    with self._context.cancel_scope:
                        reply = await judge(self._guarded, policy)
                case commands.GetOpinion():
                    with self._context.cancel_scope:
                        reply = await get_opinion(self._guarded, command)
                case commands.BeginWait():
                    reply = await self._wait.begin()
                case commands.CountOutages():
                    reply = await self._count_outages(command)
                case commands.TakeProbes(circuits):
                    run, payer = self._guard.position.run.id, self._bill.payer
                    work = partial(breakers.take_probes, payer=payer, run=run, circuits=circuits, now=time.time())
                    reply = await self._bill.transact(work) or []
                case commands.Pause():
                    await asyncio.sleep(0)
        return command

    async def _deliver(self, ending: Ending) -> Delivery:
        match ending:
            case Release():
                return await self._release(ending.delay)
            case commands.Substitute():
                return endings.substituted(self._guarded, self._sender.round.reader, ending.answer)
            case commands.Synthesize():
                return endings.ended(self._guarded, self._sender.round.reader, ending)
            case commands.Fail():
                return endings.turned_away(self._guarded, ending.message, "budget_exceeded")

    async def _count_outages(self, command: commands.CountOutages) -> dict[int, Breaker] | None:
        bill, run = self._bill, self._guard.position.run.id
        work = partial(breakers.count, payer=bill.payer, run=run, calls=command.calls, now=bill.at)
        counted, opened = await bill.transact(work) or (None, [])
        for verdict in filter(None, (breaker.verdict(bill.at) for breaker in opened)):
            record = bill.record(
                dialect=self._request.dialect.name, reason=verdict.reason, finding=str(verdict.finding)
            )
            self._context.services.ledger.on_alert(Alert.about(record, AlertKind.BREAKER))
        return counted

    async def _ask(self, ask: Ask) -> Answered | Failed | Interrupted:
        scope = self._context.cancel_scope
        if ask.notices:
            await self._writer.save_notices()
        scope.deadline = inf if ask.seconds is None else time.monotonic() + ask.seconds
        self._writer.added_seconds = self._writer.added_seconds or time.time() - self._bill.at
        self._error = None
        try:
            with scope:
                await self._sender.send(ask)
        except (UpstreamError, InterruptError) as error:
            if isinstance(error, InterruptError) and error.cause is Cause.DEADLINE:
                return Interrupted()
            if isinstance(error, InterruptError) and error.cause is not Cause.SILENCE:
                raise
            self._error = error_response(error, answering=self._sender.round.reader is not None)
            return Failed(self._error.status)
        finally:
            scope.deadline = inf
        if (reader := self._sender.round.reader) is None:
            return Failed(self._sender.round.status)
        if self._sender.round.was_cut:
            return Interrupted()
        answers, is_whole = reader.answers(), not reader.broken and not reader.pending
        self._last_word = is_whole and frameworks.is_last_word(self._request, self._policy, answers[0])
        acts_again = ask.hold and frameworks.acts_again(self._request, answers[0])
        return Answered(answers, self._bill.last.output, self._last_word, reader.broken, time.time(), acts_again)

    async def _release(self, delay: float) -> Delivery:
        sent, response = self._sender.round, self._context.response
        if self._error:
            return endings.failed(self._guarded, self._error)
        if sent.reader is None and response.begun:
            message = sent.rest().decode(errors="replace")
            error = ErrorResponse(sent.status, "upstream_error", message, Failure.UPSTREAM_STATUS)
            return endings.failed(self._guarded, error)
        if sent.reader is None:
            return Delivery(body=sent.rest(), status=sent.status, failure=Failure.UPSTREAM_STATUS)
        if delay:
            if self._request.stream:
                response.keep_alive()
            with self._context.cancel_scope:
                await asyncio.sleep(delay)
        return self._as_it_came(sent.reader)

    def _as_it_came(self, reader: Reader) -> Delivery:
        answer = reader.answers()[0]
        if self._context.response.stream not in (None, reader):
            return endings.appended(self._guarded, reader)
        return Delivery(
            judgment=Judgment.NONE if self._guard.faults else judgment_of(answer),
            body=self._sender.round.rest(),
            status=self._sender.round.status,
            answer=None if reader.broken and answer == Answer() else answer,
            handles=reader.handles,
            detour=self._request.detour(self._guarded.detour, answer) if self._may_need_detour else None,
            finished=self._last_word,
            failure=Failure.UPSTREAM_BROKE_OFF if reader.broken else Failure.NONE,
        )

    @property
    def _may_need_detour(self) -> bool:
        """The run's own model may reject a stored response of the stronger one."""
        return bool(self._request.previous) and self._guard.shown[0] is Action.RESCUE

    def _unguarded(self) -> Delivery:
        """After a fault in the relay itself, a whole answer is still delivered."""
        if (reader := self._sender.round.reader) and reader.ended and not self._error:
            return self._as_it_came(reader)
        error = ErrorResponse(502, "guard_error", "Loopstop had an internal error. Its log has the cause.")
        return endings.failed(self._guarded, error)

    def _headers(self) -> list[tuple[bytes, bytes]]:
        (action, reason), session = self._guard.shown, self._guard.position.session
        headers = [
            (b"x-loopstop-action", action.encode()),
            (b"x-loopstop-session", frameworks.header_for(session.name).encode()),
        ]
        return [*headers, (b"x-loopstop-reason", reason.encode())] if action is not Action.PASS and reason else headers
