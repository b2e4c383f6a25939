"""`replay` and `calibrate` on a user's own history."""

import gzip
import json
import os
import pty
import subprocess
import tomllib

import pytest
from click.testing import CliRunner

from loopstop.cli import main
from loopstop.cli.reading import workers
from loopstop.guard.lineage.position import LOCK_SECONDS
from tests import saved
from tests.commands import LOOPSTOP, environment, loopstop
from tests.guard.scripts import prose
from tests.sessions import DOLLARS, PRICES, TOKENS, WRITERS, Atif, ClaudeCode, Codex

HEALTHY = saved.assessment(8)
NEXT = f"Now for something else. {prose(99)}"
STUCK = ("--opinion", "stuck")
every_format = pytest.mark.parametrize("writer", WRITERS)


@pytest.fixture
def folder(tmp_path):
    (path := tmp_path / "history").mkdir()
    return path


@pytest.fixture
def run(folder, tmp_path):
    def run(*options, command="replay", config=""):
        (file := tmp_path / "loopstop.toml").write_text(PRICES + config)
        arguments = [command, str(folder), "--config", str(file), *options]
        return CliRunner(env={"LOOPSTOP_EMBEDDER": "off"}).invoke(main, arguments, catch_exceptions=False)

    return run


@pytest.fixture
def rows(run):
    return lambda *options, **more: [json.loads(line) for line in run("--json", *options, **more).stdout.splitlines()]


def loop(steps):
    return saved.LOOP[:1] * steps


@every_format
def test_a_stop_saves_the_rest_of_its_run_and_the_session_goes_on(folder, rows, writer):
    writer().task(saved.TASK, loop(20)).task(NEXT, HEALTHY).task(saved.TASK, loop(40)).save(folder)
    (folder / "plain.json").write_text(json.dumps(saved.chat(loop(20))))

    row, plain = sorted(rows(*STUCK), key=lambda row: row["session"] is None)

    first, last = row["runs"]
    assert (first["stop"], last["start"]) == (plain["stop"], 30)
    assert row["saved_steps"] == (20 - first["stop"]) + (70 - last["stop"])
    assert (row["steps"], row["tokens"], row["saved_tokens"]) == (71, 71 * TOKENS, row["saved_steps"] * TOKENS)
    assert (row["dollars"], row["saved_dollars"]) == pytest.approx((71 * DOLLARS, row["saved_steps"] * DOLLARS))


def test_the_summary_keeps_sure_stops_apart_from_those_that_depend_on_an_opinion(folder, run, rows):
    for steps in (loop(20), loop(100), loop(250), HEALTHY):
        ClaudeCode().task(saved.TASK, steps).save(folder)
    sure, leash, most = (
        sum(row["saved_steps"] for row in rows("--opinion", each)) for each in ("working", "none", "stuck")
    )

    summary = run().stdout.rpartition("\n\n")[2]

    assert 0 < sure < leash < most
    assert "4 sessions, 382 steps" in summary
    assert f"Spent: ${382 * DOLLARS:.2f} and 3.86M tokens" in summary
    assert f"Surely ended: 1 run (loop 1)\n    Saved: {sure} steps, ${sure * DOLLARS:.2f} and " in summary
    assert "Opinion asked: 2 other runs" in summary
    assert f"Without an opinion: 1 more ended and 1 sooner, saving a further {leash - sure} steps" in summary
    undeclared, declared = (
        sum(row["saved_steps"] for row in rows("--opinion", each)) for each in ("undeclared", "declared")
    )
    assert sure <= declared < leash < undeclared < most
    assert f"never declares: 2 more ended and 1 sooner, saving a further {undeclared - sure} steps" in summary
    assert (
        f"STUCK: 2 more ended and 1 sooner, saving a further {most - sure} steps, ${(most - sure) * DOLLARS:.2f}"
        in summary
    )


@every_format
def test_waiting_is_told_by_the_clock(folder, rows, writer):
    for wait in (0.1, 60):
        writer().task(saved.TASK, loop(100), wait).save(folder)

    assert sorted(row["stop"] is None for row in rows()) == [False, True]


@pytest.mark.parametrize(("limit", "reason"), [("dollars = 0.3", "dollars"), ('time = "5m"', "time")])
def test_budgets_go_by_the_recorded_usage_and_times(folder, run, rows, limit, reason):
    Codex().task(saved.TASK, saved.assessment(30), wait=20).save(folder)

    [row] = rows(config=f"[policy.run]\n{limit}")

    assert (row["reason"], 9 <= row["stop"] <= 15) == (reason, True)


@every_format
def test_a_loop_is_followed_through_compactions(folder, rows, writer):
    session = writer().say(saved.TASK)
    for _ in range(40):
        session.work(loop(2)).compact()
    session.save(folder)

    assert rows()[0]["reason"] == "loop"
    assert rows()[0]["stop"] < 80


def test_a_loop_through_a_hook_is_stopped(folder, rows):
    session = ClaudeCode().say(saved.TASK)
    for _ in range(12):
        session.answer("I am done.").say("Stop hook feedback: keep going.", 0.1, isMeta=True)
    session.save(folder)

    [row] = rows(*STUCK)

    assert (row["reason"], row["stop"] is not None, row["saved_steps"]) == ("loop", True, 0)


def test_a_healthy_task_after_many_stops_is_not_counted_as_saved(folder, rows):
    session = ClaudeCode()
    for _ in range(5):
        session.task(saved.TASK, loop(30)).time(LOCK_SECONDS)
    session.save(folder)
    [before] = rows(*STUCK)
    session.task(NEXT, HEALTHY).save(folder)

    [after] = rows(*STUCK)

    assert (len(after["runs"]), after["saved_steps"]) == (5, before["saved_steps"])


def test_the_lock_turns_away_a_task_straight_after_three_stops_and_that_saves_nothing(folder, rows):
    session = ClaudeCode()
    for _ in range(3):
        session.task(saved.TASK, loop(30))
    session.save(folder)
    [before] = rows(*STUCK)
    session.task(NEXT, HEALTHY).save(folder)

    [after] = rows(*STUCK)

    locked = after["runs"][3]
    assert locked["stop"] == locked["start"] and "3 times in a row" in locked["finding"]
    assert after["saved_steps"] == before["saved_steps"]


def test_a_sessions_budget_ends_it_once(folder, rows):
    ClaudeCode().task(saved.TASK, HEALTHY).task(NEXT, HEALTHY).task("And more.", HEALTHY).save(folder)

    [row] = rows(config="[policy.session]\nrounds = 5")

    assert ([each["stop"] for each in row["runs"]], row["saved_steps"]) == ([4], 22)


@every_format
def test_after_a_stop_a_short_message_lets_the_agent_try_again(folder, rows, writer):
    writer().task(saved.TASK, loop(20)).task("Keep going.", loop(4)).save(folder)

    assert [each["stop"] is not None for each in rows(*STUCK)[0]["runs"]][:2] == [True, False]


def test_a_refusal_does_not_swallow_the_users_next_message(folder, rows):
    (folder / "plain.json").write_text(json.dumps(saved.chat(loop(20))))
    refusal = rows(*STUCK)[0]["refusal"]
    ClaudeCode().say(saved.TASK).work(loop(refusal + 1)).task(NEXT, HEALTHY).save(folder)

    row, _ = rows(*STUCK)

    assert (row["refusal"], row["stop"], row["steps"]) == (refusal, None, refusal + 10)


@every_format
def test_what_a_fork_repeats_counts_once(folder, run, writer):
    session = writer().task(saved.TASK, loop(20))
    session.save(folder)
    alone = run(*STUCK).stdout
    session.fork().task(NEXT, HEALTHY).save(folder)
    session.fork().task(NEXT, HEALTHY[:2]).save(folder)

    text = run(*STUCK).stdout

    assert "3 sessions, 33 steps" in text
    assert f"Spent: ${33 * DOLLARS:.2f}" in text
    assert text.count("stop at step") == 1
    assert text.partition("Saved: ")[2].partition("(")[0] == alone.partition("Saved: ")[2].partition("(")[0]


@pytest.mark.parametrize("steps_before", [2, 4, 12])
def test_a_run_that_goes_on_in_another_file_is_one_run(folder, run, steps_before):
    session = ClaudeCode().say(saved.TASK).work(loop(steps_before))
    session.fork().work(loop(20)).save(folder)
    alone = run().stdout
    for modified in (0, 2**32):
        os.utime(session.save(folder), (modified, modified))

        assert run().stdout.partition("  Surely")[2] == alone.partition("  Surely")[2]


@pytest.mark.parametrize("writer", [ClaudeCode, Codex])
def test_sub_agents_are_judged_apart_and_belong_to_their_session(folder, run, writer):
    session = writer().task(saved.TASK, HEALTHY)
    session.save(folder)
    for steps in (HEALTHY, HEALTHY, loop(20)):
        writer(parent=session).task(saved.TASK, steps).save(folder)

    text = run(*STUCK).stdout

    assert "1 session with 3 sub-agents, 48 steps" in text
    assert (text.count("stop at step"), text.startswith(f"{session.id}/")) == (1, True)


def test_a_session_that_is_also_kept_as_a_trajectory_counts_once(folder, run):
    session, trajectory = ClaudeCode().task(saved.TASK, HEALTHY), Atif().task(saved.TASK, HEALTHY)
    trajectory.fields["session_id"] = session.id
    session.save(folder)
    trajectory.save(folder)

    assert "1 session, 9 steps" in run().stdout


def test_unpriced_tokens_are_shown_apart_from_dollars(folder, run):
    ClaudeCode().task(saved.TASK, HEALTHY).save(folder)
    ClaudeCode("home-made").task(saved.TASK, []).save(folder)

    assert "Spent: $0.18 and 101k tokens, of which 10.1k unpriced" in run().stdout


def test_other_files_in_a_folder_are_skipped_quietly(folder, run):
    ClaudeCode().task(saved.TASK, HEALTHY).save(folder)
    others = {
        "notes.md": "# Notes",
        "settings.json": '{\n  "input": "keyboard"\n}',
        "history.jsonl": '{"display": "hello", "sessionId": "1"}\n{"display": "wor',
        "tool-result.json": '[{"type": "text", "text": "42"}]',
        "empty.jsonl": "",
        "commented.json": "// no JSON\n{}",
        "deep.json": "[" * 100_000,
    }
    for name, content in others.items():
        (folder / name).write_text(content)
    (folder / "._runs.json").write_bytes(b"\0\5\x16\7" + bytes(range(256)))
    (folder / "dangling.json").symlink_to("nowhere")
    (folder / "cycle").symlink_to(folder)
    os.mkfifo(folder / "pipe.jsonl")

    result = run()

    assert (result.exit_code, result.stderr) == (0, "")
    assert result.stdout.startswith("1 session, 9 steps")


def test_damage_to_a_file_of_ours_is_reported_in_a_folder_too(folder, run):
    (folder / "runs.jsonl").write_text("{oops\n" + saved.json_lines(saved.chat(HEALTHY)))
    (folder / "trajectory.json").write_text(Atif().task(saved.TASK, HEALTHY).text()[:-40])

    result = run()

    assert (result.exit_code, "1 transcript" in result.stdout) == (1, True)
    assert "runs.jsonl:1: not JSON" in result.stderr
    assert "trajectory.json:" in result.stderr


def test_each_file_in_a_folder_that_may_be_a_transcript_and_cannot_be_read_is_named(folder, run):
    text = json.dumps(saved.chat(HEALTHY))
    damaged = {
        "cut.json.gz": gzip.compress(text.encode())[:-40],
        "garbled.json.gz": b"\x1f\x8b" + bytes(range(256)),
        "garbled.json.zst": b"\x28\xb5\x2f\xfd" + bytes(range(256)),
        "cut.json": text[:-40].encode(),
        "roles.json": text.replace('"assistant"', '"robot"').encode(),
        "nested.json": f'{{"log": {text}}}'.encode(),
        "wide.json.gz": gzip.compress(text.encode("utf-16")),
        **{f"{name}.json": text.encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be")},
    }
    for name, content in (damaged | {"good.json": text.encode()}).items():
        (folder / name).write_bytes(content)

    result = run()

    assert (result.exit_code, "1 transcript" in result.stdout) == (1, True)
    assert [name for name in damaged if f"/{name}:" not in result.stderr] == []


def test_a_folder_without_sessions_is_an_error(run):
    result = run()

    assert (result.exit_code, "there is no transcript in" in result.stderr) == (1, True)


def test_explain_goes_through_each_run_of_a_session(folder, run):
    session = ClaudeCode().task(saved.TASK, loop(20)).task("Read \x07it.", HEALTHY)
    session.save(folder)

    text = run("--explain", session.id, *STUCK).stdout

    parts = (f"Task  {saved.TASK}", "2  stale", "stopped", "more steps", "Task  Read it.", "22  progress")
    places = [text.index(part) for part in parts]
    assert places == sorted(places)


async def test_several_processes_give_what_one_does(folder, run, tmp_path, monkeypatch):
    long = [(tool, arguments, result + " " * 30_000) for tool, arguments, result in loop(20)]
    for writer in WRITERS:
        (session := writer().task(saved.TASK, long)).save(folder)
        session.fork().task(NEXT, HEALTHY).save(folder)
    (folder / "runs.jsonl").write_text(saved.json_lines(*(saved.chat(long, id=n) for n in range(4))) + "{oops\n")
    monkeypatch.setattr(workers, "MAX_WORKERS", 1)

    for command in ("replay", "calibrate"):
        alone = run(command=command)
        shared = await loopstop(command, folder, "--config", tmp_path / "loopstop.toml")

        assert (shared.status, shared.out, shared.err) == (1, alone.stdout, alone.stderr)


def test_a_terminal_gets_a_progress_bar(folder):
    ClaudeCode().task(saved.TASK, HEALTHY).save(folder)
    ours, theirs = pty.openpty()

    subprocess.run([*LOOPSTOP, "replay", folder], stderr=theirs, env=environment(TERM="xterm"), check=True)

    assert b"100%" in os.read(ours, 2**16)
    os.close(ours)
    os.close(theirs)


async def test_a_missing_embedding_model_is_not_fetched(folder, provider, tmp_path):
    searches = [("search", {"query": f"the {word} report"}, "No results.") for word in ("quarterly", "third", "last")]
    ClaudeCode().task(saved.TASK, searches).save(folder)
    hub = {"HF_ENDPOINT": provider.url, "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"}

    ran = await loopstop("replay", folder, LOOPSTOP_EMBEDDER="", **hub)

    assert (ran.status, provider.asked) == (0, [])
    assert ran.err.startswith("Without embeddings, the guard only counts repeats")


@every_format
def test_calibrate_takes_a_session_as_one_sample_with_dollars_and_time(folder, run, rows, writer):
    for _ in range(3):
        (session := writer().task(saved.TASK, HEALTHY, wait=20).task(NEXT, HEALTHY[:2])).save(folder)
    if writer is not Atif:
        session.fork().task(NEXT, HEALTHY[:1]).save(folder)
        writer(parent=session).task(saved.TASK, HEALTHY[:3]).save(folder)

    text = run(
        "--risk", "90%", "--confidence", "10%", "--limit", "dollars", "--limit", "time", command="calibrate"
    ).stdout

    assert "Read 3 runs: 3 healthy" in text
    assert tomllib.loads(text)["policy"]["run"].keys() == {"dollars", "time"}
    assert f"${sum(row['dollars'] for row in rows()):.2f}\n" in text
    assert [row["stop"] for row in rows(config=text)] == [None] * len(rows())


def test_calibrate_sets_no_dollar_limit_if_a_model_has_no_price(folder, run):
    session = ClaudeCode().task(saved.TASK, HEALTHY)
    session.model = "home-made"
    session.task(NEXT, HEALTHY).save(folder)

    assert "dollars" not in tomllib.loads(run(command="calibrate").stdout)["policy"]["run"]
