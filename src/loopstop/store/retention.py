"""Deletes what is older than the retention period, in transactions so small that requests hardly wait.

It deletes whole sessions, because a conversation that goes on needs its old turns: they hold its evidence
and the notices to put back. Daily totals are kept for good, but lose their end users' names.
Any number of processes may prune at once.
"""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress

from loopstop.config import Config
from loopstop.guard.policy import UNLIMITED
from loopstop.store import skipped, spend_days
from loopstop.store.accounts import DAY, day_of
from loopstop.store.base import Row, Store, Transaction, among, first_id_at

GROUP = 50  # sessions, or runs, dealt with together
BATCH = 200  # rows in a transaction
PROVIDER_RETENTION = 30 * 86_400  # seconds for which a provider keeps a response, and so its owner must be known
SNAPSHOTS_KEPT = 86_400  # seconds; they are large, and can be made again
CHARGE_RETENTION = 7 * 86_400  # seconds; longer than any outage after which a charge is tried again
PAUSE_FACTOR = 3  # after each transaction, the store is left alone for this many times as long

# A session that an operator stopped stays stopped, and one with a request under way is in use.
_EXPIRED = "last_at < ? AND held = 0 AND id NOT IN (SELECT session FROM reservations)"


class _RevivedError(Exception):
    """One of the sessions being deleted has had a new request. The others wait for the next pruning."""


async def prune(store: Store, config: Config, now: float) -> int:
    """Returns the number of runs deleted."""
    cutoff = max(now - config.retention, 0.0)
    pruner = _Pruner(store, cutoff)
    await pruner.delete("reservations", "turn", "expires_at < ?", [now])
    await pruner.delete("breakers", "owner, circuit", "COALESCE(open_until, since) < ?", [cutoff])
    await pruner.delete("snapshots", "lineage", "turn < ?", [first_id_at(max(cutoff, now - SNAPSHOTS_KEPT))])
    await pruner.delete("owners", "stored, key", "given_at < ?", [min(cutoff, now - PROVIDER_RETENTION)])
    await pruner.delete("charges", "turn", "turn < ?", [first_id_at(now - CHARGE_RETENTION)])
    await pruner.delete("plan_windows", "key, name", "resets_at < ?", [cutoff])
    await pruner.delete("allowed_windows", "session, name", "resets_at < ?", [now])
    await pruner.delete("budget_alerts", "digest", "resets < ?", [day_of(now)])
    await pruner.delete("brought_days", "team, key, day", "day < ?", [day_of(now - 32 * DAY)])  # its month is over
    runs, after = 0, ""
    while sessions := await store.read(
        f"""SELECT id, key, (SELECT MAX(name) FROM issued_keys WHERE sha256 = sessions.key)
        FROM sessions WHERE id > ? AND {_EXPIRED} ORDER BY id LIMIT {GROUP}""",
        after,
        cutoff,
    ):
        runs += await _prune_sessions(store, config, cutoff, sessions)
        after = sessions[-1][0]
    without_run = "day_number < ? AND NOT EXISTS (SELECT 1 FROM runs WHERE id = run)"
    await pruner.delete("skipped", skipped.PRIMARY_KEY, without_run, [int(cutoff // DAY)])
    await _forget(store, "turns", "excerpts IS NOT NULL", "excerpts = NULL", cutoff)
    await _forget(store, "runs", f"end_user <> '' AND last_at < {cutoff}", "end_user = '', folded_user = NULL", cutoff)
    # An end user's budget needs the whole of this month.
    await _forget_users(store, pruner, min(day_of(cutoff), f"{day_of(now)[:8]}01"))
    # A background response that nobody fetches keeps its reservation for longer than that.
    month_began = now - now % DAY - (time.gmtime(now).tm_mday - 1) * DAY
    forget = "UPDATE reservations SET end_user = '' WHERE turn < ? AND end_user <> ''"
    await pruner.change(forget, [first_id_at(min(cutoff, month_began))])
    store.empty_log()
    return runs


async def _prune_sessions(store: Store, config: Config, cutoff: float, sessions: Sequence[Row]) -> int:
    """The newest turns go first, so a session that is used again meanwhile keeps its start without gaps."""
    ids = [session for session, *_ in sessions]
    # A client can return to a session by its name at any time, so a budget on it is still in force.
    unbudgeted = [session for session, key, name in sessions if config.policy_of(key, name or "").session == UNLIMITED]
    rows = await store.read(f"SELECT id FROM runs WHERE session {among(ids)} ORDER BY 1 DESC", *ids)
    runs = [run for (run,) in rows]
    pruner, deleted = _Pruner(store, cutoff, ids), 0
    with suppress(_RevivedError):
        for start in range(0, len(runs), GROUP):
            group = runs[start : start + GROUP]
            of_runs = f"run {among(group)}"
            await pruner.delete("handles", "handle", f"turn IN (SELECT id FROM turns WHERE {of_runs})", group)
            await pruner.delete("turns", "id", f"{of_runs} ORDER BY id DESC", group)
            await pruner.delete("plan_trace", "run, semantic_hash", of_runs, group)
            await pruner.delete("rescues", "turn", of_runs, group)
            await pruner.delete("trees", "root", f"root {among(group)}", group)
            deleted += await pruner.delete("runs", "id", f"id {among(group)}", group)
        if unbudgeted:
            await pruner.delete("sessions", "id", f"id {among(unbudgeted)}", unbudgeted)
    return deleted


async def _forget(store: Store, table: str, condition: str, assignments: str, cutoff: float) -> None:
    """The old rows of a session that lives on stay, but the guard has no need of their text."""
    old = f"SELECT id FROM {table} WHERE id > ? AND id < ? AND {condition} ORDER BY id LIMIT {BATCH}"
    ids = [0]
    while ids := [row[0] for row in await store.read(old, ids[-1], first_id_at(cutoff))]:
        await _Pruner(store, cutoff).change(f"UPDATE {table} SET {assignments} WHERE id {among(ids)}", ids)


async def _forget_users(store: Store, pruner: "_Pruner", before: str) -> None:
    old = f"SELECT end_user FROM spend_days WHERE end_user > ? AND day < ? ORDER BY end_user LIMIT {BATCH}"
    users = [""]
    while users := [row[0] for row in await store.read(old, users[-1], before)]:
        condition = f"end_user {among(users)} AND day < ?"
        await pruner.delete("spend_days", spend_days.PRIMARY_KEY, condition, [*users, before])


class _Pruner:
    def __init__(self, store: Store, cutoff: float, sessions: Sequence[str] = ()) -> None:
        """It changes nothing once one of `sessions` is no longer expired."""
        self._store = store
        self._cutoff = cutoff
        self._sessions = sessions

    async def delete(self, table: str, key: str, condition: str, arguments: Sequence[object]) -> int:
        sql = f"DELETE FROM {table} WHERE ({key}) IN (SELECT {key} FROM {table} WHERE {condition} LIMIT {BATCH})"
        total = 0
        while (deleted := await self.change(sql, arguments)) == BATCH:
            total += deleted
        return total + deleted

    async def change(self, sql: str, arguments: Sequence[object]) -> int:
        revived = f"SELECT 1 FROM sessions WHERE id {among(self._sessions)} AND NOT ({_EXPIRED})"

        async def work(transaction: Transaction) -> Sequence[Row] | None:
            if self._sessions and await transaction.fetch(revived, *self._sessions, self._cutoff):
                return None
            return await transaction.fetch(f"{sql} RETURNING 1", *arguments)

        start = time.monotonic()
        rows = await self._store.write(work)
        await asyncio.sleep(PAUSE_FACTOR * (time.monotonic() - start))
        if rows is None:
            raise _RevivedError
        return len(rows)
