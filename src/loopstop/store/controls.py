"""What an operator can change. A function that returns a flag says whether it found its session or stopped run."""

from collections.abc import Sequence
from enum import StrEnum
from functools import partial

from loopstop.guard.verdicts import OPERATORS_STOP, State
from loopstop.store.base import Store, Transaction, among
from loopstop.store.turns import ACTIVE_FOR, AWAITS_RESULT

MARKED_AT_ONCE = 500  # so that requests never wait long for the store
# A condition on `runs`: those that a resume lets start afresh.
RESUMABLE = f"""stopped_at IS NOT NULL AND enforced = 1 AND (state = {State.STOPPED:d} OR stop_pending = 1)
    AND followed_by IS NULL AND resumed_at IS NULL"""


class Mark(StrEnum):
    """What an operator thinks of a stop."""

    RIGHT = "right"
    WRONG = "wrong"


async def stop_session(store: Store, session: str, now: float, *, enforced: bool) -> bool:
    """Its live runs, and its latest one, count as stopped from now on, unless its key is only observed.

    It also takes back a resume that no agent has made use of.
    """

    async def work(tx: Transaction) -> bool:
        # Runs before sessions, as a request takes them, so that the two cannot deadlock.
        if enforced:
            await tx.fetch(
                f"""UPDATE runs SET stopped_at = ?, stopped_step = steps, stop_pending = 1, stop_scope = NULL,
                    enforced = 1, reason = ?, finding = ?, degraded = 0, review = NULL
                WHERE session = ? AND side = 0 AND finished = 0 AND followed_by IS NULL
                AND (stopped_at IS NULL OR enforced = 0 OR (reason = 'operator' AND resumed_at IS NOT NULL))
                AND (last_at > ? OR {AWAITS_RESULT}
                    OR id = (SELECT MAX(id) FROM runs WHERE session = ? AND side = 0))""",
                *(now, OPERATORS_STOP.reason.value, str(OPERATORS_STOP.finding), session, now - ACTIVE_FOR, session),
            )
            sql = "UPDATE runs SET resumed_at = NULL WHERE session = ? AND resumed_at > 0 AND followed_by IS NULL"
            await tx.fetch(sql, session)
        return await tx.change("UPDATE sessions SET held = 1 WHERE id = ?", session)

    return await store.write(work)


async def resume_session(store: Store, session: str, now: float) -> bool:
    """Only its stopped runs start afresh. One that is live goes on as it was, even in a tree that had failed."""

    async def work(tx: Transaction) -> bool:
        await tx.fetch(f"UPDATE runs SET resumed_at = ? WHERE session = ? AND {RESUMABLE}", now, session)
        sql = "UPDATE trees SET reason = '', finding = '' WHERE root IN (SELECT tree FROM runs WHERE session = ?)"
        await tx.fetch(sql, session)
        return await tx.change("UPDATE sessions SET held = 0, stops = 0, resumed_at = ? WHERE id = ?", now, session)

    return await store.write(work)


async def mark_stop(store: Store, run: int, mark: Mark | None, now: float) -> bool:
    """None removes the mark. `reviewed_at` moves when the run gets a mark or loses it, not when the mark changes."""
    unchanged = "review IS NOT NULL" if mark else "review IS NULL"
    sql = f"""UPDATE runs SET review = ?, reviewed_at = CASE WHEN {unchanged} THEN reviewed_at ELSE ? END
        WHERE id = ? AND stopped_at IS NOT NULL"""
    return await store.write(lambda tx: tx.change(sql, mark and mark.value, now, run))


async def unseen_stops(store: Store) -> list[int]:
    """The runs whose stop has not been marked as seen, the latest first.

    A stop has the time at which its request began, so comparing that with the time of the last look would miss some.
    """
    sql = """SELECT id FROM runs WHERE stopped_at IS NOT NULL AND stopped_at <> seen_stop AND side = 0
        ORDER BY stopped_at DESC"""
    return [run for (run,) in await store.read(sql)]


async def mark_seen(store: Store, runs: Sequence[int]) -> None:
    async def mark(some: Sequence[int], tx: Transaction) -> None:
        await tx.fetch(f"UPDATE runs SET seen_stop = stopped_at WHERE id {among(some)}", *some)

    for start in range(0, len(runs), MARKED_AT_ONCE):
        await store.write(partial(mark, runs[start : start + MARKED_AT_ONCE]))
