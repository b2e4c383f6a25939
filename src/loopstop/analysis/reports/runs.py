"""Runs, as lists show them."""

from datetime import datetime
from enum import StrEnum

from msgspec import Struct, convert

from loopstop.analysis.reports.units import Totals, totals_of
from loopstop.analysis.wording import key_label
from loopstop.guard.verdicts import Reason, State
from loopstop.store import accounts
from loopstop.store.base import Row, Store
from loopstop.store.controls import Mark
from loopstop.store.turns import ACTIVE_FOR

PAGE = 50
_ID_DIGITS = 19
# The fields of `Run` that have a column of their name, and the key's name.
_COLUMNS = """id, state, reason, finding, session, key, key_name, dialect, model, enforced, forked_from, started_at,
    last_at, stopped_at, stopped_step, degraded, review, finished, awaited_tool, due_at, steps"""
_FIELDS = ("status", "session_name", *(column.strip() for column in _COLUMNS.split(",")))


class Status(StrEnum):
    ACTIVE = "active"
    STALLED = "stalled"  # a tool's result is overdue
    IDLE = "idle"
    FINISHED = "finished"  # by the agent's own choice
    STOPPED = "stopped"
    WOULD_STOP = "would_stop"  # under observe


class Run(Struct, frozen=True, kw_only=True):
    id: str
    status: Status
    state: str  # its rung of the ladder
    reason: Reason
    finding: str
    session: str
    session_name: str
    key: str  # its name, or the start of its SHA-256
    dialect: str
    model: str
    enforced: bool
    forked_from: str | None
    started_at: datetime
    last_at: datetime
    stopped_at: datetime | None
    stopped_step: int | None
    degraded: bool  # it was stopped without embeddings
    review: Mark | None
    finished: bool  # the agent ended the run with its latest answer
    awaited_tool: str | None
    due_at: datetime | None
    steps: int
    spend: Totals  # a fork's includes what its parent had spent


class RunFilter(Struct, frozen=True, kw_only=True):
    status: Status | None = None
    reason: Reason | None = None
    key: str = ""  # its name, or the start of its SHA-256
    session: str = ""  # its id
    search: str = ""  # a run's id, a session's id, or part of a session's name, a key's name or a model


class RunPage(Struct, frozen=True):
    runs: list[Run]
    next_before: str | None  # the `before` of the next page, if there is one


def status_conditions(now: float) -> dict[Status, str]:
    """The SQL condition for each status. A run meets exactly one; each begins with what rules out the most runs."""
    unended = "finished = 0 AND stopped_at IS NULL"
    on_time = f"(due_at IS NULL OR due_at >= {now:f})"
    return {
        Status.ACTIVE: f"last_at > {now - ACTIVE_FOR:f} AND {unended} AND {on_time}",
        Status.STALLED: f"due_at < {now:f} AND {unended}",
        Status.IDLE: f"{unended} AND {on_time} AND last_at <= {now - ACTIVE_FOR:f}",
        Status.FINISHED: "finished = 1 AND stopped_at IS NULL",
        Status.STOPPED: "stopped_at IS NOT NULL AND enforced = 1",
        Status.WOULD_STOP: "stopped_at IS NOT NULL AND enforced = 0",
    }


async def select_runs(store: Store, now: float, clauses: str, *arguments: object) -> list[Run]:
    """The runs that `clauses` (WHERE, ORDER BY, LIMIT) pick."""
    cases = " ".join(f"WHEN {condition} THEN '{status}'" for status, condition in status_conditions(now).items())
    name = "COALESCE((SELECT name FROM sessions WHERE sessions.id = runs.session), '')"
    rows = await store.read(
        f"SELECT CASE {cases} END, {name}, {_COLUMNS}, {accounts.COLUMNS} FROM runs {clauses}", *arguments
    )
    return [_run_of(row) for row in rows]


async def list_runs(store: Store, now: float, wanted: RunFilter, before: int | None, limit: int = PAGE) -> RunPage:
    """The newest first. Pages go by id, so runs that start meanwhile do not shift them."""
    conditions: list[tuple[str, tuple[object, ...]]] = [("1 = 1", ())]
    if before is not None:
        conditions.append(("id < ?", (before,)))
    if wanted.status:
        conditions.append((status_conditions(now)[wanted.status], ()))
    if wanted.reason:
        conditions.append(("reason = ?", (wanted.reason.value,)))
    if wanted.key:
        conditions.append(("key_name = ? OR key LIKE ? ESCAPE '!'", (wanted.key, f"{_literal(wanted.key)}%")))
    if wanted.session:
        conditions.append(("session = ?", (wanted.session,)))
    if wanted.search:
        conditions.append(_search(wanted.search))
    clause = " AND ".join(f"({condition})" for condition, _ in conditions)
    arguments = [argument for _, own in conditions for argument in own]
    runs = await select_runs(store, now, f"WHERE {clause} ORDER BY id DESC LIMIT ?", *arguments, limit + 1)
    return RunPage(runs[:limit], runs[limit - 1].id if len(runs) > limit else None)


def _search(text: str) -> tuple[str, tuple[object, ...]]:
    if text.isdecimal() and len(text) == _ID_DIGITS and int(text) < 2**63:
        return "id = ?", (int(text),)
    part = f"%{_literal(text)}%"
    return (
        """session = ? OR LOWER(model) LIKE LOWER(?) ESCAPE '!'
        OR key IN (SELECT key FROM key_days WHERE key LIKE ? ESCAPE '!' OR LOWER(key_name) LIKE LOWER(?) ESCAPE '!')
        OR session IN (SELECT id FROM sessions WHERE LOWER(name) LIKE LOWER(?) ESCAPE '!')""",
        (text, part, part[1:], part, part),
    )


def _literal(text: str) -> str:
    return text.replace("!", "!!").replace("%", "!%").replace("_", "!_")


def _run_of(row: Row) -> Run:
    run = dict(zip(_FIELDS, row, strict=False))
    run.update(
        id=str(run["id"]),
        state=State(run["state"]).name.lower(),
        key=key_label(run["key"], run["key_name"]),
        forked_from=str(run["forked_from"]) if run["forked_from"] else None,
        spend=totals_of(row[len(_FIELDS) :]),
    )
    return convert(run, Run, strict=False)  # which makes the enums, booleans and datetimes
