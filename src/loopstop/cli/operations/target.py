"""Finds the run or session that a command's ID stands for."""

import click

from loopstop.analysis.reports import search
from loopstop.analysis.reports.sessions import Session, read_session
from loopstop.analysis.wording import printable
from loopstop.cli.opening import Source
from loopstop.guard.history.excerpts import clip
from loopstop.store.base import Store
from loopstop.store.engines.engine import printable_name

MAX_LISTED = 5  # of the sessions that share a name

# Several words are taken as one ID, as when a name with spaces is pasted without quotes.
id_argument = click.argument("words", metavar="ID", nargs=-1, required=True)


async def find_run(source: Source, words: tuple[str, ...]) -> int:
    """The id of the run that is meant. For a session, that is its latest run."""
    text = " ".join(words).strip()
    if run := await _run_in(source.store, text):
        return run[0]
    session = await _session_in(source, text)
    ((latest,),) = await source.store.read("SELECT MAX(id) FROM runs WHERE session = ? AND side = 0", session)
    if latest is None:
        raise click.ClickException(
            "that session has no runs: it made no chat requests, or its runs were deleted for their age"
        )
    return int(latest)


async def find_session(source: Source, words: tuple[str, ...]) -> Session:
    text = " ".join(words).strip()
    run = await _run_in(source.store, text)
    session = await read_session(source.store, run[1] if run else await _session_in(source, text))
    if session is None:
        raise _not_found(source, text)
    return session


async def _run_in(store: Store, text: str) -> tuple[int, str] | None:
    rows = await store.read("SELECT id, session FROM runs WHERE id = ?", search.run_id_in(text) or 0)
    return (rows[0][0], rows[0][1]) if rows else None


async def _session_in(source: Source, text: str) -> str:
    """Finds a session by its id or its whole name. Several may have that name, under other keys or in other cases."""
    if rows := await source.store.read("SELECT id FROM sessions WHERE id = ?", search.session_id_in(text)):
        return str(rows[0][0])
    named, patterns = search.sessions_named(text)
    sql = f"""SELECT id, name FROM sessions WHERE name <> '' AND ({named})
        ORDER BY name = ? DESC, last_at DESC LIMIT {MAX_LISTED}"""
    rows = await source.store.read(sql, *patterns, text)
    rows = [row for row in rows if row[1] == text] or rows
    if len(rows) > 1:
        sessions = [await read_session(source.store, session, source.config) for session, _ in rows]
        choices = "".join("\n  " + printable(f"{each.id}  {each.name}  key {each.key}") for each in sessions if each)
        raise click.ClickException(f"several sessions have that name; give one of these ids (newest first):{choices}")
    if not rows:
        raise _not_found(source, text)
    return str(rows[0][0])


def _not_found(source: Source, text: str) -> click.ClickException:
    return click.ClickException(
        f'{printable_name(source.settings.db)} has no run or session "{printable(clip(text, 80))}"; '
        "use the same --db or --config as the proxy, or see `loopstop runs`"
    )
