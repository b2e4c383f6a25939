"""A search does the same work however many turns share its prompt, its answer or its session."""

import json

import pytest

from loopstop.guard.lineage.stored import TurnState
from loopstop.store import links

PROMPT, ANSWER, REQUEST = 7, 8, 9
UNIQUE = "n + 100"
# The prefix, the answer, the claim, the run and the session of the nth turn.
CROWDS = {
    "one answer": (UNIQUE, ANSWER, 0, "n", "'s' || n"),
    "one prompt": (PROMPT, UNIQUE, UNIQUE, "n", "'s' || n"),
    "one prompt and answer": (PROMPT, ANSWER, f"n % 2 * ({UNIQUE})", "n", "'s' || n"),
    "one session": (UNIQUE, ANSWER, 0, "n", "'s1'"),
    "one run": (UNIQUE, ANSWER, UNIQUE, 1, "'s1'"),
}


async def add_turns(store, crowd, first, last):
    prefix, answer, claim, run, session = CROWDS[crowd]
    numbers = f"WITH RECURSIVE ns (n) AS (SELECT {first} UNION ALL SELECT n + 1 FROM ns WHERE n < {last})"
    each = "FROM ns WHERE TRUE ON CONFLICT DO NOTHING"

    async def write(tx):
        await tx.fetch(f"{numbers} INSERT INTO sessions (id, key, last_at) SELECT {session}, '', 0 {each}")
        await tx.fetch(
            f"""{numbers} INSERT INTO runs (id, session, key, dialect, model, enforced, started_at, last_at)
            SELECT {run}, {session}, '', '', '', 1, 0, 0 {each}"""
        )
        await tx.fetch(
            f"""{numbers} INSERT INTO turns (id, run, prefix, mark, continued, trail, readings, at, thread, opening,
            preceding, position, step, state, action, reason, finding, refusals, failure, status, estimated)
            SELECT n, {run}, {prefix}, {answer}, {claim}, ?, ?, 0, 0, 0, 0, 0, 0, 0, '', '', '', 0, '', 0, 0 {each}""",
            links.encode_turn_state(TurnState()),
            b"",
        )

    await store.write(write)


async def search(tx):
    for session in ("", "s1", "new"):
        for prefix in (PROMPT, -1):
            await links.Stored(tx).after_history(prefix, session, REQUEST)
            for answer in (ANSWER, -1):
                await links.Stored(tx).exact(prefix, answer, session, REQUEST)
                await links.Stored(tx).alike(answer, session)


async def sqlite_steps(store):
    steps = []
    store._file.writer.set_progress_handler(lambda: steps.append(1), 100)
    await store.write(search)
    return len(steps)


async def postgres_rows(store):
    def rows_in(plan):
        own = (plan["Actual Rows"] + plan.get("Rows Removed by Filter", 0)) * plan["Actual Loops"]
        return own + sum(map(rows_in, plan.get("Plans", ())))

    class Explaining:
        def __init__(self, tx):
            self.tx, self.rows = tx, 0

        async def fetch(self, sql, *arguments):
            [(plan,)] = await self.tx.fetch(f"EXPLAIN (ANALYZE, TIMING OFF, FORMAT JSON) {sql}", *arguments)
            self.rows += rows_in(json.loads(plan)[0]["Plan"])
            return []

    async def explain(tx):
        await search(explaining := Explaining(tx))
        return explaining.rows

    return await store.write(explain)


@pytest.mark.parametrize("crowd", CROWDS)
async def test_four_times_the_turns_take_no_more_work(db, store, crowd):
    work = postgres_rows if db.startswith("postgres") else sqlite_steps
    await add_turns(store, crowd, 1, 4000)
    before = await work(store)
    for first in range(4001, 16000, 4000):
        await add_turns(store, crowd, first, first + 3999)
    assert await work(store) < 1.5 * before
    for table in ("turns", "runs", "sessions"):  # statistics change the plans
        await store.write(lambda tx, table=table: tx.fetch(f"ANALYZE {table}"))
        assert await work(store) < 1.5 * before


async def test_a_named_session_finds_its_answer_however_many_others_have_given_it_since(store):
    await add_turns(store, "one prompt and answer", 1, 1000)
    found = await store.write(lambda tx: links.Stored(tx).alike(ANSWER, "s2"))
    assert [link.turn for link in found] == [2]
