"""Reads where Claude Code and Codex send their requests, by their user's own settings. It is quick to import.

A base URL that setup wrote may have a path such as /agent-1a2b3c4d, which names the agent's own entry under
[upstreams].
"""

import json
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

CLAUDE_CODE, CODEX = "Claude Code", "Codex"
Settings = dict[str, Any]
Place = tuple[str, ...]  # of a setting: the names of its tables, and then its own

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
    return Path(environment.get("CODEX_HOME") or Path.home() / ".codex", "config.toml").absolute()


def parsed(file: Path, text: str) -> Settings:
    """Raises `ValueError`."""
    text = text.removeprefix("\ufeff")
    try:
        settings = json.loads(text.strip() or "{}") if file.suffix == ".json" else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} cannot be parsed: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{file} does not hold an object")
    return settings


def value_at(settings: Any, place: Place) -> Any:
    for name in place:
        settings = settings.get(name) if isinstance(settings, dict) else None
    return settings


def base_url_place(agent: str, settings: Settings) -> Place:
    if agent == CLAUDE_CODE:
        return "env", "ANTHROPIC_BASE_URL"
    provider = str(settings.get("model_provider", "openai"))
    return ("openai_base_url",) if provider == "openai" else ("model_providers", provider, "base_url")


def base_url(agent: str, environment: Mapping[str, str]) -> str | None:
    """The one in the agent's file. None if there is none, or the file cannot be read."""
    file = settings_file(agent, environment)
    try:
        settings = parsed(file, file.read_bytes().decode())
    except (OSError, ValueError):
        return None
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
    return [agent for agent in (CLAUDE_CODE, CODEX) if is_local(base_url(agent, environment), port)]
