"""Ends a process and all its descendants."""

import contextlib
import signal

import psutil

from loopstop.waiting import wait_until

KILL_AFTER = 5.0  # seconds between SIGTERM and SIGKILL


async def end_tree(pid: int) -> None:
    processes: set[psutil.Process] = set()
    with contextlib.suppress(psutil.Error):
        processes.add(psutil.Process(pid))
    _signal(processes, signal.SIGTERM)
    await wait_until(lambda: not any(map(_is_alive, processes)), KILL_AFTER)
    _signal(processes, signal.SIGKILL)


def _signal(processes: set[psutil.Process], number: int) -> None:
    """Adds their descendants first, which cannot be found once the parent has exited."""
    for process in list(processes):
        with contextlib.suppress(psutil.Error):
            processes.update(process.children(recursive=True))
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False
