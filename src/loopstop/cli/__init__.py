"""The command line. Each command is `command` in the module of its name, imported only when it is wanted.

Those that work on the store alone are in `operations`.
"""

import importlib
import os
from typing import Any

import click

from loopstop.config import ConfigError
from loopstop.store.base import StoreError

# The environment at start-up. Commands later set variables for their own libraries, such as OMP_NUM_THREADS.
ENVIRONMENT = dict(os.environ)

COMMANDS = {
    "run": "Run a command behind a private proxy.",
    "serve": "Start the proxy and its dashboard.",
    "demo": "Watch a loop being ended. Needs no key.",
    "replay": "Show what the guard would have done to saved transcripts.",
    "calibrate": "Derive budgets from healthy runs, with a guarantee.",
    "report": "Summarize runs, stops and spend.",
    "runs": "List the latest runs.",
    "show": "Show a run's steps, and why it was stopped.",
    "stop": "Stop a run's session.",
    "resume": "Let a stopped session go on.",
    "mcp": "Run an MCP server with timeouts, retries and breakers.",
    "check": "Check the configuration, upstreams, store and model.",
    "keys": "Create, list and revoke keys issued by the proxy.",
}
_OPERATIONS = ("report", "runs", "show", "stop", "resume", "keys")


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        package = f"{__name__}.operations" if cmd_name in _OPERATIONS else __name__
        command: click.Command = importlib.import_module(f"{package}.{cmd_name}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (ConfigError, StoreError) as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="loopstop")
def main() -> None:
    """Loopstop ends agent runs that have stopped learning anything, and keeps the others within budget."""
