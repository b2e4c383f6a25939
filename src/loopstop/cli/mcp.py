"""`loopstop mcp`."""

import asyncio
import io
import logging
import os
import selectors
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from loopstop.analysis.wording import printable
from loopstop.cli import ENVIRONMENT
from loopstop.cli.options import config_option, db_option, profile_option
from loopstop.config import Config, Options, load, values
from loopstop.mcp.stdio.bridge import relay_stdio
from loopstop.mcp.stdio.child import Child
from loopstop.telemetry.log import configure_logging

NOT_FOUND, NOT_EXECUTABLE = 127, 126  # as in a shell


@click.command("mcp", context_settings={"allow_interspersed_args": False})
@click.option(
    "--timeout",
    type=values.timeout,
    metavar="DURATION",
    help="The most that a call may take, unless its tool has a timeout of its own.  [default: 5m without progress]",
)
@config_option
@db_option
@profile_option
@click.argument("arguments", metavar="-- COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED)
def command(arguments: Sequence[str], timeout: float | None, **flags: Any) -> None:
    """Run a stdio MCP server with timeouts, retries and breakers.

    Put this in front of the server's command in the agent's MCP settings. The proxy need not be running.
    """
    _open_standard_streams()
    configure_logging(logging.WARNING, sys.stderr or io.StringIO())
    overrides = {"policy": {"tools": {"*": {"timeout": f"{timeout:f}s"}}}} if timeout else {}
    config = load(Options(overrides=overrides, **flags))
    # Unlike epoll and kqueue, select takes any standard stream: a file and a terminal too.
    loop = asyncio.SelectorEventLoop(selectors.SelectSelector())
    os._exit(loop.run_until_complete(_relay(arguments, config)))  # a store that hangs must not hold up the exit


def _open_standard_streams() -> None:
    """One that is closed becomes empty. Otherwise the next file to be opened would take its number."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


async def _relay(arguments: Sequence[str], config: Config) -> int:
    try:
        child = Child(arguments, ENVIRONMENT)
    except OSError as error:
        is_missing = isinstance(error, FileNotFoundError)
        cause = "command not found" if is_missing else error.strerror
        click.echo(f"loopstop: cannot run {printable(arguments[0])}: {cause}", err=True)
        return NOT_FOUND if is_missing else NOT_EXECUTABLE
    return await relay_stdio(child, Path(arguments[0]).name, config)
