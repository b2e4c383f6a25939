import asyncio
import json
import time

import pytest
from click.testing import CliRunner

from loopstop.cli import main
from loopstop.config import Options, load
from loopstop.store.retention import prune
from tests.commands import loopstop
from tests.past import DAY, add_run
from tests.provider import stubborn


async def report(*arguments):
    result = await asyncio.to_thread(CliRunner().invoke, main, ["report", *arguments])
    return result.exit_code, result.output


async def test_the_report_shows_stops_spend_and_whether_judgment_is_acted_on(store, db):
    await add_run(store, stop="loop")
    await add_run(store, awaited_tool="[red]build\x1b[2J", due_at=time.time() - 5)
    await add_run(store, "ppp", judgments="xxx", finished=1)
    await add_run(store, "pppp", judgments="+xx+", finished=1)

    _, text = await report("--db", db, "--judgments")
    _, written = await report("--db", db, "--json")

    for expected in ("4 runs since", "Loop", "$0.15", "[red]build\\x1b[2J", "Δ = +1.00"):
        assert expected in text
    data = json.loads(written)
    assert (data["runs"], data["spend"]["dollars"], data["judgments"]["delta"]["value"]) == (4, 0.15, 1.0)


@pytest.mark.parametrize("table", ["", "policy", "keys.ci.policy"])
async def test_the_judgments_are_shown_unasked_only_with_a_judge(store, db, tmp_path, table):
    await add_run(store, "ppp", judgments="xxx", finished=1)
    await add_run(store, "pppp", judgments="+xx+", finished=1)
    config = tmp_path / "loopstop.toml"
    config.write_text(f'[keys.ci]\nsha256 = "{"0" * 64}"\n' + f"[{table}.judge]\n" * bool(table))

    status, text = await report("--db", db, "--config", str(config))

    assert (status, "Chance of finishing" in text, "Δ" in text) == (0, bool(table), bool(table))


async def test_stops_made_with_embeddings_switched_off_are_counted_and_not_called_a_fault(
    provider, start_proxy, make_agent, db
):
    proxy, provider.script = await start_proxy(db=db, embedder={"backend": "off"}), stubborn()
    await make_agent(proxy).run()

    _, text = await report("--db", db)

    assert "\n1 stop made without embeddings\n" in text
    assert "Degraded" not in text


async def test_an_empty_store_is_no_error(store, db):
    status, text = await report("--db", db, "--days", "30")
    assert status == 0
    assert text.startswith("0 runs")


async def test_a_mistyped_path_is_named_and_no_store_is_made_there(tmp_path):
    status, text = await report("--db", str(tmp_path / "tpyo.db"))

    assert status == 1
    assert "tpyo.db" in text
    assert not list(tmp_path.iterdir())


async def test_the_report_totals_what_enforcing_would_have_saved(store, db):
    endless = await add_run(store, "p" * 10, stop="loop", enforced=0, stopped_step=4)
    await add_run(store, "p" * 10, stop="rounds", enforced=0, stopped_step=8, finished=1, key="research")
    await add_run(store, "p" * 10, enforced=0, asked_step=7, finished=1, key="research")
    await add_run(store, "p" * 10, stop="loop", enforced=0, stopped_step=1, ago=9 * DAY)
    await add_run(store, "p" * 10, stop="loop")

    _, text = await report("--db", db)
    observed = json.loads((await report("--db", db, "--json"))[1])["observed"]

    assert [" ".join(row.split()) for row in text.split("\n\n")[1].splitlines()[2:5]] == [
        "All keys 2 1 2 up to 11k up to $0.11",
        "ci 1 0 0 up to 6,000 up to $0.06",
        "research 1 1 2 up to 5,000 up to $0.05",
    ]
    assert "loopstop runs --status would_stop --days 7" in text
    assert observed["largest"][0]["id"] == str(endless)
    assert [(key["key"], key["ended"]["runs"], key["asked"]["runs"]) for key in observed["keys"]] == [
        ("ci", 1, 0),
        ("research", 1, 1),
    ]


async def test_a_saving_is_deleted_with_its_run(store):
    for days in (50, 1):
        kept = await add_run(store, "pppp", stop="loop", enforced=0, stopped_step=1, ago=days * DAY)
    await prune(store, load(Options()), time.time())
    assert [run for (run,) in await store.read("SELECT run FROM skipped")] == [kept]


async def test_a_period_longer_than_the_retention_has_all_its_spend_and_says_that_runs_are_gone(db, store):
    await add_run(store, ago=50 * DAY)
    await prune(store, load(Options()), time.time())

    long, short = [(await loopstop("report", "--db", db, "--days", days)).out for days in ("60", "7")]

    assert "3 rounds" in long and "Spend covers the whole period" in long
    assert "Spend covers" not in short
