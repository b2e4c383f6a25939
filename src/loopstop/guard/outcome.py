"""The guard's result: all that is recorded, stored and remembered of a turn."""

import json
from collections.abc import Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from loopstop.guard.commands import Fallback
from loopstop.guard.guard import Guard, Recalled
from loopstop.guard.history.excerpts import Excerpt, clip, excerpt_of, shortened
from loopstop.guard.history.fingerprints import digest, without_text
from loopstop.guard.history.sentences import ends_of
from loopstop.guard.history.steps import Answer, Judgment, Step, Task
from loopstop.guard.lineage.estimates import chat_so_far
from loopstop.guard.lineage.matching import digest_of_answer
from loopstop.guard.lineage.stored import (
    UNCLAIMED,
    UNKNOWN_INDEX,
    Bridge,
    Link,
    NoticePosition,
    StoredRun,
    Switch,
    TurnState,
)
from loopstop.guard.previewing import preview_of
from loopstop.guard.progress.assessments import CallOutcome, ConfirmedBy, StepAssessment
from loopstop.guard.records import ENDINGS, Action, Failure, Record, RescueRecord
from loopstop.guard.signals.useless import judgment_of
from loopstop.guard.spending.checkpoints import Tree
from loopstop.guard.spending.spend import NOTHING, Spend, Usage
from loopstop.guard.spending.windows import PlanState, Window
from loopstop.guard.subagents import BRIEF_KEPT, Brief
from loopstop.guard.verdicts import State
from loopstop.guard.wording.notices import Notice
from loopstop.guard.wording.partial import runs_named_in

_NO_PLAN = PlanState()
_TOOL_FAILURES = {CallOutcome.FAILURE: Failure.TOOL_FAILURE, CallOutcome.OUTAGE: Failure.TOOL_OUTAGE}


class Changes(Struct, frozen=True):
    """How we have changed a conversation. Each later request must repeat that, or signed thinking would not hold."""

    notice_positions: tuple[NoticePosition, ...] = ()
    has_finish: bool | None = None  # this and the next two: see `TurnState`
    scrub: bool = False
    switch: Switch = Switch()


class Delivery(Struct, frozen=True, kw_only=True):
    """What the client gets."""

    body: bytes = b""  # what is left to send
    status: int = 200
    answer: Answer | None = None  # one that it can continue
    handles: Sequence[str] = ()
    own: bool = False  # we wrote the answer or the error, or cut the answer
    is_stream: bool = False  # for an answer of ours
    detour: bytes = b""  # see `dialects.base.Detour`
    lasting_detour: bytes = b""
    owed: bool = False  # a background response that is still under way
    finished: bool = False
    failure: Failure = Failure.NONE
    windows: tuple[Window, ...] = ()  # of a subscription, as the provider's latest response reported them


class Outcome(Struct, frozen=True, kw_only=True):
    delivery: Delivery
    record: Record
    link: Link
    parent: int | None
    run: StoredRun  # as the request found it
    assessments: Sequence[StepAssessment]
    notices: Sequence[Notice]
    excerpts: str | None
    judgments: str
    handles: Sequence[int]
    found_task: tuple[int, int | None] | None  # see `Bridges.found_task`
    awaited: tuple[str, float] | None  # a tool with a timeout, and when its result is due
    allowed_windows: Sequence[Window]  # see `PlanReserve.allowed_for_subagents`
    recalled: Recalled
    tree: Tree
    is_new_subagent: bool
    brief: Brief | None  # what is new of it, for a run that is in a tree or may come to be
    can_be_bridged: bool  # a request that lacks the answer may continue it
    has_ended: bool  # the guard ended the run, or turned the request away
    is_stop: bool  # that was a run with work behind it, or a request that had gone upstream
    counts_stop: bool  # among the session's stops in a row...
    clears_stops: bool  # ...which end when a run gets somewhere, and finishes by itself


def outcome_of(
    guard: Guard,
    delivery: Delivery,
    changes: Changes,
    charged: Record,
    *,
    usage: Usage,
    now: float,
    rescue_spend: Spend = NOTHING,
    with_excerpts: bool = False,
) -> Outcome:
    """`charged` has the fields that say who paid how much. `usage` is that of the last answer."""
    linked, position, steering, evidence = guard.linked, guard.position, guard.steering, guard.steering.evidence
    matcher, previous, answer = linked.matcher, linked.previous, delivery.answer or Answer()
    record = _record(guard, delivery, charged, rescue_spend)
    has_ended = record.action in ENDINGS and record.state is State.STOPPED
    is_stop = has_ended and (position.has_work or bool(record.spend.rounds))
    counts_stop = is_stop and record.enforced and not position.side
    ends_on_failure = delivery.finished and position.steps > 0 and bool(evidence.latest) and evidence.latest[-1].failed
    failed = ends_on_failure or (record.enforced and record.action in ENDINGS)
    is_forgiven = delivery.finished and evidence.has_moved and not failed

    planned = without_text(answer.calls)
    answer_digest = digest_of_answer(matcher.key, replace(answer, calls=planned))
    state = _state(guard, delivery, changes, record, usage, answer_digest, failed=failed, is_forgiven=is_forgiven)
    state = replace(state, planned=planned if delivery.handles else (), first_call=planned[:1])
    keys: list[int] = []
    if delivery.answer or counts_stop:
        state, keys = linked.bridges.left_by_turn(state, answer, position, previous, finished=delivery.finished)
    handles = [digest(matcher.key, handle) for handle in delivery.handles] if delivery.handles else []
    if linked.rotation and delivery.answer:
        handles += linked.rotation.left_by(matcher, answer, delivery.handles, accepted=bool(record.spend.rounds))

    session, tree = position.session, guard.checking.tree
    stops = (0 if is_forgiven else session.stops) + counts_stop
    link = Link(
        turn=record.turn,
        lineage=linked.lineage,
        prefix=matcher.prefix,
        answer_digest=answer_digest,
        opening=previous.link.opening if previous else matcher.opening,
        preceding=matcher.preceding(matcher.length),
        position=matcher.length,
        continued=UNCLAIMED,
        step=record.step,
        state=state,
        run=StoredRun(
            record.run,
            now,
            record.state,
            record.reason,
            record.finding,
            record.run_spend,
            tree=tree.root,
            passed=position.run.passed if tree.root else tree.passed,
        ),
        session=replace(session, last_at=now, stops=stops, spend=session.spend + record.spend),
    )
    return Outcome(
        delivery=delivery,
        record=record,
        link=link,
        parent=previous.link.turn if previous else None,
        run=position.run,
        assessments=(*guard.assessments, *steering.weighing.added),
        notices=steering.told.notices.copy(),
        excerpts=_excerpts(guard) if with_excerpts else None,
        judgments=evidence.judgments + (record.judgment if delivery.answer and record.step else ""),
        handles=handles + keys,
        found_task=linked.bridges.found_task,
        awaited=_awaited(guard, delivery, now) if guard.policy.tools else None,
        allowed_windows=guard.plan_reserve.allowed_for_subagents(delivery.windows) if guard.plan_reserve else (),
        recalled=Recalled(None if guard.faults else evidence, evidence.task, guard.recent),
        tree=tree,
        is_new_subagent=guard.checking.is_new_subagent and delivery.answer is not None,
        brief=_brief(position.items) if tree.root or (matcher.name and position.starts_task) else None,
        can_be_bridged=bool(keys or delivery.handles),
        has_ended=has_ended,
        is_stop=is_stop,
        counts_stop=counts_stop,
        clears_stops=is_forgiven and bool(session.stops),
    )


def stops_heard_of(guard: Guard) -> tuple[int, ...]:
    """See `Record.heard_of`."""
    previous, position = guard.linked.previous, guard.position
    if not previous or position.after_stop:
        return ()
    since = guard.linked.matcher.messages(0 if previous.index is None else previous.index + 1)
    texts = (text for message in since for text in (message.text, *(result.text for result in message.results)))
    return tuple(run for text in texts for run in runs_named_in(text) if run != position.run.id)


def _record(guard: Guard, delivery: Delivery, charged: Record, rescued: Spend) -> Record:
    position, steering, rescue = guard.position, guard.steering, guard.steering.rescue
    failure, judgment, rescue_record = delivery.failure, Judgment.NONE, None
    for call in guard.assessments[-1].calls if guard.assessments else ():
        failure = failure or _TOOL_FAILURES.get(call.outcome, Failure.NONE)
    if delivery.answer and position.steps and not (delivery.own or guard.faults):
        judgment = judgment_of(delivery.answer)
    if rescue and rescue.model:
        spent = rescued.rounds, rescued.tokens, rescued.money
        rescue_record = RescueRecord(rescue.model.name, rescue.has_begun, rescue.end, *spent)
    return replace(
        charged,
        side=position.side,
        is_subagent=bool(guard.linked.request.agent),
        step=position.steps,
        state=steering.run_state.state,
        action=steering.action,
        reason=steering.run_state.reason,
        finding=steering.run_state.finding,
        scope=steering.scope,
        notices=steering.told.texts if steering.told.notices else (),
        folded_steps=steering.told.fold.steps if steering.told.fold else 0,
        refusals=steering.refusals,
        opinion=steering.weighing.opinion,
        declarations=tuple(each.declaration for each in steering.weighing.added if each.declaration)
        if steering.weighing.added
        else (),
        confirmed_by=steering.confirmed_by if steering.run_state.state else ConfirmedBy.NONE,
        checkpoint=guard.checking.checkpoint,
        rescue=rescue_record,
        was_rescued=bool((rescue.state if rescue else guard.rescues).steps),
        loop_count=steering.evidence.loop_count,
        failure=Failure.GUARD_ERROR if guard.faults else failure,
        judgment=judgment,
        finished=delivery.finished,
        run_spend=position.run.spend + charged.spend,
        status=delivery.status,
    )


def _state(
    guard: Guard,
    delivery: Delivery,
    changes: Changes,
    record: Record,
    usage: Usage,
    answer_digest: int,
    *,
    failed: bool,
    is_forgiven: bool,
) -> TurnState:
    position, steering, before, request = guard.position, guard.steering, guard.before, guard.linked.request
    answer, previous, positions = delivery.answer or Answer(), guard.linked.previous, changes.notice_positions
    at = UNKNOWN_INDEX if request.chained else guard.linked.matcher.length
    if record.notices and record.enforced:
        joined = Fallback.NOTICE_PLACE in steering.given_up
        fold = steering.told.fold
        folded = guard.linked.matcher.folded(at, fold) if fold and fold.messages else None
        positions = (*positions, NoticePosition(record.turn, at, answer_digest, joined, folded=folded))
    by_rescue = record.enforced and record.action is Action.RESCUE and not (delivery.own and delivery.answer)
    if by_rescue:
        positions = (*positions, NoticePosition(record.turn, at, answer_digest, by_rescue=True))
    return TurnState(
        run_state=steering.run_state,
        enforced=record.enforced,
        fresh=position.fresh,
        uses_tools=position.uses_tools,
        had_tools=request.traits.has_tools,
        scrub=changes.scrub or delivery.own,
        size=request.size,
        prompt=usage.input or guard.estimate.prompt,
        output=usage.output,
        notice_positions=positions,
        detour=delivery.lasting_detour,
        spent=record.run_spend,
        stops=0 if is_forgiven else position.stops,
        request=request.identity,
        failed=failed,
        cached=usage.cache_read + usage.cache_write if usage.input else before.cached,
        gap=position.gap,
        seconds=max(record.spend.seconds - position.gap, 0.0),
        chat=chat_so_far(before, position),
        agent=request.agent,
        is_branch=position.is_branch,
        has_finish=changes.has_finish,
        holds_tools=request.traits.holds_tools and request.traits.has_tools,
        rescue=steering.rescue.state if steering.rescue else guard.rescues,
        by_rescue=by_rescue,
        switch=changes.switch,
        user=guard.linked.matcher.user_digest,
        text_ends=ends_of(answer.text),
        plan=guard.plan_reserve.state_after(delivery.windows) if guard.plan_reserve else _NO_PLAN,
        checkpoint=record.checkpoint,
        preview=None if record.enforced else preview_of(guard, usage, record.spend),
        was_summarised=before.was_summarised or bool(previous and previous.bridge is Bridge.SUMMARY),
    )


def _awaited(guard: Guard, delivery: Delivery, now: float) -> tuple[str, float] | None:
    """The call that may take longest, if each of them has a timeout."""
    if not delivery.answer or delivery.own or delivery.finished:
        return None
    timeouts = [(guard.policy.for_call(call).timeout or 0.0, call.tool) for call in delivery.answer.calls]
    if not timeouts or not min(timeouts)[0]:
        return None
    timeout, tool = max(timeouts)
    return tool, now + timeout


def _brief(items: Sequence[Task | Step]) -> Brief:
    task = items[0].text[-BRIEF_KEPT:] if items and isinstance(items[0], Task) else ""
    return Brief(task, shortened(items[-1]) if items and isinstance(items[-1], Step) else None)


def _excerpts(guard: Guard) -> str:
    excerpts = {
        assessment.number: Excerpt(clip(item.text)) if isinstance(item, Task) else excerpt_of(item)
        for item, assessment in zip(guard.position.items, guard.assessments, strict=False)
    }
    return json.dumps(msgspec.to_builtins(excerpts))
