"""`loopstop status`. `summary` is what a person asks for, and `line` is what Claude Code asks for at each redraw."""

import json
import sys
from pathlib import Path

import click

from loopstop.cli.options import config_option, db_option


@click.command("status")
@click.option("--line", is_flag=True, help="Read Claude Code's status-line input, and write one line on that session.")
@click.option("--json", "as_json", is_flag=True, help="Write JSON.")
@config_option
@db_option
def command(line: bool, as_json: bool, config: Path | None, db: str | None) -> None:
    """Say whether the proxy is up, which agents use it, what is running, and what was stopped since you last looked."""
    if line:
        from loopstop.cli.status.line import read_line

        found = read_line(b"" if sys.stdin.isatty() else sys.stdin.buffer.read(), config, db)
        click.echo(json.dumps(found._asdict()) if as_json else str(found))
    else:
        from loopstop.cli.status.summary import show_summary

        show_summary(config, db, as_json=as_json)
