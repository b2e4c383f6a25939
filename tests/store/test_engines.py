"""What both engines guarantee."""

import asyncio
import subprocess
import sys

import pytest

from loopstop.store import StoreError, open_store, schema
from loopstop.store.base import StatementError

ADD = "INSERT INTO key_days (key, day, tokens) VALUES (?, 'today', ?)"
COUNT = f"{ADD} ON CONFLICT (key, day) DO UPDATE SET tokens = key_days.tokens + excluded.tokens RETURNING tokens"


def run(sql, *arguments):
    return lambda transaction: transaction.fetch(sql, *arguments)


async def test_what_is_written_can_be_read_after_a_restart(db):
    store = await open_store(db)
    assert await store.write(run(COUNT, "a", 2**62)) == [(2**62,)]
    await store.close()

    store = await open_store(db)
    assert await store.read("SELECT key, tokens FROM key_days WHERE key = ?", "a") == [("a", 2**62)]
    await store.close()


async def test_a_change_tells_whether_it_met_a_row(store):
    def spend(key):
        return lambda transaction: transaction.change("UPDATE key_days SET tokens = 1 WHERE key = ?", key)

    await store.write(run(ADD, "half \ud83d pair", 0))
    assert [await store.write(spend(key)) for key in ("half \ud83d pair", "another")] == [True, False]


async def test_a_sum_is_an_integer_and_an_average_a_float(store):
    await asyncio.gather(store.write(run(ADD, "a", 2**60)), store.write(run(ADD, "b", 1)))
    ((total, mean, nothing),) = await store.read("SELECT SUM(tokens), AVG(rounds + 0.5), SUM(NULL + 1) FROM key_days")
    assert (total, type(total), mean, type(mean), nothing) == (2**60 + 1, int, 0.5, float, None)


async def test_a_question_mark_in_text_or_in_a_comment_is_no_argument(store):
    assert await store.read("SELECT 'why?', -- isn't it?\n CAST(? AS TEXT)", "so") == [("why?", "so")]


@pytest.mark.parametrize("text", ["a\0b", "half \ud83d pair", "한국어"])
async def test_any_text_that_a_client_can_send_is_stored_and_found_again(store, text):
    await store.write(run(ADD, text, 1))
    assert await store.read("SELECT tokens FROM key_days WHERE key = ?", text) == [(1,)]


async def test_a_failing_write_is_undone_and_takes_no_other_with_it(store):
    async def mistaken(transaction):
        await transaction.fetch(ADD, "mistaken", 1)
        raise ValueError("a bug")

    async def refused(transaction):
        await transaction.fetch(ADD, "refused", 1)
        await transaction.fetch(ADD, "refused", 1)

    writes = [run(COUNT, "a", 1), mistaken, run(COUNT, "a", 1), refused, run(ADD, "huge", 2**70), run(COUNT, "a", 1)]
    outcomes = await asyncio.gather(*map(store.write, writes), return_exceptions=True)

    assert [type(outcome) for outcome in outcomes] == [list, ValueError, list, StatementError, StatementError, list]
    assert await store.read("SELECT key, tokens FROM key_days") == [("a", 3)]
    assert store.problem == ""


async def test_a_wrong_query_is_no_outage(store):
    with pytest.raises(StoreError, match="nowhere"):
        await store.read("SELECT * FROM nowhere")
    assert store.problem == ""


async def test_a_write_outlives_its_caller_and_closing_waits_for_it(db):
    store = await open_store(db)
    callers = [asyncio.create_task(store.write(run(COUNT, "a", 1))) for _ in range(200)]
    await asyncio.sleep(0)
    for caller in callers:
        caller.cancel()
    await store.close()
    with pytest.raises(StoreError, match="closed"):
        await store.write(run(COUNT, "a", 1))

    store = await open_store(db)
    assert await store.read("SELECT tokens FROM key_days") == [(200,)]
    await store.close()


async def test_writes_that_lock_in_opposite_orders_both_succeed(store):
    def locking(*names):
        async def work(transaction):
            for name in names:
                await transaction.lock(name)
                await transaction.fetch(COUNT, str(name), 1)

        return work

    await asyncio.gather(store.write(locking(1, -(2**63))), store.write(locking(-(2**63), 1)))
    assert await store.read("SELECT tokens FROM key_days") == [(2,), (2,)]


COUNTING_PROCESS = """
import asyncio, sys
from loopstop.store import open_store
from loopstop.store.base import StatementError

async def count(transaction):
    await transaction.lock(7)
    rows = await transaction.fetch("SELECT tokens FROM key_days")
    await transaction.fetch("DELETE FROM key_days")
    await transaction.fetch("INSERT INTO key_days (key, day, tokens) VALUES ('', '', ?)", rows[0][0] + 1 if rows else 1)

async def main():
    print(flush=True)
    input()
    store = await open_store(sys.argv[1])
    for _ in range(20):
        await asyncio.gather(*(store.write(count) for _ in range(5)))
    await store.close()

asyncio.run(main())
"""


async def test_processes_that_start_at_once_share_one_store_and_lose_no_write(db):
    command = [sys.executable, "-c", COUNTING_PROCESS, db]
    processes = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(3)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.write(b"\n")
        process.stdin.flush()
    for process in processes:
        process.communicate()
    assert [process.returncode for process in processes] == [0, 0, 0]

    store = await open_store(db)
    assert await store.read("SELECT tokens FROM key_days") == [(300,)]
    await store.close()


async def test_an_old_store_is_migrated_and_a_newer_one_refused(db, store, monkeypatch):
    await store.write(run(ADD, "a", 1))
    with monkeypatch.context() as later_release:
        later_release.setattr(schema, "MIGRATIONS", (*schema.MIGRATIONS, ("ALTER TABLE key_days ADD COLUMN x {blob}",)))
        migrated = await open_store(db)
        assert await migrated.read("SELECT key, x FROM key_days") == [("a", None)]
        await migrated.close()

    with pytest.raises(StoreError, match="newer version of Loopstop"):
        await open_store(db)


async def test_a_migration_that_fails_changes_nothing(db, store, monkeypatch):
    with monkeypatch.context() as later_release:
        later_release.setattr(schema, "MIGRATIONS", (*schema.MIGRATIONS, ("DROP TABLE key_days", "not SQL")))
        with pytest.raises(StoreError, match="cannot be opened"):
            await open_store(db)

    assert await store.read("SELECT COUNT(*) FROM key_days") == [(0,)]
    await (await open_store(db)).close()
