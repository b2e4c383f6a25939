"""The proxy, its agents, what is running, and the stops that no earlier `loopstop status` has shown."""

import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path

import click
from msgspec import Struct

from loopstop.analysis.reports.runs import Run, in_period, running, select_runs
from loopstop.cli.opening import with_store
from loopstop.cli.operations.runs import table_of
from loopstop.cli.operations.terminal import paragraph, write_json
from loopstop.cli.probe import health_at
from loopstop.cli.setup.agents import agents_using
from loopstop.config import Config, ConfigError, Options, load
from loopstop.store import Store, StoreError, controls
from loopstop.store.accounts import DAY
from loopstop.store.base import among
from loopstop.telemetry.log import configure_logging

MAX_LISTED = 20


class ProxyStatus(Struct, kw_only=True):
    address: str
    up: bool
    health: dict[str, str]  # what /healthz says
    agents: list[str]  # those whose own settings lead here
    agents_seen: list[str] = []  # those that had a run in the last day
    store_problem: str = ""
    running: list[Run] = []
    running_total: int = 0
    stopped: list[Run] = []
    stopped_total: int = 0


def show_summary(file: Path | None, db: str | None, *, as_json: bool) -> None:
    configure_logging(logging.CRITICAL)  # the store would log a lock to standard output, in front of the JSON
    try:
        config = load(Options(config=file, db=db))
    except ConfigError as error:
        raise ConfigError(f"{error}\nA proxy that is running keeps its earlier settings until this is fixed.") from None
    health, agents = health_at(config.host, config.port), agents_using(config.port, os.environ)
    status = ProxyStatus(address=f"{config.host}:{config.port}", up=bool(health), health=health, agents=agents)
    try:
        advice = "the proxy creates it when it starts"
        with_store(config, lambda store: _add_runs(status, store, config if file else None), advice)
    except (StoreError, click.ClickException) as error:
        status.store_problem = str(error)
    if as_json:
        write_json(status)
    else:
        click.echo("\n".join(_lines(status)))


async def _add_runs(status: ProxyStatus, store: Store, config: Config | None) -> None:
    now = time.time()
    live = f"WHERE side = 0 AND {running(now)}"
    ((status.running_total,),) = await store.read(f"SELECT COUNT(*) FROM runs {live}")
    status.running = await select_runs(store, config, now, f"{live} ORDER BY last_at DESC LIMIT {MAX_LISTED}")
    seen = f"SELECT DISTINCT agent FROM runs WHERE {in_period(now - DAY)} AND agent <> '' ORDER BY agent"
    status.agents_seen = [agent for (agent,) in await store.read(seen)]
    if stops := await controls.unseen_stops(store):
        latest, status.stopped_total = stops[:MAX_LISTED], len(stops)
        wanted = f"WHERE id {among(latest)} ORDER BY stopped_at DESC"
        status.stopped = await select_runs(store, config, now, wanted, *latest)
        await controls.mark_seen(store, stops)


def _lines(status: ProxyStatus) -> Iterator[str]:
    if not status.up:
        yield paragraph(f"The proxy is down at {status.address}. `loopstop setup` starts it.", fg="red")
    elif status.health["status"] == "ok":
        yield paragraph(f"The proxy is up at {status.address}.", fg="green")
    else:
        parts = ", ".join(f"{part}: {state}" for part, state in status.health.items() if part != "status")
        yield paragraph(f"The proxy is up at {status.address}, but degraded ({parts}). Its log says why.", fg="yellow")
    yield paragraph(f"Agents set up to use it: {', '.join(status.agents) or 'none'}.")
    if others := [agent for agent in status.agents_seen if agent not in status.agents]:
        yield paragraph(f"Other agents seen in the last day: {', '.join(others)}.")
    if status.store_problem:
        yield paragraph(f"Store: {status.store_problem}", fg="yellow")
    for heading, runs, total in (
        ("Running", status.running, status.running_total),
        ("Stopped since you last looked", status.stopped, status.stopped_total),
    ):
        if runs:
            rest = f" (the latest {len(runs)}; `loopstop runs` has the rest)" if total > len(runs) else ""
            yield from ("", paragraph(f"{heading}: {total:,}{rest}", bold=True), table_of(runs))
        elif not status.store_problem:
            yield from ("", f"{heading}: nothing.")
