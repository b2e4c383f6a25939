"""Embeds texts off the event loop. If the model fails, requests go on, with the guard counting repeats instead."""

import asyncio
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Literal

import structlog

from loopstop.config import EmbedderSettings
from loopstop.dialects.codec import encodable
from loopstop.embeddings.encoders import Encoder, encoder_in, missing_library, model_folder
from loopstop.guard.signals.base import Vectors

log = structlog.get_logger()

MAX_TEXT_LENGTH = 1_000  # characters; more than the model reads
MAX_WAITING = 256  # texts, which are about a second of work
TIMEOUT = 5.0  # seconds that a request waits for its vectors, and that `close` waits for a model that is loading
FIRST_RETRY = 15.0  # seconds before a missing model is tried again; it doubles
LAST_RETRY = 900.0

Status = Literal["ready", "loading", "missing", "failing", "off"]


class Embedder:
    def __init__(self, settings: EmbedderSettings) -> None:
        self.status: Status = "off" if settings.backend == "off" else "loading"
        self.problem = ""  # why it is missing or failing
        self._settings = settings
        self._encoder: Encoder | None = None
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="embedder")
        self._waiting = 0
        self._closed = threading.Event()
        self._in_native_code = threading.Lock()
        self._is_reading_cache = False  # at the start; that is soon over, so requests wait for it

    def start(self) -> None:
        """Load the model in the background, and keep trying whenever it is missing or has failed."""
        if self.status == "off":
            log.info("embeddings are off; the guard only counts repeats")
            return
        log.info("the embedding model is loading; until then the guard only counts repeats", model=self._settings.model)
        self._is_reading_cache = True
        # A daemon, so that a download never holds up the exit.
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
                self._load(online)
            except Exception as error:  # each library has its own errors for a file that is absent or damaged
                cause = _first_line(error) if online else "it has not been downloaded yet"
            else:
                return self._encoder is not None
            finally:
                self._is_reading_cache = False
        self._fail("missing", cause)
        return False

    async def embed(self, texts: Sequence[str]) -> "Vectors | None":
        """None if the model is not ready, is too busy or fails."""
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
        except Exception as error:  # not its message, which may quote the text
            self._fail("failing", f"embedding raised {type(error).__name__}")
            return None
        finally:
            self._waiting -= len(texts)

    def embed_now(self, texts: Sequence[str]) -> Vectors:
        """Blocks, and raises unless the model is loaded."""
        if self._encoder is None:
            raise RuntimeError(f"the embedding model is {self.status}")
        return self._encoder([encodable(text[:MAX_TEXT_LENGTH]) for text in texts])

    def close(self) -> None:
        self._closed.set()
        self._worker.shutdown(wait=False, cancel_futures=True)
        # The interpreter can abort if it exits while a daemon thread is loading a native library.
        if self._in_native_code.acquire(timeout=TIMEOUT):
            self._in_native_code.release()
        self._encoder, self.status = None, "off"

    async def _wait_for_cached_model(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(TIMEOUT):
                while self.status == "loading" and self._is_reading_cache:
                    await asyncio.sleep(0.01)

    def _load(self, online: bool) -> None:
        folder = model_folder(self._settings, download=online)
        with self._in_native_code:
            if self._closed.is_set():
                return
            self._encoder = encoder_in(folder, self._settings)
            self.status, self.problem = "ready", ""

    def _keep_loaded(self) -> None:
        pause = FIRST_RETRY
        while True:
            was_ready = self.status == "ready"
            if self.load():
                pause = FIRST_RETRY
                if not was_ready:
                    log.info("the embedding model is ready", model=self._settings.model)
            if self._closed.wait(pause):
                return
            pause = min(pause * 2, LAST_RETRY)

    def _fail(self, status: Status, cause: str) -> None:
        if self.status != status and not self._closed.is_set():
            log.warning(f"the embedding model is {status}; the guard only counts repeats", cause=cause)
        self.status, self.problem = status, cause


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
