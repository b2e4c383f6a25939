"""Writing down a turn: its record, its link, its run, its plans, and the handles by which it is found."""

from collections.abc import Iterator, Sequence
from itertools import islice

import msgspec
from msgspec.structs import astuple, replace

from loopstop.guard.lineage.stored import Link, StoredRun
from loopstop.guard.outcome import Outcome
from loopstop.guard.progress.assessments import encode_assessments
from loopstop.guard.records import ENDINGS, Alert, AlertKind, Record
from loopstop.guard.verdicts import State
from loopstop.store import skipped, trees
from loopstop.store.accounts import COLUMNS, MEASURES, TOTALS, adding, failed_status, folded, totals
from loopstop.store.base import Row, Transaction
from loopstop.store.links import decode_turn_state, encode_turn_state
from loopstop.store.payers import OF_USER

ACTIVE_FOR = 600.0  # seconds without a request after which an unfinished run is idle
PLANS_AT_ONCE = 4096  # in one transaction, for which all other requests wait
# A condition on `runs`. The result may have come with a request that is still under way, or that began another run.
AWAITS_RESULT = """due_at IS NOT NULL AND finished = 0 AND (stopped_at IS NULL OR enforced = 0)
    AND 0 = COALESCE((SELECT continued FROM turns WHERE run = runs.id AND turns.tool_calls > 0
        ORDER BY turns.id + 0 DESC LIMIT 1), 0)"""

_TURN = f"""INSERT INTO turns (id, run, at, thread, parent, prefix, mark, opening, preceding, position, trail, readings,
    excerpts, step, state, action, reason, finding, notices, refusals, failure, status, estimated, {COLUMNS})
    VALUES ({", ".join("?" * 28)})"""
_INSERT_RUN = f"""INSERT INTO runs (id, session, key, key_name, dialect, model, enforced, forked_from, started_at,
    last_at, finished, steps, judgments, awaited_tool, due_at, failed_status, agent, folder, side,
    end_user, folded_user, {TOTALS})
    VALUES ({", ".join("?" * (21 + len(MEASURES)))})
    ON CONFLICT (id) DO UPDATE SET last_at = excluded.last_at, side = runs.side * excluded.side, {adding("runs")}"""
# A side request may be about an earlier step, and says nothing of whether the run has finished.
_RUN_FOR_SIDE = f"{_INSERT_RUN}, steps = CASE WHEN excluded.steps > runs.steps THEN excluded.steps ELSE runs.steps END"
_RUN = f"""{_INSERT_RUN}, finished = excluded.finished, steps = excluded.steps,
    judgments = excluded.judgments, awaited_tool = excluded.awaited_tool, due_at = excluded.due_at,
    failed_status = excluded.failed_status, stall_reported = 0,
    enforced = CASE WHEN runs.stopped_at IS NULL THEN excluded.enforced ELSE runs.enforced END"""
# Under observe, a person's interruption begins a new run. The old one is over if that request took its last answer.
_INTERRUPTED = """UPDATE runs SET followed_by = ? WHERE enforced = 0 AND finished = 0
    AND id = (SELECT run FROM turns WHERE id = ? AND continued = ? AND turns.tool_calls > 0)"""
_RESCUE = """INSERT INTO rescues (turn, run, model, enforced, began, ended, steps, tokens, money)
    VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"""
# A plan that the run has made before keeps its first step, and is counted.
_PLAN = """INSERT INTO plan_trace (run, semantic_hash, step, status, tool, result_similarity) VALUES (?, ?, ?, ?, ?, ?)
    ON CONFLICT (run, semantic_hash) DO UPDATE SET status = excluded.status,
    result_similarity = excluded.result_similarity, times = plan_trace.times + 1"""


async def save(tx: Transaction, outcome: Outcome, *, replacing: bool = False) -> Sequence[Alert]:
    """Write the turn, and add it to its run. `replacing` says that it was written before, with no status yet.

    A turn that is settled twice, because a commit went unconfirmed, fails on its id and so is charged once.
    """
    record, link, run, answered = outcome.record, outcome.link, outcome.run, outcome.delivery.answer is not None
    if replacing:
        await tx.fetch("DELETE FROM turns WHERE id = ? AND status = 0", record.turn)
    spend, unpriced, notional = record.spend, record.unpriced_tokens, record.notional_money
    if run.forked_from and not replacing:
        of_parent = await tx.fetch("SELECT unpriced, notional FROM runs WHERE id = ?", run.forked_from)
        spend, unpriced = spend + run.spend, unpriced + min(run.spend.tokens, sum(row[0] for row in of_parent))
        notional += min(run.spend.money, sum(row[1] for row in of_parent))
    # fmt: off
    await tx.fetch(
        _TURN, record.turn, record.run, record.at, link.lineage, outcome.parent,
        link.prefix if answered else None, link.answer_digest if answered else None,
        link.opening, link.preceding, link.position,
        encode_turn_state(link.state), encode_assessments(outcome.assessments),
        outcome.excerpts, record.step, int(record.state), str(record.action), str(record.reason), record.finding,
        msgspec.json.encode(outcome.notices).decode() if outcome.notices else None,
        record.refusals, str(record.failure), record.status, int(record.estimated), *astuple(record.spend),
    )
    await tx.fetch(
        _RUN_FOR_SIDE if record.side else _RUN,
        run.id, record.session, record.key, record.key_name, record.dialect, record.model, int(record.enforced),
        run.forked_from, record.at, link.run.last_at, int(record.finished), record.step, outcome.judgments,
        *(outcome.awaited or (None, None)), failed_status(record), record.label.agent, record.label.folder,
        int(record.label.is_side and not outcome.is_stop), record.user,
        None if record.user.isascii() else folded(record.user), *astuple(spend), unpriced, notional,
    )
    # fmt: on
    if not record.status:
        return ()
    if link.run.tree or link.run.passed:
        await trees.save(tx, outcome)
    for handle in outcome.handles:
        # Requests for one task that overlap are samples, not a loop, so none of them keeps the task's handle.
        is_task = outcome.found_task and outcome.found_task[0] == handle
        if not is_task or (handle, await take_handle(tx, handle)) == outcome.found_task:
            await give_handle(tx, handle, record.turn, owed=outcome.delivery.owed)
    for plan in islice(plans_of(outcome), PLANS_AT_ONCE):
        await tx.fetch(_PLAN, *plan)
    if rescue := record.rescue:
        flags, spent = (int(record.enforced), int(rescue.has_begun)), (rescue.steps, rescue.tokens, rescue.money)
        await tx.fetch(_RESCUE, record.turn, run.id, rescue.model, *flags, rescue.end.value, *spent)
    if not record.enforced:
        await skipped.save(tx, outcome)
        if _goes_on_from_another_run(outcome):
            await tx.fetch(_INTERRUPTED, run.id, outcome.parent, link.state.request)
    if (link.session.stops or link.session.resumed_at) and _goes_on_from_another_run(outcome):
        await _note_follower(tx, outcome)
    if outcome.counts_stop or outcome.clears_stops:
        sql = """INSERT INTO sessions (id, key, name, last_at, stops) VALUES (?, ?, ?, 0, ?)
            ON CONFLICT (id) DO UPDATE SET stops = sessions.stops * ? + excluded.stops"""
        counts = int(outcome.counts_stop), int(not outcome.clears_stops)
        await tx.fetch(sql, link.session.id, record.key, link.session.name, *counts)
    may_move = not record.side and (record.state is not run.state or outcome.has_ended)
    return (
        [Alert.about(record, AlertKind.STOP)] if may_move and await _move(tx, run, record) and outcome.is_stop else ()
    )


def plans_of(outcome: Outcome) -> Iterator[Row]:
    """The rows for `plan_trace`, of which `save` writes only the first `PLANS_AT_ONCE`."""
    for step in outcome.assessments if outcome.delivery.answer is not None or outcome.has_ended else ():
        for call in step.calls:
            yield outcome.run.id, call.semantic_hash, step.number, str(step.progress), call.tool, call.similarity


async def save_plans(tx: Transaction, plans: Sequence[Row]) -> Sequence[Alert]:
    for plan in plans:
        await tx.fetch(_PLAN, *plan)
    return ()


async def named(tx: Transaction, alert: Alert) -> Alert:
    """With the agent and the folder of its run."""
    rows = await tx.fetch("SELECT agent, folder FROM runs WHERE id = ?", alert.run)
    return replace(alert, agent=rows[0][0], folder=rows[0][1]) if rows else alert


def _goes_on_from_another_run(outcome: Outcome) -> bool:
    record = outcome.record
    begins_run = outcome.run.id == record.turn and outcome.parent and not (outcome.run.forked_from or record.side)
    return bool(begins_run) and outcome.delivery.answer is not None and record.state is not State.STOPPED


async def _note_follower(tx: Transaction, outcome: Outcome) -> None:
    """This run follows the stopped one that it continues, and any other of that lineage that has no follower."""
    follower = outcome.run.id
    follow = "UPDATE runs SET followed_by = ? WHERE stopped_at IS NOT NULL AND enforced = 1 AND followed_by IS NULL"
    for run, lineage, trail in await tx.fetch("SELECT run, thread, trail FROM turns WHERE id = ?", outcome.parent):
        # A sub-agent may begin with a copy of its parent's history.
        is_same_agent = decode_turn_state(trail).agent == outcome.link.state.agent
        if is_same_agent and await tx.change(f"{follow} AND id = ?", follower, run):
            earlier = "session = ? AND id BETWEEN ? AND ? AND (SELECT thread FROM turns WHERE turns.id = runs.id) = ?"
            await tx.fetch(f"{follow} AND {earlier}", follower, outcome.record.session, lineage, follower, lineage)


async def give_handle(tx: Transaction, handle: int, turn: int, *, owed: bool = False) -> None:
    sql = """INSERT INTO handles (handle, turn, owed) VALUES (?, ?, ?)
        ON CONFLICT (handle) DO UPDATE SET turn = excluded.turn, owed = excluded.owed"""
    await tx.fetch(sql, handle, turn, int(owed))


async def claim_handle(tx: Transaction, handle: int, turn: int) -> bool:
    """False if another turn has it."""
    return await tx.change(
        "INSERT INTO handles (handle, turn) VALUES (?, ?) ON CONFLICT (handle) DO NOTHING", handle, turn
    )


async def take_handle(tx: Transaction, handle: int) -> int | None:
    """Remove a handle, and return the turn that had it."""
    rows = await tx.fetch("DELETE FROM handles WHERE handle = ? RETURNING turn", handle)
    return int(rows[0][0]) if rows else None


async def _move(tx: Transaction, run: StoredRun, record: Record) -> bool:
    """Take the run to the record's state. False means that it was there, or that another request got there first."""
    if record.state is run.state:
        # A run that was only observed is in that state already when it is really ended.
        is_ended = record.state is State.STOPPED and record.enforced and record.action in ENDINGS
        return is_ended and await _note_stop(tx, record, "enforced = 0 OR stop_pending = 1")
    sql = """UPDATE runs SET state = ?, reason = CASE WHEN stopped_at IS NULL THEN ? ELSE reason END,
        finding = CASE WHEN stopped_at IS NULL THEN ? ELSE finding END WHERE id = ? AND state = ?"""
    if not await tx.change(sql, int(record.state), record.reason.value, record.finding, run.id, int(run.state)):
        return False
    if record.state is State.STOPPED:
        # A stop that was only observed never takes the place of an earlier one.
        await _note_stop(tx, record, "1 = 1" if record.enforced else "stopped_at IS NULL OR stop_pending = 1")
    return True


async def _note_stop(tx: Transaction, record: Record, condition: str) -> bool:
    """An operator's mark stays only if the reason does."""
    if record.scope in OF_USER:  # several people may write in one chat
        sql = f"UPDATE runs SET end_user = ?, folded_user = ? WHERE id = ? AND ({condition})"
        await tx.fetch(sql, record.user, folded(record.user), record.run)
    sql = f"""UPDATE runs SET stopped_at = ?, stopped_step = ?, stop_scope = ?, stop_pending = 0, degraded = ?,
        enforced = ?, reason = ?, finding = ?, review = CASE WHEN reason = ? THEN review END
        WHERE id = ? AND ({condition})"""
    stop = record.at, record.step, record.scope and record.scope.value, int(record.degraded), int(record.enforced)
    return await tx.change(sql, *stop, record.reason.value, record.finding, record.reason.value, record.run)


async def collect(tx: Transaction, handle: int) -> bool:
    """Take on the charge for a background response. True only for the first request to fetch it whole."""
    return await tx.change("UPDATE handles SET owed = 0 WHERE handle = ? AND owed = 1", handle)


async def complete(tx: Transaction, link: Link, record: Record) -> None:
    """Give a background turn the answer and the spend that came later."""
    added = ", ".join(f"{column} = {column} + ?" for column in COLUMNS.split(", "))
    sql = f"UPDATE turns SET mark = ?, trail = ?, {added} WHERE id = ?"
    await tx.fetch(sql, link.answer_digest, encode_turn_state(link.state), *astuple(record.spend), link.turn)
    sql = f"UPDATE runs SET {added}, unpriced = unpriced + ?, notional = notional + ? WHERE id = ?"
    await tx.fetch(sql, *totals(record), link.run.id)
    if link.state.preview:
        await skipped.add(tx, link.run.id, link.state.preview, record)
