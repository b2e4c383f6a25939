"""What is measured of the proxy. Each scenario yields rows of figures."""

import asyncio
import statistics
from contextlib import suppress
from urllib.error import HTTPError
from urllib.request import urlopen

import asyncpg
import psutil

from bench.speed import proxies, wire, workloads
from bench.speed.agents import agents_of
from bench.speed.budgets import budgets
from bench.speed.growth import growth
from bench.speed.pauses import large
from bench.speed.provider import providing
from tests.stores import Postgres, postgres_binaries

SOURCES = ("tau2", "mcpmark", "codex-deepswe")
AGENTS = 16
SECONDS = 8
IDLE_SECONDS = 15
MODES = {"plain": False, "streamed": True}


async def _cost(target, runs, dialect="chat", modes=MODES, agents=AGENTS):
    """CPU for each request, plain and then streamed."""
    row = {}
    for mode, stream in modes.items():
        async with agents_of(target, runs, dialect, stream) as load:
            await load.cpu_of(2, seconds=1)
            row[f"{mode} ms"] = 1000 * await load.cpu_of(agents, seconds=SECONDS) / load.requests
    return row | {"steered": f"{load.touched / load.requests:.1%}", "MB": target.megabytes()}


async def cpu(corpus):
    for source in SOURCES:
        runs = workloads.recorded(corpus, source)
        with providing(runs):
            for start in (proxies.bare_relay, proxies.portkey, proxies.loopstop):
                with start() as target:
                    yield {"runs": source, "proxy": start.__name__} | await _cost(target, runs)


async def dialects(corpus):
    for source in SOURCES:
        runs = workloads.recorded(corpus, source)
        for dialect in wire.DIALECTS:
            with providing(runs, dialect), proxies.loopstop() as target:
                yield {"runs": source, "dialect": dialect} | await _cost(target, runs, dialect)


async def paced(corpus):
    runs = workloads.recorded(corpus, "tau2")
    with providing(runs, gap=0.02):
        for start in (proxies.portkey, proxies.loopstop):
            with start() as target:
                yield {"proxy": start.__name__} | await _cost(target, runs, modes={"streamed": True}, agents=200)


async def looping(corpus):
    runs = workloads.recorded(corpus, "swebench-java", "exhausted")
    with providing(runs):
        for start in (proxies.portkey, proxies.loopstop):
            with start() as target:
                yield {"proxy": start.__name__} | await _cost(target, runs)


async def postgres(corpus):
    runs, server = workloads.recorded(corpus, "tau2"), Postgres(postgres_binaries())
    server.start()
    try:
        url = server.new_url()
        connection = await asyncpg.connect(url)
        database = proxies.Target(server.port, psutil.Process(connection.get_server_pid()).parent())
        written = "SELECT pg_database_size(current_database()), pg_current_wal_lsn() - '0/0'"
        with providing(runs), proxies.loopstop("--db", url) as target:
            before = database.cpu(), *await connection.fetchrow(written)
            row = await _cost(target, runs)
            after = database.cpu(), *await connection.fetchrow(written)
        turns = await connection.fetchval("SELECT COUNT(*) FROM turns")
        await connection.close()
        seconds, stored, logged = (float(late - early) / turns for early, late in zip(before, after, strict=True))
        yield row | {"database ms": 1000 * seconds, "stored KB": stored / 1024, "logged KB": logged / 1024}
    finally:
        server.remove()


async def latency(corpus):
    runs = workloads.recorded(corpus, "tau2")

    async def median(target):
        """Of 25 agents that start 20 ms apart, and each ask twice a second."""

        async def agent(number):
            await asyncio.sleep(number * 0.02)
            await load.play(seconds=2 * SECONDS, every=0.5)

        async with agents_of(target, runs) as load:
            await asyncio.gather(*map(agent, range(25)))
        return 1000 * statistics.median(load.first_bytes[50:])

    with providing(runs, gap=0.001):
        direct = await median(proxies.DIRECT)
        for start in (proxies.bare_relay, proxies.loopstop):
            with start() as target:
                yield {"proxy": start.__name__, "added ms": await median(target) - direct}


async def streams(corpus):
    runs = [workloads.recorded(corpus, "tau2")[0]]
    runs = [runs[0]._replace(messages=[runs[0].messages[0], *workloads.answering(160).messages])]
    with providing(runs, gap=0.5), proxies.loopstop() as target:
        async with agents_of(target, runs) as load:
            playing, peak, most_open = asyncio.ensure_future(load.cpu_of(2000, runs=1)), 0, 0
            while not playing.done():
                peak, most_open = max(peak, target.megabytes()), max(most_open, len(load.first_bytes) - load.requests)
                await asyncio.sleep(0.2)
            await playing
        yield {"open at once": most_open, "request KB": load.bytes / load.requests / 1024, "MB": peak}


async def length(_):
    for steps in (100, 1000):
        runs = [workloads.reading(steps)]
        with providing(runs), proxies.loopstop("--config", "bench/speed/unlimited.toml") as target:
            async with agents_of(target, runs, stream=False) as load:
                seconds = await load.cpu_of(2, runs=1000 // steps)
            yield {"steps": steps, "ms": 1000 * seconds / load.requests, "ns a byte": 1e9 * seconds / load.bytes}


async def idle(corpus):
    """At the start, and after loops, embeddings, a full cache, a huge message and a page of the dashboard."""

    async def at_rest():
        while target.process.children():
            await asyncio.sleep(1)
        before = target.cpu()
        await asyncio.sleep(IDLE_SECONDS)
        return {"MB": target.megabytes(), "CPU": f"{(target.cpu() - before) / IDLE_SECONDS:.2%}"}

    loops = workloads.recorded(corpus, "swebench-java", "exhausted")[:AGENTS]
    short, searching, pasting = workloads.reading(3), workloads.searching(6), workloads.pasting(50 * 2**20)
    runs = [short, searching, pasting, *loops]
    with providing(runs, opinion="STUCK"), proxies.loopstop("--as-service") as target:
        yield {"when": "at the start"} | await at_rest()
        async with agents_of(target, runs, stream=False) as load:
            await asyncio.gather(*(load.play(only=[short] * 200 + [loop]) for loop in loops))
            await load.play(only=[searching, pasting])
        with suppress(HTTPError):  # it asks for a token
            urlopen(f"http://127.0.0.1:{target.port}/loopstop/").close()
        yield {"when": f"after {load.requests} requests", "busy MB": target.megabytes()} | await at_rest()


async def sessions(_):
    runs = [workloads.reading(1)]
    with providing(runs), proxies.loopstop() as target:
        async with agents_of(target, runs, stream=False) as load:
            for count in range(20_000, 100_001, 20_000):
                seconds = await load.cpu_of(AGENTS, runs=20_000 // AGENTS)
                yield {"sessions": count, "ms": 1000 * seconds / load.requests, "MB": target.megabytes()}


_ALL = cpu, dialects, paced, looping, postgres, budgets, latency, streams, length, growth, large, idle, sessions
SCENARIOS = {scenario.__name__: scenario for scenario in _ALL}
