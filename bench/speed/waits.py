"""What else users wait for. The benchmarks that have a command of their own print their figures themselves."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial

from bench.dashboard import write_patiently
from bench.speed.workloads import file_of
from loopstop.store import open_store
from tests.past import write_run

REPEATS = 11


async def start(_):
    with tempfile.TemporaryDirectory() as folder:
        for arguments in ("--help", "run --help", "run -- true"):
            yield {"command": arguments, "median s": _timed(arguments, folder)[0]}


async def status_line(_):
    """Half of the store's runs are of the session that is asked about."""

    async def write_runs(numbers, tx):
        for number in numbers:
            name = "asked" if number % 2 else f"other-{number}"
            await write_run(tx, session=name, name=name, ago=runs - number)

    for runs in (100, 50_000):
        with tempfile.TemporaryDirectory() as folder:
            store = await open_store(f"{folder}/loopstop/loopstop.db")
            for first in range(0, runs, 100):
                await write_patiently(store, partial(write_runs, range(first, first + 100)))
            seconds, line = _timed("status --line", folder, '{"session_id": "asked"}')
            await store.close()
            yield {"runs": runs, "median ms": 1000 * seconds, "line": line.strip()}


def _timed(arguments, folder, given=""):
    """The median of a command's seconds, and its output."""
    command, seconds = [sys.executable, "-m", "loopstop", *arguments.split()], []
    environment = os.environ | {"XDG_DATA_HOME": folder, "XDG_CONFIG_HOME": folder}
    for _ in range(REPEATS):
        began = time.perf_counter()
        done = subprocess.run(command, env=environment, input=given, check=True, capture_output=True, text=True)
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds), done.stdout


async def replay(corpus):
    folder = file_of(corpus, "mcpmark").parent
    yield _benchmark("replay", folder)
    yield _benchmark("replay", "--sessions", "1000", folder)


async def store(_):
    yield _benchmark("dashboard")


async def mcp(_):
    yield _benchmark("mcp_relay")


def _benchmark(name, *arguments):
    began = time.monotonic()
    subprocess.run([sys.executable, "-m", f"bench.{name}", *arguments], check=True)
    return {"benchmark": name, "took s": time.monotonic() - began}


SCENARIOS = {scenario.__name__: scenario for scenario in (start, status_line, replay, store, mcp)}
