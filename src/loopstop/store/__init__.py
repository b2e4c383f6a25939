"""The store: SQLite for one host, or PostgreSQL for any number, with the same SQL.

`base` is what both engines offer, `engines` implements it, and `schema` has the tables.
Every other module holds the SQL for one subject, and knows no engine.
"""

import sqlite3
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from loopstop.store.base import Store, StoreError

__all__ = ["Store", "StoreError", "check_sqlite_version", "open_store", "opened_store"]

OLDEST_SQLITE = (3, 35)  # the first with RETURNING


def check_sqlite_version(db: str) -> None:
    """Raises `StoreError` if this store needs SQLite, and ours is too old."""
    if _is_sqlite(db) and sqlite3.sqlite_version_info < OLDEST_SQLITE:
        raise StoreError(
            f"Loopstop needs SQLite {'.'.join(map(str, OLDEST_SQLITE))} or later, but this Python has "
            f"{sqlite3.sqlite_version}. Install Loopstop with a Python that has a newer one, as "
            "`uv tool install --managed-python` does, or give --db a postgresql:// URL."
        )


def _is_sqlite(db: str) -> bool:
    return not db.startswith(("postgresql://", "postgres://"))


async def open_store(db: str) -> Store:
    """Open a file or a postgresql:// URL, and create or migrate its tables. Raises `StoreError`."""
    check_sqlite_version(db)
    if _is_sqlite(db):
        from loopstop.store.engines.sqlite import SqliteStore

        return await SqliteStore.open(Path(db))
    try:
        from loopstop.store.engines.postgres import PostgresStore
    except ModuleNotFoundError as error:
        raise StoreError('PostgreSQL needs the asyncpg package; install loopstop with its "postgres" extra') from error
    return await PostgresStore.open(db)


@asynccontextmanager
async def opened_store(db: str) -> AsyncIterator[Store]:
    """`open_store`, closed when the block ends."""
    store = await open_store(db)
    try:
        yield store
    finally:
        await store.close()
