"""`loopstop status`, and the names and counts of runs that it shares with the other lists."""

import asyncio
import json
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest
from click.testing import CliRunner

from loopstop import status_line
from loopstop.cli import main
from loopstop.guard.spending.spend import DOLLAR
from loopstop.guard.verdicts import State
from tests.admin import receiving
from tests.commands import finish, loopstop, start
from tests.provider import Call, Reply, stubborn

SESSION = "0b8e6a52-7c1d-4f0e-9a3b-5d2c8e7f1a64"
FOLDER = "<b>shop\x1b[2J"
NAME = "Claude Code in <b>shop\\x1b[2J"
READING = Reply(calls=[Call("read", {"page": 1})])


@pytest.fixture(autouse=True)
def _own_agents(tmp_path, monkeypatch):
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(tmp_path))
    monkeypatch.setenv("CODEX_HOME", str(tmp_path))


@pytest.fixture
async def proxy(start_proxy):
    return await start_proxy(folders=True)


@pytest.fixture
def config(proxy, tmp_path):
    file = tmp_path / "loopstop.toml"
    file.write_text(f'db = "loopstop.db"\nport = {proxy.url.rpartition(":")[2]}')
    return file


@pytest.fixture
def command(config):
    async def command(*arguments, typed=None):
        result = await asyncio.to_thread(CliRunner().invoke, main, [*arguments, "--config", str(config)], typed)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.stdout

    return command


@pytest.fixture
def line(command):
    async def line(session=SESSION):
        return (await command("status", "--line", typed=json.dumps({"session_id": session}))).rstrip("\n")

    return line


@pytest.fixture
def claude(make_agent):
    def claude(proxy, **options):
        options.setdefault("system", f"Your environment:\n - Primary working directory: /home/private/{FOLDER}\n")
        return make_agent(proxy, "messages", headers={"x-claude-code-session-id": SESSION}, **options)

    return claude


async def take_step(agent):
    agent.say("Find the report.")
    await agent.step()


async def test_a_stop_is_shown_once_and_the_line_does_not_count_as_a_look(provider, proxy, claude, command, line):
    provider.script = stubborn()
    await claude(proxy).run()

    assert (await line()).startswith("Loopstop: stopped (loop) · <$0.01")
    first, second = await command("status"), await command("status")
    assert "The proxy is up" in first
    assert "Stopped since you last looked: 1" in first and NAME in first
    assert "Stopped since you last looked: nothing." in second

    await command("resume", SESSION)
    assert (await line()).startswith("Loopstop: healthy")
    await command("stop", SESSION)
    assert (await line()).startswith("Loopstop: stopped (operator)")


async def test_titles_are_charged_but_are_no_runs(provider, proxy, claude, make_agent, command, tmp_path):
    (tmp_path / "settings.json").write_text(json.dumps({"env": {"ANTHROPIC_BASE_URL": proxy.url}}))
    provider.script = lambda asked: READING if asked.tools else Reply("A title")
    await take_step(make_agent(proxy, tools={}))  # someone's own script
    await take_step(claude(proxy))
    await take_step(claude(proxy, tools={}, system="Name this session."))
    records = await proxy.recorded(3)

    status, report = await command("status", "--json"), await command("report", "--json")
    assert (status["up"], status["agents"], status["running_total"]) == (True, ["Claude Code"], 2)
    assert [run["name"] for run in status["running"]] == [NAME, ""]
    assert (report["runs"], report["spend"]["tokens"]) == (2, sum(record.spend.tokens for record in records))
    assert len((await command("runs", "--json"))["runs"]) == 2
    assert [run["id"] for run in (await command("runs", "code in <B>sh", "--json"))["runs"]] == [str(records[1].run)]
    assert (await command("show", SESSION, "--json"))["run"]["id"] == str(records[1].run)
    assert (await command("stop", SESSION, "--json"))["runs"] == 1
    assert (await command("status", "--json"))["stopped_total"] == 1


async def test_alerts_name_the_run(provider, start_proxy, claude, logged):
    provider.script = stubborn()
    async with receiving() as receiver:
        proxy = await start_proxy(folders=True, webhook=receiver.url)
        await claude(proxy).run()
        await proxy.stop()
    (message,) = receiver.messages
    assert message["loopstop"]["name"] == NAME
    assert "(Claude Code in &lt;b&gt;shop" in message["text"]
    events = map(json.loads, logged.getvalue().splitlines())
    assert [event["name"] for event in events if event["event"] == "alert"] == [NAME]


@pytest.mark.parametrize("folders", [False, True])
async def test_only_the_last_part_of_a_folder_is_stored_and_only_on_request(provider, start_proxy, claude, folders):
    provider.script = [READING]
    proxy = await start_proxy(folders=folders)
    await claude(proxy).run(limit=2)
    await proxy.stop()
    stored = Path(proxy.db).read_bytes()
    assert (b"shop" in stored, b"private" in stored) == (folders, False)
    assert [bool(record.label.folder) for record in proxy.records] == [folders, False]


async def test_the_line_has_the_plans_current_windows(provider, proxy, claude, line):
    headers = {}
    for name, used in (("5h", 0.42), ("7d", 0.1)):
        prefix = f"anthropic-ratelimit-unified-{name}"
        headers |= {f"{prefix}-utilization": str(used), f"{prefix}-reset": str(int(time.time()) + 7200)}
    provider.script = [Reply("Done.", headers=headers)]
    await claude(proxy, key="sk-ant-oat01-first").run()

    assert (await line()).endswith(" notional · plan 5h 42%, 7d 10%")
    assert await line("another") == "Loopstop: nothing guarded yet"
    with closing(sqlite3.connect(proxy.db)) as store, store:
        store.execute("UPDATE plan_windows SET resets_at = 1 WHERE name = '5h'")
    assert (await line()).endswith("plan 7d 10%")


async def test_whatever_is_broken_there_is_an_answer(proxy, config, command, line):
    for typed in ("", "[]", "{", b"\xff"):
        assert "no session_id" in await command("status", "--line", typed=typed)
    await proxy.stop()
    with closing(sqlite3.connect(proxy.db)) as store:
        store.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE")
        assert await line() == "Loopstop: proxy down · the store cannot be read now"
    Path(proxy.db).unlink()
    assert await line() == "Loopstop: proxy down · no store yet"
    said = await command("status")
    assert "The proxy is down" in said and "there is no store" in said
    assert not Path(proxy.db).exists()
    config.write_text("port =")
    assert await line() == "Loopstop: the configuration cannot be read"


async def test_a_mistake_in_the_file_is_named_with_what_it_means_for_the_proxy(config):
    config.write_text("prot = 1\n")
    ran = await loopstop("status", "--config", config)
    assert ran.status == 1
    assert 'did you mean "port"?' in ran.err and "keeps its earlier settings" in ran.err


def test_the_line_needs_no_standard_input(config, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", None)  # as when it is closed
    status_line.show(config)
    assert "no session_id" in capsys.readouterr().out


async def test_the_line_imports_nothing_slow(config):
    process = await start("status", "--line", LOOPSTOP_CONFIG=str(config), PYTHONPROFILEIMPORTTIME="1")
    ran = await finish(process)
    imported = {row.rpartition("|")[2].strip() for row in ran.err.splitlines()}
    assert ran.out.startswith("Loopstop: ") and "sqlite3" in imported
    assert not imported & {"asyncio", "click", "msgspec"}


def test_the_line_has_the_guards_states_and_unit_of_money():
    assert (tuple(state.name.lower() for state in State), DOLLAR) == (status_line.STATES, status_line.DOLLAR)
