"""A temporary home folder for `loopstop setup`."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

_PREFIXES = (
    "XDG_CONFIG",
    "XDG_DATA",
    "CLAUDE",
    "CODEX",
    "ANTHROPIC",
    "OPENAI",
    "GEMINI",
    "GOOGLE",
    "ENABLE_TOOL_SEARCH",
)


@dataclass
class Home:
    path: Path

    def write(self, name, text):
        (file := self.path / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(text.encode())
        return file

    def contents(self):
        """Each path's mode and bytes."""
        return {each: (each.lstat().st_mode, each.is_file() and each.read_bytes()) for each in self.path.rglob("*")}

    def processes(self):
        """Those that were started with this home."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.pid != os.getpid() and process.environ().get("HOME") == str(self.path):
                    found.append(process)
        return found

    def proxy(self):
        [process] = [each for each in self.processes() if "--as-service" in each.cmdline()]
        return process


@pytest.fixture
def home(tmp_path, monkeypatch):
    """Its name needs quoting everywhere. Whatever still runs in it at the end is killed."""
    home = Home(tmp_path / 'Ann\'s "100%" $home')
    home.path.mkdir()
    for name in [name for name in os.environ if name.startswith(_PREFIXES) or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(home.path))
    monkeypatch.setenv("XDG_DATA_HOME", str(home.path / "data"))
    yield home
    while processes := home.processes():
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
