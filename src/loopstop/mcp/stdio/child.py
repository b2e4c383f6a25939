"""The server's process. It has a process group of its own, so that all that it starts can be ended with it."""

import asyncio
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from subprocess import DEVNULL, PIPE

from loopstop.waiting import wait_until

KILL_AFTER = 1  # seconds between SIGTERM and SIGKILL

# SIGKILL leaves the relay no time to end the group. This shell does it then: its input ends when the relay does.
_WATCHDOG = f'read -r _; kill -s TERM -- "-$1" && sleep {KILL_AFTER} && kill -s KILL -- "-$1"'


class Child:
    def __init__(self, arguments: Sequence[str], environment: Mapping[str, str]) -> None:
        """Starts it, with our standard error. Raises `OSError`."""
        loop = asyncio.get_running_loop()
        self._process = subprocess.Popen(
            arguments, stdin=PIPE, stdout=PIPE, env=environment, close_fds=False, start_new_session=True
        )
        assert self._process.stdin and self._process.stdout
        self.stdin, self.stdout = self._process.stdin, self._process.stdout
        self.send_signal = self._process.send_signal
        self.exited = loop.run_in_executor(None, self._process.wait)  # with its status, negative for a signal
        self._watchdog: subprocess.Popen[bytes] | None = None
        with suppress(FileNotFoundError):  # a container may have no shell, and takes its processes with it
            self._watchdog = subprocess.Popen(
                ["/bin/sh", "-c", _WATCHDOG, "loopstop-watchdog", str(self._process.pid)],
                stdin=PIPE,
                stdout=DEVNULL,
                stderr=DEVNULL,
                start_new_session=True,
            )

    async def end(self) -> None:
        """End the server if it is still running, and all that it has left behind."""
        self._signal_group(signal.SIGTERM)
        await wait_until(lambda: not self._signal_group(0), KILL_AFTER)
        self._signal_group(signal.SIGKILL)
        await self.exited
        if self._watchdog:
            self._watchdog.kill()
            self._watchdog.wait()

    def _signal_group(self, number: int) -> bool:
        """Whether any process was there."""
        try:
            os.killpg(self._process.pid, number)
        except OSError:
            return False
        return True
