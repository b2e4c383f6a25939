"""Gives alerts to programs on this machine: the one in `on_alert`, and the desktop's notifier."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from html import escape

import structlog

from loopstop.config import ConfigSource
from loopstop.config.urls import public_origin
from loopstop.guard.records import Alert
from loopstop.telemetry.alerts import details_of, fields_of, headline_of

log = structlog.get_logger()

TIMEOUT = 30.0  # seconds, after which a program is killed
AT_ONCE = 4  # copies of one program
MAX_WAITING = 1_000
DRAIN = 3.0  # seconds that a shutdown waits for programs
NOTIFICATIONS_A_MINUTE = 5

_DROPPED = "an alert was dropped, since there are too many"
# All that a program gets of our environment, in which any other variable could hold a key.
_VARIABLES = (
    *("PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_ALL", "TZ", "TMPDIR", "SYSTEMROOT"),
    *("DISPLAY", "WAYLAND_DISPLAY", "XAUTHORITY", "XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS"),
)
_APPLESCRIPT = ("on run argv", "display notification (item 2 of argv) with title (item 1 of argv)", "end run")


class AlertPrograms:
    def __init__(self, source: ConfigSource) -> None:
        self._source = source
        self._on_alert, self._notify = Runner("on_alert"), Runner("notify")
        self._notified_at: deque[float] = deque(maxlen=NOTIFICATIONS_A_MINUTE)

    def send(self, alert: Alert) -> None:
        config, now = self._source.current, time.monotonic()
        if config.on_alert:
            fields = fields_of(alert, public_origin(config)) | {"finding": alert.finding}
            self._on_alert.start(config.on_alert, json.dumps(fields) + "\n")
        if not config.notify:
            return
        if len(self._notified_at) == NOTIFICATIONS_A_MINUTE and now - self._notified_at[0] < 60:
            log.warning(_DROPPED, setting="notify")
            return
        self._notified_at.append(now)
        self._notify.start(notifier_command(headline_of(alert), details_of(alert), sys.platform))

    async def close(self) -> None:
        await asyncio.gather(self._on_alert.close(), self._notify.close())


def notifier_command(title: str, body: str, platform: str) -> list[str]:
    """The body has names that an agent chose, so it is never part of a script, and never read as markup."""
    if platform == "darwin":
        return ["osascript", *(word for line in _APPLESCRIPT for word in ("-e", line)), title, body]
    # notify-send expands backslashes in the body, and the desktop then reads HTML tags in it.
    return ["notify-send", "--app-name=Loopstop", "--", title, escape(body, quote=False).replace("\\", "\\\\")]


class Runner:
    """Runs one setting's program in threads, since starting a process would hold up the event loop."""

    def __init__(self, setting: str) -> None:
        self._setting = setting
        self._threads = ThreadPoolExecutor(AT_ONCE)
        self._jobs: list[Future[None]] = []
        self._is_closed = False

    def start(self, command: Sequence[str], text: str = "") -> None:
        self._jobs = [job for job in self._jobs if not job.done()]
        if len(self._jobs) < MAX_WAITING:
            self._jobs.append(self._threads.submit(self._run, command, text))
        else:
            log.warning(_DROPPED, setting=self._setting)

    async def close(self) -> None:
        if self._jobs:
            if late := (await asyncio.to_thread(wait, self._jobs, DRAIN)).not_done:
                log.warning("alerts were not delivered before the shutdown", setting=self._setting, alerts=len(late))
            self._is_closed = True
            await asyncio.to_thread(self._threads.shutdown, cancel_futures=True)

    def _run(self, command: Sequence[str], text: str) -> None:
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",  # under `loopstop run`, ours is one that the agent can write
                env={name: os.environ[name] for name in _VARIABLES if name in os.environ},
                start_new_session=True,
            )
            problem = self._finish(process, text)
        except (OSError, ValueError) as error:
            problem = f"it cannot be run: {error}"
        if problem:
            log.warning("a program did not take an alert", setting=self._setting, program=command[0], problem=problem)

    def _finish(self, process: "subprocess.Popen[bytes]", text: str) -> str:
        """What went wrong, if anything. The process has ended when this returns."""
        unsent, deadline = text.encode(), time.monotonic() + TIMEOUT
        while not self._is_closed and time.monotonic() < deadline:
            try:
                process.communicate(unsent, timeout=0.2)
            except subprocess.TimeoutExpired:
                unsent = b""  # `communicate` has kept it
            else:
                return f"its exit status was {process.returncode}" if process.returncode else ""
        with suppress(OSError, AttributeError):  # Windows has no process groups
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.wait()
        return "it took too long, and was killed"
