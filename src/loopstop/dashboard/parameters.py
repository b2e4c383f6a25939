"""What the handlers of the pages and the API are given: checked parameters, and the running proxy."""

import time
from collections.abc import Callable
from typing import Annotated, TypeVar

from litestar.di import NamedDependency
from litestar.exceptions import NotFoundException
from litestar.params import FromQuery, PathParameter, QueryParameter

from loopstop.analysis.reports.overview import MAX_DAYS, MAX_KEYS
from loopstop.analysis.reports.runs import RunFilter, Status
from loopstop.analysis.reports.search import MAX_ID
from loopstop.analysis.reports.sessions import Session, read_session
from loopstop.config import Config, ConfigSource
from loopstop.guard.verdicts import Reason
from loopstop.store import controls
from loopstop.store.base import Store
from loopstop.telemetry.health import Health

T = TypeVar("T")

MAX_STEP = 2**31 - 1
_TEXT = r"^[^\x00]*$"  # PostgreSQL takes no NUL

RunId = Annotated[int, PathParameter(ge=0, le=MAX_ID)]
SessionId = Annotated[str, PathParameter(max_length=1000, pattern=_TEXT)]
Before = Annotated[int | None, QueryParameter(ge=0, le=MAX_ID, description="`next_before` of the page before.")]
Text = Annotated[str, QueryParameter(max_length=1000, pattern=_TEXT)]
Days = Annotated[int, QueryParameter(ge=1, le=MAX_DAYS, description="Whole days in UTC, today included.")]
Keys = Annotated[int, QueryParameter(ge=0, le=MAX_KEYS, description="The most keys to list.")]
StepNumber = Annotated[int | None, QueryParameter(ge=1, description="A step to include, in a long run.")]
FirstStep = Annotated[int | None, QueryParameter(ge=1, le=MAX_STEP, description="The first step to give.")]
LastStep = Annotated[int | None, QueryParameter(ge=1, le=MAX_STEP, description="With `first`, the last.")]


class Backend:
    def __init__(self, source: ConfigSource, store: Store, health: Callable[[], Health]) -> None:
        self.source = source
        self.store = store
        self.health = health

    @property
    def config(self) -> Config:
        return self.source.current

    async def session(self, session: str) -> Session:
        return found(await read_session(self.store, session, self.config), "session")

    async def stop(self, session: str) -> None:
        enforced = (await self.session(session)).enforced
        await controls.stop_session(self.store, session, time.time(), enforced=enforced)


async def run_filter(
    status: FromQuery[Status | None] = None,
    reason: FromQuery[Reason | None] = None,
    key: Text = "",
    session: Text = "",
    search: Text = "",
    days: Annotated[int | None, QueryParameter(ge=1, le=MAX_DAYS, description="Started in this many days.")] = None,
    asked: Annotated[bool, QueryParameter(description="Under observe, only an opinion would have been asked.")] = False,
    finished: Annotated[bool, QueryParameter(description="The agent finished, whatever the status.")] = False,
    rescue: Annotated[bool, QueryParameter(description="A rescue began, would have, or could not.")] = False,
) -> RunFilter:
    return RunFilter(
        status=status,
        reason=reason,
        key=key,
        session=session,
        search=search,
        days=days,
        asked=asked,
        finished=finished,
        rescue=rescue,
    )


Proxy = NamedDependency[Backend]
Wanted = NamedDependency[RunFilter]


def found(thing: T | None, noun: str) -> T:
    """Answers 404 for a run or session that the store did not find."""
    if not thing:
        raise NotFoundException(f"There is no such {noun}. It may be older than the retention period.")
    return thing
