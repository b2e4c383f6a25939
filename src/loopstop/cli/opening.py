"""Opens the store for one piece of a command's work, and closes it afterwards."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path

import click

from loopstop.config import Config
from loopstop.store import Store, opened_store
from loopstop.store.base import T


def with_store(config: Config, use: Callable[[Store], Awaitable[T]]) -> T:
    """Creates the store if there is none."""

    async def run() -> T:
        async with opened_store(config.db) as store:
            return await use(store)

    return asyncio.run(run())


def with_existing_store(config: Config, use: Callable[[Store], Awaitable[T]], advice: str) -> T:
    """Fails with `advice` if there is no store. A mistyped path would otherwise give a new, empty one."""
    if "://" not in config.db and not Path(config.db).exists():
        raise click.ClickException(f"there is no store at {config.db}; {advice}")
    return with_store(config, use)
