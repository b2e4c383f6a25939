"""`loopstop runs`."""

import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import click

from loopstop.analysis.reports import sentences
from loopstop.analysis.reports.overview import MAX_DAYS
from loopstop.analysis.reports.runs import MAX_PAGE, Run, RunFilter, Status, list_runs
from loopstop.analysis.reports.search import MAX_ID
from loopstop.analysis.wording import ago
from loopstop.cli.opening import Source, pass_source
from loopstop.cli.operations import terminal
from loopstop.cli.options import key_option
from loopstop.guard.history.excerpts import clip
from loopstop.guard.verdicts import Reason
from loopstop.guard.wording import plural

LIMIT = 20

_HEADINGS = ("Run", "Status", "Name", "User", "Key", "Steps", "Cost", "Last request", "Why")


@click.command("runs")
@click.argument("words", metavar="[SEARCH]", nargs=-1)
@click.option("--status", type=click.Choice(Status, case_sensitive=False), help="List only runs with this status.")
@click.option(
    "--reason",
    type=click.Choice([each for each in Reason if each], case_sensitive=False),
    metavar="REASON",
    help="List only runs that were stopped, or are under suspicion, for this reason, such as loop or dollars.",
)
@key_option("List only the runs of this key.")
@click.option("--user", metavar="NAME", default="", help="List only the runs of this end user.")
@click.option(
    "--days", type=click.IntRange(1, MAX_DAYS), metavar="N", help="List only the runs of the last N days (UTC)."
)
@click.option(
    "--asked",
    is_flag=True,
    help="List only observed runs on which a second opinion would have been asked, and no stop made.",
)
@click.option("--finished", is_flag=True, help="List only runs that the agent finished, whatever their status.")
@click.option(
    "--rescue", is_flag=True, help="List only runs where a rescue began, would have begun, or could not begin."
)
@click.option(
    "--limit",
    "-n",
    type=click.IntRange(1, MAX_PAGE),
    metavar="N",
    default=LIMIT,
    show_default=True,
    help="How many runs to list.",
)
@click.option("--before", type=click.IntRange(0, MAX_ID), metavar="ID", help="List only runs older than this one.")
@terminal.json_option
@pass_source
async def command(
    source: Source,
    words: tuple[str, ...],
    key: str | None,
    limit: int,
    before: int | None,
    as_json: bool,
    **filters: Any,
) -> None:
    """List runs, the newest first.

    SEARCH is a session's id, a run's id or its last six or more digits, or part of the name of an agent, folder,
    session, key, end user or model, in any letter case.
    """
    wanted = RunFilter(key=key or "", search=" ".join(words), **filters)
    page = await list_runs(source.store, time.time(), wanted, before, limit, source.config)
    if as_json:
        terminal.write_json(page)
    elif page.runs:
        click.echo(table_of(page.runs))
        if page.next_before:
            click.echo(f"There are older ones: add --before {page.next_before}", err=True)
    else:
        click.echo(
            "There are no runs yet." if wanted == RunFilter() and before is None else "No run matches.", err=True
        )


def table_of(runs: Sequence[Run]) -> str:
    now = datetime.now(UTC)
    rows, narrow = (_row(run, now) for run in runs), (_two_lines(run, now) for run in runs)
    return terminal.table(_HEADINGS, rows, ("Steps", "Cost"), narrow, optional=("Name", "User"))


def _row(run: Run, now: datetime) -> Sequence[str]:
    names = (clip(name, sentences.NAME_LENGTH) for name in (sentences.name(run), run.user))
    used = f"{run.steps:,}", sentences.cost(run.spend)
    return run.id, sentences.STATUSES[run.status], *names, run.key, *used, ago(run.last_at, now), _why(run)


def _two_lines(run: Run, now: datetime) -> str:
    used = plural(run.steps, "step"), sentences.cost(run.spend)
    facts = _why(run), *used, sentences.whose(run), ago(run.last_at, now)
    heading = terminal.paragraph(f"{run.id}  {sentences.STATUSES[run.status]}  {sentences.name(run)}", bold=True)
    return f"{heading}\n{terminal.paragraph(' · '.join(filter(None, facts)), 2)}"


def _why(run: Run) -> str:
    return sentences.why(run)[0] + (f"; went on in {run.followed_by}" if run.followed_by else "")
