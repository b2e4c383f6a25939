"""`loopstop mcp` as a process, in front of a scripted server."""

import asyncio
import contextlib
import json
import signal
import sqlite3
import subprocess
import sys
from asyncio.subprocess import PIPE
from pathlib import Path

import psutil
import pytest

from loopstop.analysis.reports.tools import ToolCalls, read_tools
from loopstop.mcp.messages import MAX_MESSAGE
from loopstop.mcp.stdio.bridge import EXIT_SECONDS
from loopstop.store import opened_store
from tests.commands import LOOPSTOP, finish, loopstop, start
from tests.mcp.stored import open_breakers
from tests.mcp.wire import OUTAGE, call, error_text, line, notification, request, response, result
from tests.processes import until

SERVER = (sys.executable, "-S", Path(__file__).with_name("scripted_server.py"))


class Wrapped:
    def __init__(self, process):
        self.process = process

    def send(self, *messages):
        self.process.stdin.writelines(map(line, messages))

    async def receive(self):
        return json.loads(await asyncio.wait_for(self.process.stdout.readline(), 20))

    async def ask(self, message):
        self.send(message)
        return await self.receive()

    async def close(self):
        return await finish(self.process, b"")

    @property
    def megabytes(self):
        return psutil.Process(self.process.pid).memory_info().rss >> 20


@pytest.fixture
async def wrap():
    processes = []

    async def wrap(*options):
        processes.append(await start("mcp", *options, "--", *SERVER, stdin=PIPE))
        return Wrapped(processes[-1])

    yield wrap
    for process in processes:
        if process.returncode is None:
            process.kill()
        await process.communicate()


async def stubborn_processes(relay):
    pids = (await relay.ask(call(1, stubborn=True)))["result"]["content"][0]["text"].split()
    return [psutil.Process(int(pid)) for pid in pids]


def are_gone(processes):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    return not any(map(is_alive, processes))


def test_every_byte_passes_both_ways_and_the_streams_may_be_files(tmp_path):
    sent = b"".join(
        [
            b"not JSON \xff\n\n",
            b'{ "id" : 1.0, "method":"tools/call", "params":{"name":"a"}, "x":"\\u00e9" }\r\n',
            b'{"id":1.0 ,"result":{ }}\r\n',
            line(request(1, "vendor/unknown")),
            line([notification("initialized"), 7]),
            b"[" * 100_000 + b"\n",
            b"no line end",
        ]
    )
    (tmp_path / "in").write_bytes(sent)
    with (tmp_path / "in").open() as stdin, (tmp_path / "out").open("w") as stdout:
        ran = subprocess.run([*LOOPSTOP, "mcp", "cat"], stdin=stdin, stdout=stdout, stderr=PIPE, check=True)
    assert ((tmp_path / "out").read_bytes(), ran.stderr) == (sent, b"")


@pytest.mark.parametrize("closed", ["<&-", ">&- 2>&-"])
def test_a_standard_stream_that_is_closed_from_the_start_counts_as_empty(closed):
    ran = subprocess.run(["sh", "-c", f'"$@" {closed}', "sh", *LOOPSTOP, "mcp", "cat"], input=b"{}\n", timeout=20)
    assert ran.returncode == 0


async def test_a_server_that_dies_mid_line_leaves_no_call_waiting_and_its_status_and_errors_pass(wrap):
    relay = await wrap()
    relay.send(call(1, silent=True), call("2", write='{"id":', log="Out of memory\n", exit=7))
    out = await relay.process.stdout.read()  # with our end of its input still open
    cut, *answers = out.splitlines()

    assert cut == b'{"id":'
    assert [json.loads(answer)["id"] for answer in answers] == [1, "2"]
    assert "exited with status 7" in error_text(json.loads(answers[0]))
    ran = await relay.close()
    assert (ran.status, ran.err) == (7, "Out of memory\n")


async def test_calls_in_flight_are_still_answered_once_the_input_has_ended(wrap):
    relay = await wrap("--timeout", "1s")
    relay.send(call(1, sleep=0.1), call(2, sleep=1.2))
    ran = await relay.close()
    first, second = map(json.loads, ran.out.splitlines())
    assert (ran.status, first) == (0, result(1, ""))
    assert "timed out after 1 second without" in error_text(second)


@pytest.mark.parametrize(("trap", "status"), [(signal.SIGINT, 42), (signal.SIGHUP, 41), (0, 128 + signal.SIGTERM)])
async def test_a_signal_goes_to_the_server(wrap, trap, status):
    relay = await wrap()
    await relay.ask(call(1, trap=trap))
    relay.process.send_signal(trap or signal.SIGTERM)
    assert await relay.process.wait() == status


async def test_no_process_is_left_however_the_relay_ends_and_none_is_ended_too_soon(wrap):
    async def end(how):
        relay = await wrap()
        processes = await stubborn_processes(relay)
        watched = psutil.Process(relay.process.pid).children(recursive=True)
        how(relay.process, processes[0])
        await until(lambda: are_gone([*processes, *watched]) and relay.process.returncode is not None)

    async def ask_a_server_that_starts_slowly():
        relay = await start("mcp", "sh", "-c", f"sleep {EXIT_SECONDS + 0.5}; cat", stdin=PIPE)
        assert (await finish(relay, asked := line(request(1, "initialize")))).out == asked.decode()

    await asyncio.gather(
        ask_a_server_that_starts_slowly(),
        end(lambda relay, server: relay.stdin.close()),
        end(lambda relay, server: relay.kill()),
        end(lambda relay, server: server.kill()),
    )


@pytest.mark.parametrize(
    ("command", "status", "cause"), [("no-such-server", 127, "command not found"), (__file__, 126, "Permission denied")]
)
async def test_a_command_that_cannot_run_gets_one_line(command, status, cause):
    ran = await loopstop("mcp", "--", command, "--port", "1")
    assert (ran.status, ran.out, ran.err) == (status, "", f"loopstop: cannot run {command}: {cause}\n")


async def test_a_bad_timeout_is_explained():
    ran = await loopstop("mcp", "--timeout", "soon", "--", "cat")
    assert (ran.status, ran.out) == (2, "")
    assert 'expected a duration such as "90s"' in ran.err


async def test_a_message_over_the_limit_is_refused_without_being_held(wrap):
    relay = await wrap()
    await relay.ask(call(1))
    before = relay.megabytes
    relay.send(b'{"method":"tools/call","params":{"name":"a","arguments":{"text":"')
    for _ in range(3 * MAX_MESSAGE >> 20):
        relay.send(b"x" * 2**20)
        await relay.process.stdin.drain()
    assert relay.megabytes < before + 100
    refused = await relay.ask(b'"}},"id":2}\n')
    assert refused["id"] == 2 and "limit of 64 MB" in refused["error"]["message"]
    assert "limit of 64 MB" in error_text(await relay.ask(call(3, size=MAX_MESSAGE)))
    assert await relay.ask(call(4)) == result(4, "")


async def test_a_client_that_reads_slowly_holds_up_the_server_and_no_clock_runs_meanwhile(wrap):
    relay = await wrap("--timeout", "1s")
    await relay.ask(call(1))
    before, chatter = relay.megabytes, line(notification("message", data="x" * 50_000))
    relay.send(call(2, write=chatter.decode(), times=1000))
    await asyncio.sleep(1.2)
    assert relay.megabytes < before + 25
    assert await relay.process.stdout.readexactly(len(chatter) * 1000) == chatter * 1000
    assert await relay.receive() == result(2, "")


async def test_a_call_that_is_made_while_the_client_reads_nothing_does_not_time_out(wrap):
    relay = await wrap("--timeout", "1s")
    await relay.ask(call(1))
    chatter = line(notification("message", data="x" * 50_000))
    relay.send(call(2, write=chatter.decode(), times=1000))
    await asyncio.sleep(0.8)
    relay.send(call(3))
    await asyncio.sleep(1.2)
    assert await relay.process.stdout.readexactly(len(chatter) * 1000) == chatter * 1000
    assert [await relay.receive(), await relay.receive()] == [result(2, ""), result(3, "")]


async def test_a_server_that_has_stopped_reading_does_not_stop_the_timeouts(wrap):
    relay = await wrap("--timeout", "300ms")
    relay.send(call(1, "a", sleep=60), call(2, "b", text="x" * 2**20), call(3, "c"))
    assert sorted([(await relay.receive())["id"] for _ in range(3)]) == [1, 2, 3]


async def test_what_happened_is_stored_without_any_text_and_shows_in_the_proxys_metrics(wrap, proxy, http, tmp_path):
    (config := tmp_path / "loopstop.toml").write_text(
        f"""db = "{proxy.db}"
        [policy.tools.search]
        idempotent = true
        backoff = 0
        timeout = "20s"
        breaker = {{ outages = 1 }}"""
    )
    relay = await wrap("--config", config, "--timeout", "200ms")
    await relay.ask(response(0, serverInfo={"name": "library"}))
    assert error_text(await relay.ask(call(1, error=OUTAGE, query="marker", sleep=0.25))) == OUTAGE
    assert "circuit breaker is open" in error_text(await relay.ask(call(2)))
    assert "timed out" in error_text(await relay.ask(call(3, "order", silent=True)))
    assert (await relay.close()).err == ""

    async with opened_store(proxy.db) as store:
        assert (await read_tools(store, 0, 1)).tools == [
            ToolCalls(
                "library", "search", True, calls=2, timeouts=0, retries=1, outages=1, breakers_opened=1, refusals=1
            ),
            ToolCalls(
                "library", "order", True, calls=1, timeouts=1, retries=0, outages=0, breakers_opened=0, refusals=0
            ),
        ]
    assert not any(b"marker" in file.read_bytes() for file in tmp_path.glob("loopstop.db*"))
    metrics = (await http.get(f"{proxy.url}/metrics")).text
    assert 'loopstop_mcp_events_total{enforced="true",event="call"} 3.0' in metrics
    assert 'loopstop_mcp_events_total{enforced="true",event="timeout"} 1.0' in metrics


@pytest.mark.parametrize("fault", ["locked", "no database"])
async def test_a_store_that_is_down_blocks_neither_a_call_nor_the_exit(wrap, tmp_path, fault):
    with contextlib.closing(sqlite3.connect(db := tmp_path / "store.db")) as other:
        if fault == "locked":
            other.execute("BEGIN EXCLUSIVE")
        else:
            db.write_text("something else" * 100)
        relay = await wrap("--db", db, "--timeout", "400ms")
        assert "timed out" in error_text(await relay.ask(call(1, silent=True)))
        await relay.receive()  # the cancellation, sent back
        assert await relay.ask(call(2)) == result(2, "")
        assert (await asyncio.wait_for(relay.close(), 8)).status == 0


def test_it_starts_without_the_proxys_libraries():
    script = "import sys, loopstop.cli.mcp.process; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"aiohttp", "litestar", "numpy", "prometheus_client", "uvicorn", "loopstop.dialects"} & set(loaded)


async def test_an_open_breaker_is_listed_until_it_closes_or_the_relay_exits(wrap, tmp_path, db):
    config = tmp_path / "loopstop.toml"
    config.write_text('[policy.tools."*"]\nattempts = 1\nbreaker = { outages = 1, cooldown = "10ms" }')
    relay = await wrap("--config", config, "--db", db)
    await relay.ask(response(0, serverInfo={"name": "acme/library"}))
    for tool in ("read", "search"):
        await relay.ask(call(1, tool, error=OUTAGE))
    assert [each.server for each in await open_breakers(db, 2)] == ["acme/library"] * 2

    await relay.ask(call(2, "read"))
    assert [each.tool for each in await open_breakers(db, 1)] == ["search"]

    await relay.close()
    assert await open_breakers(db, 0) == []
