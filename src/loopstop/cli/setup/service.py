"""Runs the proxy as a user's service: under systemd, under launchd, or else under our own supervisor.

The service, the hook and the status line all call one script, the launcher. It finds Loopstop after an upgrade, and has
the variables of the user's shell that a service would lack.
"""

import os
import plistlib
import shlex
import subprocess
import sys
import sysconfig
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path

import click

from loopstop.cli.probe import health_at
from loopstop.cli.setup import supervisor
from loopstop.cli.setup.agents import FORWARD_PROXIES
from loopstop.cli.setup.edits import read_record, setup_folder
from loopstop.defaults import HOST, config_home

START_SECONDS = 30  # that setup waits for the service
HOOK_SECONDS = 10  # that the start of a session waits for it
_CARRIED = (
    *FORWARD_PROXIES,
    *("NO_PROXY", "no_proxy", "SSL_CERT_FILE", "SSL_CERT_DIR"),
    *("LOOPSTOP_CONFIG", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_CACHE_HOME"),
    *("LOOPSTOP_EMBEDDER", "HF_HOME", "HF_ENDPOINT", "HF_HUB_OFFLINE"),
)
_SERVE = ("serve", "--as-service")
_UNIT = """\
[Unit]
Description=Loopstop, a proxy that stops looping agents
StartLimitIntervalSec=0

[Service]
ExecStart=/bin/sh "{launcher}" {arguments}
Restart=always
RestartSec=1

[Install]
WantedBy=default.target
"""


def launcher() -> Path:
    return setup_folder() / "loopstop"


def launcher_text(config: Path, environment: Mapping[str, str]) -> str:
    # A link is not resolved: installers keep the link in place, and move what it leads to.
    script = Path(sys.argv[0]).absolute()
    if script.name != "loopstop":
        script = Path(sysconfig.get_path("scripts"), "loopstop")
    folders = [str(script.parent), *os.get_exec_path(environment)]
    variables = {name: environment[name] for name in _CARRIED if name in environment}
    if variables.get("LOOPSTOP_CONFIG"):
        variables["LOOPSTOP_CONFIG"] = str(config)  # as a full path
    variables["PATH"] = os.pathsep.join(dict.fromkeys(folder for folder in folders if Path(folder).is_absolute()))
    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
    return f'#!/bin/sh\n# Written by `loopstop setup`.\nunset {" ".join(_CARRIED)}\n{exports}exec loopstop "$@"\n'


def is_serving(port: int) -> bool:
    """Whether what listens there is Loopstop."""
    return bool(health_at(HOST, port))


def wait_until_serving(port: int, seconds: float = START_SECONDS) -> bool:
    deadline = time.monotonic() + seconds
    while not is_serving(port):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


class Manager(ABC):
    name: str

    def files(self) -> dict[Path, str]:
        return {}

    @abstractmethod
    def restart(self) -> None:
        """Start the service, or restart it. Raises `ClickException`."""

    @abstractmethod
    def stop(self) -> None:
        """Stop it for good. It is no error if it is not running."""

    def log(self) -> str:
        return _log_file().read_text(errors="replace") if _log_file().exists() else ""


class Systemd(Manager):
    name = "systemd"
    _SYSTEMCTL = ("systemctl", "--user")
    _SERVICE = "loopstop.service"

    def is_running(self) -> bool:
        return _run(*self._SYSTEMCTL, "show-environment").returncode == 0

    def files(self) -> dict[Path, str]:
        # systemd refuses quotes in a program's path, but takes them in an argument of sh.
        escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "%": "%%", "$": "$$"})
        text = _UNIT.format(launcher=str(launcher()).translate(escapes), arguments=" ".join(_SERVE))
        return {config_home() / "systemd/user" / self._SERVICE: text}

    def restart(self) -> None:
        # By its path, since systemd may not have the shell's XDG_CONFIG_HOME. Enabling also reloads the unit.
        _require(*self._SYSTEMCTL, "enable", *map(str, self.files()))
        _require(*self._SYSTEMCTL, "restart", self._SERVICE)

    def stop(self) -> None:
        _run(*self._SYSTEMCTL, "disable", "--now", self._SERVICE)

    def log(self) -> str:
        return _run("journalctl", "--user", "--unit", self._SERVICE, "--lines", "20", "--output", "cat").stdout


class Launchd(Manager):
    name = "launchd"
    _DOMAIN, _LABEL = f"gui/{os.getuid()}", "loopstop"

    def is_running(self) -> bool:
        return _run("launchctl", "print", self._DOMAIN).returncode == 0

    def files(self) -> dict[Path, str]:
        job = {
            "Label": self._LABEL,
            "ProgramArguments": [str(launcher()), *_SERVE],
            "RunAtLoad": True,
            "KeepAlive": True,
            "ThrottleInterval": 2,  # seconds between starts; the default is 10
            "ProcessType": "Interactive",  # or macOS throttles its CPU and disk
            "StandardErrorPath": str(_log_file()),
        }
        return {Path.home() / "Library/LaunchAgents" / f"{self._LABEL}.plist": plistlib.dumps(job).decode()}

    def restart(self) -> None:
        if _run("launchctl", "kickstart", "-k", f"{self._DOMAIN}/{self._LABEL}").returncode:  # it is not loaded yet
            _require("launchctl", "bootstrap", self._DOMAIN, *map(str, self.files()))

    def stop(self) -> None:
        _run("launchctl", "bootout", f"{self._DOMAIN}/{self._LABEL}")


class Supervisor(Manager):
    name = "a supervisor"

    @staticmethod
    def hook() -> list[str]:
        """The command that calls `revive`."""
        return [str(launcher()), "setup", "--supervise"]

    def revive(self) -> None:
        """It prints nothing, since an agent would show that to its model."""
        if record := read_record():
            supervisor.start([str(launcher()), *_SERVE], _lock_file(), _log_file())
            wait_until_serving(record.port, HOOK_SECONDS)

    def restart(self) -> None:
        self.stop()
        _require(*self.hook())  # a fork of this process would keep its lock on the home folder

    def stop(self) -> None:
        supervisor.stop(_lock_file())


MANAGERS = {manager.name: manager for manager in (Systemd(), Launchd(), Supervisor())}


def running_manager() -> Manager:
    return next((manager for manager in (Systemd(), Launchd()) if manager.is_running()), Supervisor())


def _lock_file() -> Path:
    return setup_folder() / "supervisor.pid"


def _log_file() -> Path:
    return setup_folder() / "service.log"


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=90)
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))


def _require(*command: str) -> None:
    if (ran := _run(*command)).returncode:
        raise click.ClickException(f"`{shlex.join(command)}` failed: {ran.stderr.strip()}")
