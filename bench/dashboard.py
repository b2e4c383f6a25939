"""Times the dashboard and the commands on a store of a million steps: python -m bench.dashboard [--db URL]

The store is filled with made-up runs over 30 days, unless it has runs already. Half the keys are only observed. One run
in twenty has a stop, and one has 5,000 steps. Each page is then fetched from a real `loopstop serve`, and each command
is run as a process of its own.
"""

import asyncio
import random
import socket
import statistics
import subprocess
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import click
import httpx
import psutil

from loopstop.store import StoreError, open_store
from tests.commands import LOOPSTOP
from tests.past import DAY, write_run

KEYS = 50
USERS = 50_000
MODELS = ("gpt-4o", "gpt-4o-mini", "claude-sonnet-4-5")
SINCE = "2000-01-01"
LONG_RUN = 5_000
REPEATS = 11
TARGET_MS = 500
CONFIG = """
retention = "none"
embedder.backend = "off"
dashboard.token_file = "token"
policy.day.dollars = 100
teams.all = { keys = ["*"], month.dollars = 100_000 }
"""


async def write_runs(numbers, runs, run_steps, tx):
    for number in numbers:
        chance = random.Random(number)
        stopped = chance.random() < 0.05
        steps = chance.choices("ps", (9, 1), k=chance.randint(1, 2 * run_steps - 1))
        key = chance.randrange(KEYS)
        observed = (
            {"stopped_step" if stopped else "asked_step": len(steps) // 2} if chance.random() < 0.1 or stopped else {}
        )
        await write_run(
            tx,
            "".join(steps),
            ago=30 * DAY * (1 - number / runs),
            key=f"team-{key}",
            name=f"job-{number}",
            end_user=f"user-{chance.randrange(USERS)}@example.com",
            model=chance.choice(MODELS),
            stop=chance.choice(["loop", "loop", "useless", "tokens"]) if stopped else None,
            finished=int(not stopped and chance.random() < 0.9),
            degraded=int(stopped and chance.random() < 0.1),
            judgments="".join(chance.choices("-+x", (6, 2, 2), k=len(steps))),
            review=chance.choice(["right", "wrong", None, None]) if stopped else None,
            **({"enforced": 0} | observed if key % 2 else {}),
        )


async def write_patiently(store, work):
    """A month's records at once outrun SQLite's checkpoints, which then hold the lock for seconds."""
    for _ in range(60):
        with suppress(StoreError):
            return await store.write(work)
        await asyncio.sleep(1)
    return await store.write(work)


async def fill(db, steps, run_steps):
    """Returns the ids of a usual run and of the longest."""
    store = await open_store(db)
    try:
        if not await store.read("SELECT 1 FROM runs LIMIT 1"):
            runs = steps // run_steps
            for start in range(0, runs, 200):
                await write_patiently(store, partial(write_runs, range(start, min(start + 200, runs)), runs, run_steps))
            await write_patiently(
                store, lambda tx: write_run(tx, "ppsss" * (LONG_RUN // 5), ago=0, excerpt="word " * 80)
            )
        ((runs, steps),) = await store.read("SELECT COUNT(*), SUM(steps) FROM runs")
        click.echo(f"{runs:,} runs, {steps:,} steps")
        ((usual,),) = await store.read("SELECT MIN(id) FROM runs WHERE steps = ?", run_steps)
        ((longest,),) = await store.read("SELECT id FROM runs ORDER BY steps DESC LIMIT 1")
        return usual, longest
    finally:
        await store.close()


def pages(usual, longest):
    return {
        "overview, 7 days": "",
        "overview, 30 days": "?days=30",
        "runs": "/runs",
        "runs, an old page": f"/runs?before={usual + 10**14}",
        "runs, stopped": "/runs?status=stopped",
        "runs, active": "/runs?status=active",
        "runs, a filter with no match": "/runs?reason=babble",
        "runs, a search with no match": "/runs?search=nothing",
        "runs, a search that all match": "/runs?search=JOB",
        "runs, a search beyond ASCII": "/runs?search=CAFÉ",
        "runs of one key that would stop": "/runs?status=would_stop&key=team-1&days=30",
        "a usual run": f"/runs/{usual}",
        f"a run of {LONG_RUN:,} steps": f"/runs/{longest}",
        "1,000 of them, as it grows": f"/runs/{longest}?first=1",
        "review": "/review",
        "review, those marked wrong": "/review?mark=wrong",
        "API: spend by model and day": f"/api/spend?by=model,day&since={SINCE}",
        "API: spend by user": f"/api/spend?by=user&since={SINCE}",
        "API: the 100 costliest users": f"/api/spend?by=user&since={SINCE}&limit=100",
        "API: judgments, 7 days": "/api/judgments",
    }


def commands(usual, longest):
    return {
        "report": ["report"],
        "report --days 30": ["report", "--days", "30"],
        "spend --by team,key,model": ["spend", "--by", "team,key,model", "--since", SINCE],
        "spend --by user": ["spend", "--by", "user", "--since", SINCE],
        "spend --by user --csv": ["spend", "--by", "user", "--since", SINCE, "--csv"],
        "runs": ["runs"],
        "runs, a search with no match": ["runs", "nothing"],
        "show, a usual run": ["show", str(usual)],
        "show, by a session's name": ["show", "job-7"],
        f"show, {LONG_RUN:,} steps": ["show", str(longest)],
    }


def measure(name, action, cpu_seconds):
    before, times = cpu_seconds(), []
    for _ in range(REPEATS):
        start = time.perf_counter()
        action()
        times.append(1000 * (time.perf_counter() - start))
    cpu = 1000 * (cpu_seconds() - before) / REPEATS
    over = f"  over {TARGET_MS} ms" if max(times) > TARGET_MS else ""
    click.echo(f"{name:34}{statistics.median(times):10.0f}{max(times):9.0f}{cpu:7.0f}{over}")


def measure_pages(client, proxy, paths):
    click.echo(f"{'page':34}{'median ms':>10}{'slowest':>9}{'CPU':>7}")
    for name, path in paths.items():
        measure(
            name,
            lambda path=path: client.get(f"/loopstop{path}").raise_for_status(),
            lambda: sum(proxy.cpu_times()[:2]),
        )


def measure_commands(options, arguments):
    click.echo("command")
    for name, own in arguments.items():
        run = partial(subprocess.run, [*LOOPSTOP, *own, *options], check=True, capture_output=True)
        measure(name, run, lambda: sum(psutil.Process().cpu_times()[2:4]))


@click.command(help=__doc__)
@click.option("--db", help="A file or a postgresql:// URL.  [default: a temporary file]")
@click.option("--steps", default=1_000_000, show_default=True)
@click.option("--run-steps", default=20, show_default=True, help="The mean length of a run.")
def main(db, steps, run_steps):
    with tempfile.TemporaryDirectory() as folder:
        db = db or f"{folder}/store.db"
        usual, longest = asyncio.run(fill(db, steps, run_steps))
        config = Path(folder, "loopstop.toml")
        config.write_text(CONFIG)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        serve = [*LOOPSTOP, "serve", "--port", str(port), "--db", db, "--config", config]
        with subprocess.Popen(serve, stdout=subprocess.PIPE) as proxy:
            try:
                proxy.stdout.readline()  # it is listening
                headers = {"authorization": f"Bearer {Path(folder, 'token').read_text().strip()}"}
                with httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=60) as client:
                    measure_pages(client, psutil.Process(proxy.pid), pages(usual, longest))
            finally:
                proxy.terminate()
        measure_commands(["--db", db, "--config", config], commands(usual, longest))


if __name__ == "__main__":
    main()
