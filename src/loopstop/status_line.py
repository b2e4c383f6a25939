"""Claude Code's status line: one session's state, spend and share of the plan, within 100 ms of the process's start.

That leaves no time to import the rest of Loopstop, to scan a table, or to wait for the proxy or for a lock.
"""

import json
import os
import socket
import sqlite3
import sys
import time
import tomllib
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from loopstop import defaults

# As in the guard.
STATES = ("healthy", "advised", "warned", "finishing", "stopped")
DOLLAR = 10**10

MAX_WAIT = 0.01  # seconds, for the proxy and for the store each
MAX_RUNS = 1_000  # a session's newest, among which the latest request is looked for

# A subscription's session can have a row for each of its tokens.
_SESSIONS = """SELECT id, COALESCE((SELECT first_key FROM rotations WHERE rotations.key = sessions.key), key),
    held, enforced, money, notional, unpriced FROM sessions WHERE name = ? ORDER BY last_at DESC"""
_LATEST_RUN = f"""SELECT state, reason, resumed_at FROM (
    SELECT * FROM runs WHERE session = ? AND side = 0 ORDER BY id DESC LIMIT {MAX_RUNS})
    ORDER BY last_at DESC LIMIT 1"""
_WINDOWS = "SELECT name, used FROM plan_windows WHERE key = ? AND resets_at > ? ORDER BY name"


class Line(NamedTuple):
    state: str
    up: bool | None = None  # None if the configuration does not say where the proxy is
    dollars: float | None = None
    notional: bool = False  # a subscription covers them
    has_unpriced: bool = False  # they leave out tokens that have no price
    plan: dict[str, float] | None = None  # the percentage used of each window

    def __str__(self) -> str:
        parts = ["proxy down", self.state] if self.up is False else [self.state]
        if self.dollars is not None:
            amount = "<$0.01" if 0 < self.dollars < 0.01 else f"${self.dollars:,.2f}"
            parts.append(amount + " notional" * self.notional + " + unpriced tokens" * self.has_unpriced)
        if self.plan:
            parts.append("plan " + ", ".join(f"{name} {used:.0f}%" for name, used in self.plan.items()))
        return "Loopstop: " + " · ".join(parts)


def show(config: Path | None, db: str | None = None, *, as_json: bool = False) -> None:
    line = _read_line(sys.stdin.buffer.read() if sys.stdin and not sys.stdin.isatty() else b"", config, db)
    text = json.dumps(line._asdict()) if as_json else str(line)
    sys.stdout.buffer.write(f"{text}\n".encode())  # Claude Code reads UTF-8, whatever the locale


def _read_line(given: bytes, config: Path | None, db: str | None) -> Line:
    """A problem becomes the line's state, since Claude Code shows nothing if the command fails."""
    try:
        settings = tomllib.loads(config.read_text("utf-8-sig")) if config else {}
        is_up = _is_listening(settings.get("host", defaults.HOST), int(settings.get("port", defaults.PORT)))
        folder = config.parent if config and not db else Path()
        db = db or settings.get("db") or defaults.db()
        store = None if "://" in db else folder / os.path.expanduser(db)  # noqa: PTH111 (as in the loader)
    except (OSError, ValueError, TypeError, OverflowError):
        return Line("the configuration cannot be read")
    return _read_store(store, _session_in(given))._replace(up=is_up)


def _is_listening(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), MAX_WAIT).close()
    except OSError:
        return False
    return True


def _session_in(given: bytes) -> str:
    """Claude Code sends the same id to the proxy, in a header."""
    try:
        return str(json.loads(given)["session_id"])
    except (ValueError, LookupError, TypeError, RecursionError):
        return ""


def _read_store(file: Path | None, session: str) -> Line:
    if not session:
        return Line("no session_id on standard input")
    if file is None:
        return Line("no figures from PostgreSQL")
    try:
        if not file.exists():
            return Line("no store yet")
        with closing(sqlite3.connect(f"{file.absolute().as_uri()}?mode=ro", MAX_WAIT, uri=True)) as store:
            return _read_session(store, session)
    except (OSError, ValueError, sqlite3.Error):
        return Line("the store cannot be read now")


def _read_session(store: sqlite3.Connection, name: str) -> Line:
    if not (rows := store.execute(_SESSIONS, [name]).fetchall()):
        return Line("nothing guarded yet")
    session, key, held, enforced = rows[0][:4]
    money, notional, unpriced = (sum(row[column] for row in rows) for column in (4, 5, 6))
    rung, reason, resumed_at = store.execute(_LATEST_RUN, [session]).fetchone() or (0, "", None)
    state = f"{STATES[rung]} ({reason})" if rung and not resumed_at else STATES[0]
    if held:
        state = "stopped (operator)"
    return Line(
        state if enforced else f"{state}, not enforced",
        dollars=money / DOLLAR,
        notional=0 < notional == money,
        has_unpriced=bool(unpriced),
        plan=dict(store.execute(_WINDOWS, [key, time.time()])),
    )
