"""`loopstop report`."""

import asyncio
import time
from pathlib import Path

import click
from msgspec.structs import asdict

from loopstop.analysis.reports.judgments import Judgments, read_judgments
from loopstop.analysis.reports.overview import DAYS, MAX_DAYS, MAX_KEYS, Overview, read_overview
from loopstop.cli.operations.report_tables import sections
from loopstop.cli.operations.source import Source, with_source
from loopstop.cli.operations.terminal import json_option, write_json
from loopstop.cli.options import config_option, db_option


@click.command("report")
@config_option
@db_option
@click.option(
    "--days",
    type=click.IntRange(1, MAX_DAYS),
    default=DAYS,
    show_default=True,
    help="How many days to cover, including today (UTC).",
)
@json_option
def command(config: Path | None, db: str | None, days: int, as_json: bool) -> None:
    """Summarize runs, stops and spend.

    It also shows what stopping would have saved under the observe profile, and whether agents give up once they call
    their results useless. It reads the database, so the proxy need not be running.
    """

    async def read(source: Source) -> tuple[Overview, Judgments]:
        now = time.time()
        return await asyncio.gather(
            read_overview(source.store, source.settings, now, days, MAX_KEYS), read_judgments(source.store, now, days)
        )

    overview, judgments = with_source(config, db, read)
    if as_json:
        write_json(asdict(overview) | {"judgments": judgments})
    else:
        click.echo("\n".join(sections(overview, judgments, days)))
