"""`loopstop status`. `summary` does the work, and `loopstop.status_line` does that of `--line`."""

from pathlib import Path

import click

from loopstop import status_line
from loopstop.cli.options import config_option, db_option


@click.command("status")
@click.option("--line", is_flag=True, help="Read Claude Code's status-line input, and write one line on that session.")
@click.option("--json", "as_json", is_flag=True, help="Write JSON.")
@config_option
@db_option
def command(line: bool, as_json: bool, config: Path | None, db: str | None) -> None:
    """Say whether the proxy is up, which agents use it, what is running, and what was stopped since you last looked."""
    if line:
        status_line.show(config, db, as_json=as_json)
    else:
        from loopstop.cli.status.summary import show_summary

        show_summary(config, db, as_json=as_json)
