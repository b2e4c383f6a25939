"""`loopstop stop`."""

import time

import click

from loopstop.analysis.reports import sentences
from loopstop.cli.opening import Source, pass_source
from loopstop.cli.operations.target import find_session, id_argument
from loopstop.cli.operations.terminal import json_option, paragraph, write_json
from loopstop.store.controls import stop_session


@click.command("stop")
@id_argument
@json_option
@pass_source
async def command(source: Source, words: tuple[str, ...], as_json: bool) -> None:
    """Stop a session, starting with its next request, until you run `loopstop resume`.

    ID is the session's name or id, or the id or dashboard link of one of its runs.
    """
    before = await find_session(source, words)
    await stop_session(source.store, before.id, time.time(), enforced=before.enforced)
    session = await find_session(source, (before.id,))
    if as_json:
        write_json(session)
        return
    name = sentences.session_label(session)
    done = f"The {name} was stopped already." if before.held else f"Stopped the {name}."
    click.echo(paragraph(f"{done} {sentences.hold(session)}"))
