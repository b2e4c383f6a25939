"""Passes signals on to the program that a command runs."""

import asyncio
import signal
from collections.abc import Callable

PASSED_ON = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


def pass_signals_to(handler: Callable[[int], None]) -> None:
    """Call `handler` with each signal that is meant for a child process."""
    for number in PASSED_ON:
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup, which the child inherits
            asyncio.get_running_loop().add_signal_handler(number, handler, number)
