"""`loopstop stop`."""

import time
from pathlib import Path

import click

from loopstop.analysis.reports import sentences
from loopstop.analysis.reports.sessions import Session
from loopstop.cli.operations.source import Source, with_source
from loopstop.cli.operations.target import find_session, id_argument
from loopstop.cli.operations.terminal import json_option, paragraph, write_json
from loopstop.cli.options import config_option, db_option
from loopstop.store.controls import stop_session


@click.command("stop")
@id_argument
@json_option
@config_option
@db_option
def command(words: tuple[str, ...], as_json: bool, config: Path | None, db: str | None) -> None:
    """Stop a session, starting with its next request, until you run `loopstop resume`.

    ID is the session's name or id, or the id or dashboard link of one of its runs.
    """

    async def stop(source: Source) -> tuple[Session, Session]:
        before = await find_session(source, words)
        await stop_session(source.store, before.id, time.time(), enforced=before.enforced)
        return before, await find_session(source, (before.id,))

    before, session = with_source(config, db, stop)
    if as_json:
        write_json(session)
        return
    name = sentences.session_label(session)
    done = f"The {name} was stopped already." if before.held else f"Stopped the {name}."
    click.echo(paragraph(f"{done} {sentences.hold(session)}"))
