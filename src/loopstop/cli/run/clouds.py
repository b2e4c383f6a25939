"""Where Claude Code sends its requests on Bedrock and on Vertex AI, if a proxy can stand in between."""

import re
from collections.abc import Iterator, Mapping

from loopstop.cli.setup.agents import is_on
from loopstop.config.providers import BEDROCK, VERTEX, Provider

USE_BEDROCK, USE_VERTEX = "CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_VERTEX"
CLOUD_URLS = {USE_BEDROCK: "ANTHROPIC_BEDROCK_BASE_URL", USE_VERTEX: "ANTHROPIC_VERTEX_BASE_URL"}
ADVICE = {USE_BEDROCK: "; it can be redirected only with a key in AWS_BEARER_TOKEN_BEDROCK and one AWS_REGION"}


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
