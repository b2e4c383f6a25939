"""One request of a conversation, from its place in a run to its saved `Outcome`."""

import asyncio
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import islice
from typing import Protocol

import structlog
from msgspec.structs import replace

from loopstop.dialects.base import TooDeepError
from loopstop.engine.bill import Bill
from loopstop.engine.cache import CachedLineage
from loopstop.engine.engine import Engine
from loopstop.engine.errors import DeniedError, InterruptError
from loopstop.engine.offload import LARGE, offload, size_of
from loopstop.engine.subscription import Subscription
from loopstop.guard import commands
from loopstop.guard.commands import Answered, Ask, Ending, Failed, GetOpinion, Interrupted, Judge
from loopstop.guard.guard import Guard
from loopstop.guard.history.fingerprints import digest
from loopstop.guard.history.steps import Judgment, Step
from loopstop.guard.lineage.linking import Linked, Linker
from loopstop.guard.lineage.matching import Matcher
from loopstop.guard.lineage.position import IncomingRequest
from loopstop.guard.lineage.stored import GIVEN_BACK, Continuation, Match, StoredSession
from loopstop.guard.outcome import Changes, Delivery, Outcome, outcome_of, stops_heard_of
from loopstop.guard.progress.assessments import Opinion
from loopstop.guard.records import Alert, AlertKind, Failure
from loopstop.guard.spending.budgets import Allowance
from loopstop.guard.spending.spend import NOTHING, Spend
from loopstop.guard.tools.breaker import Breaker, count_results
from loopstop.store import links, trees, turns
from loopstop.store.base import Transaction
from loopstop.store.tools import breakers

log = structlog.get_logger()


class Responder(Protocol):
    """Gets a turn's answers, and charges them to its bill."""

    changes: Changes
    cancel_scope: AbstractContextManager[None]  # for the turn's own waits
    faults: list[Exception]

    def start(self, linked: Linked, cached: CachedLineage) -> None:
        """`changes` has been set to what the earlier turns left."""

    async def ask(self, ask: Ask) -> Answered | Failed | Interrupted: ...

    async def consult(self, aside: GetOpinion | Judge) -> Opinion | Judgment: ...

    async def deliver(self, ending: Ending | Exception) -> Delivery:
        """An exception is what kept the turn from its ending."""


class Turn:
    """Call `begin`, and then `run`."""

    def __init__(
        self, engine: Engine, bill: Bill, responder: Responder, *, size: int = 0, with_excerpts: bool = False
    ) -> None:
        """`size` is that of a live request, for `offload`. A turn without one never uses a thread."""
        self._size = size
        self._engine, self._bill, self._responder, self._with_excerpts = engine, bill, responder, with_excerpts
        self._has_saved = False  # its notices, before they went upstream
        self._wait: int | None = None  # once the client is kept waiting: a digest that is the same for a retry
        self._added_seconds = 0.0
        self._subscription: Subscription | None = None

    async def begin(
        self, request: IncomingRequest, matcher: Matcher, after: tuple[Match | None, StoredSession | None] | None = None
    ) -> None:
        """Link the request, and reserve for it. `after` gives the turn before it and its session, if known."""
        engine, bill, responder = self._engine, self._bill, self._responder

        async def load(tx: Transaction | None) -> tuple[Guard, Allowance, dict[int, Breaker]]:
            linker = Linker(bill.payer.policy, request, matcher, bill.id, engine.lineages.answer_of)
            linked = linker.after(*after) if after else await linker.link(links.Stored(tx) if tx else engine.lineages)
            guard, position = Guard(bill.payer.policy, linked), linked.position
            payer = replace(bill.payer, session=position.session, run=position.run, gap=position.gap)
            if request.account is not None:
                self._subscription = await Subscription.load(tx, payer.key, linked)
            alone = linked.is_claim or position.run.id == bill.id
            allowance = await bill.weigh(tx, payer, guard.estimate, alone=alone)
            may_have_breakers = position.session.has_breakers or not position.session.last_at
            return guard, allowance, await breakers.load(tx, payer) if tx and may_have_breakers else {}

        if self._size >= LARGE:
            await self._read_ahead(matcher)
        loaded = await bill.transact(load)
        self._from_memory = loaded is None
        guard, allowance, known_breakers = loaded or await load(None)
        linked, previous, before = guard.linked, guard.linked.previous, guard.before
        self._guard, self._linked, self.shown = guard, linked, guard.shown
        self._cached = cached = engine.lineages.take(linked.lineage)
        positions = linked.matcher.notice_positions(previous) if previous and before.notice_positions else ()
        if previous:
            await cached.catch_up(previous.link, positions, engine.ledger)
        responder.changes = Changes(positions, linked.request.traits.had_finish, before.scrub, before.switch)
        responder.faults = guard.faults
        responder.start(linked, cached)
        known_breakers = cached.breakers if self._from_memory else known_breakers
        plan = self._subscription.plan if self._subscription else None
        self._commands = await offload(self._size, guard.run, cached.recalled, allowance, known_breakers, plan)
        if self._size:
            self._size += sum([size_of(item.answer) for item in guard.position.items if isinstance(item, Step)])
        position = guard.position  # the evidence may have moved the request to another run
        bill.payer = replace(bill.payer, session=position.session, run=position.run, gap=position.gap)
        bill.prompt = guard.estimate.prompt

    async def run(self) -> Outcome:
        """The client gets the end of its answer only after this."""
        bill, responder = self._bill, self._responder
        reply: object = None
        try:
            try:
                while not isinstance(command := await offload(self._size, self._commands.send, reply), Ending):
                    if isinstance(command, Ask):
                        if command.notices:
                            await self._save_notices()
                        self._added_seconds = self._added_seconds or self._engine.clock.time() - bill.at
                        reply = await responder.ask(command)
                        if self._size and isinstance(reply, Answered):
                            self._size += sum(map(size_of, reply.answers))
                    else:
                        reply = await self._carry_out(command)
                delivery = await responder.deliver(command)
            except Exception as error:
                if not isinstance(error, DeniedError | TooDeepError | InterruptError):
                    responder.faults.append(error)
                delivery = await responder.deliver(error)
            if responder.faults:
                log.error(
                    "part of the guard failed on a request, which goes on without it", exc_info=responder.faults[0]
                )
            calls = len(delivery.answer.calls) if delivery.answer and not delivery.own else 0
            outcome = await offload(self._size, self._outcome, delivery, bill.spend(calls))
            self._cached.add(outcome, self._linked)
            if self._cached.link and self._cached.link.lineage == self._linked.lineage:
                self._engine.lineages.put(self._linked.lineage, self._cached)
            if outcome.brief:
                self._engine.briefs.add(outcome.record.run, outcome.brief)
            exhausted = outcome.record.scope if outcome.has_ended else None
            await bill.settle(outcome.record, exhausted, partial(self._write, outcome), owed=delivery.owed)
            if self._size >= LARGE:
                await self._save_other_plans(outcome)
        finally:
            bill.close()
        return outcome

    def so_far(self) -> Outcome:
        """What has been decided, before there is an answer."""
        return self._outcome(Delivery(status=0), NOTHING)

    async def _read_ahead(self, matcher: Matcher) -> None:
        """Decode what linking will need, since every other request waits while its transaction is open."""
        await offload(self._size, matcher.read_answers)
        match = await self._engine.ledger.attempt(lambda tx: matcher.find(links.Stored(tx)))
        await offload(self._size, matcher.messages, (match and match.index) or 0)

    async def _carry_out(self, command: commands.Command) -> object:
        bill = self._bill
        match command:
            case commands.Reserve(estimate):
                with self._responder.cancel_scope:
                    bill.prompt = estimate.prompt
                    return await bill.reserve(estimate)
            case commands.Embed(texts):
                return await self._engine.embedder.embed(texts)
            case GetOpinion() | Judge():
                with self._responder.cancel_scope:
                    return await self._responder.consult(command)
            case commands.BeginWait():
                return await self._begin_wait()
            case commands.CountOutages(calls, run):
                work = partial(breakers.count, payer=bill.payer, run=run, calls=calls, now=bill.at)
                if not (counted := await bill.transact(work)):
                    self._cached.breakers = count_results(self._cached.breakers, calls, run, bill.payer.policy, bill.at)
                    return self._cached.breakers if self._from_memory else None
                for verdict in filter(None, (breaker.verdict(bill.at) for breaker in counted[1])):
                    record = bill.record(reason=verdict.reason, finding=str(verdict.finding))
                    alert, ledger = Alert.about(record, AlertKind.BREAKER), self._engine.ledger
                    ledger.on_alert(await ledger.attempt(partial(turns.named, alert=alert)) or alert)
                return counted[0]
            case commands.TakeProbes(circuits, run):
                now = self._engine.clock.time()
                probing = partial(breakers.take_probes, payer=bill.payer, run=run, circuits=circuits, now=now)
                return await bill.transact(probing) or []
            case commands.FindTree(root, sessions):
                run = self._guard.position.run.id
                return await self._engine.ledger.attempt(partial(trees.find, root=root, sessions=sessions, run=run))
            case commands.ClaimCheckpoint(tree, passed):
                members = await self._engine.ledger.attempt(partial(trees.claim_checkpoint, tree=tree, passed=passed))
                return members and [replace(each, brief=self._engine.briefs.of(each.run)) for each in members]
            case commands.Pause():
                await asyncio.sleep(0)
        return None

    async def _begin_wait(self) -> bool:
        """It is noted in the store first, since a retry may reach another replica before we see the client leave."""
        matcher, previous = self._linked.matcher, self._linked.previous
        follows = previous.link.turn if previous else matcher.prefix
        self._wait = digest("wait", matcher.key, matcher.session, str(follows), str(matcher.identity))
        is_first = await self._engine.ledger.attempt(partial(turns.claim_handle, handle=self._wait, turn=self._bill.id))
        if is_first is None:
            is_first = not previous or previous.continuation is not Continuation.RETRY
        if not is_first:
            log.warning("a client gave up waiting, so its retry gets no opinion, judge, backoff, refusal or rescue")
        return not is_first

    async def _save_notices(self) -> None:
        """They are stored before they are sent."""
        replacing, self._has_saved = self._has_saved, True
        outcome = await offload(self._size, self.so_far)
        await self._engine.ledger.post(partial(turns.save, outcome=outcome, replacing=replacing))

    async def _save_other_plans(self, outcome: Outcome) -> None:
        plans = islice(turns.plans_of(outcome), turns.PLANS_AT_ONCE, None)
        while some := list(islice(plans, turns.PLANS_AT_ONCE)):
            await self._engine.ledger.post(partial(turns.save_plans, plans=some))

    def _outcome(self, delivery: Delivery, spend: Spend) -> Outcome:
        engine, bill = self._engine, self._bill
        charged = bill.record(
            spend,
            degraded=engine.embedder.status != "ready",
            added_seconds=self._added_seconds,
            heard_of=stops_heard_of(self._guard) if engine.command_budget else (),  # only `loopstop run` needs it
        )
        return outcome_of(
            self._guard,
            delivery,
            self._responder.changes,
            charged,
            usage=bill.last,
            now=engine.clock.time(),
            rescue_spend=bill.rescue,
            with_excerpts=self._with_excerpts,
        )

    async def _write(self, outcome: Outcome, tx: Transaction) -> Sequence[Alert]:
        alerts = await turns.save(tx, outcome, replacing=self._has_saved)
        if self._subscription:
            alerts = [*alerts, *await self._subscription.save(tx, outcome)]
        is_answered = outcome.delivery.answer is not None
        if outcome.parent and self._linked.is_claim and (self._from_memory or not is_answered):
            await links.set_continued(tx, outcome.parent, self._linked.matcher.identity if is_answered else GIVEN_BACK)
        if self._wait is not None and outcome.delivery.failure is not Failure.CLIENT_LEFT:
            await turns.take_handle(tx, self._wait)
        return alerts
