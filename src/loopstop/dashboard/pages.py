"""The pages, and the forms on them. All of it works without JavaScript, which only keeps a page up to date."""

import asyncio
import time
from typing import Literal

from litestar import MediaType, Response, get, post
from litestar.params import FromQuery, URLEncodedBody
from litestar.response import Redirect
from msgspec import Struct

from loopstop.analysis.reports.overview import DAYS, KEYS, read_overview
from loopstop.analysis.reports.review import read_review
from loopstop.analysis.reports.runs import RunFilter, Status, list_runs
from loopstop.analysis.reports.timeline import read_timeline
from loopstop.dashboard.access import return_to
from loopstop.dashboard.parameters import Before, Days, Keys, Proxy, RunId, SessionId, StepNumber, Text, found
from loopstop.dashboard.render import AnyRequest, here, render
from loopstop.guard.verdicts import Reason
from loopstop.store import controls
from loopstop.store.controls import Mark
from loopstop.telemetry.urls import ROOT


class MarkForm(Struct):
    mark: Literal["right", "wrong", "none"]


@get("/")
async def overview(request: AnyRequest, proxy: Proxy, days: Days = DAYS, keys: Keys = KEYS) -> Response[str]:
    report = await read_overview(proxy.store, proxy.source.current, time.time(), days, keys)
    return await _page(request, proxy, "overview", overview=report, days=days)


@get("/runs")
async def runs(
    request: AnyRequest,
    proxy: Proxy,
    status: FromQuery[Status | None] = None,
    reason: FromQuery[Reason | None] = None,
    key: Text = "",
    session: Text = "",
    search: Text = "",
    before: Before = None,
) -> Response[str]:
    wanted = RunFilter(status=status, reason=reason, key=key, session=session, search=search.strip())
    page = await list_runs(proxy.store, time.time(), wanted, before)
    return await _page(request, proxy, "runs", page=page, wanted=wanted, before=before)


@get("/runs/{run:int}")
async def timeline(request: AnyRequest, proxy: Proxy, run: RunId, step: StepNumber = None) -> Response[str]:
    report = found(await read_timeline(proxy.store, time.time(), run, step), "run")
    return await _page(request, proxy, "run", timeline=report)


@get("/review")
async def review(request: AnyRequest, proxy: Proxy) -> Response[str]:
    return await _page(request, proxy, "review", review=await read_review(proxy.store, time.time()))


@post("/runs/{run:int}/review")
async def mark(proxy: Proxy, run: RunId, data: URLEncodedBody[MarkForm], back: Text = ROOT) -> Redirect:
    mark = None if data.mark == "none" else Mark(data.mark)
    found(await controls.mark_stop(proxy.store, run, mark, time.time()), "stopped run")
    return return_to(back)


@post("/sessions/{session:str}/stop")
async def stop(proxy: Proxy, session: SessionId, back: Text = ROOT) -> Redirect:
    found(await controls.stop_session(proxy.store, session, time.time(), enforced=True), "session")
    return return_to(back)


@post("/sessions/{session:str}/resume")
async def resume(proxy: Proxy, session: SessionId, back: Text = ROOT) -> Redirect:
    found(await controls.resume_session(proxy.store, session, time.time()), "session")
    return return_to(back)


async def _page(request: AnyRequest, proxy: Proxy, name: str, **shown: object) -> Response[str]:
    frame = {"section": name, "here": here(request), "health": proxy.health(), "policy": proxy.source.current.policy}
    # Off the event loop, so that a long timeline does not hold up streams.
    return Response(await asyncio.to_thread(render, name, frame | shown), media_type=MediaType.HTML)


HANDLERS = [overview, runs, timeline, review, mark, stop, resume]
