"""What the proxy does for itself when it runs unattended: it exits after an upgrade, and keeps its log small."""

import os
import shutil
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

POLL_SECONDS = 1.0
MAX_LOG = 20 * 2**20  # bytes
CACHE_BYTES = 16 * 2**20  # enough for one person's agents; with it full, the idle service stays under 150 MB


def start_watching() -> None:
    threading.Thread(target=_watch, args=[_installed_version()], daemon=True).start()


def _watch(running: tuple[int, float] | None) -> None:
    while _installed_version() in (running, None):
        with suppress(OSError):
            if os.fstat(sys.stderr.fileno()).st_size > MAX_LOG:
                os.ftruncate(sys.stderr.fileno(), 0)
        time.sleep(POLL_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)  # the service manager then starts the new version


def _installed_version() -> tuple[int, float] | None:
    """Every installer writes the `loopstop` script anew. None while there is none."""
    with suppress(OSError):
        if script := shutil.which("loopstop"):
            status = Path(script).stat()
            return status.st_ino, status.st_mtime
    return None
