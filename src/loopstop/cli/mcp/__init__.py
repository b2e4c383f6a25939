"""`loopstop mcp`. `process` does the work."""

from typing import Any

import click

from loopstop.cli.options import config_option, db_option, profile_option
from loopstop.config import values


@click.command("mcp", context_settings={"allow_interspersed_args": False})
@click.option(
    "--timeout",
    type=values.timeout,
    metavar="DURATION",
    help="Time limit for a tool call, unless the tool has its own in --config.  [default: 5m without progress]",
)
@config_option
@db_option
@profile_option
@click.argument("arguments", metavar="-- COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED)
def command(**options: Any) -> None:
    """Run a stdio MCP server, and add timeouts, retries and circuit breakers to its tool calls.

    In your agent's MCP settings, put `loopstop mcp --` in front of the server's command.
    The proxy need not be running.
    """
    from loopstop.cli.mcp.process import run_server

    run_server(**options)
