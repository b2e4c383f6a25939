"""Writes to the terminal that `loopstop run` shares with its command."""

import asyncio
import sys
import termios
from collections.abc import Callable
from contextlib import suppress

import click

from loopstop.analysis.wording import printable

SILENCE_SECONDS = 20.0  # longer than an agent takes to start


def say(line: str) -> None:
    click.echo(f"{click.style('loopstop:', bold=True)} {line}", err=True)


def warn(warning: str) -> None:
    say(f"warning: {printable(warning)}")


async def warn_of_silence(has_had_request: Callable[[], bool]) -> None:
    """Once. A full-screen agent is not written over, and may only be waiting for its user."""
    await asyncio.sleep(SILENCE_SECONDS)
    while _is_terminal_taken():
        await asyncio.sleep(SILENCE_SECONDS)
    if not has_had_request():
        warn("no request has come through yet. If the command is calling a model, it is not guarded.")


def warn_of_format() -> None:
    """Under a full-screen agent, only the closing lines tell."""
    if not _is_terminal_taken():
        warn("the command uses an API format that is not guarded. Its budgets hold, but a loop there is not seen.")


def _is_terminal_taken() -> bool:
    """A program that draws on the terminal also turns off its line editing."""
    with suppress(termios.error):
        return not termios.tcgetattr(sys.stderr)[3] & termios.ICANON
    return False
