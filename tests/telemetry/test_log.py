import json
import logging
import subprocess
import sys

import pytest
import structlog

from loopstop.guard.records import Record
from loopstop.guard.verdicts import Reason
from loopstop.telemetry.events import log_decision
from loopstop.telemetry.line_queue import MAX_WAITING
from loopstop.telemetry.log import configure_logging
from tests.provider import stubborn

log = structlog.get_logger()
RECORD = Record(turn=2, run=1, session="s", key="ab" * 32, key_name="", dialect="chat", model="m\x1b[2J", at=0.0)


def entries(logged):
    return [json.loads(line) for line in logged.getvalue().splitlines()]


async def test_each_decision_is_one_line_of_json(logged, provider, proxy, make_agent):
    provider.script = stubborn()
    agent = make_agent(proxy)
    await agent.run()
    await proxy.stop()

    decisions = [entry for entry in entries(logged) if entry["event"] == "decision"]

    assert len(decisions) == len(agent.heard)
    last = decisions[-1]
    assert (last["action"], last["state"], last["reason"]) == ("finish", "stopped", "loop")
    assert last["loop_count"] > 0
    assert last["run_tokens"] == sum(entry["tokens"] for entry in decisions)
    assert {"timestamp", "failure", "dollars", "elapsed", "judgment", "finished"} <= last.keys()


async def test_a_request_that_passes_unmetered_is_a_warning_without_its_query(logged, proxy, http):
    await http.post(f"{proxy.url}/v1/fine_tuning/models?key=marker", json={})
    [entry] = [entry for entry in entries(logged) if entry["event"] == "unmetered"]
    assert (entry["level"], entry["method"], entry["path"]) == ("warning", "POST", "/v1/fine_tuning/models")
    assert "marker" not in logged.getvalue()


def test_a_terminal_gets_a_short_line_that_untrusted_text_cannot_steer(logged, monkeypatch):
    monkeypatch.setattr(logged, "isatty", lambda: True)
    configure_logging(stream=logged)

    log_decision(RECORD)

    [line] = logged.getvalue().splitlines()
    assert "pass" in line
    assert "m\\x1b[2J" in line
    assert "refusals" not in line


def test_a_traceback_says_where_but_does_not_quote(logged):
    text = "private " + "words"
    try:
        raise KeyError(text)
    except KeyError:
        log.exception("the guard failed")
        logging.getLogger("uvicorn.error").exception("Exception in ASGI application\n%s", text)

    assert [entry["level"] for entry in entries(logged)] == ["error", "error"]
    assert all("test_log.py" in entry["exception"] for entry in entries(logged))
    assert text not in logged.getvalue()


def test_a_higher_level_silences_loggers_that_are_already_in_use(logged):
    log_decision(RECORD)
    configure_logging(logging.WARNING, logged)
    log_decision(RECORD)
    log.warning("half a pair: \ud83d", reason=Reason.LOOP)

    assert [entry["event"] for entry in entries(logged)] == ["decision", "half a pair: \ud83d"]


async def test_a_closed_log_fails_no_request(logged, proxy, make_agent):
    logged.close()
    assert (await make_agent(proxy).run()).action == "pass"


def logging_process(lines, first="pass"):
    code = f"""if True:
        import os, sys
        from loopstop.telemetry.log import configure_logging, log
        {first}
        configure_logging()
        for number in range({lines}):
            log.info("counted", number=number)
        print("done", flush=True)
        sys.stdin.read()"""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", code], **pipes)


@pytest.mark.parametrize("first", ["pass", "os.set_blocking(2, False)"])
def test_a_reader_that_pauses_holds_up_nothing_and_is_told_what_it_lost(first):
    with logging_process(2 * MAX_WAITING, first) as process:
        assert process.stdout.readline() == b"done\n"
        *kept, last = map(json.loads, process.communicate()[1].splitlines())

    numbers = [entry["number"] for entry in kept]
    assert numbers == sorted(numbers) and len(numbers) >= MAX_WAITING
    assert (last["event"], last["lines"]) == ("log_dropped", 2 * MAX_WAITING - len(kept))


def test_a_log_that_is_never_read_does_not_keep_the_process_from_ending():
    with logging_process(5_000) as process:
        process.stdin.close()
        assert process.wait(30) == 0
