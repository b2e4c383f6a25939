"""The pages, and the forms on them. All of it works without JavaScript, which only updates a page in place."""

import asyncio
import time
from datetime import UTC, datetime
from typing import Annotated, Literal

from litestar import MediaType, Response, get, post
from litestar.params import FromQuery, QueryParameter, URLEncodedBody
from litestar.response import Redirect
from msgspec import Struct

from loopstop.analysis.reports import sentences
from loopstop.analysis.reports.key_names import read_key
from loopstop.analysis.reports.overview import DAYS, KEYS, read_overview
from loopstop.analysis.reports.overview.problems import Problems, read_problems
from loopstop.analysis.reports.review import read_review
from loopstop.analysis.reports.runs import list_runs
from loopstop.config.urls import ROOT
from loopstop.dashboard.access import return_to
from loopstop.dashboard.backend import Proxy
from loopstop.dashboard.parameters import Before, Date, Days, Keys, RunId, SessionId, Steps, Text, Wanted, period
from loopstop.dashboard.render import AnyRequest, here, link, render
from loopstop.store.controls import Mark

Opened = Annotated[float | None, QueryParameter(ge=0, le=1e11)]  # when the page was first loaded


class MarkForm(Struct):
    mark: Literal["right", "wrong", "none"]


@get("/")
async def overview(
    request: AnyRequest, proxy: Proxy, days: Days = DAYS, keys: Keys = KEYS, since: Date = "", until: Date = ""
) -> Response[str]:
    dates = period(since, until) if since or until else None
    report = await read_overview(proxy.store, proxy.config, time.time(), days, keys, dates)
    return await _page(proxy, "overview", here(request), report.problems, overview=report, days=days)


@get("/runs")
async def runs(request: AnyRequest, proxy: Proxy, wanted: Wanted, before: Before = None) -> Response[str]:
    page = await list_runs(proxy.store, time.time(), wanted, before, config=proxy.config)
    return await _page(proxy, "runs", here(request), page=page, wanted=wanted, before=before)


@get("/runs/{run:int}")
async def timeline(proxy: Proxy, run: RunId, steps: Steps) -> Response[str]:
    report = await proxy.timeline(run, steps)
    policy = (await read_key(proxy.store, proxy.config, report.run.key_sha256)).policy
    # The steps that are being read stay on the page, and one that shows the end grows.
    source = link(
        f"/runs/{run}", first=report.first_step, last=report.last_step < report.run.steps and report.last_step
    )
    mode = sentences.mode(policy.profile, policy.enforce)
    opens_at_stop = not (steps.step or steps.first)
    return await _page(proxy, "run", source, timeline=report, opens_at_stop=opens_at_stop, enforcement=mode)


@get("/review")
async def review(
    proxy: Proxy, mark: FromQuery[Mark | None] = None, before: Before = None, since: Opened = None
) -> Response[str]:
    now = time.time()
    report = await read_review(proxy.store, now, proxy.config, mark=mark, before=before, since=since)
    source = link("/review", mark=mark, before=before, since=since or f"{now:.3f}")
    return await _page(proxy, "review", source, review=report, mark=mark, before=before)


@post("/runs/{run:int}/review")
async def mark(proxy: Proxy, run: RunId, data: URLEncodedBody[MarkForm], back: Text = ROOT) -> Redirect:
    await proxy.mark(run, None if data.mark == "none" else Mark(data.mark))
    return return_to(back)


@post("/sessions/{session:str}/stop")
async def stop(proxy: Proxy, session: SessionId, back: Text = ROOT) -> Redirect:
    await proxy.stop(session)
    return return_to(back)


@post("/sessions/{session:str}/resume")
async def resume(proxy: Proxy, session: SessionId, back: Text = ROOT) -> Redirect:
    await proxy.resume(session)
    return return_to(back)


async def _page(
    proxy: Proxy, name: str, source: str, problems: Problems | None = None, **shown: object
) -> Response[str]:
    """`source` is the URL from which the page refreshes itself, and to which its forms return."""
    frame = {
        "section": name,
        "source": source,
        "now": datetime.now(UTC),
        "health": proxy.health(),
        "problems": problems or await read_problems(proxy.store, proxy.config, time.time()),
        "enforcement": sentences.enforcement(proxy.config),
    }
    # Off the event loop, so that a long timeline does not hold up streams.
    return Response(await asyncio.to_thread(render, name, frame | shown), media_type=MediaType.HTML)


HANDLERS = [overview, runs, timeline, review, mark, stop, resume]
