import asyncio
import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from loopstop.cli.exit_status import NOT_FOUND, NOTHING_GUARDED, OUTLIVED, STOPPED
from tests.commands import LOOPSTOP, environment, finish, loopstop, start
from tests.provider import Reply, diligent, stubborn

AGENT = ("--", sys.executable, Path(__file__).with_name("small_agent.py"))


def python(code):
    return "--", sys.executable, "-uc", code


async def test_a_healthy_command_keeps_its_output_and_gets_a_summary(provider, tmp_path):
    provider.script = diligent(3)

    ran = await loopstop("run", "--check", "--log", tmp_path / "log", *AGENT, "sk-a", OPENAI_BASE_URL=provider.url)

    assert (ran.status, ran.out) == (0, "All pages are read.\n")
    [summary] = ran.err.splitlines()
    assert summary.startswith("loopstop: 4 requests in 1 run")
    assert (tmp_path / "log").read_text().count('"decision"') == 4


@pytest.mark.parametrize(("profile", "status"), [("balanced", STOPPED), ("observe", 0)])
async def test_a_stop_has_its_own_status_unless_it_was_only_observed(provider, profile, status):
    provider.script = lambda asked: stubborn()(asked) if asked.step < 65 else Reply("I give up.")

    ran = await loopstop("run", "--profile", profile, *AGENT, "sk-a", OPENAI_BASE_URL=provider.url)

    assert ran.status == status
    assert ("[loopstop]" in ran.out) == (status == STOPPED)
    assert "stopped a run after" in ran.err
    assert "notice" in ran.err and "refusal" in ran.err
    assert ("would-be" in ran.err) == (profile == "observe")


async def test_a_format_that_is_not_guarded_is_named_at_its_first_request(provider):
    code = f"""
import os, runpy, sys, urllib.request as web
request = web.Request(os.environ["OPENAI_BASE_URL"] + "/interactions", b"{{}}", {{"content-type": "application/json"}})
for _ in range(2):
    web.build_opener(web.ProxyHandler({{}})).open(request).read()
    print("answered", file=sys.stderr)
runpy.run_path({str(AGENT[-1])!r})["run"]("sk-a")
"""
    provider.script = [Reply("Done.")]

    ran = await loopstop("run", *python(code), OPENAI_BASE_URL=provider.url)

    first, *rest, last = ran.err.splitlines()
    assert "an API format that is not guarded" in first
    assert rest[:2] == ["answered"] * 2
    assert "2 requests counted against budgets, but passed unguarded" in last


async def test_observe_says_which_runs_depend_on_an_opinion(provider):
    provider.script = lambda asked: stubborn()(asked) if asked.step < 6 else Reply("I give up.")

    ran = await loopstop("run", "--profile", "observe", *AGENT, "sk-a", OPENAI_BASE_URL=provider.url)

    assert "1 run might be stopped when enforced" in ran.err


async def test_a_budget_bounds_the_whole_command_over_runs_and_keys(provider):
    provider.script = diligent(3, output_tokens=900)
    keys = [f"sk-{letter}" for letter in "abcdef"]

    ran = await loopstop("run", "--tokens", "10k", *AGENT, *keys, OPENAI_BASE_URL=provider.url)

    assert ran.status == STOPPED
    assert 9_000 < sum(json.loads(asked.sent)["usage"]["total_tokens"] for asked in provider.asked) < 10_200
    assert ran.out.splitlines()[:2] == ["All pages are read."] * 2
    assert ran.out.splitlines()[-1] == "error 402"
    assert "10,000 tokens" in ran.err


async def test_a_dollar_limit_is_also_each_runs_limit(provider, tmp_path):
    (config := tmp_path / "loopstop.toml").write_text("policy.run.dollars = 0.001\nprices.'*' = {input=1, output=100}")
    provider.script = diligent(3, output_tokens=100)
    options = "--config", str(config), "--upstream", provider.url

    assert (await loopstop("run", *options, "--dollars", "$1.25", *AGENT, "sk-a")).status == 0
    stopped = await loopstop("run", *options, "--dollars", "0.02", *AGENT, "sk-a")
    assert stopped.status == STOPPED
    assert "$0.02" in stopped.err


async def test_the_deadline_cuts_off_a_run_that_began_late(provider):
    provider.script = [Reply("First done.", delay=1), Reply("Too late.", delay=1.6)]

    ran = await loopstop("run", "--time", "2.5s", *AGENT, "sk-a", "sk-b", OPENAI_BASE_URL=provider.url)

    assert ran.status == STOPPED
    assert "Too late." not in ran.out


async def test_a_command_that_outlives_its_deadline_is_ended_with_all_that_it_started():
    ran = await loopstop("run", "--time", "0.5s", "--grace", "0.2s", "--", "sh", "-c", "sleep 600 & echo $!; wait")

    assert ran.status == OUTLIVED
    assert "after its deadline" in ran.err
    assert not psutil.pid_exists(int(ran.out)) or psutil.Process(int(ran.out)).status() == psutil.STATUS_ZOMBIE


async def test_input_environment_and_status_pass_through_and_no_traffic_is_a_warning():
    code = "import json, os, sys; print(json.dumps([input(), *sys.argv[1:], dict(os.environ)])); sys.exit(7)"
    process = await start("run", *python(code)[1:], "--tokens", stdin=asyncio.subprocess.PIPE)

    ran = await finish(process, b"typed\n")

    typed, argument, given = json.loads(ran.out)
    assert (ran.status, typed, argument) == (7, "typed", "--tokens")
    assert all(name.startswith(("OPENAI_", "ANTHROPIC_", "LC_")) for name in given.keys() - environment().keys())
    assert "no request came through" in ran.err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
async def test_a_signal_is_passed_on(number):
    process = await start(
        "run", *python(f"import signal; signal.signal({number:d}, signal.SIG_DFL); print(); signal.pause()")
    )
    await process.stdout.readline()

    process.send_signal(number)

    assert (await finish(process)).status == 128 + number


@pytest.mark.parametrize("first", ["pass", "os.setpgid(0, 0)"])
async def test_each_signal_arrives_once_however_it_is_sent(first):
    code = f"""if True:
        import os, signal, sys
        {first}
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda number, _: os.write(1, b"%d\\n" % number))
        print()
        sys.stdin.read()"""
    process = await start("run", *python(code), stdin=subprocess.PIPE)
    await process.stdout.readline()

    for send, number in [(os.killpg, 15), (os.kill, 15), (os.killpg, 2), (os.killpg, 2), (os.killpg, 1), (os.kill, 2)]:
        await asyncio.sleep(0.2)
        send(process.pid, number)
        assert int(await process.stdout.readline()) == number
    await asyncio.sleep(0.2)
    process.stdin.close()

    assert (await finish(process)).out == ""


def test_the_command_has_the_terminal_and_gets_each_ctrl_c_once():
    code = """if True:
        import signal, sys, time
        got = []
        signal.signal(signal.SIGINT, lambda *_: got.append(1))
        print("terminal:", sys.stdin.isatty() and sys.stdout.isatty())
        while not got:
            time.sleep(0.01)
        time.sleep(0.5)
        print("interrupts:", len(got))"""
    ours, theirs = pty.openpty()
    on_terminal = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
    command = [sys.executable, "-c", on_terminal, *LOOPSTOP, "run", *python(code)]
    with subprocess.Popen(command, stdin=theirs, env=environment()) as process, os.fdopen(ours, "r+b", 0) as terminal:
        os.close(theirs)
        assert b"terminal: True" in terminal.readline()
        terminal.write(b"\x03")
        assert b"interrupts: 1" in terminal.readline()
        assert process.wait() == 0


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (("--", "no-such-program"), NOT_FOUND, "cannot run no-such-program"),
        (("--time", "soon", "--", "true"), 2, "'--time': expected a duration"),
    ],
)
async def test_a_mistake_gets_a_clear_line(arguments, status, words):
    ran = await loopstop("run", *arguments)

    assert ran.status == status
    assert words in ran.err
    assert "Traceback" not in ran.err


async def test_it_warns_at_the_start_where_claude_code_would_go_around_it():
    ran = await loopstop("run", *python("import sys; print('begun', file=sys.stderr)"), CLAUDE_CODE_USE_BEDROCK="1")
    warning, begun, *_ = ran.err.splitlines()
    assert ("not guarded" in warning, "Amazon Bedrock" in warning, begun) == (True, True, "begun")


async def test_check_fails_on_a_stop_that_was_only_observed(provider):
    provider.script = lambda asked: stubborn()(asked) if asked.step < 65 else Reply("I give up.")
    ran = await loopstop("run", "--check", "--profile", "observe", *AGENT, "sk-a", OPENAI_BASE_URL=provider.url)
    assert ran.status == STOPPED


async def test_check_fails_if_nothing_was_guarded():
    assert (await loopstop("run", "--check", "--", "true")).status == NOTHING_GUARDED


async def test_gemini_keeps_its_upstream_and_counts_against_the_limits(provider):
    code = """if True:
        import os, urllib.request as web
        url = os.environ["GOOGLE_GEMINI_BASE_URL"] + "/v1beta/models/gemini-2.5-pro:generateContent"
        headers = {"x-goog-api-key": "AIza-1", "content-type": "application/json"}
        body = b'{"contents": [{"parts": [{"text": "Hi."}]}]}'
        while web.build_opener(web.ProxyHandler({})).open(web.Request(url, body, headers)).read():
            pass"""
    ran = await loopstop("run", "--rounds", "3", *python(code), GOOGLE_GEMINI_BASE_URL=provider.url.removesuffix("/v1"))

    assert ran.status == STOPPED
    assert [asked.headers["x-goog-api-key"] for asked in provider.asked] == ["AIza-1"] * 3
