"""The SQLite engine: one writer task that commits all waiting writes together.

Writes run on the event loop itself. With a write-ahead log a commit only hands pages to the kernel, which
costs far less than a thread hop for each statement. All that can wait for the disk or for a lock (reads,
migrations, checkpoints, and a commit that may start the log again) runs in threads.
"""

import asyncio
import sqlite3
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from loopstop.store.base import Row, StoreError, T, Transaction, Work
from loopstop.store.engines.engine import LOCK_TIMEOUT, PROBE_EVERY, Engine, storable
from loopstop.store.engines.sqlite_file import STAMP, SqliteFile, code_of, create, identity_of

MAX_GROUP = 64  # writes in one commit, which holds the event loop for a few milliseconds at most
GROUP_DELAY = 0.004  # seconds to wait under load, so that more writes share a commit
CHECKPOINT_AFTER = 500  # writes
MAX_PAUSE = 0.01  # seconds between tries for the lock

# These say that a statement is wrong. Any other code says that the store is.
_STATEMENT_FAULTS = (0, sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CONSTRAINT, sqlite3.SQLITE_MISMATCH, sqlite3.SQLITE_TOOBIG)
_GONE = "the file is gone; put it back, or restart to begin with an empty store"

_Write = tuple[Work[Any], asyncio.Future[Any]]


class _SqliteTransaction:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    async def fetch(self, sql: str, *arguments: object) -> Sequence[Row]:
        try:
            return self._connection.execute(sql, arguments).fetchall()
        except UnicodeEncodeError:
            return self._connection.execute(sql, storable(arguments)).fetchall()

    async def change(self, sql: str, *arguments: object) -> bool:
        before = self._connection.total_changes
        await self.fetch(sql, *arguments)
        return self._connection.total_changes > before

    async def lock(self, name: int) -> None:
        """The whole file is locked already."""


class SqliteStore(Engine):
    def __init__(self, path: Path, file: SqliteFile) -> None:
        super().__init__(str(path))
        self._path = path
        self._file = file
        self._waiting: deque[_Write] = deque()
        self._has_writes = asyncio.Event()
        self._writing = asyncio.Lock()  # the file is not closed under a commit
        self._checkpoint_due = asyncio.Event()
        self._since_checkpoint = 0
        self._empties_log = False  # at the next checkpoint
        self._loop = asyncio.get_running_loop()
        self._tasks = (self._loop.create_task(self._keep_writing()), self._loop.create_task(self._maintain()))

    @classmethod
    async def open(cls, path: Path) -> "SqliteStore":
        try:
            create(path)
            return cls(path.absolute(), await SqliteFile.open(path))
        except (OSError, sqlite3.Error) as error:
            raise StoreError(f"{path} cannot be opened as a store: {error}") from error

    async def write(self, work: Work[T]) -> T:
        if self._closing:
            raise StoreError(f"{self.name}: the store is closed")
        done: asyncio.Future[T] = self._loop.create_future()
        self._waiting.append((work, done))
        self._has_writes.set()
        return await done

    async def read(self, sql: str, *arguments: object) -> Sequence[Row]:
        if self._closing:
            raise StoreError(f"{self.name}: the store is closed")
        try:
            return await self._present_file().read(sql, arguments)
        except (sqlite3.Error, OverflowError, ValueError) as error:
            raise StoreError(f"{self.name}: {error}") from error

    def empty_log(self) -> None:
        self._empties_log = True

    async def close(self) -> None:
        self._closing = True
        self._has_writes.set()
        self._checkpoint_due.set()
        try:
            await asyncio.gather(*self._tasks)
        finally:
            await self._file.close()

    def _present_file(self) -> SqliteFile:
        # SQLite itself would go on writing to a deleted file.
        if identity_of(self._path) != self._file.identity:
            raise self._outage(_GONE)
        return self._file

    async def _keep_writing(self) -> None:
        while self._waiting or not self._closing:
            if not self._waiting:
                self._has_writes.clear()
                await self._has_writes.wait()
                continue
            queued = len(self._waiting)
            async with self._writing:
                await self._write_next_group()
            if queued > 1 or self._waiting:
                # Much of a commit's cost is the same however many writes it has, so under load wait for more.
                await asyncio.sleep(GROUP_DELAY if queued > 1 and len(self._waiting) < MAX_GROUP else 0)

    async def _write_next_group(self) -> None:
        group: list[_Write] = []
        try:
            connection = await self._begin()
            group = [self._waiting.popleft() for _ in range(min(len(self._waiting), MAX_GROUP))]
            results = await self._commit(connection, group)
        except (sqlite3.Error, StoreError) as error:
            failure = error if isinstance(error, StoreError) else self._outage(error)
            results = [failure] * (len(group) + len(self._waiting))
            group += self._waiting
            self._waiting.clear()
        for (_, done), result in zip(group, results, strict=True):
            if done.cancelled():
                continue
            if isinstance(result, Exception):
                done.set_exception(result)
            else:
                done.set_result(result)

    async def _begin(self) -> sqlite3.Connection:
        """Take the file's lock, without holding up the event loop while another connection has it."""
        deadline = time.monotonic() + (0 if self.problem else LOCK_TIMEOUT)
        pause = 0.001
        while True:
            connection = self._present_file().writer
            try:
                connection.execute("BEGIN IMMEDIATE")
                return connection
            except sqlite3.OperationalError as error:
                if code_of(error) != sqlite3.SQLITE_BUSY or time.monotonic() >= deadline:
                    raise
                await asyncio.sleep(pause)
                pause = min(pause * 1.2, MAX_PAUSE)

    async def _commit(self, connection: sqlite3.Connection, group: list[_Write]) -> list[object]:
        """Returns the result of each write, or its exception."""
        transaction = _SqliteTransaction(connection)
        try:
            try:
                results = [await work(transaction) for work, _ in group]
            except Exception as error:
                if _is_outage(error):
                    raise
                # Savepoints cost a copy of each page, so they are used only once a write has failed.
                connection.rollback()
                await self._begin()
                results = [await self._in_savepoint(work, transaction) for work, _ in group]
            if self.problem:  # a transaction that changes nothing commits even on a full disk, and proves no recovery
                connection.execute(STAMP)
            await self._file.commit()
        finally:
            connection.rollback()  # unless it was committed
        if self.problem:
            self._recovered()
        self._since_checkpoint += len(group)
        if self._since_checkpoint >= CHECKPOINT_AFTER:
            self._checkpoint_due.set()
        return results

    async def _in_savepoint(self, work: Work[object], transaction: Transaction) -> object:
        await transaction.fetch("SAVEPOINT write")
        try:
            result = await work(transaction)
        except Exception as error:
            if _is_outage(error):
                raise
            await transaction.fetch("ROLLBACK TO write")
            refused = isinstance(error, sqlite3.Error | OverflowError)
            result = self._refusal(error) if refused else error
        await transaction.fetch("RELEASE write")
        return result

    async def _maintain(self) -> None:
        """Checkpoint, and notice the end of an outage even if nobody writes."""
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(PROBE_EVERY):
                    await self._checkpoint_due.wait()
            if self._closing:
                return
            self._checkpoint_due.clear()
            try:
                await self._reopen_if_replaced()
                if self._since_checkpoint or self._empties_log or self.problem:
                    empties_log, self._empties_log, self._since_checkpoint = self._empties_log, False, 0
                    with suppress(sqlite3.Error):  # a lasting fault shows in the next write
                        await self._file.checkpoint()
                        if empties_log:
                            await self._file.empty_log()
                if self.problem:
                    await self.write(lambda transaction: transaction.fetch(STAMP))
            except sqlite3.Error as error:
                self._outage(error)
            except StoreError as error:
                self.problem = self.problem and str(error)

    async def _reopen_if_replaced(self) -> None:
        identity = identity_of(self._path)
        if identity == self._file.identity:
            return
        if identity is None:
            # Emptying the log completes a file that was moved, and keeps a restored copy from reading a stale log.
            await self._file.empty_log()
            raise self._outage(_GONE)
        async with self._writing:
            await self._file.close()
        self._file = await SqliteFile.open(self._path)


def _is_outage(error: Exception) -> bool:
    return code_of(error) not in _STATEMENT_FAULTS
