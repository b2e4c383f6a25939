"""Several serving processes on one port. They share nothing but the socket and the store."""

import asyncio
import multiprocessing
import os
import signal
import socket
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

import structlog
import uvloop

from loopstop.config import ConfigError, ConfigSource, Options
from loopstop.proxy.server import serving
from loopstop.proxy.server.app import McpFactory
from loopstop.telemetry.log import configure_logging

log = structlog.get_logger()

# Keeps a worker that cannot start, say over a broken configuration file, from taking a whole core.
RESTART_SECONDS = 1.0

_spawning = multiprocessing.get_context("spawn")


class Workers:
    """Replaces a worker that dies, and passes on SIGTERM, Ctrl-C and SIGHUP."""

    def __init__(self, options: Options, listener: socket.socket, mcp: McpFactory) -> None:
        self._options = options
        self._listener = listener
        self._mcp = mcp
        self._alive: set[BaseProcess] = set()
        self._stopping = False

    async def serve(self, count: int, on_ready: Callable[[], None]) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGHUP, self._send, signal.SIGHUP)
        loop.add_signal_handler(signal.SIGTERM, self._stop)
        loop.add_signal_handler(signal.SIGINT, self._interrupt)
        # Any one worker may answer a scrape, so all of them keep their metrics in files that it can read.
        with tempfile.TemporaryDirectory(prefix="loopstop-metrics-") as metrics:
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = metrics
            started = await asyncio.gather(*(self._start() for _ in range(count)))
            failed = not self._stopping and not all(ready for _, ready in started)
            if failed:
                self._stop()
            elif not self._stopping:
                on_ready()
            await asyncio.gather(*(self._supervise(worker) for worker, _ in started))
        if failed:
            raise ConfigError("a worker could not start; the log above says why")

    async def _start(self) -> tuple[BaseProcess, bool]:
        """A new worker, and whether it started serving."""
        ours, theirs = _spawning.Pipe(duplex=False)
        worker = _spawning.Process(target=_work, args=(self._options, self._listener, self._mcp, theirs))
        with ours:
            with theirs:
                worker.start()
            self._alive.add(worker)
            await _readable(ours.fileno())
            try:
                return worker, ours.recv()
            except EOFError:
                return worker, False

    async def _supervise(self, worker: BaseProcess) -> None:
        while True:
            await _readable(worker.sentinel)
            worker.join()
            self._alive.remove(worker)
            if not self._stopping:
                log.error("worker_died", pid=worker.pid, status=worker.exitcode)
                await asyncio.sleep(RESTART_SECONDS)
            if self._stopping:
                return
            worker, _ = await self._start()

    def _send(self, number: signal.Signals) -> None:
        for worker in self._alive:
            if worker.pid and worker.is_alive():
                os.kill(worker.pid, number)

    def _stop(self) -> None:
        self._stopping = True
        self._listener.close()  # or new connections would queue for workers that no longer accept any
        self._send(signal.SIGTERM)

    def _interrupt(self) -> None:
        if self._stopping:
            self._send(signal.SIGKILL)
        self._stop()


async def _readable(descriptor: int) -> None:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(descriptor)


def _work(options: Options, listener: socket.socket, mcp: McpFactory, parent: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends it to the parent too, which decides
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until the configuration is watched
    configure_logging()

    async def serve() -> None:
        stop, supervisor = asyncio.Event(), multiprocessing.parent_process()
        assert supervisor is not None
        orphaned = asyncio.create_task(_readable(supervisor.sentinel))
        orphaned.add_done_callback(lambda _: stop.set())
        await serving.serve(listener, ConfigSource(options), mcp, lambda: parent.send(True), stop)

    uvloop.run(serve())
