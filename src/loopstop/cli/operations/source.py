"""The store and the configuration that `--db` and `--config` name."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from msgspec import Struct

from loopstop.cli.opening import with_existing_store
from loopstop.config import Config, Options, load
from loopstop.store.base import Store, T


class Source(Struct, frozen=True):
    store: Store
    settings: Config  # from the file, or else the defaults
    config: Config | None  # the same, but None without a file: the defaults say nothing about the proxy's keys


def with_source(config: Path | None, db: str | None, use: Callable[[Source], Awaitable[T]]) -> T:
    settings = load(Options(config=config, db=db))
    return with_existing_store(
        settings,
        lambda store: use(Source(store, settings, settings if config else None)),
        "start the proxy first, or use the same --db or --config as it does",
    )
