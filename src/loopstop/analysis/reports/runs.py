"""Runs, as lists show them."""

from collections.abc import Sequence
from datetime import datetime
from enum import StrEnum

from msgspec import Struct, convert
from msgspec.structs import replace

from loopstop.analysis.reports import search
from loopstop.analysis.reports.key_names import KeyNames, not_issued, read_key_names
from loopstop.analysis.reports.search import Condition
from loopstop.analysis.reports.units import Totals, first_day, midnight, totals_of
from loopstop.analysis.skipped import Skipped
from loopstop.analysis.wording import run_name
from loopstop.config import Config
from loopstop.guard.policy import Scope
from loopstop.guard.rescue import RescueEnd
from loopstop.guard.verdicts import BUDGET_REASONS, Reason, State
from loopstop.store import accounts
from loopstop.store.base import Row, Store, among
from loopstop.store.controls import RESUMABLE, Mark
from loopstop.store.turns import ACTIVE_FOR, AWAITS_RESULT

PAGE = 50
MAX_PAGE = 1_000
# Under observe: an opinion would have been asked, and nothing would have ended the run.
ASKED = "asked_step IS NOT NULL AND stopped_at IS NULL"
# Embeddings play no part in a stop by a limit or by an operator.
_NOT_DETECTED = ", ".join(f"'{each}'" for each in sorted({*BUDGET_REASONS, Reason.SUBAGENTS, Reason.OPERATOR}))
DEGRADED = f"(degraded = 1 AND reason NOT IN ({_NOT_DETECTED}))"

# The SQL for each field of `Run` that is not simply the column of its name.
_DERIVED = {
    "session_name": "COALESCE((SELECT name FROM sessions WHERE sessions.id = runs.session), '')",
    "key_sha256": "key",
    "key": "key_name",
    "user": "end_user",
    "rescued": "EXISTS (SELECT 1 FROM rescues WHERE run = runs.id AND rescues.steps > 0 AND rescues.enforced = 1)",
    "rescue_end": """(SELECT ended FROM rescues WHERE run = runs.id AND rescues.enforced = 1
        AND (ended <> '' OR rescues.steps > 0) ORDER BY turn + 0 DESC LIMIT 1)""",
    "degraded": f"CASE WHEN {DEGRADED} THEN 1 ELSE 0 END",
    "resumable": f"CASE WHEN {RESUMABLE} THEN 1 ELSE 0 END",
    **{field: f"CASE WHEN {AWAITS_RESULT} THEN {field} END" for field in ("awaited_tool", "due_at")},
}


class Status(StrEnum):
    ACTIVE = "active"
    STALLED = "stalled"  # a tool's result is overdue
    IDLE = "idle"
    FINISHED = "finished"  # by the agent's own choice
    STOPPED = "stopped"
    WOULD_STOP = "would_stop"  # under observe


class Run(Struct, frozen=True, kw_only=True):
    id: str
    name: str  # its agent and its folder, as far as they are known
    agent: str
    folder: str
    status: Status
    state: str  # its rung of the ladder
    reason: Reason
    finding: str
    session: str
    session_name: str
    key: str  # its name now, or the start of its SHA-256
    key_sha256: str
    user: str  # the end user that its first request named, or whose budget stopped it
    dialect: str
    model: str
    enforced: bool  # at its stop, or else at its latest request
    forked_from: str | None
    started_at: datetime
    last_at: datetime
    stopped_at: datetime | None
    stopped_step: int | None
    stop_scope: Scope | None  # of the budget that stopped it
    degraded: bool  # it was stopped without embeddings
    review: Mark | None
    resumable: bool  # its stop still stands: it was not resumed, and its agent has not gone on
    resumed_at: datetime | None
    followed_by: str | None  # the run in which the agent went on after this one's stop, or after an interruption
    asked_step: int | None  # under observe: where an opinion would first have been asked
    finished: bool  # the agent ended the run with its latest answer
    rescued: bool  # a stronger model has answered in it
    rescue_end: RescueEnd | None  # of its latest rescue; empty while that goes on
    failed_status: int | None  # of its latest request, if the provider failed that
    awaited_tool: str | None  # this and `due_at`: while a call with a timeout is out
    due_at: datetime | None
    steps: int
    spend: Totals  # a fork's includes what its parent had spent
    saving: Totals | None  # under observe: the most that enforcing would have saved...
    sure_saving: Totals | None  # ...and the least


class RunFilter(Struct, frozen=True, kw_only=True):
    status: Status | None = None
    reason: Reason | None = None
    key: str = ""  # its name, or the start of its SHA-256
    user: str = ""  # an end user's whole name
    session: str = ""  # its id
    search: str = ""  # a run's id, a session's id, or part of the name of a run, session, key, user or model
    days: int | None = None  # it had a request or its stop within this many days, today included
    asked: bool = False  # under observe, an opinion would have been asked, and nothing would have ended it
    finished: bool = False  # by the agent's own choice, whatever its status
    rescue: bool = False  # a rescue began, would have begun, or could not be begun


class RunPage(Struct, frozen=True):
    runs: list[Run]
    next_before: str | None  # the `before` of the next page, if there is one


_FIELDS = [field for field in Run.__struct_fields__ if field not in ("name", "spend", "saving", "sure_saving")]


def in_period(start: float) -> str:
    """The SQL condition for the runs of a period that lasts until now, including those that began before it."""
    return f"(last_at >= {start:f} OR stopped_at >= {start:f})"


def overdue(now: float) -> str:
    """The SQL condition for a run that waits past its tool's timeout. An agent that was killed looks the same."""
    return f"due_at <= {now:f} AND {AWAITS_RESULT}"


def running(now: float) -> str:
    """The SQL condition for a run that is at work or stalled. A stop that was only observed does not end it."""
    # After a day, the agent of a stalled run is taken to be gone.
    is_recent = f"last_at > {now - ACTIVE_FOR:f} OR (due_at > {now - accounts.DAY:f} AND {overdue(now)})"
    return f"({is_recent}) AND finished = 0 AND followed_by IS NULL AND (stopped_at IS NULL OR enforced = 0)"


def status_conditions(now: float) -> dict[Status, str]:
    """The SQL condition for each status. A run meets exactly one; each begins with what rules out the most runs."""
    unended, at_work = "finished = 0 AND stopped_at IS NULL", f"last_at > {now - ACTIVE_FOR:f} AND followed_by IS NULL"
    return {
        Status.ACTIVE: f"{at_work} AND {unended} AND NOT ({overdue(now)})",
        Status.STALLED: f"{overdue(now)} AND stopped_at IS NULL",
        Status.IDLE: f"{unended} AND NOT ({at_work}) AND NOT ({overdue(now)})",
        Status.FINISHED: "finished = 1 AND stopped_at IS NULL",
        Status.STOPPED: "stopped_at IS NOT NULL AND enforced = 1",
        Status.WOULD_STOP: "stopped_at IS NOT NULL AND enforced = 0",
    }


async def select_runs(store: Store, config: Config | None, now: float, clauses: str, *arguments: object) -> list[Run]:
    """The runs that `clauses` (WHERE, ORDER BY, LIMIT) pick."""
    cases = " ".join(f"WHEN {condition} THEN '{status}'" for status, condition in status_conditions(now).items())
    derived = _DERIVED | {"status": f"CASE {cases} END"}
    columns = ", ".join([*(derived.get(field, field) for field in _FIELDS), *accounts.MEASURES])
    rows = await store.read(f"SELECT {columns} FROM runs {clauses}", *arguments)
    if not rows:
        return []
    keys = await read_key_names(store, config, *{row[_FIELDS.index("key_sha256")] for row in rows})
    runs = [_run_of(row, config, keys) for row in rows]
    found = await read_skipped(store, runs)
    return [replace(run, saving=own.most, sure_saving=own.least) if (own := found.get(run.id)) else run for run in runs]


async def read_skipped(store: Store, runs: Sequence[Run]) -> dict[str, Skipped[Totals]]:
    """By id, for those observed runs that enforcing would have touched."""
    observed = [run for run in runs if not run.enforced]
    found = {run.id: Skipped(Totals()) for run in observed if run.stopped_at or run.asked_step is not None}
    ids = [int(run.id) for run in observed]
    sql = f"SELECT run, plays, {accounts.TOTALS} FROM skipped WHERE run {among(ids)}"
    for run, plays, *spend in await store.read(sql, *ids) if ids else ():
        found.setdefault(str(run), Skipped(Totals())).add(plays, totals_of(spend))
    return found


async def list_runs(
    store: Store, now: float, wanted: RunFilter, before: int | None, limit: int = PAGE, config: Config | None = None
) -> RunPage:
    """The newest first. Pages go by id, so runs that start meanwhile do not shift them."""
    conditions: list[Condition] = [("side = 0", ())]
    if before is not None:
        conditions.append(("id < ?", (before,)))
    if wanted.days:
        conditions.append((in_period(midnight(first_day(now, wanted.days))), ()))
    if wanted.status:
        conditions.append((status_conditions(now)[wanted.status], ()))
    if wanted.asked:
        conditions.append((ASKED, ()))
    if wanted.finished:
        conditions.append(("finished = 1", ()))
    if wanted.rescue:
        conditions.append(("id IN (SELECT run FROM rescues)", ()))
    for column, value in (("reason", wanted.reason), ("end_user", wanted.user), ("session", wanted.session)):
        if value:
            conditions.append((f"{column} = ?", (str(value),)))
    if wanted.key:
        conditions.append(await search.of_key(store, config, wanted.key))
    if text := wanted.search.strip():
        conditions.append(await search.matching(store, config, text))
    clause = " AND ".join(f"({condition})" for condition, _ in conditions)
    arguments = [argument for _, own in conditions for argument in own]
    runs = await select_runs(store, config, now, f"WHERE {clause} ORDER BY id DESC LIMIT ?", *arguments, limit + 1)
    return RunPage(runs[:limit], runs[limit - 1].id if len(runs) > limit else None)


def _run_of(row: Row, config: Config | None, keys: KeyNames) -> Run:
    run = dict(zip(_FIELDS, row, strict=False))
    run.update(
        {field: run[field] and str(run[field]) for field in ("id", "forked_from", "followed_by")},
        name=run_name(run["agent"], run["folder"]),
        state=State(run["state"]).name.lower(),
        key=(keys.get(run["key_sha256"]) or not_issued(config, run["key_sha256"], run["key"])).label,
        spend=totals_of(row[len(_FIELDS) :]),
        saving=None,
        sure_saving=None,
    )
    return convert(run, Run, strict=False)  # which makes the enums, booleans and datetimes
