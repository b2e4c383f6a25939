"""Finding and claiming the turn whose answer a request continues.

A million turns may share a prompt, an answer or a session. So each search takes at most `MAX_CANDIDATES` entries from
one index, in that index's order, and only then filters them. `BETWEEN` stands even for a single value: with `=`,
PostgreSQL may walk the whole table in the order of its ids.
"""

from collections.abc import Sequence
from functools import cache

import msgspec

from loopstop.guard.lineage.stored import GIVEN_BACK, UNCLAIMED, Link, StoredRun, StoredSession, TurnState
from loopstop.guard.spending.checkpoints import Passed
from loopstop.guard.spending.spend import Spend
from loopstop.guard.verdicts import Reason, State
from loopstop.guard.wording.notices import Notice
from loopstop.store.base import Row, Transaction, among

MAX_CANDIDATES = 128
_MAX_DIGEST = 2**63 - 1


encode_turn_state = msgspec.msgpack.Encoder().encode
decode_notices = msgspec.json.Decoder(list[Notice]).decode
decode_turn_state = msgspec.msgpack.Decoder(TurnState).decode

SPEND = "{0}rounds, {0}tool_calls, {0}tokens, {0}money, {0}seconds"
_SESSION = f"""s.id, s.name, s.last_at, s.stops, s.held, s.resumed_at,
    EXISTS (SELECT 1 FROM breakers WHERE owner = s.id) OR EXISTS (SELECT 1 FROM breakers WHERE owner = s.key),
    {SPEND.format("s.")}"""
# Plans must start from the turns. CROSS JOIN sees to that in SQLite, and `+ 0` and `|| ''` do in PostgreSQL.
_LINKS = f"""SELECT t.id, t.thread, t.prefix, t.mark, t.opening, t.preceding, t.position, t.continued, t.step, t.trail,
    r.id, r.last_at, r.state, r.reason, r.finding, {SPEND.format("r.")}, r.resumed_at, r.tree, r.passed,
    {_SESSION}
    FROM ({{turns}}) t CROSS JOIN runs r CROSS JOIN sessions s WHERE r.id = t.run + 0 AND s.id = r.session || ''"""
_BY_HANDLE = _LINKS.format(turns="SELECT * FROM turns WHERE id = (SELECT turn FROM handles WHERE handle = ?)")
_EXACT = "prefix = ? AND mark = ? AND continued BETWEEN ? AND ?", "continued DESC, id DESC"
_AFTER_HISTORY = "prefix = ? AND continued BETWEEN ? AND ?", "continued, id DESC"
_LATEST_ALIKE = f"SELECT * FROM turns WHERE mark BETWEEN ? AND ? ORDER BY mark DESC, id DESC LIMIT {MAX_CANDIDATES}"
_ALIKE = f"{_LINKS.format(turns=_LATEST_ALIKE)} AND ? IN ('', s.id)"
# Other sessions may have given the same answer any number of times since, so the session's runs are searched too.
_ALIKE_IN_SESSION = f"""{_ALIKE} UNION ALL """ + _LINKS.format(
    turns=f"""SELECT turns.* FROM (
        SELECT (SELECT id FROM turns WHERE run = runs.id AND mark BETWEEN ? AND ? ORDER BY mark, id DESC LIMIT 1) AS id
        FROM runs WHERE session BETWEEN ? AND ? ORDER BY session DESC, runs.id DESC LIMIT {MAX_CANDIDATES}
    ) latest CROSS JOIN turns WHERE turns.id = latest.id"""
)


def decode_passed(text: str) -> Passed:
    return msgspec.json.decode(text or "{}", type=Passed)


def _session(row: Row) -> StoredSession:
    return StoredSession(row[0], row[1], row[2], row[3], bool(row[4]), row[5], bool(row[6]), Spend(*row[7:]))


def _link(row: Row) -> Link:
    standing = row[10], row[11], State(row[12]), Reason(row[13]), row[14], Spend(*row[15:20])
    run = StoredRun(*standing, None, bool(row[20]), row[21] or 0, decode_passed(row[22]) if row[22] else {})
    return Link(*row[:9], decode_turn_state(row[9]), run, _session(row[23:]))  # type: ignore[call-arg]


@cache
def _first_sql(condition: str, order: str, *, named: bool) -> str:
    if not named:
        turns = f"SELECT * FROM turns WHERE id = (SELECT id FROM turns WHERE {condition} ORDER BY {order} LIMIT 1)"
        return _LINKS.format(turns=turns)
    turns = f"SELECT * FROM turns WHERE {condition} ORDER BY {order} LIMIT {MAX_CANDIDATES}"
    outer_order = ", ".join(f"t.{term}" for term in order.split(", "))
    return f"{_LINKS.format(turns=turns)} AND s.id = ? ORDER BY {outer_order} LIMIT 1"


class Stored:
    """The `Links` in the store."""

    def __init__(self, tx: Transaction) -> None:
        self._tx = tx

    async def exact(self, prefix: int, answer_digest: int, session: str, request: int) -> Link | None:
        """One that nobody has continued, or else the one that this request did, or else any."""
        return (
            await self._first(_EXACT, session, prefix, answer_digest, GIVEN_BACK, UNCLAIMED)
            or await self._first(_EXACT, session, prefix, answer_digest, request, request)
            or await self._first(_EXACT, session, prefix, answer_digest, UNCLAIMED + 1, _MAX_DIGEST)
        )

    async def alike(self, answer_digest: int, session: str) -> list[Link]:
        answer = answer_digest, answer_digest
        if session:
            rows = await self._tx.fetch(_ALIKE_IN_SESSION, *answer, session, *answer, session, session)
        else:
            rows = await self._tx.fetch(_ALIKE, *answer, session)
        by_turn = {row[0]: row for row in rows}
        return [_link(by_turn[turn]) for turn in sorted(by_turn, reverse=True)]

    async def after_history(self, prefix: int, session: str, request: int) -> Link | None:
        free = await self._first(_AFTER_HISTORY, session, prefix, GIVEN_BACK, UNCLAIMED)
        return free or await self._first(_AFTER_HISTORY, session, prefix, request, request)

    async def by_handle(self, handle: int) -> Link | None:
        rows = await self._tx.fetch(_BY_HANDLE, handle)
        return _link(rows[0]) if rows else None

    async def turns_of(self, handles: Sequence[int]) -> dict[int, int]:
        # Few lengths, so that few statements are prepared.
        padded = [*handles, *[0] * (2 ** (len(handles) - 1).bit_length() - len(handles))]
        rows = await self._tx.fetch(f"SELECT handle, turn FROM handles WHERE handle {among(padded)}", *padded)
        return {row[0]: row[1] for row in rows}

    async def owner_of(self, handles: Sequence[int]) -> tuple[str, str] | None:
        known = await self.turns_of(handles) if handles else {}
        sql = """SELECT key, id FROM sessions
            WHERE id = (SELECT session FROM runs WHERE id = (SELECT run FROM turns WHERE id = ?))"""
        rows = await self._tx.fetch(sql, next(known[handle] for handle in handles if handle in known)) if known else ()
        return (rows[0][0], rows[0][1]) if rows else None

    async def session(self, session_id: str) -> StoredSession | None:
        rows = await self._tx.fetch(f"SELECT {_SESSION} FROM sessions s WHERE s.id = ?", session_id)
        return _session(rows[0]) if rows else None

    async def claim(self, link: Link, request: int) -> bool:
        sql = "UPDATE turns SET continued = ? WHERE id = ? AND continued = ?"
        return await self._tx.change(sql, request, link.turn, link.continued)

    async def _first(self, search: tuple[str, str], session: str, *arguments: int) -> Link | None:
        rows = await self._tx.fetch(_first_sql(*search, named=bool(session)), *arguments, *filter(None, [session]))
        return _link(rows[0]) if rows else None


async def set_continued(tx: Transaction, turn: int, continued: int) -> None:
    await tx.fetch("UPDATE turns SET continued = ? WHERE id = ?", continued, turn)
