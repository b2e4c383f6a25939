"""Embeds texts off the event loop. If the model fails, requests go on, with the guard counting repeats instead.

The model takes more memory than all the rest, so its process runs only while there are requests.
"""

import asyncio
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from math import inf
from typing import Literal

import structlog

from loopstop.config import EmbedderSettings
from loopstop.dialects.codec import encodable
from loopstop.embeddings.encoders import missing_library
from loopstop.embeddings.process import ModelError, ModelProcess
from loopstop.guard.signals.base import Vectors
from loopstop.guard.signals.neighbours import load_faiss

log = structlog.get_logger()

MAX_TEXT_LENGTH = 1_000  # characters; more than the model reads
MAX_WAITING = 256  # texts, which are about a second of work
TIMEOUT = 5.0  # seconds that a request waits for its vectors
FIRST_RETRY = 15.0  # seconds between two looks at the model; it doubles while that is missing
LAST_RETRY = 900.0
MAX_IDLE = 20.0  # seconds without a request, after which the next look ends the model's process

Status = Literal["ready", "loading", "missing", "failing", "off"]


class Embedder:
    def __init__(self, settings: EmbedderSettings) -> None:
        self.status: Status = "off" if settings.backend == "off" else "loading"
        self.problem = ""  # why it is missing or failing
        self._settings = settings
        self._process: ModelProcess | None = None
        self._using_process = threading.RLock()
        self._used_at = -inf
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="embedder")
        self._waiting = 0
        self._closed = threading.Event()
        self._is_reading_cache = False  # at the start; that is soon over, so requests wait for it

    def start(self) -> None:
        """Load the model in the background, and keep trying whenever it is missing or has failed."""
        if self.status == "off":
            log.info("embeddings are off; the guard only counts repeats")
            return
        log.info("the embedding model is loading; until then the guard only counts repeats", model=self._settings.model)
        self._is_reading_cache = True
        threading.Thread(target=self._keep_loaded, name="embedder-loader", daemon=True).start()

    def load(self, *, download: bool = True) -> bool:
        """Load the model from the cache, or else fetch it. Blocks. If it fails, `problem` says why."""
        if self.status in ("off", "ready"):
            return self.status == "ready"
        if problem := missing_library(self._settings):
            self._fail("missing", problem)
            return False
        for online in (False, True) if download else (False,):
            try:
                with self._using_process:
                    self._end_process()
                    self._running_process(download=online)
                    self.status, self.problem = "ready", ""
            except (ModelError, OSError) as error:
                cause = str(error) if online else "it has not been downloaded yet"
            else:
                return True
            finally:
                self._is_reading_cache = False
        self._fail("missing", cause)
        return False

    def expect_requests(self) -> None:
        """Start the model's process if it has ended, so that it is there when an agent's next step needs it."""
        self._used_at = time.monotonic()
        if self._process is None and self.status == "ready":
            self._worker.submit(self._running_process)  # a failure comes up again in `embed`

    async def embed(self, texts: Sequence[str]) -> "Vectors | None":
        """None if the model is not ready, is too busy or fails."""
        self._used_at = time.monotonic()
        if self._is_reading_cache:
            await self._wait_for_cached_model()
        if self.status != "ready" or not texts or self._waiting >= MAX_WAITING:
            return None
        self._waiting += len(texts)
        try:
            async with asyncio.timeout(TIMEOUT):
                return await asyncio.wrap_future(self._worker.submit(self.embed_now, texts))
        except TimeoutError:
            return None
        except (ModelError, OSError, ImportError) as error:
            self._fail("failing", str(error))
            return None
        finally:
            self._waiting -= len(texts)

    def embed_now(self, texts: Sequence[str]) -> Vectors:
        """Blocks, and raises unless the model can be loaded."""
        load_faiss()  # here, so that the event loop never waits for the import
        with self._using_process:
            return self._running_process().encode([encodable(text[:MAX_TEXT_LENGTH]) for text in texts])

    def close(self) -> None:
        self._closed.set()
        self._worker.shutdown(wait=False, cancel_futures=True)
        while not self._using_process.acquire(timeout=0.01):
            if process := self._process:  # it may be in the middle of a download
                process.kill()
        self._end_process()
        self.status = "off"
        self._using_process.release()

    async def _wait_for_cached_model(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(TIMEOUT):
                while self.status == "loading" and self._is_reading_cache:
                    await asyncio.sleep(0.01)

    def _running_process(self, *, download: bool = False) -> ModelProcess:
        with self._using_process:
            if self._closed.is_set():
                raise ModelError("the embedder is closed")
            if not (self._process and self._process.is_alive):
                self._end_process()
                self._process = ModelProcess(self._settings.model, self._settings.backend, download=download)
                self._process.wait_until_loaded()
            return self._process

    def _end_process(self) -> None:
        with self._using_process:
            if self._process:
                self._process.close()
                self._process = None

    def _keep_loaded(self) -> None:
        pause = FIRST_RETRY
        while True:
            was_ready = self.status == "ready"
            if self.load():
                pause = FIRST_RETRY
                if not was_ready:
                    log.info("the embedding model is ready", model=self._settings.model)
            # The other backend takes too long to load again while a request waits.
            if self._settings.backend == "onnx" and time.monotonic() > self._used_at + MAX_IDLE:
                self._end_process()
            if self._closed.wait(pause):
                return
            pause = min(pause * 2, LAST_RETRY)

    def _fail(self, status: Status, cause: str) -> None:
        if self._closed.is_set():
            return
        if self.status != status:
            log.warning(f"the embedding model is {status}; the guard only counts repeats", cause=cause)
        self.status, self.problem = status, cause
