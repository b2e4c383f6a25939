"""Where each agent takes its base URL from. One row for each that needs more than the variables of the SDKs."""

import shutil
from collections.abc import Mapping

from msgspec import Struct

from loopstop.cli.setup.agents import CLAUDE_CODE, CODEX, GEMINI_CLI, GEMINI_URL

VERTEX_URL = "GOOGLE_VERTEX_BASE_URL"


class AgentUrls(Struct, frozen=True):
    name: str
    variables: tuple[str, ...] = ()  # its own, for a base URL; one that is set keeps its value as its upstream
    defaults: Mapping[str, str] = {}  # of those, one that is not set gets the value of this variable of an SDK
    advice: str = ""  # what to change if none of its variables can be pointed at the proxy
    file: str = ""  # where else it reads a base URL, if it ignores the variables of the SDKs


# By the name of the program. opencode and qwen-code read the SDKs' variables, and so do aider and OpenHands by default.
AGENTS = {
    "claude": AgentUrls(CLAUDE_CODE),  # these two are told on their command line
    "codex": AgentUrls(CODEX),
    "aider": AgentUrls("aider", ("AIDER_OPENAI_API_BASE",)),
    "cline": AgentUrls("Cline", file="~/.cline/data/settings/providers.json"),
    "copilot": AgentUrls(
        "Copilot CLI",
        ("COPILOT_PROVIDER_BASE_URL",),
        advice="GitHub's own models cannot be redirected; set COPILOT_PROVIDER_BASE_URL to use another provider",
    ),
    "crush": AgentUrls(
        "Crush",
        ("OPENAI_API_ENDPOINT", "ANTHROPIC_API_ENDPOINT"),
        {"OPENAI_API_ENDPOINT": "OPENAI_BASE_URL", "ANTHROPIC_API_ENDPOINT": "ANTHROPIC_BASE_URL"},
    ),
    "gemini": AgentUrls(
        GEMINI_CLI,
        (GEMINI_URL, VERTEX_URL),
        advice=f"Export {GEMINI_URL}=https://generativelanguage.googleapis.com, and in "
        '~/.gemini/settings.json set "security": {"auth": {"selectedType": "gemini-api-key"}}',
    ),
    "goose": AgentUrls("goose", ("OPENAI_HOST", "ANTHROPIC_HOST"), {"ANTHROPIC_HOST": "ANTHROPIC_BASE_URL"}),
    "openhands": AgentUrls("OpenHands", ("LLM_BASE_URL",)),
    "pi": AgentUrls("pi", ("AZURE_OPENAI_BASE_URL",), file="~/.pi/agent/models.json"),
}


def may_start(program: str, command: str, environment: Mapping[str, str]) -> bool:
    """Any command may start an agent that is installed."""
    return program == command or shutil.which(program, path=environment.get("PATH", "")) is not None
