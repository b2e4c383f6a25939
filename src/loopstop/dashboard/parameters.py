"""The parameters that the pages and the API take, with their limits."""

from datetime import UTC, datetime
from typing import Annotated

from litestar.di import NamedDependency
from litestar.exceptions import ValidationException
from litestar.params import FromQuery, PathParameter, QueryParameter
from msgspec import Struct

from loopstop.analysis.reports.overview import MAX_DAYS, MAX_KEYS
from loopstop.analysis.reports.runs import RunFilter, Status
from loopstop.analysis.reports.search import MAX_ID
from loopstop.analysis.reports.spend import Period, period_of
from loopstop.guard.verdicts import Reason

MAX_STEP = 2**31 - 1
_TEXT = r"^[^\x00]*$"  # PostgreSQL takes no NUL

RunId = Annotated[int, PathParameter(ge=0, le=MAX_ID)]
SessionId = Annotated[str, PathParameter(max_length=1000, pattern=_TEXT)]
Before = Annotated[int | None, QueryParameter(ge=0, le=MAX_ID, description="The previous page's `next_before`.")]
Text = Annotated[str, QueryParameter(max_length=1000, pattern=_TEXT)]
Days = Annotated[int, QueryParameter(ge=1, le=MAX_DAYS, description="Whole days in UTC, today included.")]
Keys = Annotated[int, QueryParameter(ge=0, le=MAX_KEYS, description="The most keys to list.")]
Date = Annotated[str, QueryParameter(max_length=100, description="A day in UTC, as YYYY-MM-DD. It is included.")]


def period(since: str, until: str) -> Period:
    try:
        return period_of(since, until, datetime.now(UTC).date())
    except ValueError as error:
        raise ValidationException(str(error)) from None


class RunQuery(RunFilter, frozen=True, kw_only=True):
    status: FromQuery[Status | None] = None
    reason: FromQuery[Reason | None] = None
    key: Text = ""
    user: Text = ""
    session: Text = ""
    search: Annotated[str, QueryParameter(pattern=_TEXT)] = ""  # a stop's whole answer may be pasted
    days: Annotated[
        int | None, QueryParameter(ge=1, le=MAX_DAYS, description="Had a request or its stop in the last N days.")
    ] = None
    asked: Annotated[bool, QueryParameter(description="Under observe, only an opinion would have been asked.")] = False
    finished: Annotated[bool, QueryParameter(description="The agent finished, whatever the status.")] = False
    rescue: Annotated[bool, QueryParameter(description="A rescue began, would have, or could not begin.")] = False


class StepQuery(Struct, frozen=True):
    step: Annotated[int | None, QueryParameter(ge=1, description="A step to include, in a long run.")] = None
    first: Annotated[int | None, QueryParameter(ge=1, le=MAX_STEP, description="The first step to give.")] = None
    last: Annotated[
        int | None, QueryParameter(ge=1, le=MAX_STEP, description="With `first`, the last step to give.")
    ] = None


Wanted = NamedDependency[RunQuery]
Steps = NamedDependency[StepQuery]
