"""Waits for what gives no event of its own, such as the end of requests or processes at a shutdown."""

import asyncio
import time
from collections.abc import Callable


async def wait_until(condition: Callable[[], bool], seconds: float) -> None:
    """Returns after `seconds` at the latest."""
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.01)
