"""The command line. Each command is `command` in the module of its name, imported only when it is wanted.

Those that work on the store alone are in `operations`. The others import the module that does their work only when
they run, so that `--help` is quick.

Commands share `options`, `opening` for the store, `probe` for the proxy, `reading` for transcripts, and `signals` and
`exit_status` for a program that they run.
"""

import atexit
import gc
import importlib
import os
from typing import Any

import click

# The environment at start-up. Commands later set variables for their own libraries, such as OMP_NUM_THREADS.
ENVIRONMENT = dict(os.environ)

COMMANDS = {
    "setup": "Keep the proxy running, and point your coding agents at it.",
    "run": "Run an agent with Loopstop guarding its requests.",
    "serve": "Start the proxy and its dashboard.",
    "demo": "Watch Loopstop stop a loop. Needs no API key.",
    "replay": "Show what the guard would have done to saved sessions.",
    "calibrate": "Work out budget limits from your past runs.",
    "report": "Summarize runs, stops and spend.",
    "spend": "Show who, which model and which day cost most.",
    "status": "Say whether the proxy is up, what is running and what was stopped.",
    "runs": "List the latest runs.",
    "show": "Show a run's steps, and why it was stopped.",
    "stop": "Stop a session until you resume it.",
    "resume": "Let a stopped session continue.",
    "mcp": "Add timeouts, retries and circuit breakers to an MCP server.",
    "check": "Check the configuration, providers, database and embedding model.",
    "keys": "Create, list and revoke API keys for the proxy.",
}
_OPERATIONS = ("report", "spend", "runs", "show", "stop", "resume", "keys")


class LazyGroup(click.Group):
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
        atexit.register(gc.freeze)  # the collection at exit would take a tenth of a short command's time
        if os.environ.get("NO_COLOR"):
            ctx.color = False  # `click.echo` then takes all styles out
        try:
            return super().invoke(ctx)
        except Exception as error:
            # Not imported sooner, so that `--help` and the status line stay quick.
            from loopstop.config import ConfigError
            from loopstop.store.base import StoreError

            if isinstance(error, ConfigError | StoreError):
                raise click.ClickException(str(error)) from None
            raise


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="loopstop")
def main() -> None:
    """Loopstop is a proxy between an LLM agent and its provider. It stops agents that are stuck in a loop, and
    enforces budgets.

    \b
    See it work:      loopstop demo
    Guard always:     loopstop setup
    Guard a command:  loopstop run -- COMMAND
    """
