"""What a process needs in order to go on with a lineage that it does not have in its cache."""

from collections.abc import Sequence
from functools import cache
from importlib.metadata import version

from msgspec import Struct

from loopstop.guard.lineage.stored import TurnState
from loopstop.store.base import Store, Transaction, among
from loopstop.store.links import decode_notices, decode_turn_state

MAX_AT_ONCE = 500  # turns named in one query

_version = cache(lambda: version("loopstop"))


class Ancestor(Struct, frozen=True):
    turn: int
    parent: int | None
    state: TurnState
    assessments: bytes
    snapshot: bytes | None  # of the evidence after this turn


async def read(store: Store, turn: int, known: int) -> Sequence[Ancestor]:
    """The turns that led to this one, oldest first, back to the one after `known` or to one that has a snapshot."""
    snapshot = "(SELECT evidence FROM snapshots WHERE lineage = t.thread AND turn = t.id AND version = ?)"
    rows = await store.read(
        f"""WITH RECURSIVE line (id, parent, trail, readings, evidence, back) AS (
            SELECT id, parent, trail, readings, {snapshot}, 0 FROM turns t WHERE id = ?
            UNION ALL
            SELECT t.id, t.parent, t.trail, t.readings, {snapshot}, line.back + 1
            FROM line JOIN turns t ON t.id = line.parent WHERE line.parent <> ? AND line.evidence IS NULL)
        SELECT id, parent, trail, readings, evidence FROM line ORDER BY back DESC""",
        *(_version(), turn, _version(), known),
    )
    return [Ancestor(row[0], row[1], decode_turn_state(row[2]), row[3], row[4]) for row in rows]


async def save_snapshot(tx: Transaction, lineage: int, turn: int, evidence: bytes) -> None:
    """A lineage keeps only its latest one."""
    await tx.fetch(
        """INSERT INTO snapshots (lineage, turn, version, evidence) VALUES (?, ?, ?, ?) ON CONFLICT (lineage)
        DO UPDATE SET turn = excluded.turn, version = excluded.version, evidence = excluded.evidence""",
        *(lineage, turn, _version(), evidence),
    )


async def notices(store: Store, turns: Sequence[int]) -> dict[int, tuple[str, ...]]:
    """The texts that each of these turns added."""
    found = {}
    for start in range(0, len(turns), MAX_AT_ONCE):
        some = turns[start : start + MAX_AT_ONCE]
        for turn, written in await store.read(f"SELECT id, notices FROM turns WHERE id {among(some)}", *some):
            found[turn] = tuple(notice.text for notice in decode_notices(written or "[]") if not notice.is_replaced)
    return found
