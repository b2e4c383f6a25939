"""`loopstop runs`, `show`, `stop` and `resume`."""

import asyncio
import fcntl
import json
import os
import pty
import struct
import subprocess
import termios
from contextlib import suppress

import click
import pytest
from click.testing import CliRunner

from loopstop.cli import main
from loopstop.store.controls import Mark, mark_stop
from tests.admin import ask, named, token, visitor
from tests.commands import LOOPSTOP, environment
from tests.past import add_run
from tests.provider import diligent, stubborn

UNTRUSTED = "a\x1b[2J\nb\u202e"


@pytest.fixture
def command(db):
    return lambda *arguments: asyncio.to_thread(CliRunner().invoke, main, [*map(str, arguments), "--db", db])


def on_a_terminal(columns, *arguments):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    variables = {name: text for name, text in environment().items() if name not in ("COLUMNS", "NO_COLOR")}
    with (
        subprocess.Popen([*LOOPSTOP, *map(str, arguments)], stdout=theirs, env=variables),
        os.fdopen(ours, "rb", 0) as screen,
    ):
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # which is how a terminal says that it is closed
            while chunk := screen.read(4096):
                shown += chunk
    return shown.decode()


async def test_show_has_the_steps_the_notices_the_opinion_and_the_cause(provider, start_proxy, make_agent, db, command):
    proxy, provider.script = await start_proxy(db=db), stubborn()
    await make_agent(proxy).run()
    run = proxy.records[0].run

    text, written = (await command("show", run)).stdout, (await command("show", run, "--json")).stdout

    assert "   2  search  stale: the same call brought nothing new; repeats step 1" in text
    assert all(notice in text for notice in provider.asked[-1].notices)
    assert "Second opinion: stuck" in text
    assert f"Stopped after step 3: loop\n{proxy.records[-1].finding}" in text
    assert json.loads(written) == await ask(proxy, f"/runs/{run}")


async def test_marking_a_stop_wrong_shows_the_setting_for_its_own_tool(provider, start_proxy, make_agent, db, command):
    proxy, provider.script = await start_proxy(db=db), stubborn()
    await make_agent(proxy).run()
    run = proxy.records[0].run

    before, marked = await command("show", run), await command("show", run, "--mark", "wrong")

    assert "--mark wrong" in before.stdout
    assert '\n[policy.tools."search #' in marked.stdout and "\npolling = true" in marked.stdout
    assert "fingerprint" in marked.stdout
    assert (await ask(proxy, f"/runs/{run}"))["run"]["review"] == "wrong"


async def test_show_takes_whatever_a_user_would_paste(store, command):
    await add_run(store, session="00ff", name="Nightly Build", ago=60)
    run = await add_run(store, session="00ff", ago=30)
    await add_run(store, name="Nightly Build 2", ago=0)
    origin = "http://127.0.0.1:8787/loopstop"

    for words in (
        [f"{run}."],
        [f"`loopstop show {run}`"],
        [f"{origin}/runs/{run}?step=3#step-3"],
        [f"{origin}/runs?status=stopped&session=00ff"],
        ["00FF"],
        ["nightly", "BUILD"],
    ):
        assert (await command("show", *words)).stdout.startswith(f"Run {run}:"), words


async def test_a_name_that_two_keys_use_stops_nothing(store, command):
    for key in ("ci", "research"):
        await add_run(store, key=key, session=f"of-{key}", name="nightly")

    result = await command("stop", "nightly")

    assert result.exit_code == 1
    assert "of-ci  nightly  key ci" in result.stderr
    assert not await store.read("SELECT 1 FROM sessions WHERE held = 1")


async def test_of_names_that_differ_in_letter_case_the_one_as_typed_is_meant(store, command):
    runs = {name: await add_run(store, name=name) for name in ("Nightly", "nightly")}

    for name, run in runs.items():
        assert (await command("show", name)).stdout.startswith(f"Run {run}:")
    assert "several sessions" in (await command("show", "NIGHTLY")).stderr


async def test_stop_and_resume_reach_a_running_proxy(provider, start_proxy, make_agent, db, command):
    proxy, provider.script = await start_proxy(db=db), diligent()
    agent = make_agent(proxy, **named("nightly"))
    await agent.run(limit=2)
    run = proxy.records[0].run
    assert "Nothing to resume" in (await command("resume", run)).stdout

    assert "do not reach the provider" in (await command("stop", run)).stdout
    assert "already" in (await command("stop", "nightly")).stdout
    assert "By an operator" in (await command("runs")).stdout
    assert "An operator stopped" in (await agent.step()).text
    assert json.loads((await command("resume", run, "--json")).stdout)["held"] is False
    assert (await agent.run("Go on.")).text == "All pages are read."

    assert f"went on in run {proxy.records[-1].run}" in (await command("show", run)).stdout
    assert f"resumed; went on in {proxy.records[-1].run}" in (await command("runs")).stdout


async def test_stopping_an_observed_session_says_that_it_goes_on(start_proxy, make_agent, provider, db, command):
    proxy, provider.script = await start_proxy(db=db, profile="observe"), diligent()
    await make_agent(proxy).run(limit=1)

    assert "only observed" in (await command("stop", proxy.records[0].run)).stdout
    assert "Active" in (await command("runs")).stdout


async def test_a_session_without_a_name_is_called_by_its_id(store, command):
    await add_run(store, session="00ff")

    assert (await command("stop", "00ff")).stdout.startswith("Stopped the session 00ff of key ci.")
    assert (await command("resume", "00ff")).stdout.startswith("Resumed the session 00ff of key ci.")


@pytest.mark.parametrize(("reason", "is_said"), [("loop", True), ("tokens", False)])
async def test_show_and_the_page_mention_missing_embeddings_only_where_they_mattered(
    store, start_proxy, db, command, reason, is_said
):
    run = await add_run(store, stop=reason, degraded=1)
    proxy = await start_proxy(db=db)

    async with visitor(proxy, headers={"authorization": f"Bearer {token()}"}) as client:
        texts = (await command("show", run)).stdout, (await client.get(f"/runs/{run}")).text

    assert ["decided without embeddings" in text for text in texts] == [is_said, is_said]


async def test_runs_are_listed_filtered_and_paged(store, command):
    assert (await command("runs")).stderr == "There are no runs yet.\n"
    asked = await add_run(store, ago=40, enforced=0, asked_step=1, key="research")
    ended = await add_run(store, ago=30, enforced=0, stop="loop", finished=1)
    stopped = await add_run(store, ago=20, stop="tokens", name="Nightly")

    async def listed(*options):
        return [int(run["id"]) for run in json.loads((await command("runs", "--json", *options)).stdout)["runs"]]

    assert await listed() == [stopped, ended, asked]
    assert await listed("night") == await listed("--reason", "tokens") == [stopped]
    assert await listed("--status", "would_stop", "--days", "2") == await listed("--finished") == [ended]
    assert await listed("--asked") == await listed("--key", "research") == await listed("--before", ended) == [asked]
    first_page = await command("runs", "-n", "2")
    assert [line.split()[0] for line in first_page.stdout.splitlines()] == ["Run", str(stopped), str(ended)]
    assert f"--before {ended}" in first_page.stderr


async def test_untrusted_text_cannot_steer_the_terminal(store, db):
    untrusted = dict.fromkeys(("name", "key", "tool", "excerpt", "model", "finding"), UNTRUSTED)
    run = await add_run(store, "ppsss", stop="loop", **untrusted)
    await mark_stop(store, run, Mark.WRONG, 0)

    for arguments in (["runs"], ["show", str(run)], ["report"], ["stop", str(run)], ["resume", str(run)]):
        result = await asyncio.to_thread(CliRunner().invoke, main, [*arguments, "--db", db], color=True)
        assert "a\\x1b[2J\\nb\\u202e" in result.stdout
        assert "\x1b[2J" not in result.stdout
        assert "\u202e" not in result.stdout


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
async def test_a_narrow_terminal_gets_whole_ids_and_no_line_that_overflows(store, db):
    run = await add_run(store, "ppsss", stop="loop", name="a session with a rather long name")

    for arguments in (["runs"], ["show", run], ["report"]):
        shown = await asyncio.to_thread(on_a_terminal, 40, *arguments, "--db", db)
        assert "\x1b[" in shown
        assert str(run) in shown
        assert max(map(len, click.unstyle(shown).splitlines())) <= 40


@pytest.mark.parametrize("name", ["show", "stop", "resume"])
@pytest.mark.parametrize("text", ["3684123559878284902", "9" * 19, "", "%", "\udcff"])
@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
async def test_an_unknown_id_gets_one_line_that_names_the_store(store, db, command, name, text):
    await add_run(store)
    result = await command(name, text)

    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert f"{db} has no run or session" in result.stderr


@pytest.mark.parametrize("arguments", [["runs"], ["show", "1"], ["stop", "1"], ["resume", "1"]])
def test_a_store_that_does_not_exist_is_named_and_not_made(tmp_path, arguments):
    result = CliRunner().invoke(main, [*arguments, "--db", str(tmp_path / "tpyo.db")])

    assert result.exit_code == 1
    assert f"there is no store at {tmp_path / 'tpyo.db'}" in result.stderr
    assert not list(tmp_path.iterdir())
