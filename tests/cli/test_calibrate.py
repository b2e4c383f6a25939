import asyncio
import tomllib

import pytest
from click.testing import CliRunner

from loopstop.analysis.calibration import RunHealth
from loopstop.analysis.samples import stored_samples
from loopstop.cli import main
from loopstop.config import Options, load
from tests import saved
from tests.past import add_run, sha256
from tests.provider import diligent

LOOSE = ("--risk", "50%", "--confidence", "0.5")


def calibrate(*arguments):
    return CliRunner().invoke(main, ["calibrate", *map(str, arguments)])


@pytest.fixture
def file_of(tmp_path):
    def write(transcripts):
        (path := tmp_path / "runs.jsonl").write_text(saved.json_lines(*transcripts))
        return path

    return write


def test_it_prints_toml_beside_the_percentile_rule(file_of):
    healthy = [saved.chat(saved.assessment(1 + n % 6)) for n in range(124)]

    result = calibrate(file_of([*healthy, saved.chat(saved.LOOP, outcome="failure")]), "--risk", "5%")

    run = tomllib.loads(result.stdout)["policy"]["run"]
    assert (run.keys(), run["rounds"], run["tool_calls"]) == ({"rounds", "tool_calls", "tokens"}, 8, 7)
    assert "With 95% confidence these limits stop at most 5% of healthy runs" in result.stdout
    assert "95th percentile + 20%" in result.stdout
    assert "124 healthy, 1 unhealthy" in result.stdout


def test_with_too_few_runs_the_limits_are_provisional_and_it_says_how_many_are_needed(file_of):
    result = calibrate(file_of([saved.chat(saved.assessment(2))] * 123 + [saved.chat(saved.assessment(8))]))

    assert (result.exit_code, tomllib.loads(result.stdout)["policy"]["run"]["rounds"]) == (0, 20)
    assert result.stdout.startswith("# PROVISIONAL")
    assert "# Provisional, with no guarantee" in result.stdout.partition("[policy.run]")[2]
    assert "these limits stop at most" not in result.stdout
    assert "628 healthy ones are needed, 504 more" in result.stdout
    assert "enough for --risk 5%" in result.stdout
    assert "provisional" in result.stderr


def test_without_a_healthy_run_there_are_no_limits(file_of):
    result = calibrate(file_of([saved.chat(saved.LOOP, outcome="failure")]))

    assert (result.exit_code, result.stdout) == (1, "")
    assert "no healthy run" in result.stderr


async def test_a_transcript_that_a_budget_ended_was_cut_short(file_of, provider, start_proxy, make_agent):
    provider.script = diligent(20)
    agent = make_agent(await start_proxy(policy={"run": {"rounds": 3}}))
    await agent.run()

    assert "0 healthy, 1 cut short" in calibrate(file_of([agent.history])).stderr


@pytest.mark.parametrize("risk", ["5", "0", "100%", "nan", "few"])
def test_a_risk_that_could_be_misread_is_refused(risk):
    assert "such as 5%" in calibrate("--risk", risk).stderr


def test_a_mistyped_store_is_not_created(tmp_path):
    result = calibrate("--db", tmp_path / "typo.db")

    assert "there is no store at" in result.stderr
    assert not (tmp_path / "typo.db").exists()


async def test_limits_from_the_store_let_the_same_runs_through(provider, proxy, start_proxy, make_agent, tmp_path):
    provider.script = diligent(5)
    for number in range(10):
        await make_agent(proxy).run(f"Read book {number}.")
    await proxy.stop()

    result = await asyncio.to_thread(calibrate, "--db", proxy.db, *LOOSE)

    assert tomllib.loads(result.stdout)["policy"]["run"].keys() == {"rounds", "tool_calls", "tokens", "dollars", "time"}
    (config := tmp_path / "calibrated.toml").write_text(result.stdout)
    calibrated = await start_proxy(config=config, policy={"run": {"time": "none"}})
    assert (await make_agent(calibrated).run("Read book 0 again.")).text == "All pages are read."
    provider.script = diligent(9)
    assert "[loopstop]" in (await make_agent(calibrated).run("Read a longer book.")).text


async def test_a_key_has_the_runs_that_it_made_before_it_got_its_name(store, db, tmp_path):
    await add_run(store, key="sk-1", key_name="")
    await add_run(store, key="sk-2", key_name="")
    (config := tmp_path / "named.toml").write_text(f'keys.nightly.sha256 = "{sha256("sk-1")}"')

    result = await asyncio.to_thread(calibrate, "--db", db, "--config", config, "--key", "nightly")

    assert "Read 1 run: 1 healthy." in result.stdout
    assert "rounds" in tomllib.loads(result.stdout)["keys"]["nightly"]["policy"]["run"]


async def test_the_marks_of_the_review_decide_what_is_healthy(store):
    cases = {
        "ran": ({}, [RunHealth.HEALTHY]),
        "still going": ({"ago": 5}, []),
        "just finished": ({"ago": 5, "finished": 1}, [RunHealth.HEALTHY]),
        "looped": ({"stop": "loop"}, [RunHealth.UNHEALTHY]),
        "wrongly stopped": ({"stop": "loop", "review": "wrong"}, [RunHealth.CUT_SHORT]),
        "wrongly suspected": ({"stop": "loop", "review": "wrong", "enforced": 0}, [RunHealth.HEALTHY]),
        "out of budget": ({"stop": "tokens"}, [RunHealth.CUT_SHORT]),
        "over budget, observed": ({"stop": "tokens", "enforced": 0}, [RunHealth.HEALTHY]),
        "rightly out of budget": ({"stop": "tokens", "review": "right"}, [RunHealth.UNHEALTHY]),
    }
    for key, (columns, _) in cases.items():
        await add_run(store, key=key, **columns)

    health = {key: [sample.health for sample in await stored_samples(store, load(Options()), key)] for key in cases}

    assert health == {key: expected for key, (_, expected) in cases.items()}
