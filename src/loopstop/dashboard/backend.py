"""The running proxy, as the handlers see it. What both a page and the API can do is here."""

import time
from collections.abc import Callable
from typing import TypeVar

from litestar.di import NamedDependency
from litestar.exceptions import NotFoundException

from loopstop.analysis.reports.sessions import Session, read_session
from loopstop.analysis.reports.timeline import Timeline, read_timeline
from loopstop.config import Config, ConfigSource
from loopstop.dashboard.parameters import StepQuery
from loopstop.store import controls
from loopstop.store.base import Store
from loopstop.store.controls import Mark
from loopstop.telemetry.health import Health

T = TypeVar("T")


class Backend:
    """Each method answers 404 for a run or session that the store does not have."""

    def __init__(self, source: ConfigSource, store: Store, health: Callable[[], Health]) -> None:
        self._source = source
        self.store = store
        self.health = health

    @property
    def config(self) -> Config:
        return self._source.current

    async def timeline(self, run: int, steps: StepQuery) -> Timeline:
        step, first, last = steps.step, steps.first, steps.last
        timeline = await read_timeline(self.store, time.time(), run, step, self.config, first=first, last=last)
        return _found(timeline, "run")

    async def mark(self, run: int, mark: Mark | None) -> None:
        _found(await controls.mark_stop(self.store, run, mark, time.time()), "stopped run")

    async def session(self, session: str) -> Session:
        return _found(await read_session(self.store, session, self.config), "session")

    async def stop(self, session: str) -> None:
        enforced = (await self.session(session)).enforced
        await controls.stop_session(self.store, session, time.time(), enforced=enforced)

    async def resume(self, session: str) -> None:
        _found(await controls.resume_session(self.store, session, time.time()), "session")


Proxy = NamedDependency[Backend]


def _found(thing: T | None, noun: str) -> T:
    if not thing:
        raise NotFoundException(f"There is no such {noun}. It may be older than the retention period.")
    return thing
