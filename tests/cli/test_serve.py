import asyncio
import os
import signal
import socket
import sqlite3
from contextlib import closing
from pathlib import Path

import httpx
import psutil
import pytest

from loopstop.store import open_store
from tests.commands import finish, loopstop, start
from tests.processes import until
from tests.provider import Reply


def workers_of(served):
    children = psutil.Process(served.process.pid).children()
    return [
        child for child in children if child.status() != psutil.STATUS_ZOMBIE and "spawn_main" in str(child.cmdline())
    ]


async def test_it_prints_the_line_to_export_and_keeps_the_token_out_of_logs():
    process = await start("serve", "--port", "0")
    shown = (await process.stdout.readuntil(b"admin-token")).decode()
    process.send_signal(signal.SIGINT)
    ran = await finish(process)

    token = Path(os.environ["XDG_DATA_HOME"], "loopstop/admin-token").read_text().strip()
    assert "export OPENAI_BASE_URL=http://127.0.0.1:" in shown
    assert token not in shown + ran.out + ran.err
    assert "interfaces" not in shown
    assert ran.status == 0


async def test_it_says_when_other_machines_can_reach_it():
    process = await start("serve", "--port", "0", "--host", "0.0.0.0")
    shown = (await process.stdout.readuntil(b"admin-token")).decode()
    process.send_signal(signal.SIGINT)
    await finish(process)

    assert "and on all other interfaces" in shown


async def test_what_stops_the_start_gets_one_clear_line(tmp_path):
    (config := tmp_path / "bad.toml").write_text("[policy.run]\ndollar = 5\n")
    await (await open_store(newer := str(tmp_path / "newer.db"))).close()
    with closing(sqlite3.connect(newer)) as database, database:
        database.execute("PRAGMA user_version = 99")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        mistakes = {
            f"port {port} is in use": ("--port", port, "--workers", 2),
            'did you mean "dollars"?': ("--port", 0, "--config", config),
            "newer": ("--port", 0, "--db", newer),
        }
        for words, options in mistakes.items():
            ran = await loopstop("serve", *options)
            [line] = ran.err.splitlines()
            assert (ran.status, words in line) == (1, True), line


async def test_workers_share_a_port_outlive_a_death_and_drain_together(serve, provider, make_agent):
    served = await serve("", "--workers", "2")
    first, second = workers_of(served)
    first.kill()
    await until(lambda: len(set(workers_of(served)) - {first, second}) == 1)
    served.process.send_signal(signal.SIGHUP)
    provider.script = [Reply("one two three four five", gap=0.1)]
    answer = asyncio.create_task(make_agent(served, stream=True).run())
    await until(lambda: provider.asked)

    served.process.terminate()

    assert (await answer).text == "one two three four five"
    assert await served.process.wait() == 0
    assert not second.is_running()


async def test_sighup_reaches_each_worker_and_workers_go_when_their_parent_is_killed(serve, http, tmp_path):
    served = await serve("", "--workers", "2")
    workers = workers_of(served)

    served.process.send_signal(signal.SIGHUP)
    await until(lambda: (tmp_path / "serve-0.log").read_text().count("configuration reloaded") == 2)
    served.process.kill()

    await served.process.stdout.read()
    await until(lambda: all(not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE for worker in workers))
    with pytest.raises(httpx.ConnectError):
        await http.get(f"{served.url}/healthz")
