"""Starts the MCP server, and relays its standard streams until it exits."""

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

from loopstop.cli import ENVIRONMENT
from loopstop.cli.exit_status import cannot_run, shell_status
from loopstop.cli.signals import pass_signals_to
from loopstop.config import Config, Options, load
from loopstop.mcp.stdio.bridge import relay_stdio
from loopstop.mcp.stdio.child import Child
from loopstop.store import StoreError, check_sqlite_version
from loopstop.telemetry.log import configure_logging, flush_log


def run_server(arguments: Sequence[str], timeout: float | None, **flags: Any) -> None:
    _open_standard_streams()
    configure_logging(logging.WARNING, sys.stderr or io.StringIO())
    overrides = {"policy": {"tools": {"*": {"timeout": timeout}}}} if timeout else {}
    config = load(Options(overrides=overrides, **flags))
    try:
        check_sqlite_version(config.db)
    except StoreError as error:  # the relay works without its store
        click.echo(f"loopstop: warning: calls will not be recorded. {error}", err=True)
    # Unlike epoll and kqueue, select takes any standard stream: a file and a terminal too.
    loop = asyncio.SelectorEventLoop(selectors.SelectSelector())
    status = loop.run_until_complete(_relay(arguments, config))
    flush_log()
    os._exit(status)  # a store that hangs must not hold up the exit


def _open_standard_streams() -> None:
    """One that is closed becomes empty. Otherwise the next file to be opened would take its number."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


async def _relay(arguments: Sequence[str], config: Config) -> int:
    pass_signals_to(lambda number: child.send_signal(number))  # first, so that none is missed while it starts
    try:
        child: Child = Child(arguments, ENVIRONMENT)
    except OSError as error:
        return cannot_run(arguments[0], error)
    return shell_status(await relay_stdio(child, Path(arguments[0]).name, config))
