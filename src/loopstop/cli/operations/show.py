"""`loopstop show`."""

import time
from collections.abc import Iterator
from datetime import UTC, datetime

import click
from msgspec.structs import replace

from loopstop.analysis.reports import sentences
from loopstop.analysis.reports.runs import Run
from loopstop.analysis.reports.sessions import Session, read_session
from loopstop.analysis.reports.timeline import Timeline, TimelineStep, read_timeline
from loopstop.analysis.reports.timeline.rows import TimelineEvent, TimelineRow, rows_of
from loopstop.analysis.wording import ago, duration, printable
from loopstop.cli.opening import Source, pass_source
from loopstop.cli.operations.target import find_run, id_argument
from loopstop.cli.operations.terminal import json_option, note, paragraph, write_json
from loopstop.guard.history.excerpts import MAX_CALLS
from loopstop.guard.lineage.position import MAX_STOPS
from loopstop.guard.progress.assessments import CallOutcome, Progress
from loopstop.guard.verdicts import Reason
from loopstop.guard.wording import plural
from loopstop.store.controls import Mark, mark_stop

INDENT = 6  # the columns of a step's number

_COLOURS = {
    Progress.PROGRESS: "green",
    Progress.STALE: "yellow",
    "notice": "blue",
    "opinion": "cyan",
    "declaration": "cyan",
    "checkpoint": "cyan",
    "refusal": "magenta",
    "rescue": "cyan",
    "recovery": "green",
    "failure": "yellow",
    "stop": "red",
}


@click.command("show")
@id_argument
@click.option(
    "--step", type=click.IntRange(1), metavar="N", help="In a run of over 200 steps, show the part that has this step."
)
@click.option(
    "--mark",
    type=click.Choice(Mark, case_sensitive=False),
    help="Record whether the stop was right. For a wrong one, it shows the setting that would have let the run pass.",
)
@json_option
@pass_source
async def command(source: Source, words: tuple[str, ...], step: int | None, mark: Mark | None, as_json: bool) -> None:
    """Show a run's steps, what the guard did about them, and why it was stopped.

    ID is a run's id or its link in the dashboard. With a session's name or id, it shows that session's latest run.
    """
    run = await find_run(source, words)
    if mark and not await mark_stop(source.store, run, mark, time.time()):
        raise click.ClickException("that run was not stopped, so there is nothing to mark")
    timeline = await read_timeline(source.store, time.time(), run, step, source.config)
    if timeline is None:
        raise click.ClickException("that run has just been deleted, being older than the retention period")
    # The proxy's options win over its file, so only the store knows whether it enforces.
    timeline = replace(timeline, session=await read_session(source.store, timeline.run.session))
    if as_json:
        write_json(timeline)
    else:
        now = datetime.now(UTC)
        click.echo("\n".join([*_heading(timeline, now), "", *_steps(timeline, now), *_outcome(timeline, now)]))


def _heading(timeline: Timeline, now: datetime) -> Iterator[str]:
    run, spend = timeline.run, timeline.run.spend
    name = f" ({run.name})" if run.name else ""
    yield paragraph(f"Run {run.id}{name}: {sentences.STATUSES[run.status]}", bold=True)
    session = f"Session {run.session_name or run.session}"
    yield paragraph(f"{session} · {sentences.whose(run)} · {run.model} · started {ago(run.started_at, now)}")
    used = (plural(run.steps, "step"), plural(spend.rounds, "round"), sentences.spent(spend), duration(spend.seconds))
    yield paragraph(" · ".join(used))


def _steps(timeline: Timeline, now: datetime) -> Iterator[str]:
    run = timeline.run
    if timeline.first_step > 1 or timeline.last_step < run.steps:
        yield paragraph(
            f"Steps {timeline.first_step} to {timeline.last_step} of {run.steps}. --step N shows others.", dim=True
        )
    if run.forked_from:
        yield paragraph(f"It branched off run {run.forked_from}, whose steps, evidence and spend it began with.")
    elif timeline.task:
        yield from _text("task", timeline.task)
    for row in rows_of(timeline):
        if row.step:
            yield from _step(row, row.step)
        for event in row.events:
            yield from _event(event)
    if timeline.last_step == run.steps and (last_line := sentences.last_line(run, now)):
        yield paragraph(last_line, INDENT, dim=True)


def _step(row: TimelineRow, step: TimelineStep) -> Iterator[str]:
    calls = [call.tool if call.outcome is CallOutcome.OK else f"{call.tool} ({call.outcome})" for call in step.calls]
    more = [f"and {len(calls) - MAX_CALLS} more"] if len(calls) > MAX_CALLS else []
    remarks = (
        step.why,
        f"repeats step {step.repeats}" if step.repeats else "",
        f"judged {step.judgment}" if step.judgment != "none" else "",
    )
    said = f"{', '.join([*calls[:MAX_CALLS], *more]) or 'no tool'}  {step.progress}: {'; '.join(filter(None, remarks))}"
    yield paragraph(said, INDENT, label=f"{step.number:>4}", fg=_COLOURS.get(step.progress))
    if row.excerpt:
        yield from _text("said", row.excerpt.thought)
        for label, texts in (("call", row.excerpt.calls), ("result", row.excerpt.results)):
            for text in texts:
                yield from _text(label, text)


def _event(event: TimelineEvent) -> Iterator[str]:
    decision = event.decision
    details = ", ".join(event.details)
    yield paragraph(
        f"{event.heading} ({details})" if details else event.heading, INDENT, fg=_COLOURS.get(event.kind), bold=True
    )
    if text := event.notice or (decision.finding if event.kind == "stop" else ""):
        yield paragraph(text, INDENT + 2)


def _text(label: str, text: str) -> Iterator[str]:
    for at, line in enumerate(text.expandtabs(4).splitlines()):
        yield paragraph(line, INDENT + 8, label="" if at else " " * INDENT + label)


def _outcome(timeline: Timeline, now: datetime) -> Iterator[str]:
    """The stop and what followed it. They come last, so that they stay in view on a terminal."""
    run, session = timeline.run, timeline.session
    if run.stopped_at:
        yield ""
        yield paragraph(sentences.verdict(run), fg="red" if run.enforced else "magenta", bold=True)
        marked = f"It is marked {run.review}." if run.review else ""
        details = run.finding, sentences.afterwards(run), sentences.without_embeddings(run), marked
        yield paragraph(" ".join(filter(None, details)))
        if _goes_on_with_a_message(run, session, now):
            yield paragraph("To continue, send the agent a new message. That starts a new run.")
        if not run.review and run.reason is not Reason.OPERATOR:
            yield paragraph("If this stop was wrong, add --mark wrong to see the setting that prevents it.", dim=True)
    if notes := list(sentences.notes(run, session, now)):
        yield from ("", *map(note, notes))
    if timeline.remedy:
        yield from ("", paragraph("This setting would have let it pass:", bold=True), "")
        yield from map(printable, timeline.remedy.setting.split("\n"))  # never wrapped, so that it can be pasted
        yield from ("", paragraph(timeline.remedy.note, dim=True))


def _goes_on_with_a_message(run: Run, session: Session | None, now: datetime) -> bool:
    """No command to resume is named here, since the stopped agent may be the one that reads it."""
    is_barred = session is not None and (session.held or session.stops >= MAX_STOPS)
    return run.resumable and not (is_barred or sentences.is_out_of_budget(run, now))
