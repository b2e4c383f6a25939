"""Each real client: how it is started, and how a model talks to it."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tests.clients import models
from tests.clients.installs import installed
from tests.clients.sealed import run_sealed

AGENTS = Path(__file__).with_name("agents")
TASK = "Read the notes and say when the ferry leaves."
GEMINI_URL = "GOOGLE_GEMINI_BASE_URL"
SECONDS = 60  # a client that retries a stop takes minutes

QUIET = {
    "DO_NOT_TRACK": "1",
    "OTEL_SDK_DISABLED": "true",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "DISABLE_TELEMETRY": "1",
    "DISABLE_ERROR_REPORTING": "1",
    "DISABLE_AUTOUPDATER": "1",
    "ANONYMIZED_TELEMETRY": "false",
    "BROWSER_USE_VERSION_CHECK": "false",
    "CLINE_TELEMETRY_DISABLED": "1",
    "CLINE_NO_AUTO_UPDATE": "1",
    "COPILOT_OFFLINE": "true",
    "PI_OFFLINE": "1",
    "PI_TELEMETRY": "0",
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
    "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
    "OPENCODE_DISABLE_LSP_DOWNLOAD": "1",
    "OPENCODE_CONFIG_CONTENT": json.dumps({"share": "disabled", "snapshot": False}),
}
QUIET_FILES = {".qwen/settings.json": json.dumps({"privacy": {"usageStatisticsEnabled": False}})}


@dataclass(frozen=True)
class Framework:
    group: str
    command: tuple[str, ...]
    manner: models.Manner = models.PLAIN
    error: int | None = None  # the status that ends it, where an answer would submit the work or invent a value
    variable: str = "OPENAI_BASE_URL"
    option: str = ""  # where it reads no variable: the option that takes the base URL
    files: Callable[[str], dict] = lambda origin: {}  # where it reads only a file: that file, by its path
    in_text: bool = False  # it declares no tools
    most_requests: int = 10  # until a plain loop is ended; openai-agents allows no more
    rebuilds_history: bool = False  # in one message, so that earlier notices have no place in it
    tries_websocket: bool = False

    async def run(self, origin, folder, *, wrapper=(), variables=None):
        """Give it the task, in a folder that is also its home, with `origin` as its provider."""
        install = installed(self.group)
        for name, text in (models.NOTES | QUIET_FILES | self.files(origin)).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
        env = QUIET | {
            "PATH": f"{install / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "NODE_PATH": str(install / "node_modules"),
            "HOME": str(folder),
            "OPENAI_API_KEY": "sk-test",
            "ANTHROPIC_API_KEY": "sk-test",
            "GEMINI_API_KEY": "AIza-test" if self.variable == GEMINI_URL else None,
            "GEMINI_CLI_TRUST_WORKSPACE": "true",
            "COPILOT_PROVIDER_API_KEY": "sk-test",
            self.variable: origin if self.variable in ("ANTHROPIC_BASE_URL", GEMINI_URL) else f"{origin}/v1",
        }
        env = {name: value for name, value in (env | (variables or {})).items() if value is not None}
        command = [*wrapper, *self.command]
        if self.option and not wrapper:
            command += f"{self.option}={origin}/v1".split()
        return await run_sealed(command, origin, cwd=folder, env=env, seconds=SECONDS)


def _python(name, *variant):
    return ("python", str(AGENTS / f"with_{name}.py"), *variant)


def _cline_files(origin):
    settings = {"provider": "anthropic", "apiKey": "sk-test", "baseUrl": origin}
    providers = {"anthropic": {"settings": settings, "updatedAt": "2027-01-01T00:00:00.000Z", "tokenSource": "manual"}}
    file = {"version": 1, "lastUsedProvider": "anthropic", "providers": providers}
    return {".cline/data/settings/providers.json": json.dumps(file)}


def _pi_files(origin):
    providers = {name: {"baseUrl": origin} for name in ("anthropic", "openai")}
    return {".pi/agent/models.json": json.dumps({"providers": providers})}


def _gemini_files(origin):
    settings = {"security": {"auth": {"selectedType": "gemini-api-key"}}, "privacy": {"usageStatisticsEnabled": False}}
    return {".gemini/settings.json": json.dumps(settings)}


_VERCEL = ("node", str(AGENTS / "with_vercel.cjs"))
_CODEX = ("codex", "exec", "--skip-git-repo-check", "-s", "workspace-write", "-c", "analytics.enabled=false", TASK)
_CLAUDE = ("claude", "-p", TASK, "--allowedTools", "Bash")
_GEMINI = ("gemini", "--yolo", "-p", TASK)
_QWEN = ("qwen", "--yolo", "--auth-type", "openai", TASK)
_COPILOT = ("copilot", "-p", TASK, "--allow-all-tools", "--model", "gpt-4.1")  # with another provider it has no default
_BASH = models.shell("bash", "command", description="Read a note")

FRAMEWORKS = {
    "openai-agents": Framework("core", _python("openai_agents")),
    "openai-agents-chained": Framework("core", _python("openai_agents", "chained")),
    "openai-agents-websocket": Framework("core", _python("openai_agents", "websocket"), tries_websocket=True),
    "openai-agents-nullable": Framework("core", _python("openai_agents", "nullable"), models.SCHEMA),
    "openai-agents-structured": Framework("core", _python("openai_agents", "structured"), models.SCHEMA, 402),
    "langchain": Framework("core", _python("langchain")),
    "langchain-nullable": Framework("core", _python("langchain", "nullable"), models.output_tool("Finding")),
    "langchain-anthropic": Framework("core", _python("langchain", "anthropic"), variable="ANTHROPIC_BASE_URL"),
    "langchain-react": Framework("core", _python("langchain_react"), models.react("Final Answer"), in_text=True),
    "pydantic-ai": Framework("core", _python("pydantic_ai")),
    "pydantic-ai-nullable": Framework("core", _python("pydantic_ai", "nullable"), models.output_tool("final_result")),
    "pydantic-ai-structured": Framework(
        "core", _python("pydantic_ai", "structured"), models.output_tool("final_result"), 402
    ),
    "pydantic-ai-anthropic": Framework("core", _python("pydantic_ai", "anthropic"), variable="ANTHROPIC_BASE_URL"),
    "smolagents-tools": Framework("core", _python("smolagents"), models.FINAL_ANSWER),
    "smolagents-code": Framework("core", _python("smolagents", "code"), models.CODE, in_text=True),
    "mini": Framework("mini", _python("mini"), models.MINI, 403),
    "mini-text": Framework("mini", _python("mini", "text"), models.MINI_TEXT, 403, in_text=True),
    "crewai": Framework("crewai", _python("crewai")),
    "crewai-text": Framework("crewai", _python("crewai", "text"), models.react("Final Answer"), in_text=True),
    "autogen": Framework("autogen", _python("autogen")),
    "autogen-team": Framework("autogen", _python("autogen", "team"), models.STOP_WORD),
    "llama-index": Framework("llama-index", _python("llama_index"), variable="OPENAI_API_BASE"),
    "llama-index-react": Framework(
        "llama-index", _python("llama_index", "react"), models.react("Answer"), variable="OPENAI_API_BASE", in_text=True
    ),
    "vercel": Framework("node", _VERCEL),
    "vercel-streamed": Framework("node", (*_VERCEL, "streamed")),
    "codex": Framework("coding", _CODEX, models.CODEX, option="-c openai_base_url", tries_websocket=True),
    "claude-code": Framework("coding", _CLAUDE, models.CLAUDE_CODE, variable="ANTHROPIC_BASE_URL"),
    "cline": Framework("other-coding", ("cline", "--json", TASK), models.CLINE, files=_cline_files),
    "copilot": Framework("other-coding", _COPILOT, _BASH, variable="COPILOT_PROVIDER_BASE_URL"),
    "pi": Framework("other-coding", ("pi", "-p", TASK), models.shell("bash", "command"), files=_pi_files),
    "google-genai": Framework("adk", _python("google_genai"), variable=GEMINI_URL),
    "google-genai-streamed": Framework("adk", _python("google_genai", "streamed"), variable=GEMINI_URL),
    "adk": Framework("adk", _python("adk"), variable=GEMINI_URL),
    "adk-streamed": Framework("adk", _python("adk", "streamed"), variable=GEMINI_URL),
    "gemini-cli": Framework("gemini-cli", _GEMINI, models.GEMINI_CLI, variable=GEMINI_URL, files=_gemini_files),
    "qwen-code": Framework("node", _QWEN, models.shell("run_shell_command", "command", is_background=False)),
    "browser-use": Framework(
        "browser-use", _python("browser_use"), models.BROWSER, in_text=True, most_requests=12, rebuilds_history=True
    ),
    "opencode": Framework("node", ("opencode", "run", "-m", "openai/gpt-4o", TASK), _BASH),
    "opencode-anthropic": Framework(
        "node", ("opencode", "run", "-m", "anthropic/claude-sonnet-4-5", TASK), _BASH, variable="ANTHROPIC_BASE_URL"
    ),
}
SUPERVISOR = Framework("core", _python("supervisor"), models.shell("shell", "command"))
