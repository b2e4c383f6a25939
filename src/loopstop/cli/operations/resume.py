"""`loopstop resume`."""

import time

import click

from loopstop.analysis.reports import sentences
from loopstop.cli.opening import Source, pass_source
from loopstop.cli.operations.target import find_session, id_argument
from loopstop.cli.operations.terminal import json_option, paragraph, write_json
from loopstop.store.controls import resume_session


@click.command("resume")
@id_argument
@json_option
@pass_source
async def command(source: Source, words: tuple[str, ...], as_json: bool) -> None:
    """Let a session continue after `loopstop stop`, or after three stops in a row have locked it.

    ID is the session's name or id, or the id or dashboard link of one of its runs. Session, daily and monthly budgets
    still apply.
    """
    before = await find_session(source, words)
    await resume_session(source.store, before.id, time.time())
    session = await find_session(source, (before.id,))
    name = sentences.session_label(session)
    if as_json:
        write_json(session)
    elif before.resumable:
        goes_on = "A stopped run starts afresh at its next request. An agent that has exited must be started again."
        click.echo(paragraph(f"Resumed the {name}. {goes_on} Session, daily and monthly budgets still apply."))
    else:
        click.echo(paragraph(f"Nothing to resume: the {name} was not stopped or locked."))
