"""Finds the ways in which a command's requests would go around the proxy. A warning names settings, never values."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from loopstop.cli.run.agents import AGENTS, VERTEX_URL, may_start
from loopstop.cli.run.claude_code import ADVICE, CLOUD_URLS
from loopstop.cli.run.environment import Redirection
from loopstop.cli.setup.agents import CLOUDS, GEMINI_URL, gemini_auth_type, is_on
from loopstop.config import Config

SUGGESTED_PORT = 8786  # next to the service's

# The usual variable for each provider's key, with the provider's id.
KEYS = {
    "AWS_BEARER_TOKEN_BEDROCK": "aws",
    "CEREBRAS_API_KEY": "cerebras",
    "COHERE_API_KEY": "cohere",
    "DEEPSEEK_API_KEY": "deepseek",
    "FIREWORKS_API_KEY": "fireworks",
    "GEMINI_API_KEY": "google",
    "GOOGLE_API_KEY": "google",
    "GROQ_API_KEY": "groq",
    "MISTRAL_API_KEY": "mistral",
    "MOONSHOT_API_KEY": "moonshotai",
    "OPENROUTER_API_KEY": "openrouter",
    "PERPLEXITY_API_KEY": "perplexity",
    "TOGETHER_API_KEY": "together",
    "XAI_API_KEY": "x-ai",
}
_ONE_PROVIDER = ("claude", "codex", "copilot", "gemini")  # they take no other key from the environment
_GEMINI_VARIABLES = {"gemini-api-key": GEMINI_URL, "vertex-ai": VERTEX_URL}  # by Gemini CLI's way to sign in


def agent_bypasses(arguments: Sequence[str], redirection: Redirection, environment: Mapping[str, str]) -> Iterator[str]:
    """Warnings that an agent is not guarded at all, each with what to change."""
    command, port = Path(arguments[0]).name, redirection.options.port
    is_script = command not in AGENTS
    if command == "claude" or is_script:
        for cause in _claude_code_causes(arguments, redirection, environment):
            yield f"Claude Code is not guarded, because {cause}."
    if redirection.codex_problem and (command == "codex" or (is_script and may_start("codex", command, environment))):
        yield f"Codex is not guarded by this command, because {redirection.codex_problem}."
    if not (agent := AGENTS.get(command)):
        return
    is_redirected = bool(redirection.paths.keys() & agent.variables)
    if agent.advice and not is_redirected:
        yield f"{agent.name} is not guarded. {agent.advice}."
    elif command == "gemini" and (auth_type := gemini_auth_type(environment)):
        if _GEMINI_VARIABLES.get(str(auth_type)) not in redirection.paths:
            yield "Gemini CLI is not guarded: it needs an exported API key, or Vertex AI with a project and a location."
    elif agent.file and not is_redirected and not (port and _mentions(agent.file, f":{port}")):
        port = port or SUGGESTED_PORT
        yield (
            f"{agent.name} is not guarded by this command, because it reads only its own file. In {agent.file}, give "
            f'your provider "baseUrl": "http://127.0.0.1:{port}". Then use `loopstop run --port {port}`, with '
            "--upstream URL unless the provider is OpenAI or Anthropic."
        )


def other_bypasses(
    command: str, redirection: Redirection, config: Config, environment: Mapping[str, str]
) -> Iterator[str]:
    """Warnings about what the command may or may not use. `config` has the redirection's upstreams."""
    for name in redirection.left_alone:
        yield f"${name} cannot be redirected, so requests that use it are not guarded by this command."
    redirected = {config.upstream.provider, config.anthropic_upstream.provider}
    if redirection.paths.keys() & {GEMINI_URL, VERTEX_URL}:
        redirected.add("google")
    held = {upstream.key_env for upstream in config.upstreams.values()}
    keys = [
        f"${name}"
        for name, provider in KEYS.items()
        if environment.get(name) and provider not in redirected and name not in held
    ]
    if keys and command not in _ONE_PROVIDER:
        yield f"requests with {' or '.join(keys)} may go straight to their provider, and are then not guarded."


def _claude_code_causes(
    arguments: Sequence[str], redirection: Redirection, environment: Mapping[str, str]
) -> Iterator[str]:
    """A script may start Claude Code, so the environment always counts. Its files count if it is the command."""
    settings = {name: (value, "the environment") for name, value in environment.items() if name in CLOUDS}
    is_command, is_told = Path(arguments[0]).stem == "claude", "claude" in redirection.programs
    if is_command:
        found = redirection.claude
        settings |= {name: (value, str(found.files[name])) for name, value in (found.own | found.of_project).items()}
    if is_command and is_told and any(argument.partition("=")[0] == "--settings" for argument in arguments):
        yield "your --settings replaces the one with Loopstop's URL; move those settings to .claude/settings.local.json"
    for name, (value, source) in settings.items():
        if name in CLOUDS and is_on(value) and CLOUD_URLS.get(name) not in redirection.paths:
            yield f"{name} in {source} sends its requests straight to {CLOUDS[name]}{ADVICE.get(name, '')}"
        elif name == "ANTHROPIC_BASE_URL" and value and not (is_told or redirection.paths.keys() & CLOUD_URLS.values()):
            yield f"{name} in {source} overrides Loopstop's URL; remove it there, and export it in your shell"


def _mentions(file: str, text: str) -> bool:
    with suppress(OSError):
        return text.encode() in Path(file).expanduser().read_bytes()
    return False
