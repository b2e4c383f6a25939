"""What else users wait for. The benchmarks that have a command of their own print their figures themselves."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

from bench.speed.workloads import file_of

REPEATS = 11


async def start(_):
    with tempfile.TemporaryDirectory() as folder:
        for arguments in ("--help", "run --help", "run -- true"):
            command, seconds = [sys.executable, "-m", "loopstop", *arguments.split()], []
            for _ in range(REPEATS):
                began = time.perf_counter()
                environment = os.environ | {"XDG_DATA_HOME": folder, "XDG_CONFIG_HOME": folder}
                subprocess.run(command, env=environment, check=True, capture_output=True)
                seconds.append(time.perf_counter() - began)
            yield {"command": arguments, "median s": statistics.median(seconds)}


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


SCENARIOS = {scenario.__name__: scenario for scenario in (start, replay, store, mcp)}
