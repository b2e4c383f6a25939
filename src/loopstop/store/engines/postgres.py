"""The PostgreSQL engine: each write is a transaction of its own, on one of a few connections."""

import asyncio
import random
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import asyncpg

from loopstop.store import schema
from loopstop.store.base import Row, StoreError, T, Transaction, Work
from loopstop.store.engines.engine import LOCK_TIMEOUT, PROBE_EVERY, Engine, latest_version, statements_from
from loopstop.store.engines.postgres_pool import Pool, fetch

WRITERS = 8
READERS = 4
TRIES = 5  # of a write that the server rolled back, to end a deadlock
# Seconds. The server looks for a deadlock only after a second, and the write must have time to go again.
WRITE_TIMEOUT = LOCK_TIMEOUT + 1
READ_TIMEOUT = 60.0
OPEN_TIMEOUT = 10.0
OUTAGE_TIMEOUT = 0.1  # for anything but the probe, while the store is down

# A write touches a few rows, by index. Any other plan suits a small table, and would be kept while the table grows.
_INDEXES_ONLY = [f"SET enable_{plan} = off" for plan in ("seqscan", "bitmapscan", "hashjoin", "mergejoin")]
# Where a scan cannot be avoided, its penalty would bring in parallel workers, which take 5 ms to start.
_NO_WORKERS = "SET max_parallel_workers_per_gather = 0"
_MIGRATION_LOCK = 0x4C6F6F70
_ERRORS = (OSError, asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError)
# Classes of SQLSTATE that say that a statement is wrong. Any other error says that the store is.
_STATEMENT_FAULTS = ("21", "22", "23", "42", "54")


class _PostgresTransaction:
    """Begins with its first statement, so that a lock at the start costs no round trip."""

    def __init__(self, connection: asyncpg.Connection) -> None:
        self._connection = connection
        self._unsent = ["BEGIN ISOLATION LEVEL READ COMMITTED"]

    async def fetch(self, sql: str, *arguments: object) -> Sequence[Row]:
        if self._unsent:
            await self._connection.execute(";".join(self._unsent))
            self._unsent.clear()
        return await fetch(self._connection, sql, arguments)

    async def change(self, sql: str, *arguments: object) -> bool:
        return bool(await self.fetch(f"{sql} RETURNING 1", *arguments))

    async def lock(self, name: int) -> None:
        self._unsent.append(f"SELECT pg_advisory_xact_lock('{name:d}'::bigint)")

    async def end(self, verb: str) -> None:
        if self._connection.is_in_transaction():
            await self._connection.execute(verb)


class PostgresStore(Engine):
    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._writers = Pool(url, WRITERS, [*_INDEXES_ONLY, _NO_WORKERS])
        self._readers = Pool(url, READERS)
        self._writes: set[asyncio.Task[Any]] = set()
        self._prober = asyncio.create_task(self._keep_probing())

    @classmethod
    async def open(cls, url: str) -> "PostgresStore":
        if not re.fullmatch(r"\w+://([^@/?#]*@)?[^@]*", url):
            raise StoreError("the store's URL is ambiguous: in a user or password, write @ / ? # as %40 %2F %3F %23")
        store = cls(url)
        try:
            await store._migrate()
        except BaseException:
            await store.close()
            raise
        return store

    async def write(self, work: Work[T]) -> T:
        if self._closing:
            raise StoreError(f"{self.name}: the store is closed")
        task = asyncio.create_task(self._write(work))
        self._writes.add(task)
        task.add_done_callback(self._writes.discard)
        return await asyncio.shield(task)

    async def read(self, sql: str, *arguments: object) -> Sequence[Row]:
        if self._closing:
            raise StoreError(f"{self.name}: the store is closed")
        try:
            async with (
                asyncio.timeout(OUTAGE_TIMEOUT if self.problem else READ_TIMEOUT),
                self._readers.slots,
                self._readers.connection() as connection,
            ):
                return await fetch(connection, sql, arguments)
        except _ERRORS as error:
            raise StoreError(f"{self.name}: {_cause(error)}") from error

    async def close(self) -> None:
        self._closing = True
        self._prober.cancel()
        await asyncio.gather(self._prober, *self._writes, return_exceptions=True)
        self._writers.close()
        self._readers.close()

    async def _write(self, work: Work[T]) -> T:
        if self.problem and self._writers.slots.locked() and work is not _probe:
            raise StoreError(self.problem)
        async with self._writers.slots:
            known_problem = "" if work is _probe else self.problem
            try:
                async with asyncio.timeout(OUTAGE_TIMEOUT if known_problem else WRITE_TIMEOUT):
                    result = await self._transact(work)
            except _ERRORS as error:
                if _is_statement_fault(error):
                    raise self._refusal(error) from error
                # Failing within the short timeout proves nothing, and must not undo a probe that succeeded meanwhile.
                raise StoreError(known_problem) if known_problem else self._outage(_cause(error)) from error
        if self.problem:
            self._recovered()
        return result

    async def _transact(self, work: Work[T]) -> T:
        async with self._writers.connection() as connection:
            tries = 0
            while True:
                tries += 1
                transaction = _PostgresTransaction(connection)
                try:
                    result = await work(transaction)
                    await transaction.end("COMMIT")
                    return result
                except Exception as error:
                    with suppress(*_ERRORS):
                        await transaction.end("ROLLBACK")
                    if tries == TRIES or not isinstance(error, asyncpg.TransactionRollbackError):
                        raise
                    await asyncio.sleep(random.uniform(0, 0.01))

    async def _migrate(self) -> None:
        async def migrate(transaction: Transaction) -> None:
            await transaction.lock(_MIGRATION_LOCK)
            ((exists,),) = await transaction.fetch("SELECT to_regclass('schema_version') IS NOT NULL")
            if not exists:
                await transaction.fetch("CREATE TABLE schema_version AS SELECT 0 AS version")
            ((version,),) = await transaction.fetch("SELECT version FROM schema_version")
            if missing := statements_from(version, store=self.name, id_type="BIGINT PRIMARY KEY", blob_type="BYTEA"):
                timeout.reschedule(None)  # the server answers, and a migration takes as long as it takes
                for statement in (*missing, f"UPDATE schema_version SET version = {latest_version()}"):
                    await transaction.fetch(statement)

        try:
            async with asyncio.timeout(OPEN_TIMEOUT) as timeout:
                await self._transact(migrate)
        except ValueError:  # its message may quote the password
            raise StoreError("the store's URL is not like postgresql://user:password@host:5432/database") from None
        except _ERRORS as error:
            raise StoreError(f"{self.name} cannot be opened as a store: {_cause(error)}") from error

    async def _keep_probing(self) -> None:
        """Notice the end of an outage, even if nobody writes."""
        while True:
            await asyncio.sleep(PROBE_EVERY)
            if self.problem:
                with suppress(StoreError):
                    await self._write(_probe)


async def _probe(transaction: Transaction) -> None:
    """Fails while a table is locked, or the server cannot write."""
    tables = re.findall(r"CREATE TABLE (\w+)", " ".join(" ".join(migration) for migration in schema.MIGRATIONS))
    for (table,) in await transaction.fetch("SELECT to_regclass(name)::text FROM unnest(?::text[]) name", tables):
        if table:
            await transaction.fetch(f"LOCK TABLE {table} IN ROW EXCLUSIVE MODE NOWAIT")
    await transaction.fetch("UPDATE schema_version SET version = version")


def _is_statement_fault(error: Exception) -> bool:
    return str(getattr(error, "sqlstate", "")).startswith(_STATEMENT_FAULTS)


def _cause(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "no answer in time: it is locked, overloaded or out of reach"
    return str(error) or type(error).__name__
