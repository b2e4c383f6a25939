"""What nested budgets cost, with few end users and with very many."""

import random
import tempfile
import time

from bench.speed import proxies, workloads
from bench.speed.agents import agents_of
from bench.speed.provider import providing
from loopstop.proxy.routing.keys import sha256_of
from loopstop.store import opened_store
from loopstop.store.accounts import day_of
from tests.stores import Postgres, postgres_binaries

AGENTS, SECONDS = 16, 8
_FILL = """WITH RECURSIVE users (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM users WHERE n < {last})
    INSERT INTO spend_days SELECT 'user-' || n, ?, ?, 'gpt-4o-mini', 'all', 1, 0, 1, 0, 1000, 1000, 1, 0, 0 FROM users
    WHERE n >= {first}"""


async def _cost(db, runs, users):
    """Each of the users has spent something today, and each run is that of any one of them."""
    async with opened_store(db) as store:
        for first in range(0, users, 100_000):
            sql = _FILL.format(first=first, last=min(first + 100_000, users) - 1)
            await store.write(lambda tx, sql=sql: tx.fetch(sql, sha256_of("sk-bench"), day_of(time.time())))
    with proxies.loopstop("--db", db, *["--config", "bench/speed/budgets.toml"] * bool(users)) as target:
        async with agents_of(target, runs, stream=False) as load:
            load.headers_of_run = lambda: {"x-loopstop-user": f"user-{random.randrange(users)}"} if users else {}
            await load.cpu_of(2, seconds=1)
            seconds = await load.cpu_of(AGENTS, seconds=SECONDS)
    return {"end users": users, "ms": 1000 * seconds / load.requests, "a second": load.requests / SECONDS}


async def budgets(corpus):
    runs, server = workloads.recorded(corpus, "tau2"), Postgres(postgres_binaries())
    server.start()
    try:
        with providing(runs), tempfile.TemporaryDirectory() as folder:
            for users in (0, 10, 1_000_000):
                yield {"store": "SQLite"} | await _cost(f"{folder}/{users}.db", runs, users)
            for users in (0, 10, 1_000_000):
                yield {"store": "PostgreSQL"} | await _cost(server.new_url(), runs, users)
    finally:
        server.remove()
