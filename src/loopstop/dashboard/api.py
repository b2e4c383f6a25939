"""The JSON API. The handlers' docstrings are its OpenAPI description."""

import time
from typing import Annotated

from litestar import get, post
from litestar.exceptions import ValidationException
from litestar.params import FromQuery, JSONBody, QueryParameter
from msgspec import Struct
from msgspec.structs import asdict

from loopstop.analysis.reports.judgments import Judgments, read_judgments
from loopstop.analysis.reports.key_names import read_key_names
from loopstop.analysis.reports.overview import DAYS, KEYS, Overview, read_overview
from loopstop.analysis.reports.review import Review, read_review
from loopstop.analysis.reports.runs import MAX_PAGE, PAGE, RunPage, list_runs
from loopstop.analysis.reports.sessions import Session
from loopstop.analysis.reports.spend import Breakdown, dimensions_of, read_spend
from loopstop.analysis.reports.timeline import Timeline
from loopstop.dashboard.backend import Proxy
from loopstop.dashboard.parameters import Before, Date, Days, Keys, RunId, SessionId, Steps, Text, Wanted, period
from loopstop.store.controls import Mark


class GuardHealth(Struct, frozen=True):
    """The health of the process that answered."""

    degraded: bool
    embedder: str
    store_problem: str
    opinions_failing: bool
    configuration_problem: str


class Marking(Struct, forbid_unknown_fields=True):
    mark: Mark | None


@get("/overview", operation_id="getOverview")
async def overview(proxy: Proxy, days: Days = DAYS, keys: Keys = KEYS) -> Overview:
    """Problems, runs, stops by reason, what enforcing would save, spend by key, open breakers and stalled runs."""
    return await read_overview(proxy.store, proxy.config, time.time(), days, keys)


@get("/spend", operation_id="getSpend")
async def spend(
    proxy: Proxy,
    by: Text = "key",
    since: Date = "",
    until: Date = "",
    limit: Annotated[int | None, QueryParameter(ge=0, le=10**9, description="The most rows to give.")] = None,
) -> Breakdown:
    """Spend by a list such as `team,key,user,model,day`, the costliest first. By default, that of this month."""
    try:
        dimensions = dimensions_of(by)
    except ValueError as error:
        raise ValidationException(str(error)) from None
    dates, names = period(since, until), await read_key_names(proxy.store, proxy.config)
    return await read_spend(proxy.store, proxy.config, names, dates, dimensions, limit)


@get("/health", operation_id="getHealth")
async def health(proxy: Proxy) -> GuardHealth:
    """Whether the guard is working without its embedding model, its store or second opinions."""
    health = proxy.health()
    return GuardHealth(health.degraded, **asdict(health))


@get("/judgments", operation_id="getJudgments")
async def judgments(proxy: Proxy, days: Days = DAYS) -> Judgments:
    """The chance of finishing by length of the useless streak, and the Δ of arXiv 2610.06191."""
    return await read_judgments(proxy.store, time.time(), days)


@get("/runs", operation_id="listRuns")
async def runs(
    proxy: Proxy, wanted: Wanted, before: Before = None, limit: Annotated[int, QueryParameter(ge=1, le=MAX_PAGE)] = PAGE
) -> RunPage:
    """Runs, the newest first. `search` takes an id, or part of the name of a session, key, end user or model."""
    return await list_runs(proxy.store, time.time(), wanted, before, limit, proxy.config)


@get("/runs/{run:int}", operation_id="getRun")
async def timeline(proxy: Proxy, run: RunId, steps: Steps) -> Timeline:
    """A run with up to 200 of its steps, or 1,000 from `first` on, and what the proxy decided after each."""
    return await proxy.timeline(run, steps)


@post("/runs/{run:int}/review", operation_id="markStop", status_code=200)
async def mark(proxy: Proxy, run: RunId, data: JSONBody[Marking]) -> Marking:
    """Mark a stop right or wrong, or with null take the mark back. `loopstop calibrate` uses the marks."""
    await proxy.mark(run, data.mark)
    return data


@get("/review", operation_id="getReview")
async def review(proxy: Proxy, mark: FromQuery[Mark | None] = None, before: Before = None) -> Review:
    """The stops to be marked: those made without embeddings, and a sample of the others. Then the marked ones."""
    return await read_review(proxy.store, time.time(), proxy.config, mark=mark, before=before)


@get("/sessions/{session:str}", operation_id="getSession")
async def one_session(proxy: Proxy, session: SessionId) -> Session:
    """A session's spend, and whether it is stopped."""
    return await proxy.session(session)


@post("/sessions/{session:str}/stop", operation_id="stopSession", status_code=200)
async def stop(proxy: Proxy, session: SessionId) -> Session:
    """Stop a session from its next request on, until it is resumed."""
    await proxy.stop(session)
    return await proxy.session(session)


@post("/sessions/{session:str}/resume", operation_id="resumeSession", status_code=200)
async def resume(proxy: Proxy, session: SessionId) -> Session:
    """Let a stopped session go on. Its stopped runs start afresh; session, day and month budgets still hold."""
    await proxy.resume(session)
    return await proxy.session(session)


HANDLERS = [overview, spend, health, judgments, runs, timeline, mark, review, one_session, stop, resume]
