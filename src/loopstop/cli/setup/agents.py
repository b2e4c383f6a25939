"""Reads where Claude Code, Codex and Gemini CLI send their requests, by their user's settings.

A base URL that setup wrote may have a path such as /agent-1a2b3c4d, which names the agent's own entry under
[upstreams].
"""

import re
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit

from loopstop.cli.setup.documents import DOTENV, Place, Settings, parsed, read, valid_settings_in, value_at

CLAUDE_CODE, CODEX, GEMINI_CLI = "Claude Code", "Codex", "Gemini CLI"
GEMINI_URL = "GOOGLE_GEMINI_BASE_URL"
CODEX_SYSTEM_FILE = Path("/etc/codex/config.toml")
# Some agents use the one for HTTPS for every request, also for Loopstop's http:// URL.
FORWARD_PROXIES = ("HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy")
_JSON_STRING_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\])*")|//.*|/\*[\s\S]*?\*/')

# The variables that make Claude Code ignore its base URL.
CLOUDS = {
    "CLAUDE_CODE_USE_BEDROCK": "Amazon Bedrock",
    "CLAUDE_CODE_USE_MANTLE": "Amazon Bedrock",
    "CLAUDE_CODE_USE_ANTHROPIC_AWS": "AWS",
    "CLAUDE_CODE_USE_VERTEX": "Google Vertex AI",
    "CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD": "Google Cloud",
    "CLAUDE_CODE_USE_FOUNDRY": "Microsoft Foundry",
}


def is_on(value: str) -> bool:
    return value.strip().lower() in ("1", "true", "yes", "on")


def settings_file(agent: str, environment: Mapping[str, str]) -> Path:
    if agent == CLAUDE_CODE:
        return Path(environment.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude", "settings.json").absolute()
    if agent == GEMINI_CLI:  # its settings.json has no place for a base URL
        return Path(environment.get("GEMINI_CLI_HOME") or Path.home(), ".gemini", DOTENV).absolute()
    return Path(environment.get("CODEX_HOME") or Path.home() / ".codex", "config.toml").absolute()


def older_claude_file(environment: Mapping[str, str]) -> Path:
    """Claude Code still reads variables there. Those in its settings win."""
    return Path(environment.get("CLAUDE_CONFIG_DIR") or Path.home(), ".claude.json")


def variables_in(settings: Settings) -> dict[str, str]:
    """Those that Claude Code's settings give it."""
    variables = settings.get("env")
    return {name: str(value) for name, value in variables.items()} if isinstance(variables, dict) else {}


def gemini_auth_type(environment: Mapping[str, str]) -> object:
    """The way to sign in that Gemini CLI's user has chosen, if any."""
    file = settings_file(GEMINI_CLI, environment).with_name("settings.json")
    try:
        without_comments = _JSON_STRING_OR_COMMENT.sub(r"\1", read(file) or "")
        return value_at(parsed(file, without_comments), ("security", "auth", "selectedType"))
    except ValueError:
        return None


def base_url_place(agent: str, settings: Settings) -> Place:
    if agent == CLAUDE_CODE:
        return "env", "ANTHROPIC_BASE_URL"
    if agent == GEMINI_CLI:
        return (GEMINI_URL,)
    provider = str(settings.get("model_provider", "openai"))
    return ("openai_base_url",) if provider == "openai" else ("model_providers", provider, "base_url")


def base_url(agent: str, environment: Mapping[str, str]) -> str | None:
    """The one in the agent's file. None if there is none, or the file cannot be read."""
    settings = valid_settings_in(settings_file(agent, environment))
    url = value_at(settings, base_url_place(agent, settings))
    return url if url and isinstance(url, str) else None


def is_local(url: str | None, port: int) -> bool:
    """Whether a base URL leads to this port of this machine. The service listens on the configuration's `port`."""
    try:
        parts = urlsplit(url or "")
        return parts.hostname in ("127.0.0.1", "localhost", "::1") and parts.port == port
    except ValueError:
        return False


def agents_using(port: int, environment: Mapping[str, str]) -> list[str]:
    return [agent for agent in (CLAUDE_CODE, CODEX, GEMINI_CLI) if is_local(base_url(agent, environment), port)]
