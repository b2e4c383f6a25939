"""What must change for an agent to use the service, and when it has to be left alone."""

import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from urllib.parse import urlsplit

from msgspec import Struct

from loopstop.cli.setup import agents
from loopstop.cli.setup.agents import CLAUDE_CODE, CLOUDS, CODEX, FORWARD_PROXIES, GEMINI_CLI, GEMINI_URL
from loopstop.cli.setup.documents import DOTENV, Settings, parsed, settings_in, value_at
from loopstop.cli.setup.edits import Change, SetupRecord, without_edits
from loopstop.cli.setup.service import launcher
from loopstop.config import Config, values
from loopstop.config.providers import ANTHROPIC, OPENAI
from loopstop.config.upstreams import agent_upstream_name
from loopstop.defaults import HOST

# What Claude Code may turn off behind another base URL, and a variable turns back on. A gateway may not support them.
_CLAUDE_FEATURES = {"ENABLE_TOOL_SEARCH": "true", "CLAUDE_CODE_ENABLE_FINE_GRAINED_TOOL_STREAMING": "1"}


class Agent(Struct, frozen=True):
    """An agent as its user has configured it, without setup's own edits."""

    name: str
    file: Path
    settings: Settings
    variables: Mapping[str, str]
    base_url: str | None

    @property
    def upstream(self) -> str | None:
        """The name of its base URL under [upstreams]."""
        return agent_upstream_name(self.base_url) if self.base_url else None

    def destination(self, config: Config) -> str:
        """Who gets its requests. OpenAI has two hosts, and the way of signing in chooses between them."""
        usual = {CLAUDE_CODE: config.anthropic_upstream, CODEX: config.upstream, GEMINI_CLI: config.gemini_upstream}
        host = urlsplit(self.base_url or usual[self.name].url).netloc
        return "OpenAI" if host == OPENAI.host else host


def read_agent(name: str, record: SetupRecord, environment: Mapping[str, str]) -> Agent:
    """Raises `OSError` or `ValueError`."""
    file = agents.settings_file(name, environment)
    settings = parsed(file, without_edits(file, record.agent_edits) or "")
    if name == CLAUDE_CODE:
        # A shell that Claude Code has started has the variables that setup wrote.
        variables = {key: value for key, value in environment.items() if not record.has_written(("env", key), value)}
        variables |= agents.variables_in(settings_in(agents.older_claude_file(environment)))
        variables |= agents.variables_in(settings)
        url, place = variables.get("ANTHROPIC_BASE_URL", ""), agents.base_url_place(name, settings)
        # A user who has deleted the URL that setup wrote has also left the gateway behind it.
        if not url and record.has_written(place, agents.base_url(name, environment)):
            url = record.base_urls.get(str(file), "")
    else:
        variables, url = dict(environment), str(value_at(settings, agents.base_url_place(name, settings)) or "")
    return Agent(name, file, settings, variables, url.strip().rstrip("/") or None)


def check(agent: Agent, config: Config, environment: Mapping[str, str]) -> None:
    """Raises `ValueError` with the reason if the agent would break, or if its key could reach the wrong host."""
    if agent.base_url:
        try:
            values.base_url(agent.base_url)
        except ValueError as error:
            raise ValueError(f"its base URL cannot be an upstream: {error}") from None
    if config.unknown_keys == "refuse":
        raise ValueError("the configuration refuses keys that it does not know")
    proxies = [name for name in FORWARD_PROXIES if agent.variables.get(name)]
    if own := [name for name in proxies if not environment.get(name)]:
        raise ValueError(f"the service would lack its {own[0]}; export that in your shell too")
    exempt = (agent.variables.get("no_proxy") or agent.variables.get("NO_PROXY", "")).replace(",", " ").split()
    if proxies and not {HOST, "*"} & set(exempt):
        raise ValueError(f"it would send requests for Loopstop to ${proxies[0]}; add {HOST} to NO_PROXY")
    {CLAUDE_CODE: _check_claude_code, CODEX: _check_codex, GEMINI_CLI: _check_gemini_cli}[agent.name](agent)


def _check_claude_code(agent: Agent) -> None:
    for name, cloud in CLOUDS.items():
        if agents.is_on(agent.variables.get(name, "")):
            advice = "; try `loopstop run -- claude`" if name.endswith(("BEDROCK", "VERTEX")) else ""
            raise ValueError(f"{name} sends its requests straight to {cloud}{advice}")
    if agent.variables.get("CLAUDE_CODE_CLIENT_CERT"):
        raise ValueError("Loopstop cannot present its client certificate")


def _check_codex(agent: Agent) -> None:
    provider = agent.settings.get("model_provider", "openai")
    if provider == "amazon-bedrock" or (provider != "openai" and not agent.base_url):
        raise ValueError(f'its provider "{provider}" has no base_url that can be changed')
    if agent.base_url:
        return
    if settings_in(agents.CODEX_SYSTEM_FILE).keys() & {"openai_base_url", "model_provider"}:
        raise ValueError(f"{agents.CODEX_SYSTEM_FILE} chooses its provider")
    if agent.variables.get("OPENAI_BASE_URL"):
        raise ValueError(
            "OPENAI_BASE_URL is set, which only older versions of Codex read; "
            f"put it in {agent.file} as openai_base_url, or run setup without it"
        )


def _check_gemini_cli(agent: Agent) -> None:
    if agents.gemini_auth_type(agent.variables) != "gemini-api-key":
        raise ValueError("it has not been told to use a Gemini API key; choose that with /auth")
    # Gemini CLI passes the URL that setup wrote on to the shells that it starts.
    if agent.variables.get(GEMINI_URL) not in (None, "", agents.base_url(GEMINI_CLI, agent.variables)):
        raise ValueError(f"{GEMINI_URL} in your shell wins over its file; move it to {agent.file}")
    if not agent.file.exists() and (in_use := agent.file.parent.with_name(DOTENV)).exists():
        raise ValueError(f"it reads only one file, so {agent.file} would hide {in_use}; move its variables there")


def changes_for(agent: Agent, config: Config, port: int, hook: list[str] | None) -> dict[Path, list[Change]]:
    """By file. `hook` is a command to run at the start of each session."""
    is_claude_code = agent.name == CLAUDE_CODE
    path = f"/{agent.upstream}" if agent.upstream else "/v1" if agent.name == CODEX else ""
    changes = [Change(agents.base_url_place(agent.name, agent.settings), f"http://{HOST}:{port}{path}")]
    if is_claude_code and agent.destination(config) == ANTHROPIC.host:
        changes += [Change(("env", name), on) for name, on in _CLAUDE_FEATURES.items() if name not in agent.variables]
    if is_claude_code and "statusLine" not in agent.settings:
        changes.append(Change(("statusLine",), _command([str(launcher()), "status", "--line"])))
    files = {agent.file: changes}
    if hook:
        change = Change(("hooks", "SessionStart"), {"hooks": [_command(hook)]}, appends=True)
        hooks_file = agent.file.with_name("hooks.json" if agent.name == CODEX else "settings.json")
        files.setdefault(hooks_file, []).append(change)
    return files


def notes_on(agent: Agent, has_hook: bool) -> Iterator[str]:
    """What the user loses, and what is left for them to do."""
    if agent.name == CLAUDE_CODE:
        if not agent.base_url:
            yield "Behind another base URL, it turns off Remote Control and settings managed on Anthropic's server."
            yield "It may also assume a smaller context window. For the full one, choose a model with [1m] in /model."
        yield "An ANTHROPIC_BASE_URL in your shell will have no effect. One in a project's settings bypasses Loopstop."
        if has_hook and agent.settings.get("disableAllHooks"):
            yield "You have turned its hooks off, so after a reboot it cannot connect until you run setup again."
        if "statusLine" in agent.settings:
            yield "Your status line stays. To add Loopstop's, have it call `loopstop status --line`."
    elif agent.name == GEMINI_CLI:
        yield "It bypasses Loopstop in a folder that you have not trusted, and in a project that has its own .env file."
    else:
        yield "A profile that chooses another provider bypasses Loopstop."
        if has_hook:
            yield "It runs the hook only once you have trusted it: start Codex and type /hooks."
    authority = "CODEX_CA_CERTIFICATE" if agent.name == CODEX else "NODE_EXTRA_CA_CERTS"
    if agent.variables.get(authority) and not agent.variables.get("SSL_CERT_FILE"):
        yield f"Loopstop does not read {authority}. If your network needs it, export SSL_CERT_FILE and run setup again."


def _command(arguments: list[str]) -> dict[str, str]:
    return {"type": "command", "command": shlex.join(arguments)}
