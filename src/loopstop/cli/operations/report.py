"""`loopstop report`."""

import time
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime

import click
from msgspec.structs import asdict

from loopstop.analysis.judgments import MAX_STREAK, Chance, Delta
from loopstop.analysis.reports import sentences
from loopstop.analysis.reports.judgments import Judgments, read_judgments
from loopstop.analysis.reports.key_names import KeyStatus
from loopstop.analysis.reports.keys import KeySpend
from loopstop.analysis.reports.overview import DAYS, MAX_DAYS, MAX_KEYS, Overview, read_overview
from loopstop.analysis.reports.overview.breakers import OpenBreaker
from loopstop.analysis.reports.overview.observed import Observed, ObservedKey
from loopstop.analysis.reports.runs import Run
from loopstop.analysis.reports.tools import ToolCalls, Tools
from loopstop.analysis.wording import REASONS, count, duration
from loopstop.cli.opening import Source, pass_source
from loopstop.cli.operations.terminal import json_option, note, paragraph, table, write_json
from loopstop.guard.history.excerpts import clip
from loopstop.guard.wording import plural

_TOOL_COUNTS = ("Calls", "Timeouts", "Retries", "Outages", "Breakers opened", "Refused")
_SAVED = ("Tokens saved", "Cost saved")
# The columns that are aligned to the right.
_NUMBERS = {
    *("Stopped", "Would stop", "Rounds", "Tokens", "Cost", "Step", "Outages"),
    *("Ended", "Asked", "Finished anyway", *_SAVED, "Decisions", "Finished", "Chance"),
    *_TOOL_COUNTS,
}


@click.command("report")
@pass_source
@click.option(
    "--days",
    type=click.IntRange(1, MAX_DAYS),
    default=DAYS,
    show_default=True,
    help="How many days to cover, including today (UTC).",
)
@click.option(
    "--judgments",
    "with_judgments",
    is_flag=True,
    help="Also show whether agents give up once they call their results useless. A judge turns this on.",
)
@json_option
async def command(source: Source, days: int, with_judgments: bool, as_json: bool) -> None:
    """Summarize runs, stops and spend.

    Under the observe profile, it also shows what enforcing would have saved. It reads the database, so the proxy need
    not be running.
    """
    now, config = time.time(), source.settings
    overview = await read_overview(source.store, config, now, days, MAX_KEYS, in_proxy=False)
    if as_json:
        write_json(asdict(overview) | {"judgments": await read_judgments(source.store, now, days)})
        return
    click.echo("\n".join(_sections(overview, days)))
    if with_judgments or any(policy.judge for policy in config.policies):
        click.echo("\n".join(_judgment_tables(await read_judgments(source.store, now, days))))


def _sections(overview: Overview, days: int) -> Iterator[str]:
    yield from (f"{note(each)}\n" for each in sentences.problems(overview.problems, overview.until))
    yield paragraph(f"{plural(overview.runs, 'run')} since {overview.since} (UTC)", bold=True)
    if overview.runs:
        statuses = (f"{runs:,} {status.replace('_', ' ')}" for status, runs in overview.by_status.items() if runs)
        yield paragraph(", ".join(statuses))
    yield paragraph(f"Spent: {sentences.spent(overview.spend)}, {plural(overview.spend.rounds, 'round')}")
    if kept_since := overview.runs_kept_since:
        yield paragraph(f"Spend covers the whole period, but runs from before {kept_since} are past their retention.")
    if overview.degraded_stops:  # not a warning: the store does not say whether they were missing or switched off
        yield paragraph(f"{plural(overview.degraded_stops, 'stop')} made without embeddings")
    for requests, gap in ((overview.unmetered, "unmetered"), (overview.unguarded, "unguarded")):
        if requests:
            yield paragraph(f"{plural(requests, 'request')} passed {gap}; the log has the paths", fg="yellow")
    if rescues := " ".join(sentences.rescues(overview.rescues)):
        yield from ("", paragraph("Rescues", bold=True), paragraph(rescues))
    if overview.mcp.total:
        yield _tools_table(overview.mcp)
    if overview.observed.keys_total:
        yield from _observed_tables(overview.observed, days)
    if overview.runs or overview.keys or overview.open_breakers:
        yield from _overview_tables(overview)


def _judgment_tables(judgments: Judgments) -> Iterator[str]:
    title = "Chance of finishing, by how many results in a row the agent judged useless"
    yield _table(title, ("Streak", "Decisions", "Finished", "Chance"), map(_streak_row, judgments.by_streak))
    yield from ("", *map(paragraph, _delta(judgments.delta).splitlines()))


def _tools_table(tools: Tools) -> str:
    title = f"Tools behind the MCP relay{_part_of(len(tools.tools), tools.total)}"
    return _table(title, ("Tool", *_TOOL_COUNTS, "Server"), map(_tool_row, tools.tools))


def _observed_tables(observed: Observed, days: int) -> Iterator[str]:
    headings = ("Key", "Ended", "Asked", "Finished anyway", *_SAVED)
    rows = [_observed_row("All keys", observed), *(_observed_row(each.key, each) for each in observed.keys)]
    yield _table("If enforced: runs that would have been ended, or else asked about", headings, rows)
    yield paragraph(sentences.ABOUT_SAVING)
    yield paragraph(f"To list them: loopstop runs --status would_stop --days {days}, or with --asked", dim=True)
    if observed.largest:
        yield _table(
            "If enforced: the runs with most to save",
            ("Run", "Key", *_SAVED, "Why"),
            map(_saving_row, observed.largest),
        )


def _overview_tables(overview: Overview) -> Iterator[str]:
    now = overview.until
    stops = [(REASONS[each.reason], f"{each.stopped:,}", f"{each.would_stop:,}") for each in overview.stops]
    yield _table("Stops by reason", ("Reason", "Stopped", "Would stop"), stops)
    if overview.latest_stops:
        yield _table("Latest stops", ("Run", "Key", "Step", "Why"), map(_stop_row, overview.latest_stops))
    title = f"Spend by key{_part_of(len(overview.keys), overview.keys_total)}"
    yield _table(title, ("Key", "Rounds", "Tokens", "Cost", "Budgets"), map(_key_row, overview.keys))
    breakers = [_breaker_row(breaker, now) for breaker in overview.open_breakers]
    yield _table("Open breakers", ("Tool", "Host or program", "Key", "Outages", "Probe", "In"), breakers)
    stalled = [
        (_id_and_name(run), run.key, run.awaited_tool or "", duration((now - run.last_at).total_seconds()))
        for run in overview.stalled_runs
    ]
    yield _table("Stalled runs", ("Run", "Key", "Tool", "Waiting for"), stalled)


def _id_and_name(run: Run) -> str:
    return " ".join(filter(None, (run.id, run.name, clip(run.user, sentences.NAME_LENGTH))))


def _part_of(shown: int, total: int) -> str:
    return f" ({shown} of {total:,})" if total > shown else ""


def _tool_row(tool: ToolCalls) -> Sequence[str]:
    counts = (tool.calls, tool.timeouts, tool.retries, tool.outages, tool.breakers_opened, tool.refusals)
    return tool.tool, *map(count, counts), tool.server if tool.enforced else f"{tool.server} (observed)"


def _observed_row(key: str, found: Observed | ObservedKey) -> Sequence[str]:
    runs = found.ended.runs, found.asked.runs, found.ended.finished + found.asked.finished
    return key, *(f"{each:,}" for each in runs), sentences.tokens_saved(found), sentences.saved(found)


def _saving_row(run: Run) -> Sequence[str]:
    return _id_and_name(run), run.key, sentences.tokens_saved(run), sentences.saved(run), sentences.why(run)[0]


def _stop_row(run: Run) -> Sequence[str]:
    resumed = " It was resumed." if run.resumed_at else ""
    followed = f" The agent went on in run {run.followed_by}." if run.followed_by else ""
    return (
        _id_and_name(run),
        run.key,
        str(run.stopped_step),
        f"{'Would stop: ' * (not run.enforced)}{run.finding}{resumed}{followed}",
    )


def _key_row(key: KeySpend) -> Sequence[str]:
    name = f"{key.key} ({key.status})" if key.status in (KeyStatus.REVOKED, KeyStatus.REPLACED) else key.key
    budgets = map(str, key.budgets)
    return name, count(key.period.rounds), count(key.period.tokens), sentences.cost(key.period), "; ".join(budgets)


def _breaker_row(breaker: OpenBreaker, now: datetime) -> Sequence[str]:
    probe = f"in {duration((breaker.open_until - now).total_seconds())}" if breaker.open_until > now else "due"
    probe = probe if breaker.enforced else "Would be open"
    target = f"#{breaker.target}" if breaker.target else "any"
    return breaker.tool, target, breaker.key, str(breaker.outages), probe, sentences.shared_by(breaker)


def _streak_row(chance: Chance) -> Sequence[str]:
    streak = f"{chance.streak}{'+' if chance.streak == MAX_STREAK else ''}"
    return streak, f"{chance.decisions:,}", f"{chance.finished:,}", f"{chance.finished / chance.decisions:.1%}"


def _delta(delta: Delta | None) -> str:
    if delta is None:
        return "There are too few such runs to tell whether agents give up once they judge every result useless."
    if delta.low > 0:
        meaning = "more often when nothing has helped: they act on their own judgment"
    elif delta.high < 0:
        meaning = "less often when nothing has helped: they judge results useless and ask again"
    else:
        meaning = "no more often when nothing has helped, as far as these runs can show"
    return (
        f"Δ = {delta.value:+.2f} (95% interval {delta.low:+.2f} to {delta.high:+.2f}; {delta.all_useless:,} against "
        f"{plural(delta.mixed, 'decision')}; arXiv 2610.06191).\nThese agents finish {meaning}."
    )


def _table(title: str, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    if listed := list(rows):
        return f"\n{paragraph(title, bold=True)}\n{table(headings, listed, _NUMBERS)}"
    return f"\n{paragraph(f'{title}: none', bold=True)}"
