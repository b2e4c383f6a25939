"""One SQLite file and this process's connections to it."""

import asyncio
import sqlite3
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from queue import SimpleQueue
from threading import Thread

import aiosqlite
from msgspec import Struct

from loopstop.store.base import Row, StoreError
from loopstop.store.engines.engine import latest_version, statements_from, storable

READERS = 4  # so that a request's look-up need not wait for a dashboard's query
OPEN_TIMEOUT = 10.0  # seconds; another process may be migrating
LONG_LOG = 2_000  # pages
KEPT_LOG = 64 * 2**20  # bytes of a log's file that are kept for reuse
RESTART_TIMEOUT = 100  # milliseconds for which restarting the log holds up writers, waiting for readers
SHARED_FOR = 60.0  # seconds after another process's write within which it may finish a checkpoint
_OURS = int.from_bytes(b"Loop")
STAMP = f"PRAGMA application_id = {_OURS}"  # marks the file as ours, and is the smallest write there is


def code_of(error: BaseException) -> int:
    """SQLite's primary result code, or 0 for an error that is not SQLite's."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def identity_of(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


class SqliteFile(Struct):
    identity: tuple[int, int] | None
    writer: sqlite3.Connection  # used on the event loop, so it never waits for a lock and never checkpoints
    _keeper: aiosqlite.Connection
    _readers: asyncio.LifoQueue[aiosqlite.Connection]
    _connections: AsyncExitStack
    _committer: ThreadPoolExecutor
    _data_version: Row | None  # changes when another connection commits; None while it is not known
    _shared_until: float = 0.0
    _checkpointing: bool = False
    _log_may_restart: bool = True

    @classmethod
    async def open(cls, path: Path) -> "SqliteFile":
        """Open a file that exists, and migrate it."""
        identity, uri = identity_of(path), f"{path.absolute().as_uri()}?mode=rw"
        async with AsyncExitStack() as stack:
            writer = sqlite3.connect(uri, uri=True, isolation_level=None, timeout=OPEN_TIMEOUT, check_same_thread=False)
            committer = stack.enter_context(ThreadPoolExecutor(1))
            # The last connection to close makes a checkpoint.
            stack.push_async_callback(asyncio.get_running_loop().run_in_executor, committer, writer.close)
            keeper = await stack.enter_async_context(_threaded(uri))
            await _prepare(keeper, str(path))
            readers: asyncio.LifoQueue[aiosqlite.Connection] = asyncio.LifoQueue()
            for _ in range(READERS):
                reader = await stack.enter_async_context(_threaded(uri))
                await reader.execute_fetchall("PRAGMA query_only = ON")
                readers.put_nowait(reader)
            writer.executescript(
                "PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 0; PRAGMA busy_timeout = 0;"
                "PRAGMA temp_store = MEMORY; PRAGMA cache_size = -8000; PRAGMA cache_spill = OFF;"
                f"PRAGMA journal_size_limit = {KEPT_LOG}; PRAGMA secure_delete = ON"
            )
            return cls(identity, writer, keeper, readers, stack.pop_all(), committer, _data_version(writer))

    async def commit(self) -> None:
        """Commit the writer's transaction, in a thread if that may wait for the disk.

        The first write after a complete checkpoint starts the log again, and syncs its header. No other commit syncs.
        Without that sync a power cut could corrupt the file, so `synchronous = OFF` is no way out.
        """
        known, self._data_version = self._data_version, _data_version(self.writer)
        if known not in (None, self._data_version):
            self._shared_until = time.monotonic() + SHARED_FOR
        if self._log_may_restart:
            self.writer.execute(STAMP)  # a transaction that changed nothing would leave the restart to the next
            self._log_may_restart = self._checkpointing
        elif time.monotonic() >= self._shared_until:
            self.writer.commit()
            return
        await asyncio.get_running_loop().run_in_executor(self._committer, self.writer.commit)

    async def read(self, sql: str, arguments: Sequence[object]) -> Sequence[Row]:
        reader = await self._readers.get()
        try:
            return list(await reader.execute_fetchall(sql, arguments))
        except UnicodeEncodeError:
            return list(await reader.execute_fetchall(sql, storable(arguments)))
        except asyncio.CancelledError:
            await reader.interrupt()
            raise
        finally:
            self._readers.put_nowait(reader)

    async def checkpoint(self) -> None:
        """Copy the log into the file while writers go on, and start it again if it is long."""
        if await self._checkpoint("PASSIVE") > LONG_LOG:  # under constant load a passive one never catches up
            await self._checkpoint("RESTART")

    async def empty_log(self) -> None:
        await self._checkpoint("TRUNCATE")
        self._data_version = None  # that has changed it, and is no sign of another process

    async def _checkpoint(self, mode: str) -> int:
        """Returns the number of pages in the log."""
        self._checkpointing = self._log_may_restart = True
        try:
            ((_, pages, _),) = await self._keeper.execute_fetchall(f"PRAGMA wal_checkpoint({mode})")
        finally:
            self._checkpointing = False
        return int(pages)

    async def close(self) -> None:
        self.identity = (-1, -1)  # that of no file
        await self._connections.aclose()


def _data_version(connection: sqlite3.Connection) -> Row:
    return connection.execute("PRAGMA data_version").fetchall()


def _threaded(uri: str) -> aiosqlite.Connection:
    """Made in a daemon thread, so that its own is one too: a process that fails with the store open must exit."""
    made: SimpleQueue[aiosqlite.Connection] = SimpleQueue()

    def make() -> None:
        made.put(aiosqlite.connect(uri, uri=True, isolation_level=None, timeout=OPEN_TIMEOUT))

    Thread(target=make, daemon=True).start()
    return made.get()


async def _prepare(connection: aiosqlite.Connection, name: str) -> None:
    async def missing() -> list[str]:
        ((version, mark, tables),) = await connection.execute_fetchall(
            "SELECT *, (SELECT COUNT(*) FROM sqlite_master) FROM pragma_user_version, pragma_application_id"
        )
        if tables and mark != _OURS:
            raise StoreError(f"{name} is another program's database; choose another file with --db")
        return statements_from(
            version, store=name, id_type="INTEGER PRIMARY KEY", blob_type="BLOB", clustered="WITHOUT ROWID"
        )

    outdated = bool(await missing())  # first, so that a file that is refused is left as it is
    await _use_log(connection)
    if outdated:
        await connection.execute_fetchall("BEGIN IMMEDIATE")
        for statement in (*await missing(), STAMP, f"PRAGMA user_version = {latest_version()}", "COMMIT"):
            await connection.execute_fetchall(statement)
    await connection.executescript(f"PRAGMA synchronous = NORMAL; PRAGMA busy_timeout = {RESTART_TIMEOUT}")


async def _use_log(connection: aiosqlite.Connection) -> None:
    """Of several processes that switch a new file at once, some are refused without the usual wait."""
    deadline = time.monotonic() + OPEN_TIMEOUT
    while True:
        try:
            await connection.execute_fetchall("PRAGMA journal_mode = WAL")
        except sqlite3.OperationalError as error:
            if code_of(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            await asyncio.sleep(0.01)
        else:
            return


def create(path: Path) -> None:
    """Make an empty file that only its owner can read, unless there is one. Its log takes the same mode."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with suppress(FileExistsError):
        path.touch(mode=0o600, exist_ok=False)
