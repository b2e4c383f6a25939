"""Keeps the configuration current while the proxy runs."""

import asyncio
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from loopstop.config.loader import load
from loopstop.config.settings import ConfigError, Options

POLL_EVERY = 0.25  # seconds
# Fields that are used once, at the start, and what the file calls them.
# `on_alert` is among them so that writing to the file is not enough to make the proxy run a program.
_NEED_RESTART = {name: name for name in ("host", "port", "db", "embedder", "on_alert")} | {"cache_bytes": "cache"}


class _FileVersion(NamedTuple):
    inode: int
    changed: int
    size: int


class ConfigSource:
    """`current` is replaced whole, so a request keeps the configuration that it began with."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.current = load(options, provider_keys=True)
        self.problem = ""  # why the file, as it is now, is not in force
        self._loaded = self._versions()

    async def reload(self) -> None:
        """Load the file again. If that fails, keep the old configuration and log why."""
        import structlog  # slow to import, and most commands never reload

        log = structlog.get_logger()
        self._loaded = self._versions()
        try:
            if (file := self.options.config) and (version := _version_of(file)) and version.size == 0:
                raise ConfigError(
                    f"{file}: is empty, so saving it may have failed; if you want the defaults, put a comment in it"
                )
            config = await asyncio.to_thread(load, self.options, provider_keys=True)
        except ConfigError as error:
            self.problem = str(error)
            log.error("configuration not reloaded; the old one stays", cause=self.problem)
            return
        self.problem = ""
        kept = {field: getattr(self.current, field) for field in _NEED_RESTART}
        postponed = [name for field, name in _NEED_RESTART.items() if getattr(config, field) != kept[field]]
        self.current = replace(config, **kept)
        log.info("configuration reloaded", file=str(self.options.config))
        if postponed:
            log.warning("some settings take effect only after a restart", settings=postponed)

    async def watch(self) -> None:
        """Reload on SIGHUP, and when the file or a key file changes. Runs until cancelled."""
        if self.options.config is None:
            await asyncio.Future()
        with _on_hangup(self._force_reload):
            before = self._loaded
            while True:
                await asyncio.sleep(POLL_EVERY)
                now = self._versions()
                # A half-written file is often valid, and would lift budgets, so wait until it has stopped changing.
                if now == before and now != self._loaded:
                    await self.reload()
                before = now

    def _force_reload(self) -> None:
        self._loaded = []

    def _versions(self) -> list[_FileVersion | None]:
        files = [self.options.config, *(upstream.key_file for upstream in self.current.upstreams.values())]
        return [_version_of(file) for file in files if file]


def _version_of(file: Path) -> _FileVersion | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return _FileVersion(status.st_ino, status.st_ctime_ns, status.st_size)


@contextmanager
def _on_hangup(handler: Callable[[], None]) -> Iterator[None]:
    """Handle SIGHUP, unless there is none, something else handles it, or this is not the main thread."""
    loop = asyncio.get_running_loop()
    with ExitStack() as stack:
        if hasattr(signal, "SIGHUP") and not callable(signal.getsignal(signal.SIGHUP)):
            with suppress(RuntimeError, ValueError):
                loop.add_signal_handler(signal.SIGHUP, handler)
                stack.callback(loop.remove_signal_handler, signal.SIGHUP)
        yield
