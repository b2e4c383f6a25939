"""Where the proxy listens and keeps its data unless told otherwise. The status line has no time to import `config`."""

import os
import sys
from pathlib import Path

HOST, PORT = "127.0.0.1", 8787


def data_folder() -> Path:
    """Where this system keeps a user's application data."""
    if folder := os.environ.get("XDG_DATA_HOME"):
        return Path(folder, "loopstop")
    usual = {"darwin": "Library/Application Support", "win32": "AppData/Local"}.get(sys.platform, ".local/share")
    return Path.home() / usual / "loopstop"


def db() -> str:
    return str(data_folder() / "loopstop.db")
