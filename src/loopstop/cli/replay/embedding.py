"""The embedding model for a replay: loaded when the guard first wants it, and never fetched."""

from collections.abc import Callable, Sequence
from functools import lru_cache

from structlog.testing import capture_logs

from loopstop.config import EmbedderSettings
from loopstop.guard.signals.base import Vectors

TEXTS_KEPT = 256  # each of the three plays of a run embeds the same texts


class LocalEmbedding:
    def __init__(self, settings: EmbedderSettings) -> None:
        self.problem = ""  # why the model could not be loaded, if it was needed
        self._settings = settings
        self._vector: Callable[[str], Vectors] | None = None

    def __call__(self, texts: Sequence[str]) -> "Vectors | None":
        if self._vector is None and not self.problem:
            self._load()
        if self._vector is None:
            return None
        import numpy as np

        return np.concatenate([self._vector(text) for text in texts])

    def _load(self) -> None:
        from loopstop.embeddings.embedder import Embedder

        embedder = Embedder(self._settings)
        with capture_logs():  # the command says what is wrong, once
            if embedder.load(download=False):
                self._vector = lru_cache(TEXTS_KEPT)(lambda text: embedder.embed_now([text]))
        self.problem = embedder.problem
