"""The store: SQLite for one host, or PostgreSQL for any number, with the same SQL.

`base` is what both engines offer, `engines` implements it, and `schema` has the tables.
Every other module holds the SQL for one subject, and knows no engine.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from loopstop.store.base import Store, StoreError

__all__ = ["Store", "StoreError", "open_store", "opened_store"]


async def open_store(db: str) -> Store:
    """Open a file or a postgresql:// URL, and create or migrate its tables. Raises `StoreError`."""
    if not db.startswith(("postgresql://", "postgres://")):
        from loopstop.store.engines.sqlite import SqliteStore
        from loopstop.store.engines.sqlite_file import check_version

        check_version()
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
