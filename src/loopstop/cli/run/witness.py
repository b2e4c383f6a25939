"""Tells a signal to our whole process group from one to this process alone, which no system call does."""

import os
import signal
import subprocess
import sys
from subprocess import DEVNULL, PIPE

from loopstop.cli.signals import PASSED_ON

# For each signal's number that it reads, it says whether that signal is pending, and clears it.
_PROGRAM = """
import os, signal
while asked := os.read(0, 1):
    os.write(1, b"y" if asked[0] in signal.sigpending() and signal.sigwait(asked) else b"n")
"""


class Witness:
    """An idle process in our group, with the signals blocked so that they stay pending. It ends when we do."""

    def __init__(self) -> None:
        # The real path is outside our environment, so that `pkill -f loopstop` is not taken for a signal to the group.
        command = [os.path.realpath(sys.executable), "-I", "-S", "-c", _PROGRAM]
        before = signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON)
        try:
            self._process = subprocess.Popen(command, bufsize=0, stdin=PIPE, stdout=PIPE, stderr=DEVNULL)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def has_had(self, number: int) -> bool:
        """Whether it got this signal since it was last asked."""
        assert self._process.stdin and self._process.stdout
        try:
            self._process.stdin.write(bytes([number]))
            return self._process.stdout.read(1) == b"y"
        except OSError:
            return False

    def close(self) -> None:
        with self._process:
            self._process.kill()
