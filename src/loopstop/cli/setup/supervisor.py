"""Keeps one command running, where the system has no service manager.

The supervisor and its command form a process group, and share a lock on a file that holds the group's id. So the id is
valid for as long as the lock is held, whichever of the two is killed.
"""

import fcntl
import os
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, TextIO

RESTART_SECONDS = 0.2
RESTART_SECONDS_AFTER_ERROR = 3.0  # longer, since a mistake in the configuration does not go away by itself
STOP_SECONDS = 5.0  # until SIGKILL


def start(command: Sequence[str], lock_file: Path, log_file: Path) -> None:
    """Does nothing if the supervisor is running."""
    with lock_file.open("a") as lock, log_file.open("a") as log:
        if not _take(lock):
            return
        lock.truncate(0)
        if (pid := os.fork()) == 0:
            try:
                _supervise(command, lock, log)
            finally:
                os._exit(1)
        lock.write(str(pid))


def stop(lock_file: Path) -> None:
    with suppress(FileNotFoundError), lock_file.open() as lock:
        deadline = time.monotonic() + STOP_SECONDS
        while not _take(lock):
            with suppress(ProcessLookupError, ValueError):  # it has just ended, or is only starting
                os.killpg(int(lock_file.read_text()), signal.SIGTERM if time.monotonic() < deadline else signal.SIGKILL)
            time.sleep(0.05)


def _take(lock: TextIO) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _supervise(command: Sequence[str], lock: TextIO, log: TextIO) -> NoReturn:
    os.setsid()
    os.chdir("/")
    # An agent waits until its hook's pipes are closed.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(log.fileno(), 1)
    os.dup2(log.fileno(), 2)
    while True:
        status = subprocess.call(command, pass_fds=[lock.fileno()])
        time.sleep(RESTART_SECONDS_AFTER_ERROR if status > 0 else RESTART_SECONDS)
