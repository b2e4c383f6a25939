"""The default places of the proxy, its configuration and its data. It is quick to import, for the status line."""

import os
import sys
from pathlib import Path

HOST, PORT = "127.0.0.1", 8787


def config_file() -> Path:
    """The default one. It is never in the working folder, which an agent can write."""
    if named := os.environ.get("LOOPSTOP_CONFIG"):
        return Path(named).expanduser().absolute()
    return config_home() / "loopstop/loopstop.toml"


def config_home() -> Path:
    """The XDG specification says to ignore a relative path."""
    folder = Path(os.environ.get("XDG_CONFIG_HOME", ""))
    return folder if folder.is_absolute() else Path.home() / ".config"


def default_config() -> Path | None:
    """The file to load without `--config`. It is an error if the one that LOOPSTOP_CONFIG names is missing."""
    file = config_file()
    return file if os.environ.get("LOOPSTOP_CONFIG") or os.path.lexists(file) else None


def data_folder() -> Path:
    """Where this system keeps a user's application data."""
    if folder := os.environ.get("XDG_DATA_HOME"):
        return Path(folder, "loopstop")
    usual = {"darwin": "Library/Application Support", "win32": "AppData/Local"}.get(sys.platform, ".local/share")
    return Path.home() / usual / "loopstop"


def db() -> str:
    return str(data_folder() / "loopstop.db")
