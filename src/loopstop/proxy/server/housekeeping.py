"""Periodic work: updating the metrics of health, reporting stalled runs, retention, and giving memory back."""

import asyncio
import ctypes
import time
from collections.abc import Awaitable, Callable

import structlog

from loopstop.config import ConfigSource
from loopstop.store.base import Store, StoreError
from loopstop.store.retention import prune
from loopstop.telemetry.stalls import claim_stalls
from loopstop.telemetry.telemetry import Telemetry

log = structlog.get_logger()

WATCH_EVERY = 1.0  # seconds
TRIM_EVERY = 10.0  # seconds
PRUNE_EVERY = 3600.0  # seconds, or the retention period if that is shorter


async def run_housekeeping(source: ConfigSource, store: Store, telemetry: Telemetry) -> None:
    """Runs until it is cancelled."""

    async def watch() -> None:
        telemetry.metrics.note_health()
        for alert in await claim_stalls(store, time.time()):
            telemetry.alert(alert)

    async def delete_old() -> None:
        if runs := await prune(store, source.current, time.time()):
            log.info("pruned old runs", runs=runs)

    async with asyncio.TaskGroup() as jobs:
        jobs.create_task(_repeat(watch, lambda: WATCH_EVERY))
        jobs.create_task(_repeat(delete_old, lambda: min(PRUNE_EVERY, max(source.current.retention, WATCH_EVERY))))
        # What large requests have freed stays resident, since glibc gives it back only when asked.
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            jobs.create_task(_repeat(lambda: asyncio.to_thread(trim, 0), lambda: TRIM_EVERY))


async def _repeat(job: Callable[[], Awaitable[None]], interval: Callable[[], float]) -> None:
    failing = False
    while True:
        try:
            await job()
            failing = False
        except Exception as error:
            if not failing:
                known = isinstance(error, StoreError)
                log.warning("housekeeping failed", problem=str(error) if known else "", exc_info=not known)
            failing = True
        await asyncio.sleep(interval())
