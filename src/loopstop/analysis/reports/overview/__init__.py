"""The last few days at a glance. `problems`, `observed` and `breakers` each read one section."""

from datetime import date, datetime

from msgspec import Struct

from loopstop.analysis.reports.key_names import read_key_names
from loopstop.analysis.reports.keys import HISTORY_DAYS, KeySpend, TeamSpend, first_keys, read_keys, with_days
from loopstop.analysis.reports.overview.breakers import OpenBreaker, read_open_breakers
from loopstop.analysis.reports.overview.observed import Observed, read_observed
from loopstop.analysis.reports.overview.problems import Problems, problems_of
from loopstop.analysis.reports.rescues import Rescues, read_rescues
from loopstop.analysis.reports.runs import (
    DEGRADED,
    Run,
    Status,
    in_period,
    overdue,
    running,
    select_runs,
    status_conditions,
)
from loopstop.analysis.reports.spend import Costliest, Period, read_costliest
from loopstop.analysis.reports.tools import Tools, read_tools
from loopstop.analysis.reports.units import Totals, first_day, midnight, moment, sums, totals_of
from loopstop.config import Config
from loopstop.guard.verdicts import Reason
from loopstop.store.base import Store

DAYS = 7
MAX_DAYS = 3_660
KEYS = 12
MAX_KEYS = 500
LATEST = 5  # how many stops, and how many stalled runs, are listed


class Stops(Struct, frozen=True):
    reason: Reason
    stopped: int
    would_stop: int  # under observe


class Overview(Struct, frozen=True, kw_only=True):
    since: date
    until: datetime
    problems: Problems  # now, whatever the period
    runs: int  # that had a request or their stop in the period
    runs_kept_since: date | None  # set if the period has spend from before, whose runs may have been deleted
    by_status: dict[Status, int]
    running: int  # of those runs, whatever their status
    spend: Totals
    unmetered: int  # requests that may have cost money which no budget counts
    unguarded: int  # requests of conversations that were charged, but not watched for loops
    stops: list[Stops]  # the commonest reason first
    degraded_stops: int  # made without embeddings
    latest_stops: list[Run]
    rescues: Rescues
    observed: Observed
    costliest: Costliest
    teams: list[TeamSpend]
    keys: list[KeySpend]
    keys_total: int
    open_breakers: list[OpenBreaker]
    stalled_runs: list[Run]
    mcp: Tools


async def read_overview(
    store: Store,
    config: Config,
    now: float,
    days: int = DAYS,
    keys: int = KEYS,
    dates: Period | None = None,
    *,
    in_proxy: bool = True,
) -> Overview:
    """`dates` are those of `costliest`, if they are not the last `days`.

    Outside the proxy, `config` may lack its options, such as the profile.
    """
    since = first_day(now, days)
    start = midnight(since)
    listed = f"{in_period(start)} AND side = 0"
    statuses = status_conditions(now)
    counts = ", ".join(f"COUNT(*) FILTER (WHERE {condition})" for condition in (*statuses.values(), running(now)))
    ((*by_status, live),) = await store.read(f"SELECT {counts} FROM runs WHERE {listed}")
    stops = await store.read(
        f"""SELECT reason, SUM(enforced), SUM(1 - enforced), COUNT(*) FILTER (WHERE {DEGRADED}) FROM runs
        WHERE stopped_at IS NOT NULL AND {listed} GROUP BY reason ORDER BY COUNT(*) DESC, reason"""
    )
    ((unmetered, unguarded, *spend),) = await store.read(
        f"SELECT COALESCE(SUM(unmetered), 0), COALESCE(SUM(unguarded), 0), {sums()} FROM key_days WHERE day >= ?",
        str(since),
    )
    kept_since = moment(max(now - config.retention, 0.0)).date()
    older = await store.read("SELECT 1 FROM key_days WHERE day >= ? AND day < ? LIMIT 1", str(since), str(kept_since))
    names = await read_key_names(store, config)
    every_key, teams = await read_keys(store, config, names, now, since)
    latest_stops = f"WHERE stopped_at IS NOT NULL AND {listed} ORDER BY stopped_at DESC LIMIT ?"
    stalled_runs = f"WHERE {overdue(now)} ORDER BY due_at DESC LIMIT ?"
    return Overview(
        since=since,
        until=moment(now),
        problems=await problems_of(store, names, every_key, teams, now),
        runs=sum(by_status),
        runs_kept_since=kept_since if older else None,
        by_status=dict(zip(statuses, by_status, strict=True)),
        running=live,
        spend=totals_of(spend),
        unmetered=unmetered,
        unguarded=unguarded,
        stops=[Stops(Reason(reason), stopped, would_stop) for reason, stopped, would_stop, _ in stops],
        degraded_stops=sum(degraded for *_, degraded in stops),
        latest_stops=await select_runs(store, config, now, latest_stops, LATEST),
        rescues=await read_rescues(store, in_period(start)),
        observed=await read_observed(store, config, names, now, start, keys),
        costliest=await read_costliest(store, config, names, dates or Period(since, moment(now).date())),
        teams=teams,
        keys=await with_days(store, names, first_keys(every_key, keys), first_day(now, HISTORY_DAYS)),
        keys_total=len(every_key),
        open_breakers=await read_open_breakers(store, names, now, in_proxy=in_proxy),
        stalled_runs=await select_runs(store, config, now, stalled_runs, LATEST),
        mcp=await read_tools(store, now, days, keys),
    )
