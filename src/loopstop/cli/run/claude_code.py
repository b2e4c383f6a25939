"""Finds where Claude Code would send its requests: by its settings, or on Bedrock and Vertex AI."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from loopstop.cli.setup import agents
from loopstop.cli.setup.agents import CLAUDE_CODE, is_on, older_claude_file, settings_file, variables_in
from loopstop.cli.setup.documents import valid_settings_in
from loopstop.cli.setup.edits import read_record
from loopstop.cli.setup.pointing import read_agent
from loopstop.config.providers import BEDROCK, VERTEX, Provider

USE_BEDROCK, USE_VERTEX = "CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_VERTEX"
CLOUD_URLS = {USE_BEDROCK: "ANTHROPIC_BEDROCK_BASE_URL", USE_VERTEX: "ANTHROPIC_VERTEX_BASE_URL"}
ADVICE = {USE_BEDROCK: "; it can be redirected only with a key in AWS_BEARER_TOKEN_BEDROCK and one AWS_REGION"}


class FileVariables(Struct):
    """The variables that its settings give it. They win over its environment, and a project's over its user's."""

    own: dict[str, str] = {}
    of_project: dict[str, str] = {}
    files: dict[str, Path] = {}  # where the value that wins is set


def read_variables(environment: Mapping[str, str]) -> FileVariables:
    found, own = FileVariables(), (older_claude_file(environment), settings_file(CLAUDE_CODE, environment))
    of_project = Path(".claude/settings.json"), Path(".claude/settings.local.json")
    # In the home folder, the first of these is the user's own.
    for file in (*own, *(file for file in of_project if file.resolve() != own[-1].resolve())):
        for name, value in variables_in(valid_settings_in(file)).items():
            (found.own if file in own else found.of_project)[name] = value
            found.files[name] = file
    return found


def clouds_in(variables: Mapping[str, str]) -> Iterator[tuple[Provider, str, str]]:
    """Each cloud that is in use, with the variable for its base URL, and its own URL if that is known."""
    if is_on(variables.get(USE_VERTEX, "")):
        yield VERTEX, CLOUD_URLS[USE_VERTEX], VERTEX.url
    # Otherwise it signs its requests, and those cannot pass a proxy.
    is_unsigned = variables.get("AWS_BEARER_TOKEN_BEDROCK") or is_on(variables.get("CLAUDE_CODE_SKIP_BEDROCK_AUTH", ""))
    if is_on(variables.get(USE_BEDROCK, "")) and is_unsigned:
        region = variables.get("AWS_REGION") or variables.get("AWS_DEFAULT_REGION", "")
        is_only_region = variables.get("ANTHROPIC_SMALL_FAST_MODEL_AWS_REGION", "") in ("", region)
        is_known = is_only_region and re.fullmatch(r"[a-z0-9-]+", region)
        yield BEDROCK, CLOUD_URLS[USE_BEDROCK], BEDROCK.url.replace("REGION", region) if is_known else ""


def base_url(variables: FileVariables, environment: Mapping[str, str]) -> str:
    """The one in its user's settings. A project's is never adopted: no key goes there until the folder is trusted."""
    if variables.of_project.get("ANTHROPIC_BASE_URL"):
        return ""
    if not (in_file := agents.base_url(CLAUDE_CODE, environment)):
        return variables.own.get("ANTHROPIC_BASE_URL", "")
    in_shell = environment.get("ANTHROPIC_BASE_URL", "").strip().rstrip("/")
    with suppress(ValueError):  # the shell's wins if the file had none before setup
        if (record := read_record()) and read_agent(CLAUDE_CODE, record, environment).base_url == in_shell:
            return in_shell
    return in_file
