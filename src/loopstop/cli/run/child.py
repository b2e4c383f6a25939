"""The command that `loopstop run` runs. It shares our terminal and process group, as if it had been run by itself."""

import asyncio
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence

from loopstop.mcp.stdio.child import pass_signals_to, shell_status

FROM_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)


class AgentProcess:
    def __init__(self) -> None:
        """From here on, signals to this process are passed on to the command."""
        self.outlived = False
        self._process: subprocess.Popen[bytes] | None = None
        self._pending_signal: int | None = None
        pass_signals_to(self._pass_on)

    def start(self, arguments: Sequence[str], environment: Mapping[str, str]) -> None:
        """Raises `OSError` if the command cannot be run."""
        self._process = subprocess.Popen(arguments, env=environment, close_fds=False)
        if self._pending_signal:
            self._process.send_signal(self._pending_signal)

    async def wait(self, seconds: float | None) -> int:
        """The exit status, as a shell gives it. After `seconds`, the command and all that it started are ended."""
        assert self._process is not None
        exited = asyncio.ensure_future(asyncio.to_thread(self._process.wait))
        await asyncio.wait([exited], timeout=seconds)
        if not exited.done():
            from loopstop.cli.run.process_tree import end_tree  # psutil is slow to import, and rarely needed

            self.outlived = True
            await end_tree(self._process.pid)
        return shell_status(await exited)

    def _pass_on(self, number: int) -> None:
        if self._process is None:
            self._pending_signal = number
        elif not (number in FROM_KEYBOARD and _has_terminal()):  # a second Ctrl-C makes many agents quit without saving
            self._process.send_signal(number)


def _has_terminal() -> bool:
    """Whether what is typed at a terminal goes to this process group, and so to the command by itself."""
    try:
        with open(os.ctermid(), "rb", buffering=0) as terminal:  # noqa: PTH123
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
