"""Shares the reading among processes: a session's file goes to one whole, and other files in batches of values."""

import gc
import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import wait as wait_for
from threading import Thread
from typing import Any, Generic, Self, TypeVar

import click
from msgspec import Struct

from loopstop.analysis.recording import Pricing
from loopstop.analysis.transcripts import Part, SessionFile, Transcript, UnreadablePart, Value, parts_of, transcripts_in
from loopstop.analysis.transcripts.files import File

T = TypeVar("T")

MAX_WORKERS = 8  # each may load the embedding model
MIN_SHARE = 2**20  # bytes on disk for each worker; reading less than this is quicker than starting a process
BATCH = 2**19  # bytes
MAX_BYTES_WAITING, MAX_JOBS_WAITING = 16 * 2**20, 512
GC_THRESHOLD = 20_000  # objects; a worker makes many, and hardly any cycles
REDRAW = 0.1  # seconds

ShowProgress = Callable[[File, int], None]  # takes the file being read, and the bytes read of all files


class Job(Struct, Generic[T], frozen=True):
    work: Callable[[Transcript], T]
    pricing: Pricing

    def results(self, file: File, parts: Iterable[Part]) -> Iterator[T | UnreadablePart]:
        for found in (each for part in parts for each in transcripts_in(part, self.pricing)):
            if isinstance(found, UnreadablePart):
                yield found
            # In a folder, JSON with an "input" and no answer is most likely something else.
            elif file.is_named or found.recording.turns:
                yield self.work(found)


class ReaderPool(Generic[T]):
    """With little to read, or a pipe among the files, this process does it all."""

    def __init__(self, job: Job[T], files: Sequence[File]) -> None:
        self._job, self._files = job, files
        self._pool: ProcessPoolExecutor | None = None
        self._read = 0  # bytes, by this process

    def __enter__(self) -> Self:
        count = min(_cores(), MAX_WORKERS, sum(file.size for file in self._files) // MIN_SHARE)
        if count > 1 and all(file.path.is_file() for file in self._files):
            context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
            self._shared = context.Value("q", 0)  # bytes that the workers have read
            self._pool = ProcessPoolExecutor(count, context, _start_worker, (self._job, self._shared))
            self._pool.submit(int)  # which starts them
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if self._pool:
            for process in multiprocessing.active_children() if error else ():
                process.terminate()
            self._pool.shutdown(cancel_futures=True)
        if error is BrokenProcessPool:
            raise click.ClickException("a process that was reading the files died; it may have run out of memory")

    def results(self, show: ShowProgress) -> Iterator[tuple[File, T | UnreadablePart]]:
        return self._shared_results(self._pool, show) if self._pool else self._own_results(show)

    def _own_results(self, show: ShowProgress) -> Iterator[tuple[File, T | UnreadablePart]]:
        for file in self._files:

            def advance(size: int, file: File = file) -> None:
                self._read += size
                show(file, self._read)

            yield from ((file, result) for result in self._job.results(file, parts_of(file.path, advance)))

    def _shared_results(
        self, pool: ProcessPoolExecutor, show: ShowProgress
    ) -> Iterator[tuple[File, T | UnreadablePart]]:
        waiting: deque[tuple[File, Future[list[Any]], int]] = deque()
        batches, size_waiting = self._batches(), 0
        while True:
            while (
                size_waiting < MAX_BYTES_WAITING and len(waiting) < MAX_JOBS_WAITING and (batch := next(batches, None))
            ):
                file, values, size = batch
                waiting.append((file, pool.submit(_work, file, values), size))
                size_waiting += size
            if not waiting:
                return
            file, future, size = waiting[0]
            show(file, self._read + self._shared.value)
            if wait([future], REDRAW).done:
                waiting.popleft()
                size_waiting -= size
                yield from ((file, result) for result in future.result())

    def _batches(self) -> Iterator[tuple[File, list[Part] | None, int]]:
        """Values with their size, or None for a file that a worker is to read itself."""
        for file in self._files:
            values: list[Part] = []
            size, read_before = 0, self._read
            for part in parts_of(file.path, self._advance):
                if isinstance(part, SessionFile):
                    self._read = read_before
                    yield file, None, 0
                    break
                values.append(part)
                size += len(part.json if isinstance(part, Value) else part.place)
                if size >= BATCH:
                    yield file, values, size
                    values, size = [], 0
            if values:
                yield file, values, size

    def _advance(self, size: int) -> None:
        self._read += size


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


_worker: tuple[Job[Any], Any]  # in a worker: its job, and the shared count of bytes read


def _start_worker(job: Job[Any], shared: Any) -> None:
    global _worker
    _worker = job, shared
    gc.freeze()
    gc.set_threshold(GC_THRESHOLD)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the command ends its workers itself...
    Thread(target=_exit_with_parent, daemon=True).start()  # ...unless it is killed


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        wait_for([parent.sentinel])
        os._exit(1)


def _work(file: File, values: list[Part] | None) -> list[Any]:
    job, shared = _worker

    def advance(size: int) -> None:
        with shared.get_lock():
            shared.value += size

    return list(job.results(file, parts_of(file.path, advance) if values is None else values))
