import asyncio
import time

import pytest

from loopstop.config import Options, load
from loopstop.store import retention
from loopstop.store.accounts import day_of
from loopstop.store.retention import prune
from tests.past import DAY, TOKENS, add_run, insert, sha256

OLD = 70 * DAY
TABLES = ("sessions", "runs", "turns", "handles", "plan_trace", "reservations", "breakers")


def config(**settings):
    return load(Options(overrides=settings))


async def rows(store):
    return {table: (await store.read(f"SELECT COUNT(*) FROM {table}"))[0][0] for table in TABLES}


async def reserve(store, session, expires_in):
    row = {"turn": abs(hash(session)), "key": "k", "session": session, "run": 1, "tokens": 1, "money": 1}
    await store.write(lambda tx: insert(tx, "reservations", row | {"expires_at": time.time() + expires_in}))


async def test_nothing_is_left_of_an_old_session_and_all_of_a_recent_one(store):
    await add_run(store, ago=29 * DAY)
    before = await rows(store)
    await add_run(store, "psss", ago=OLD, session="old", stop="loop")
    await reserve(store, "old", -OLD)
    breaker = {"owner": "old", "circuit": 1, "key": "k", "tool": "search", "outages": 1, "since": time.time() - OLD}
    await store.write(lambda tx: insert(tx, "breakers", breaker))

    assert await prune(store, config(), time.time()) == 1
    assert await rows(store) == before


async def test_a_living_session_keeps_its_old_turns_but_not_their_text(store):
    await add_run(store, ago=OLD, session="s", excerpt="old words")
    await add_run(store, session="s", excerpt="new words")

    assert await prune(store, config(), time.time()) == 0

    excerpts = [row[0] for row in await store.read("SELECT excerpts FROM turns ORDER BY id")]
    assert [bool(each) for each in excerpts] == [False] * 3 + [True] * 3


async def test_daily_totals_are_kept_for_good(store):
    now = time.mktime((2031, 3, 20, 12, 0, 0, 0, 0, 0))
    days = [{"key": "k", "day": day} for day in ("2021-02-28", day_of(now))]
    await store.write(lambda tx: insert(tx, "key_days", *days))

    await prune(store, config(retention="1d"), now)

    assert [row[0] for row in await store.read("SELECT day FROM key_days ORDER BY day")] == ["2021-02-28", day_of(now)]


async def test_a_named_session_keeps_what_it_has_spent_of_its_budget(store):
    await add_run(store, ago=OLD, key="capped", name="nightly")
    await add_run(store, ago=OLD, key="free", name="nightly")
    keys = {"capped": {"sha256": sha256("capped"), "policy": {"session": {"tokens": 5000}}}}

    assert await prune(store, config(keys=keys), time.time()) == 2

    assert [tuple(row) for row in await store.read("SELECT key, tokens FROM sessions")] == [
        (sha256("capped"), 3 * TOKENS)
    ]


async def test_a_session_that_an_operator_stopped_or_that_is_asking_stays(store):
    await add_run(store, ago=OLD, session="held")
    await store.write(lambda tx: tx.fetch("UPDATE sessions SET held = 1"))
    await add_run(store, ago=OLD, session="asking")
    await reserve(store, "asking", 30)

    assert await prune(store, config(), time.time()) == 0
    assert (await rows(store))["reservations"] == 1


async def test_retention_can_be_turned_off(store):
    await add_run(store, ago=3000 * DAY)
    assert await prune(store, config(retention="none"), time.time()) == 0


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(retention, "BATCH", 4)
    monkeypatch.setattr(retention, "GROUP", 3)


async def test_two_processes_prune_at_once_in_small_batches(store, small_batches):
    for number in range(14):
        await add_run(store, "p" * 5, ago=OLD, session=f"s{number % 4}")

    await asyncio.gather(*(prune(store, config(), time.time()) for _ in range(2)))

    assert not any((await rows(store)).values())


async def test_a_session_that_comes_back_half_way_keeps_its_beginning(store, small_batches, monkeypatch):
    await add_run(store, "p" * 19, ago=OLD)
    write = store.write

    async def write_then_come_back(work):
        result = await write(work)
        if (await rows(store))["turns"] == 12:
            await write(lambda tx: tx.fetch("UPDATE sessions SET last_at = ?", time.time()))
        return result

    monkeypatch.setattr(store, "write", write_then_come_back)

    assert await prune(store, config(), time.time()) == 0
    assert [row[0] for row in await store.read("SELECT step FROM turns ORDER BY id")] == list(range(12))
