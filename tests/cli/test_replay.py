import json

import pytest
from click.testing import CliRunner

from loopstop.cli import main
from tests import saved
from tests.provider import stubborn


@pytest.fixture
def replay(tmp_path):
    def replay(content, *options):
        (path := tmp_path / "runs.jsonl").write_text(content)
        return CliRunner(env={"LOOPSTOP_EMBEDDER": "off"}).invoke(main, ["replay", str(path), *map(str, options)])

    return replay


STUCK = ("--opinion", "stuck")
BOTH = saved.json_lines(
    saved.chat(saved.LOOP, id="stuck"), saved.chat(saved.assessment(8), id="fine", outcome="success")
)


async def test_it_stops_a_run_where_the_proxy_does(replay, provider, proxy, make_agent, dialect):
    provider.script = stubborn(arguments=saved.LOOP[0][1])
    await make_agent(proxy, dialect).run(saved.TASK)

    row = json.loads(replay(json.dumps(saved.FORMATS[dialect](saved.LOOP)), "--json", *STUCK).stdout)

    assert row["stop"] == len(provider.asked) - 1
    assert row["notice"] == next(at for at, asked in enumerate(provider.asked) if asked.notices)
    assert row["saved_steps"] == 20 - row["stop"]


def test_check_fails_only_if_a_run_would_have_been_stopped(replay):
    assert replay(BOTH, "--check", *STUCK).exit_code == replay(BOTH, "--check", "--json", *STUCK).exit_code == 123
    assert replay(BOTH, "--check", "--opinion", "working").exit_code == 0
    assert replay(BOTH, "--check", "--explain", "fine", *STUCK).exit_code == 0


def test_it_shows_where_and_why_it_would_have_acted_and_the_saving(replay):
    result = replay(BOTH, *STUCK)

    assert result.exit_code == 0
    assert result.stdout.startswith("stuck: notice at step")
    assert "Loop: " in result.stdout
    assert "fine" not in result.stdout
    assert "2 transcripts, 30 steps" in result.stdout
    assert "success 0 of 1" in result.stdout
    assert "Saved: " in result.stdout


def test_by_default_it_marks_where_it_would_ask_and_goes_on_without_an_answer(replay):
    stuck, fine = map(json.loads, replay(BOTH, "--json").stdout.splitlines())

    assert (stuck["asked"], stuck["refusal"], stuck["stop"], fine["asked"]) == (3, None, None, None)
    assert "opinion at step 4" in replay(BOTH).stdout
    assert "a model would be asked here" in replay(BOTH, "--explain", "stuck").stdout


def test_a_bad_line_is_named_and_the_others_are_still_written(replay):
    result = replay(f"{BOTH}{{oops\n{BOTH}", "--json", *STUCK)

    assert result.exit_code == 1
    assert "runs.jsonl:3: not JSON" in result.stderr
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    assert [(row["id"], row["stop"] is None) for row in rows] == [("stuck", False), ("fine", True)] * 2


def test_explain_goes_step_by_step(replay):
    text = replay(BOTH, "--explain", "stuck", *STUCK).stdout

    parts = (saved.TASK, "1  progress", "2  stale", "repeats step 1", "[Loopstop notice]", "refused", "stopped")
    places = [text.index(part) for part in parts]
    assert places == sorted(places)


def test_an_unknown_id_is_an_error(replay):
    result = replay(BOTH, "--explain", "stuk")

    assert (result.exit_code, 'no transcript with the id "stuk"' in result.stderr) == (1, True)


def test_a_transcript_cannot_drive_the_terminal(replay):
    hostile = saved.chat([("se\x07arch", {}, "\x1b]0;owned\x07")] * 20, id="a\x07")

    for options in ((), ("--explain", "a\x07")):
        text = replay(json.dumps(hostile), *options, *STUCK).stdout
        assert "stop at step" in text
        assert "\x07" not in text


def test_it_takes_the_policy_of_a_key(replay, tmp_path):
    (config := tmp_path / "loopstop.toml").write_text("[keys.ci.policy.run]\nrounds = 5\n")
    healthy = json.dumps(saved.chat(saved.assessment(8)))

    row = json.loads(replay(healthy, "--json", "--config", config, "--key", "ci").stdout)

    assert (row["stop"], row["reason"]) == (4, "rounds")
    assert 'did you mean "ci"?' in replay(healthy, "--config", config, "--key", "cii").stderr
    assert "sk-secret" not in replay(healthy, "--config", config, "--key", "sk-secret").stderr
