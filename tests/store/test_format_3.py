"""What format 3 records as runs go, its migration works out for a store of an earlier format."""

import sqlite3
import time
from contextlib import closing, suppress

import openai
import pytest
from msgspec import msgpack, to_builtins

from loopstop.analysis.reports.overview import read_overview
from loopstop.analysis.reports.runs import RunFilter, list_runs
from loopstop.config import Options, load
from loopstop.store import opened_store, schema
from loopstop.store.engines.engine import statements_from
from loopstop.store.links import decode_turn_state
from tests.admin import ask, latest_run, named
from tests.past import DAY, TOKENS, insert, write_run
from tests.provider import Reply, diligent, stubborn

ASSESSMENT_FIELDS = 21  # in format 2


@pytest.fixture
async def in_format_2(db, monkeypatch):
    """`await in_format_2(work)` writes to `db` while that is its format."""

    async def write(work):
        with monkeypatch.context() as earlier:
            earlier.setattr(schema, "MIGRATIONS", schema.MIGRATIONS[:2])
            async with opened_store(db) as store:
                await store.write(work)

    return write


def rows_in_format_2(path):
    """Without the columns of format 3, and with each run in the mode of its first request."""
    with closing(sqlite3.connect(path)) as new, closing(sqlite3.connect(":memory:")) as old:
        statements = statements_from(0, store="", id_type="INTEGER PRIMARY KEY", blob_type="BLOB")
        old.executescript(";".join(statements[: sum(map(len, schema.MIGRATIONS[:2]))]))
        new.row_factory = sqlite3.Row
        tables = {}
        for table in ("sessions", "runs", "turns", "key_days"):
            columns = ", ".join(column[1] for column in old.execute(f"PRAGMA table_info({table})"))
            tables[table] = [dict(row) for row in new.execute(f"SELECT {columns} FROM {table}")]
    for turn in tables["turns"]:
        turn["readings"] = msgpack.encode([each[:ASSESSMENT_FIELDS] for each in msgpack.decode(turn["readings"])])
    for run in tables["runs"]:
        first = next(turn for turn in tables["turns"] if turn["id"] == run["id"])
        run["enforced"] = int(decode_turn_state(first["trail"]).enforced)
    return tables


async def shown(db, now):
    async with opened_store(db) as store:
        overview = await read_overview(store, load(Options()), now)
        runs = (await list_runs(store, now, RunFilter(), None)).runs
    assert overview.costliest.total.dollars == pytest.approx(overview.spend.dollars)
    assert overview.costliest.total.tokens == overview.spend.tokens
    totals = (overview.spend, overview.by_status, overview.observed.ended.runs, overview.observed.asked.runs)
    return to_builtins((runs, totals))


async def test_runs_read_the_same_after_migration(provider, start_proxy, make_agent, db, in_format_2):
    budget = {"run": {"rounds": 9}}
    enforcing, observing = await start_proxy(policy=budget), await start_proxy(policy=budget | {"enforce": False})

    async def play(proxy, script, limit=12, **options):
        provider.script, agent = script, make_agent(proxy, **options)
        with suppress(openai.APIStatusError):
            await agent.run(limit=limit)
        return agent

    await play(observing, stubborn())
    await play(observing, stubborn(), 6, model="home-made")
    await play(enforcing, [Reply("Incorrect API key.", status=401)])
    await (await play(enforcing, stubborn())).run("Try again.", limit=1)
    for first, then in ((observing, enforcing), (enforcing, observing)):
        agent = await play(first, diligent(steps=20), 2)
        agent.client.base_url, agent.options["model"] = f"{then.url}/v1", "home-made"
        while len(agent.heard) < 11 and (await agent.step()).calls:
            pass
    agent = await play(enforcing, diligent(), 2, **named("nightly"))
    session = (await latest_run(enforcing))["session"]
    await ask(enforcing, f"/sessions/{session}/stop", "POST")
    await agent.step()
    await ask(enforcing, f"/sessions/{session}/resume", "POST")
    await agent.run("Go on.")

    async def copy(tx):
        for table, rows in rows_in_format_2(enforcing.db).items():
            await insert(tx, table, *rows)

    await in_format_2(copy)
    now = time.time()
    (runs, totals), (migrated_runs, migrated_totals) = await shown(enforcing.db, now), await shown(db, now)

    assert migrated_totals[1:] == totals[1:]
    assert migrated_totals[0] == pytest.approx(totals[0])
    for run, migrated in zip(runs, migrated_runs, strict=True):
        sure = run["sure_saving"] and dict.fromkeys(run["sure_saving"], 0)  # earlier releases did not note it
        assert migrated == run | {"saving": run["saving"] and pytest.approx(run["saving"]), "sure_saving": sure}


async def test_unpriced_tokens_go_to_the_day_on_which_they_were_used(db, in_format_2):
    days = (0, 1, 59, 60, 306, 307, 365, 1_037, 1_038)

    async def write(tx):
        for ago in days:
            run = await write_run(tx, "p", is_format_2=True, ago=ago * DAY + time.time() % DAY - DAY / 2)
            await tx.fetch("UPDATE turns SET money = 0 WHERE id = ?", run)

    await in_format_2(write)
    async with opened_store(db) as store:
        assert [tuple(row) for row in await store.read("SELECT unpriced FROM key_days")] == [(TOKENS,)] * len(days)


async def test_a_session_that_was_stopped_and_a_stop_that_was_sent_back_read_rightly(db, in_format_2):
    async def write(tx):
        await write_run(tx, is_format_2=True, session="held", ago=20)
        await tx.fetch("UPDATE sessions SET held = 1")
        await write_run(tx, "pssp", is_format_2=True, ago=10, name="ÉTÉ")
        await tx.fetch(
            "UPDATE runs SET state = 4, reason = 'loop', stopped_at = last_at, stopped_step = 3 WHERE steps = 4"
        )

    await in_format_2(write)
    async with opened_store(db) as store:
        sent_back, held = (await list_runs(store, time.time(), RunFilter(), None)).runs
        assert (await list_runs(store, time.time(), RunFilter(search="été"), None)).runs == [sent_back]

    assert (sent_back.steps, held.status, held.reason) == (3, "stopped", "operator")
