"""A store that release 0.1.0 wrote opens whole, and its conversations go on.

`release_0.1.0/` never changes. `rows.sql` has what that release stored of three unfinished loops and one that it
stopped. `expected.json` has the agents' histories, the notices that the provider last saw, and the release's timelines.
"""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from loopstop.analysis.reports.timeline import read_timeline
from loopstop.analysis.reports.timeline.rows import rows_of
from loopstop.store import open_store, schema
from loopstop.store.engines.migrate import statements_from
from tests.past import insert
from tests.provider import Call, Reply

RELEASE = Path(__file__).with_name("release_0.1.0")
EXPECTED = json.loads((RELEASE / "expected.json").read_text())


@pytest.fixture
async def released(db, monkeypatch):
    """`db`, as the release left it."""
    with monkeypatch.context() as release, closing(sqlite3.connect(":memory:")) as dump:
        release.setattr(schema, "MIGRATIONS", schema.MIGRATIONS[:1])
        dump.executescript(";".join(statements_from(0, store="", id_type="INTEGER PRIMARY KEY", blob_type="BLOB")))
        dump.executescript((RELEASE / "rows.sql").read_text())
        dump.row_factory = sqlite3.Row
        store = await open_store(db)
        for (table,) in dump.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
            rows = [dict(row) for row in dump.execute(f"SELECT * FROM {table}")]
            await store.write(lambda tx, table=table, rows=rows: insert(tx, table, *rows))
        await store.close()
    return db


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

    history = provider.asked[0].history
    assert conversation["notices"]
    assert [[index, history[index].text] for index, _ in conversation["notices"]] == conversation["notices"]
    [record] = await proxy.recorded(1)
    assert str(record.run) in EXPECTED["timelines"]
    assert (record.key_name, record.step, record.run_spend.rounds) == ("ci", 4, 5)
