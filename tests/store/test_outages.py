"""The store is locked, full or gone, says so, and comes back by itself."""

import asyncio
import io
import resource
import shutil
import sqlite3
import sys
import threading
from contextlib import closing, redirect_stderr, redirect_stdout, suppress
from functools import partial
from pathlib import Path

import pytest

from loopstop.store import StoreError, open_store
from loopstop.store.engines import sqlite as sqlite_engine
from loopstop.store.engines import sqlite_file
from tests.stores import PASSWORD

on_sqlite = pytest.mark.parametrize("db", ["sqlite"], indirect=True)
on_postgres = pytest.mark.parametrize("db", ["postgres"], indirect=True)


def add(store, key):
    sql = "INSERT INTO key_days (key, day) VALUES (?, '')"
    return store.write(lambda transaction: transaction.fetch(sql, key))


async def keys(store):
    return [key for (key,) in await store.read("SELECT key FROM key_days ORDER BY key")]


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.02)


@on_sqlite
async def test_a_short_lock_only_delays_a_write(db, store):
    with closing(sqlite3.connect(db, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        write = asyncio.create_task(add(store, "a"))
        await asyncio.sleep(0.05)
        assert not write.done()
    await write
    assert (await keys(store), store.problem) == (["a"], "")


@on_sqlite
async def test_a_lasting_lock_is_waited_for_once_and_reads_go_on(db, store, monkeypatch):
    await add(store, "before")
    with closing(sqlite3.connect(db, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        monkeypatch.setattr(sqlite_engine, "LOCK_TIMEOUT", 0.05)
        with pytest.raises(StoreError, match="locked"):
            await add(store, "first")
        monkeypatch.setattr(sqlite_engine, "LOCK_TIMEOUT", 3600)
        with pytest.raises(StoreError, match="locked"):
            await asyncio.wait_for(add(store, "second"), 20)
        assert "locked" in store.problem
        assert await keys(store) == ["before"]
        await (await open_store(db)).close()
    await until(lambda: not store.problem)
    await add(store, "after")
    assert await keys(store) == ["after", "before"]


@on_sqlite
async def test_a_write_that_changes_nothing_does_not_end_the_outage_of_a_full_disk(store):
    await add(store, "before")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):  # pytest captures into files
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
        try:
            with pytest.raises(StoreError):
                await add(store, "during")
            with suppress(StoreError):
                await store.write(lambda transaction: transaction.fetch("DELETE FROM key_days WHERE key = 'none'"))
            assert store.problem
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    await until(lambda: not store.problem)


@on_sqlite
async def test_a_full_store_loses_nothing_that_it_had(store):
    def limit(pages):
        return store.write(lambda transaction: transaction.fetch(f"PRAGMA max_page_count = {pages}"))

    await add(store, "before")
    await limit(1)
    with pytest.raises(StoreError, match="full"):
        await add(store, "x" * 100_000)
    assert "full" in store.problem
    await limit(100_000)
    await add(store, "x" * 100_000)
    assert ([key[:6] for key in await keys(store)], store.problem) == (["before", "xxxxxx"], "")


@on_sqlite
@pytest.mark.parametrize("put_back", [Path.rename, shutil.copy])
async def test_a_file_that_is_gone_is_an_outage_until_it_is_put_back(db, store, put_back):
    await add(store, "before")
    away = Path(db).rename(f"{db}.away")
    for attempt in (add(store, "lost"), keys(store)):
        with pytest.raises(StoreError, match="gone"):
            await attempt
    await until(lambda: Path(f"{db}-wal").stat().st_size == 0)
    assert "gone" in store.problem
    assert not Path(db).exists()  # an empty one would reset every budget

    put_back(away, db)
    await until(lambda: not store.problem)
    await add(store, "after")
    assert await keys(store) == ["after", "before"]


@on_sqlite
async def test_the_log_stays_short_under_writes_that_never_pause(db, store, monkeypatch):
    monkeypatch.setattr(sqlite_file, "LONG_LOG", 100)
    monkeypatch.setattr(sqlite_engine, "CHECKPOINT_AFTER", 50)
    log, writes = Path(f"{db}-wal"), 0
    async with asyncio.timeout(30):
        # Bytes 12 to 16 of the log count its restarts.
        while writes < 10 or int.from_bytes(log.read_bytes()[12:16]) < 5:
            await add(store, str(writes))
            writes += 1
    assert len(await keys(store)) == writes


@pytest.mark.parametrize("processes", [1, 2])
async def test_no_commit_on_the_event_loop_starts_the_log_again(tmp_path, monkeypatch, processes):
    """Only that commit waits for the disk."""
    db, commits = str(tmp_path / "store.db"), []

    def header():
        with Path(f"{db}-wal").open("rb") as log:
            return log.read(32)

    class Watched(sqlite3.Connection):
        def commit(self):
            before = header()
            super().commit()
            commits.append((threading.current_thread() is threading.main_thread(), header() != before))

    monkeypatch.setattr(sqlite3, "connect", partial(sqlite3.connect, factory=Watched))
    monkeypatch.setattr(sqlite_file, "LONG_LOG", 20)
    monkeypatch.setattr(sqlite_engine, "CHECKPOINT_AFTER", 20)
    stores = [await open_store(db) for _ in range(processes)]
    async with asyncio.timeout(30):
        while commits.count((False, True)) < 10:
            for store in stores:
                await store.write(lambda transaction: transaction.fetch("SELECT 1"))
                await add(store, str(len(commits)))
                await asyncio.sleep(0.002)
    for store in stores:
        await store.close()
    assert (True, True) not in commits
    assert processes > 1 or (True, False) in commits  # the others need no thread


async def test_emptying_the_log_is_not_taken_for_another_process(tmp_path, monkeypatch):
    """Beside another process every commit takes a thread, which costs CPU."""
    db, on_loop = str(tmp_path / "store.db"), []

    class Watched(sqlite3.Connection):
        def commit(self):
            super().commit()
            on_loop.append(threading.current_thread() is threading.main_thread())

    monkeypatch.setattr(sqlite3, "connect", partial(sqlite3.connect, factory=Watched))
    store = await open_store(db)
    await add(store, "before")
    store.empty_log()
    async with asyncio.timeout(30):
        while Path(f"{db}-wal").stat().st_size:
            await asyncio.sleep(0.01)
    await asyncio.sleep(0.1)
    for number in range(10):
        await add(store, str(number))
    await store.close()
    assert any(on_loop[-10:])


async def test_the_file_and_its_folder_are_for_the_owner_only(tmp_path):
    store = await open_store(str(tmp_path / "what? 100% #1" / "store.db"))
    await add(store, "a")
    modes = {path.name: path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")}
    await store.close()
    assert modes == {"what? 100% #1": 0o700, "store.db": 0o600, "store.db-wal": 0o600, "store.db-shm": 0o600}


async def test_a_file_that_is_no_store_is_refused_and_left_as_it_is(tmp_path):
    notes, other = tmp_path / "notes.txt", tmp_path / "other.db"
    notes.write_text("not a database\n" * 100)
    with closing(sqlite3.connect(other)) as connection:
        connection.execute("CREATE TABLE customers (name TEXT)")
    before = notes.read_bytes(), other.read_bytes()

    for path in (notes, other, tmp_path, notes / "below.db"):
        with pytest.raises(StoreError, match=path.name):
            await open_store(str(path))
    assert (notes.read_bytes(), other.read_bytes()) == before


@on_postgres
async def test_a_stopped_server_is_an_outage_until_it_starts_again(store, postgres):
    await add(store, "before")
    postgres.stop()
    try:
        for attempt in (add(store, "lost"), add(store, "lost"), keys(store)):
            with pytest.raises(StoreError):
                await attempt
        assert f"127.0.0.1:{postgres.port}" in store.problem
        assert PASSWORD not in store.problem
    finally:
        postgres.start()
    await until(lambda: not store.problem)
    await add(store, "after")
    assert await keys(store) == ["after", "before"]


@on_postgres
async def test_a_locked_table_is_an_outage_for_as_long_as_it_is_locked(db, store, monkeypatch):
    monkeypatch.setattr("loopstop.store.engines.postgres.WRITE_TIMEOUT", 0.5)
    other = await pytest.importorskip("asyncpg").connect(db)
    await other.execute("BEGIN; LOCK TABLE key_days")
    outcomes = await asyncio.gather(*(add(store, str(n)) for n in range(50)), return_exceptions=True)
    assert {type(outcome) for outcome in outcomes} == {StoreError}
    await asyncio.sleep(0.7)  # a probe
    assert "lock" in store.problem
    await other.close()
    await until(lambda: not store.problem)
    assert await keys(store) == []


@on_postgres
async def test_a_slow_server_is_found_again_however_many_writes_are_failing(store):
    async def keep_writing():
        while True:
            try:
                return await store.write(lambda transaction: transaction.fetch("SELECT pg_sleep(0.2)"))
            except StoreError:
                await asyncio.sleep(0.01)

    store.problem = "an outage that is over"
    await asyncio.wait_for(asyncio.gather(*(keep_writing() for _ in range(20))), 20)
    assert store.problem == ""


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://loopstop:marker@127.0.0.1:{port}/postgres",
        "postgresql://loopstop@127.0.0.1:{port}/postgres?password=marker",
        "postgresql://loopstop:a@marker@127.0.0.1:{port}/postgres",
        "postgresql://loopstop:marker/a@127.0.0.1:{port}/postgres",
        "postgresql://loopstop:marker@127.0.0.1:port/postgres",
    ],
)
async def test_no_error_shows_the_password(postgres, url):
    with pytest.raises(StoreError) as raised:
        await open_store(url.format(port=postgres.port))
    assert "marker" not in str(raised.value)


async def test_without_asyncpg_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "asyncpg", None)
    monkeypatch.delitem(sys.modules, "loopstop.store.engines.postgres", raising=False)
    with pytest.raises(StoreError, match='"postgres" extra'):
        await open_store("postgresql://127.0.0.1/loopstop")
