"""`loopstop` as a user runs it, in a process of its own."""

import asyncio
import os
import sys
from asyncio.subprocess import DEVNULL, PIPE
from dataclasses import dataclass

from click.testing import CliRunner

from loopstop.cli import main
from loopstop.cli.run.bypasses import KEYS

LOOPSTOP = (sys.executable, "-m", "loopstop")


@dataclass
class Ran:
    status: int
    out: str
    err: str


def environment(**variables):
    """Without the developer's own keys and base URLs, and without the embedding model."""
    own = ("OPENAI", "ANTHROPIC", "AZURE", "GOOGLE", *KEYS)
    kept = {name: text for name, text in os.environ.items() if not name.startswith(own)}
    return kept | {"LOOPSTOP_EMBEDDER": "off"} | variables


async def start(*arguments, stdin=DEVNULL, **variables):
    """In a session of its own, so that it has no terminal even where the tests have one."""
    streams = {"stdin": stdin, "stdout": PIPE, "stderr": PIPE}
    return await asyncio.create_subprocess_exec(
        *LOOPSTOP, *map(str, arguments), env=environment(**variables), start_new_session=True, **streams
    )


async def finish(process, typed=None):
    out, err = await process.communicate(typed)
    return Ran(process.returncode, out.decode(), err.decode())


async def in_process(*arguments):
    """All that a command writes. This is quicker, for one that works only on the store."""
    return (await asyncio.to_thread(CliRunner().invoke, main, list(map(str, arguments)), catch_exceptions=False)).output


async def loopstop(*arguments, **variables):
    return await finish(await start(*arguments, **variables))
