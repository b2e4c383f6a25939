"""Opens the store for one piece of a command's work, and closes it afterwards."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click
from msgspec import Struct

from loopstop.cli.options import config_option, db_option
from loopstop.config import Config, Options, load
from loopstop.store import Store, opened_store
from loopstop.store.base import T


class Source(Struct, frozen=True):
    """The store and the configuration that `--db` and `--config` name."""

    store: Store
    settings: Config  # from the file, or else the defaults
    config: Config | None  # the same, but None without a file: the defaults say nothing about the proxy's keys


def pass_source(command: Callable[..., Awaitable[None]], *, may_create: bool = False) -> Callable[..., None]:
    """Adds `--config` and `--db` to a command, and runs it with their `Source` as its first argument."""

    @config_option
    @db_option
    @wraps(command)
    def run(config: Path | None, db: str | None, **options: Any) -> None:
        settings = load(Options(config=config, db=db))
        advice = None if may_create else "start the proxy first, or use the same --db or --config as it does"
        from_file = settings if config else None
        with_store(settings, lambda store: command(Source(store, settings, from_file), **options), advice)

    return run


def with_store(config: Config, use: Callable[[Store], Awaitable[T]], advice: str | None) -> T:
    """Fails with `advice` if there is no store, since the path may be mistyped. With None, it creates one."""
    if advice and "://" not in config.db and not Path(config.db).exists():
        raise click.ClickException(f"there is no store at {config.db}; {advice}")

    async def run() -> T:
        async with opened_store(config.db) as store:
            return await use(store)

    return asyncio.run(run())
