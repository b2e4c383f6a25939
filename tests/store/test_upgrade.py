"""A store that a release wrote opens whole, and its conversations go on.

The folders `release_*/` never change. In each, `rows.sql` has what that release stored in front of the scripted model,
and `expected.json` has the agents' histories, the notices that the provider last saw, and the release's own reports.

- 0.1.0 (format 1): three unfinished loops, and one that it stopped.
- 0.2.0 (format 3), all under an issued key: five unfinished loops, a session locked after three stops, and an open
  breaker each in the proxy and in the MCP relay.
"""

import asyncio
import json
import sqlite3
import time
from contextlib import closing
from datetime import date
from pathlib import Path

import msgspec
import openai
import pytest

from loopstop.analysis.reports.overview import read_overview
from loopstop.analysis.reports.spend import Dimension, Period, read_spend
from loopstop.analysis.reports.timeline import read_timeline
from loopstop.analysis.reports.timeline.rows import rows_of
from loopstop.config import Options, load
from loopstop.mcp.breakers import SYNC_EVERY
from loopstop.mcp.http.endpoint import Endpoint
from loopstop.proxy.server.serving import running
from loopstop.store import base, open_store, opened_store, schema
from loopstop.store.accounts import MEASURES
from loopstop.store.engines.engine import statements_from
from tests.mcp.wire import error_text, request
from tests.past import insert
from tests.provider import Call, Reply, stubborn

FORMAT_1, FORMAT_3 = (Path(__file__).with_name(f"release_{version}") for version in ("0.1.0", "0.2.0"))
EXPECTED, EXPECTED_3 = (json.loads((folder / "expected.json").read_text()) for folder in (FORMAT_1, FORMAT_3))


async def restore(db, folder, version, change=""):
    """Fill `db` as the release of this format left it."""
    with pytest.MonkeyPatch.context() as release, closing(sqlite3.connect(":memory:")) as dump:
        release.setattr(schema, "MIGRATIONS", schema.MIGRATIONS[:version])
        dump.executescript(";".join(statements_from(0, store="", id_type="INTEGER PRIMARY KEY", blob_type="BLOB")))
        dump.executescript((folder / "rows.sql").read_text() + change)
        dump.row_factory = sqlite3.Row
        async with opened_store(db) as store:
            for (table,) in dump.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
                rows = [dict(row) for row in dump.execute(f"SELECT * FROM {table}")]
                await store.write(lambda tx, table=table, rows=rows: insert(tx, table, *rows))
    return db


@pytest.fixture
async def released(db):
    return await restore(db, FORMAT_1, 1)


@pytest.fixture
async def released_3(db, monkeypatch):
    """The clock goes on from where the release stopped, since a lock lasts only minutes."""
    offset = EXPECTED_3["now"] * 10**9 - time.time_ns()
    monkeypatch.setattr(time, "time_ns", lambda real=time.time_ns: real() + offset)
    monkeypatch.setattr(time, "time", lambda: time.time_ns() / 10**9)
    monkeypatch.setattr(base, "_last_id", 0)  # or later tests could get ids from this clock
    return await restore(db, FORMAT_3, 3)


@pytest.fixture
async def upgraded(released_3, start_proxy):
    return await start_proxy(db=released_3, **EXPECTED_3["settings"])


@pytest.fixture
def agent_of(upgraded, make_agent):
    """The agent of one of the conversations of format 3, where it left off."""

    def make(name, **options):
        conversation = EXPECTED_3["conversations"][name]
        agent = make_agent(upgraded, key="lsk-released", **conversation["agent"], **options)
        agent.history = list(conversation["history"])
        return agent

    return make


def assert_notices_in_place(asked, conversation):
    assert conversation["notices"]
    assert [[index, asked.history[index].text] for index, _ in conversation["notices"]] == conversation["notices"]


def as_far_as(old, new):
    """`new` without the fields that later releases have added."""
    if isinstance(old, dict):
        return {name: as_far_as(value, new[name]) for name, value in old.items()}
    return [as_far_as(*pair) for pair in zip(old, new, strict=True)] if isinstance(old, list | tuple) else new


async def test_every_run_reads_as_it_did(released):
    store = await open_store(released)
    timelines = {run: await read_timeline(store, 4e9, int(run)) for run in EXPECTED["timelines"]}
    await store.close()
    assert as_far_as(EXPECTED["timelines"], msgspec.to_builtins(timelines)) == EXPECTED["timelines"]
    [stopped] = [timeline for timeline in timelines.values() if timeline.run.stopped_at]
    events = [event.kind for row in rows_of(stopped) for event in row.events]
    assert events == ["notice", "notice", "refusal", "refusal", "stop"]


async def test_a_conversation_goes_on_with_its_notices_in_place(released, provider, start_proxy, make_agent, dialect):
    provider.script = [Reply(calls=[Call("read", {"page": 1})])]
    proxy = await start_proxy(db=released, retention="none")
    agent = make_agent(proxy, dialect, key="lsk-released", **({"store": False} if dialect == "responses" else {}))
    conversation = EXPECTED["conversations"][dialect]
    agent.history = list(conversation["history"])
    await agent.step()

    assert_notices_in_place(provider.asked[0], conversation)
    [record] = await proxy.recorded(1)
    assert str(record.run) in EXPECTED["timelines"]
    assert (record.key_name, record.step, record.run_spend.rounds) == ("ci", 4, 5)


async def spend_by_model(db):
    """It adds up to each key's day."""
    sums = ", ".join(f"SUM({column})" for column in MEASURES)
    async with opened_store(db) as store:
        before, after = [
            [
                tuple(row)
                for row in await store.read(f"SELECT key, day, {sums} FROM {table} GROUP BY 1, 2 ORDER BY 1, 2")
            ]
            for table in ("key_days", "spend_days")
        ]
        found = await read_spend(store, load(Options()), {}, Period(date.min, date.max), [Dimension.MODEL])
    assert [(*row[:2], pytest.approx(tuple(map(float, row[2:])))) for row in before] == [
        (*row[:2], tuple(map(float, row[2:]))) for row in after
    ]
    return {row.model: row.tokens for row in found.rows}


@pytest.mark.parametrize(("folder", "version"), [(FORMAT_1, 1), (FORMAT_3, 3)])
async def test_earlier_spend_keeps_its_totals_under_the_runs_model(db, folder, version):
    tokens = await spend_by_model(await restore(db, folder, version))
    assert tokens
    assert "" not in tokens


@pytest.mark.parametrize(
    ("change", "has_models"),
    [
        ("DELETE FROM turns WHERE step > 1", True),
        ("DELETE FROM turns", False),
        ("UPDATE key_days SET tokens = tokens - 1", False),  # as when a request ends after midnight
        ("UPDATE key_days SET notional = money / 2", False),
    ],
)
async def test_spend_that_the_turns_do_not_tell_goes_under_an_unknown_model(db, change, has_models):
    tokens = await spend_by_model(await restore(db, FORMAT_3, 3, change))
    assert tokens.pop("") > 0
    assert bool(tokens) == has_models


async def test_the_reports_of_format_3_read_as_they_did(released_3):
    config = load(Options(overrides=EXPECTED_3["settings"]))
    async with opened_store(released_3) as store:
        reports = {
            "timelines": {run: await read_timeline(store, 4e9, int(run)) for run in EXPECTED_3["timelines"]},
            "overview": await read_overview(store, config, EXPECTED_3["now"]),
        }
    for name, report in reports.items():
        assert as_far_as(EXPECTED_3[name], msgspec.to_builtins(report)) == EXPECTED_3[name]


@pytest.mark.parametrize("name", ["chat", "responses", "messages", "chain", "named"])
async def test_a_loop_goes_on_with_its_notices_evidence_and_spend(upgraded, agent_of, provider, name):
    provider.script = [Reply(calls=[Call("read", {"page": 1})])]
    provider.hold_responses(EXPECTED_3["stored_responses"])
    await agent_of(name).step()

    before = EXPECTED_3["conversations"][name]
    assert_notices_in_place(provider.asked[0], before)
    [record] = await upgraded.recorded(1)
    assert (record.run, record.key_name, record.step, record.loop_count) == (before["run"], "ci", 4, 3)
    assert record.run_spend.tokens == before["tokens"] + record.spend.tokens
    assert record.run_spend.money == before["money"] + record.spend.money


async def test_a_locked_session_stays_locked(agent_of, provider):
    with pytest.raises(openai.APIStatusError, match="stopped 3 times in a row"):
        await agent_of("locked").run("Keep looking.")
    assert not provider.asked


async def test_an_open_breaker_still_refuses_its_tool(agent_of, provider):
    provider.script, reached = stubborn("find"), []
    agent = agent_of("outage", tools={"find": lambda arguments: reached.append(arguments) or "Found."})
    await agent.run("Try the other pages.")
    assert not reached
    assert any("2 outages in a row" in notice for asked in provider.asked for notice in asked.notices)


async def test_an_open_mcp_breaker_still_refuses_its_tool(released_3, provider, http, monkeypatch):
    # A breaker belongs to its server's URL, so that has no port, and is reached through a forward proxy.
    monkeypatch.setenv("http_proxy", provider.url.removesuffix("/v1"))
    del http.headers["authorization"]
    settings = EXPECTED_3["settings"] | {"embedder": {"backend": "off"}}
    async with running(
        Options(upstream=provider.url, port=0, db=released_3, overrides=settings), mcp=Endpoint
    ) as proxy:
        await asyncio.sleep(2.5 * SYNC_EVERY)
        answer = await http.post(f"{proxy.url}/mcp/library", json=request(1, "tools/call", name="fetch"))
    assert "circuit breaker is open after 2 outages" in error_text(answer.json())
    assert not provider.asked
