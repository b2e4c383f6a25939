"""Puts the app on a port, in this process. `workers` does it in several."""

import asyncio
import contextlib
import errno
import gc
import os
import resource
import signal
import socket
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from typing import cast

import uvicorn
from msgspec import Struct

from loopstop.config import Config, ConfigError, ConfigSource, Options
from loopstop.config.urls import LOOPBACK_OF_ANY
from loopstop.engine.billing.command_budget import CommandBudget
from loopstop.guard.records import Record
from loopstop.proxy.http.protocol import FrontProtocol
from loopstop.proxy.server.app import Apps, McpFactory, running_app
from loopstop.store import open_store
from loopstop.waiting import wait_until

BACKLOG = 4096
# Longer than clients keep an idle connection, so that none is closed just as it is reused.
KEEP_ALIVE_SECONDS = 75
# How long a slow client has, once the app has shut down, to read the end of its answer.
FLUSH_SECONDS = 1.0
# A stream takes two descriptors. macOS calls its hard limit infinite, and refuses more than this.
MAX_FILES_IF_UNLIMITED = 10_240
# The collector's threshold. Open requests hold far more objects than the default 700, and are freed without it.
YOUNG_OBJECTS = 20_000
# While `offload` has a thread at work, the event loop waits this long after each system call. The default is 5 ms.
SWITCH_SECONDS = 0.0005


class Serving(Struct, frozen=True):
    url: str  # the origin, as a client on this host writes it
    config: Config  # as it was at the start


def raise_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(soft, MAX_FILES_IF_UNLIMITED) if hard == resource.RLIM_INFINITY else hard
    resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


async def claim(config: Config) -> socket.socket:
    """The listening socket, once the store is known to open. Raises `ConfigError` or `StoreError`."""
    store = await open_store(config.db)
    await store.close()
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        listener = socket.create_server((config.host, config.port), family=family, backlog=BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            problem = f"port {config.port} is in use; stop the program that is using it, or choose another with --port"
            raise ConfigError(problem) from None
        raise ConfigError(f"cannot listen on {config.host}:{config.port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def origin_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = LOOPBACK_OF_ANY.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextlib.asynccontextmanager
async def running(
    options: Options,
    on_record: Callable[[Record], None] | None = None,
    command_budget: CommandBudget | None = None,
    mcp: McpFactory | None = None,
) -> AsyncIterator[Serving]:
    """Serve in this event loop until the block ends, and then drain. Port 0 is a free one."""
    source = ConfigSource(options)
    with await claim(source.current) as listener:
        serving = Serving(origin_of(listener), source.current)
        async with _accepting(listener, source, running_app(source, on_record, command_budget, mcp)):
            yield serving


async def serve(
    listener: socket.socket, source: ConfigSource, mcp: McpFactory, on_ready: Callable[[], None], stop: asyncio.Event
) -> None:
    """Serve until SIGTERM or `stop`, as this process's one job."""
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    async with _accepting(listener, source, running_app(source, mcp=mcp, preload=True)):
        # Imported objects are never freed, and scanning them in each full collection would pause every stream.
        gc.freeze()
        gc.set_threshold(YOUNG_OBJECTS)
        sys.setswitchinterval(SWITCH_SECONDS)
        on_ready()
        await stop.wait()


async def serve_alone(
    listener: socket.socket, source: ConfigSource, mcp: McpFactory, on_ready: Callable[[], None]
) -> None:
    """Serve without workers. The first Ctrl-C drains, and the second does not wait."""
    stop = asyncio.Event()

    def interrupt() -> None:
        if stop.is_set():
            os._exit(128 + signal.SIGINT)
        stop.set()

    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, interrupt)
    await serve(listener, source, mcp, on_ready, stop)


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals stay with whoever owns the event loop."""
        yield


@contextlib.asynccontextmanager
async def _accepting(
    listener: socket.socket, source: ConfigSource, starting: contextlib.AbstractAsyncContextManager[Apps]
) -> AsyncIterator[None]:
    """uvicorn's shutdown only waits for open requests. The app shuts down meanwhile, and ends and settles each."""
    transports: set[asyncio.Transport] = set()
    async with contextlib.AsyncExitStack() as last, starting as apps:
        settings = uvicorn.Config(
            apps.http,
            interface="asgi3",
            lifespan="off",
            http=cast(type[asyncio.Protocol], partial(FrontProtocol, source, apps.websocket, transports)),
            ws="none",
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            date_header=False,
            server_header=False,
        )
        server = _Server(settings)
        last.push_async_callback(_flush, transports)
        serving = asyncio.create_task(server.serve([listener]))
        while not (server.started or serving.done()):
            await asyncio.sleep(0)
        if serving.done():
            serving.result()  # raises what kept it from starting
        try:
            yield
        finally:
            serving.cancel()
            last.callback(asyncio.create_task(server.shutdown([listener])).cancel)
            await asyncio.wait([serving])


async def _flush(transports: set[asyncio.Transport]) -> None:
    await wait_until(lambda: not transports, FLUSH_SECONDS)
    for transport in list(transports):
        transport.abort()
