"""Works out all that setup will change, and writes nothing."""

import shutil
import socket
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit

from msgspec import Struct

from loopstop.cli.setup import pointing
from loopstop.cli.setup.agents import CLAUDE_CODE, CODEX, GEMINI_CLI, is_local, settings_file
from loopstop.cli.setup.documents import parsed, read
from loopstop.cli.setup.edits import Change, Edit, SetupRecord, edit_of, without_edits
from loopstop.cli.setup.pointing import Agent
from loopstop.cli.setup.service import Supervisor, is_serving
from loopstop.config import Config, ConfigError, Options, load
from loopstop.defaults import HOST, PORT

_PROGRAMS = {CLAUDE_CODE: "claude", CODEX: "codex", GEMINI_CLI: "gemini"}
_HEADING = "# Loopstop's settings. The proxy reloads them when you save, and `loopstop check` validates them.\n"


class Pointing(Struct, frozen=True):
    agent: Agent
    edits: list[Edit]  # none if it points at the service already
    notes: list[str]


class SetupPlan(Struct, frozen=True):
    config_file: Path
    config_text: str | None
    config: Config
    port: int
    pointings: list[Pointing]
    left_alone: dict[str, str]  # the reason for each such agent

    def config_edit(self, excerpts: bool = False) -> Edit | None:
        """It pins no default, so that later versions can change them."""
        changes = []
        if self.config_text is None:
            changes += [Change((name,), True) for name in ("folders", "notify", *["excerpts"] * excerpts)]
        if self.port != self.config.port:
            changes.append(Change(("port",), self.port))
        for agent in (each.agent for each in self.pointings):
            if agent.upstream and agent.upstream not in self.config.upstreams:
                changes.append(Change(("upstreams", agent.upstream, "url"), agent.base_url))
        return edit_of(self.config_file, self.config_text, self.config_text, changes, _HEADING) if changes else None


def make_plan(config_file: Path, record: SetupRecord, environment: Mapping[str, str]) -> SetupPlan:
    """Raises `ConfigError`."""
    config = load(Options(config=config_file if config_file.exists() else None))
    if config.host not in (HOST, "localhost", "0.0.0.0"):
        raise ConfigError(f"{config_file}: host: the service must listen on {HOST}; remove this setting")
    agents, left_alone, pointings = [], {}, []
    for name, program in _PROGRAMS.items():
        if shutil.which(program) or settings_file(name, environment).parent.is_dir():
            try:
                agents.append(pointing.read_agent(name, record, environment))
            except (OSError, ValueError) as error:
                left_alone[name] = str(error)
    port = _choose_port(config.port, record, agents)
    for agent in agents:
        try:
            pointing.check(agent, config, environment)
            _check_is_not_loopstop(agent.base_url, config.port)
            pointings.append(_pointing(agent, config, port, record))
        except (OSError, ValueError) as error:
            left_alone[agent.name] = str(error)
    return SetupPlan(config_file, read(config_file), config, port, pointings, left_alone)


def _pointing(agent: Agent, config: Config, port: int, record: SetupRecord) -> Pointing:
    hook = Supervisor.hook() if record.manager == Supervisor.name else None
    edits = []
    for file, changes in pointing.changes_for(agent, config, port, hook).items():
        edit = edit_of(file, read(file), without_edits(file, record.agent_edits), changes)
        if parsed(file, edit.edited) != parsed(file, edit.found or ""):
            edits.append(edit)
    return Pointing(agent, edits, list(pointing.notes_on(agent, bool(hook))))


def _choose_port(wanted: int, record: SetupRecord, agents: list[Agent]) -> int:
    """Never one that an agent's own base URL names: its gateway may only be down for now."""
    if wanted == record.port and is_serving(wanted):
        return wanted
    for port in range(wanted or PORT, 2**16):
        if _is_free(port) and not any(is_local(agent.base_url, port) for agent in agents):
            return port
    raise ConfigError(f"no port from {wanted} up is free; set a lower one in the configuration")


def _check_is_not_loopstop(url: str | None, usual_port: int) -> None:
    port = urlsplit(url or "").port
    if port and is_local(url, port) and (is_serving(port) or (port == usual_port and _is_free(port))):
        raise ValueError(f"its base URL, {url}, seems to be a Loopstop that you start yourself; remove that setting")


def _is_free(port: int) -> bool:
    try:
        socket.create_server((HOST, port)).close()
    except OSError:
        return False
    # macOS lets us bind a port that another program has taken on all addresses.
    with socket.socket() as client:
        return client.connect_ex((HOST, port)) != 0
