"""Saves a finished request: writes its turn, has it charged, and caches the run's evidence."""

import json
import time
from collections.abc import Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from loopstop.dialects.base import Detour
from loopstop.guard.commands import Placement
from loopstop.guard.history.excerpts import Excerpt, clip, excerpt_of
from loopstop.guard.history.fingerprints import without_text
from loopstop.guard.history.steps import Answer, Judgment, Task
from loopstop.guard.lineage.bridges import Key
from loopstop.guard.lineage.stored import UNKNOWN_INDEX, NoticePosition, StoredRun
from loopstop.guard.progress.assessments import Outcome, StepAssessment
from loopstop.guard.records import ENDINGS, Action, Alert, AlertKind, Failure, Record, RescueRecord
from loopstop.guard.spending.spend import NOTHING, Spend
from loopstop.guard.verdicts import State
from loopstop.guard.wording.partial import runs_named_in
from loopstop.proxy.sessions.loading import GuardedRequest
from loopstop.proxy.sessions.matching import digest_of_answer, handle_of
from loopstop.store import links, turns
from loopstop.store.base import Transaction
from loopstop.store.links import GIVEN_BACK, UNCLAIMED, Link
from loopstop.store.turns import TurnRow

_TOOL_FAILURES = {Outcome.FAILURE: Failure.TOOL_FAILURE, Outcome.OUTAGE: Failure.TOOL_OUTAGE}


class Delivery(Struct, frozen=True, kw_only=True):
    """What the client gets."""

    body: bytes = b""  # what is left to send
    status: int = 200
    answer: Answer | None = None  # one that it can continue
    handles: Sequence[str] = ()
    own: bool = False  # we wrote it, or cut it
    detour: Detour | None = None
    owed: bool = False  # a background response that is still under way
    finished: bool = False
    judgment: Judgment = Judgment.NONE
    failure: Failure = Failure.NONE


class TurnWriter:
    def __init__(self, guarded: GuardedRequest) -> None:
        self.added_seconds = 0.0
        self._guarded = guarded
        self._has_written = False  # once notices are on their way upstream

    async def save_notices(self) -> None:
        """Store the turn's notices before they are sent."""
        replacing, self._has_written = self._has_written, True
        row = self._row(Delivery(status=0), NOTHING)

        async def posting(tx: Transaction) -> Sequence[Alert]:
            await turns.save(tx, row, replacing=replacing)
            return ()

        await self._guarded.context.services.ledger.post(posting)

    async def save(self, delivery: Delivery) -> None:
        """The client gets the end of its answer only after this."""
        guarded, position, replacing = self._guarded, self._guarded.guard.position, self._has_written
        calls = len(delivery.answer.calls) if delivery.answer and not delivery.own else 0
        row = self._row(delivery, guarded.bill.spend(calls))
        record, session = row.record, position.session
        ended = record.action in ENDINGS and record.state is State.STOPPED
        begun = position.has_work or bool(record.spend.rounds)  # otherwise it was only turned away
        stopped = ended and begun and record.enforced and not position.side
        forgiven = bool(session.stops) and guarded.guard.is_forgiven(finished=delivery.finished)
        keys: list[Key] = []
        if row.answered or stopped:
            answer, state = delivery.answer or Answer(), row.link.turn_state
            state, keys = guarded.bridges.left_by_turn(
                state, answer, position, guarded.previous, finished=delivery.finished
            )
            row = replace(row, link=replace(row.link, turn_state=state))
        continued = guarded.matcher.identity if row.answered else GIVEN_BACK
        unrecorded_claim = guarded.claimed and (guarded.from_memory or not row.answered)

        async def write(tx: Transaction) -> Sequence[Alert]:
            await turns.save(tx, row, replacing=replacing)
            if keys:
                await guarded.bridge_finder.leave(tx, keys, record.turn)
            if row.answered or ended:
                await turns.trace(tx, record.run, row.assessments)
            if unrecorded_claim and row.parent:
                await links.set_continued(tx, row.parent, continued)
            moved = not position.side and await turns.move(tx, row.run, record)
            if stopped or forgiven:
                await turns.count_stops(tx, session, record.key, stopped=stopped, forgiven=forgiven)
            return [Alert.about(record, AlertKind.STOP)] if moved and ended and begun else []

        stops, spend = (0 if forgiven else session.stops) + stopped, session.spend + record.spend
        link = replace(row.link, session=replace(session, last_at=time.time(), stops=stops, spend=spend))
        self._cache(link, row, delivery, is_sought=bool(keys or delivery.handles))
        await guarded.bill.settle(record, guarded.guard.turn.scope if ended else None, write, owed=delivery.owed)

    def _cache(self, link: Link, row: TurnRow, delivery: Delivery, *, is_sought: bool) -> None:
        """`is_sought` says that a request which lacks the answer may continue it."""
        guarded, guard, cached = self._guarded, self._guarded.guard, self._guarded.cached
        if cached.link and cached.link.run.id == link.run.id:
            cached.link = replace(cached.link, run=link.run, session=link.session)
        if row.answered:
            cached.before = cached.link and replace(cached.link, continued=guarded.matcher.identity)
            cached.link, cached.handles, cached.folded = link, row.handles, 0 if guard.faults else link.turn
            cached.evidence, cached.recent = guard.turn.evidence, guard.recent
            cached.answer = delivery.answer if delivery.answer and is_sought else Answer()
            cached.detour = delivery.detour.whole if delivery.detour else b""
            if row.record.notices:
                cached.notices[link.turn] = row.record.notices
        if cached.link and cached.link.lineage == link.lineage:
            guarded.context.services.lineages.put(cached)

    def _row(self, delivery: Delivery, spend: Spend) -> TurnRow:
        guarded, guard, record = self._guarded, self._guarded.guard, self._record(delivery, spend)
        return TurnRow(
            record=record,
            link=self._link(delivery, record),
            answered=delivery.answer is not None,
            parent=guarded.match.link.turn if guarded.match else None,
            run=guard.position.run,
            assessments=(*guard.assessments, *guard.turn.added),
            notices=tuple(guard.turn.notices),
            excerpts=self._excerpts() if guarded.context.config.excerpts else None,
            judgments=guard.turn.evidence.judgments + (delivery.judgment if delivery.answer and record.step else ""),
            handles=self._handles(delivery),
            owed=delivery.owed,
            awaited=self._awaited(delivery),
        )

    def _handles(self, delivery: Delivery) -> list[int]:
        guarded, matcher = self._guarded, self._guarded.matcher
        handles = [handle_of(matcher.key, handle) for handle in delivery.handles] if delivery.handles else []
        if guarded.rotation and delivery.answer:
            accepted = bool(guarded.bill.metered.rounds)
            handles += guarded.rotation.left_by(matcher, delivery.answer, delivery.handles, accepted=accepted)
        return handles

    def _rescue(self) -> RescueRecord | None:
        rescue, spend = self._guarded.guard.turn.rescue, self._guarded.bill.rescue
        if not rescue.model or self._guarded.guard.position.side:
            return None
        return RescueRecord(rescue.model.name, rescue.has_begun, rescue.end, spend.rounds, spend.tokens, spend.money)

    def _heard_of(self) -> tuple[int, ...]:
        """Only `loopstop run` needs to know, so no other proxy searches its requests for this."""
        guarded, match = self._guarded, self._guarded.match
        if not guarded.context.services.command_budget or not match or guarded.guard.position.after_stop:
            return ()
        since = guarded.matcher.messages(0 if match.index is None else match.index + 1)
        texts = (text for message in since for text in (message.text, *(result.text for result in message.results)))
        return tuple(run for text in texts for run in runs_named_in(text) if run != guarded.guard.position.run.id)

    def _record(self, delivery: Delivery, spend: Spend) -> Record:
        guarded, guard, turn = self._guarded, self._guarded.guard, self._guarded.guard.turn
        return guarded.bill.record(
            spend,
            dialect=guarded.request.dialect.name,
            side=guard.position.side,
            is_subagent=bool(guarded.agent),
            heard_of=self._heard_of(),
            step=guard.position.steps,
            state=turn.run_state.state,
            action=turn.action,
            reason=turn.run_state.reason,
            finding=turn.run_state.finding,
            scope=turn.scope,
            notices=turn.notice_texts,
            refusals=turn.refusals,
            opinion=turn.opinion,
            rescue=self._rescue(),
            was_rescued=bool(turn.rescue.state.steps),
            loop_count=turn.evidence.loop_count,
            failure=Failure.GUARD_ERROR if guard.faults else delivery.failure or _tool_failure(guard.assessments),
            judgment=delivery.judgment if guard.position.steps else Judgment.NONE,
            finished=delivery.finished,
            run_spend=guard.position.run.spend + spend,
            status=delivery.status,
            degraded=guarded.context.services.embedder.status != "ready",
            added_seconds=self.added_seconds,
        )

    def _link(self, delivery: Delivery, record: Record) -> Link:
        guarded, matcher, index = self._guarded, self._guarded.matcher, self._guarded.matcher.length
        answer = delivery.answer or Answer()
        answer_digest, positions = digest_of_answer(matcher.key, answer), guarded.notice_positions
        at = UNKNOWN_INDEX if guarded.request.previous else index
        if record.notices and self._has_written:
            joined = guarded.guard.turn.fallbacks.placement is Placement.JOINED
            positions = (*positions, NoticePosition(record.turn, at, answer_digest, joined))
        by_rescue = guarded.guard.shown[0] is Action.RESCUE and not delivery.own
        if by_rescue:
            positions = (*positions, NoticePosition(record.turn, at, answer_digest, by_rescue=True))
        turn_state = replace(
            guarded.guard.turn_state(guarded.bill.last, record.run_spend, finished=delivery.finished),
            scrub=guarded.amendments.scrub or delivery.own,
            notice_positions=positions,
            by_rescue=by_rescue,
            switch=guarded.switching.switch,
            has_finish=guarded.has_finish,
            holds_tools=guarded.request.holds_tools and guarded.request.has_tools,
            planned=without_text(answer.calls) if delivery.handles else (),
            detour=delivery.detour.lasting if delivery.detour else b"",
        )
        return Link(
            turn=record.turn,
            lineage=guarded.lineage_id,
            prefix=matcher.prefix,
            answer_digest=answer_digest,
            opening=guarded.match.link.opening if guarded.match else matcher.opening,
            preceding=matcher.preceding(index),
            position=index,
            continued=UNCLAIMED,
            step=record.step,
            turn_state=turn_state,
            run=StoredRun(record.run, time.time(), record.state, record.reason, record.finding, record.run_spend),
            session=guarded.guard.position.session,
        )

    def _awaited(self, delivery: Delivery) -> tuple[str, float] | None:
        """The call that may take longest, if each of them has a timeout."""
        policy = self._guarded.context.caller.policy
        if not policy.tools or not delivery.answer or delivery.own or delivery.finished:
            return None
        timeouts = [(policy.for_call(call).timeout or 0.0, call.tool) for call in delivery.answer.calls]
        if not timeouts or not min(timeouts)[0]:
            return None
        timeout, tool = max(timeouts)
        return tool, time.time() + timeout

    def _excerpts(self) -> str:
        guard = self._guarded.guard
        excerpts = {
            assessment.number: Excerpt(clip(item.text)) if isinstance(item, Task) else excerpt_of(item)
            for item, assessment in zip(guard.position.items, guard.assessments, strict=False)
        }
        return json.dumps(msgspec.to_builtins(excerpts))


def _tool_failure(assessments: Sequence[StepAssessment]) -> Failure:
    """The first in the latest step."""
    for call in assessments[-1].calls if assessments else ():
        if call.outcome in _TOOL_FAILURES:
            return _TOOL_FAILURES[call.outcome]
    return Failure.NONE
