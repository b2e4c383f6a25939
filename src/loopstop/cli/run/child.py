"""The command that `loopstop run` runs. It shares our terminal and process group, as if it had been run by itself."""

import asyncio
import os
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress

from loopstop.cli.exit_status import shell_status
from loopstop.cli.run.witness import Witness
from loopstop.cli.signals import pass_signals_to

SPREAD_SECONDS = 0.05  # some supervisors signal this process first, and then the others


class AgentProcess:
    def __init__(self) -> None:
        """From here on, signals to this process are passed on to the command."""
        self.outlived = False
        self._process: subprocess.Popen[bytes] | None = None
        self._pending_signal: int | None = None
        self._witness: Witness | None = None  # while the command runs
        self._due: set[int] = set()
        pass_signals_to(self._pass_on)

    def start(self, arguments: Sequence[str], environment: Mapping[str, str]) -> None:
        """Raises `OSError` if the command cannot be run."""
        self._process = subprocess.Popen(arguments, env=environment, close_fds=False)
        self._witness = Witness()
        if self._pending_signal:
            self._process.send_signal(self._pending_signal)

    async def wait(self, seconds: float | None) -> int:
        """The exit status, as a shell gives it. After `seconds`, the command and all that it started are ended."""
        assert self._process and self._witness
        exited = asyncio.ensure_future(asyncio.to_thread(self._process.wait))
        await asyncio.wait([exited], timeout=seconds)
        if not exited.done():
            from loopstop.cli.run.process_tree import end_tree  # psutil is slow to import, and rarely needed

            self.outlived = True
            await end_tree(self._process.pid)
        status = await exited
        self._witness.close()
        self._witness = None
        return shell_status(status)

    def _pass_on(self, number: int) -> None:
        if self._process is None:
            self._pending_signal = number
        elif number not in self._due:
            self._due.add(number)
            asyncio.get_running_loop().call_later(SPREAD_SECONDS, self._send_unless_received, number)

    def _send_unless_received(self, number: int) -> None:
        """A signal to our group has reached the command by itself, and a second makes many agents quit unsaved."""
        assert self._process is not None
        self._due.remove(number)
        with suppress(ProcessLookupError):
            if self._witness and not (self._witness.has_had(number) and os.getpgid(self._process.pid) == os.getpgrp()):
                self._process.send_signal(number)
