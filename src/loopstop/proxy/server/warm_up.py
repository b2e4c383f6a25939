"""Loads the price list and then the embedding model, off the event loop."""

import asyncio

from loopstop.embeddings.embedder import Embedder
from loopstop.engine.billing.prices import published_providers

# Loading competes with the rest of the process, so it waits until the command of `loopstop run` has started.
DELAY = 0.1  # seconds


class WarmUp:
    """Begins after `DELAY`, or as soon as somebody waits for it."""

    def __init__(self, embedder: Embedder) -> None:
        self.is_done = False
        self._embedder = embedder
        self._task: asyncio.Task[None] | None = None
        self._timer = asyncio.get_running_loop().call_later(DELAY, self._begin)

    async def wait(self) -> None:
        """Returns once requests can be priced. The model goes on loading."""
        await asyncio.shield(self._begin())

    async def close(self) -> None:
        """Requests that were waiting go on first, so that they are drained with the others."""
        self._timer.cancel()
        if self._task:
            await self.wait()

    def _begin(self) -> asyncio.Task[None]:
        self._task = self._task or asyncio.create_task(self._load())
        return self._task

    async def _load(self) -> None:
        await asyncio.to_thread(published_providers)
        self._embedder.start()
        self.is_done = True
