"""Finds the settings that make Claude Code ignore the base URL that `loopstop run` gives it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from loopstop.dialects.codec import mapping

CLOUDS = {
    "CLAUDE_CODE_USE_BEDROCK": "Amazon Bedrock",
    "CLAUDE_CODE_USE_MANTLE": "Amazon Bedrock",
    "CLAUDE_CODE_USE_ANTHROPIC_AWS": "AWS",
    "CLAUDE_CODE_USE_VERTEX": "Google Vertex AI",
    "CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD": "Google Cloud",
    "CLAUDE_CODE_USE_FOUNDRY": "Microsoft Foundry",
}
BASE_URL = "ANTHROPIC_BASE_URL"
_ON = ("1", "true", "yes", "on")


def bypasses(arguments: Sequence[str], environment: Mapping[str, str]) -> Iterator[str]:
    """Any command may start Claude Code, so the environment always counts. Its files count if it is the command."""
    settings = {name: (value, "the environment") for name, value in environment.items() if name != BASE_URL}
    if Path(arguments[0]).stem == "claude":
        home = Path(environment.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude")
        for file in (home / "settings.json", Path(".claude/settings.json"), Path(".claude/settings.local.json")):
            settings |= {name: (str(value), str(file)) for name, value in _variables_in(file).items()}
    for name, (value, source) in settings.items():
        if name in CLOUDS and value.strip().lower() in _ON:
            yield f"{name} in {source} sends its requests straight to {CLOUDS[name]}"
        elif name == BASE_URL and value:
            yield f"{name} in {source} overrides Loopstop's URL; remove it there, and export it in your shell"


def _variables_in(file: Path) -> Mapping[str, object]:
    try:
        return mapping(mapping(json.loads(file.read_bytes())).get("env"))
    except (OSError, ValueError, RecursionError):  # Claude Code reports that itself
        return {}
