"""What a relay has written to its store."""

import asyncio
import time

from loopstop.analysis.reports.key_names import KeyNames
from loopstop.analysis.reports.overview.breakers import read_open_breakers
from loopstop.store import opened_store


async def open_breakers(db, expected):
    """Waits until that many are listed."""
    async with opened_store(db) as store, asyncio.timeout(10):
        while len(found := await read_open_breakers(store, KeyNames(), time.time(), in_proxy=True)) != expected:
            await asyncio.sleep(0.05)
    return found
