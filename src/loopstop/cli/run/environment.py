"""Points a command's base URLs at the proxy, and makes their former values the proxy's upstreams."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import replace

from loopstop.config import Config, ConfigError, Options, Upstream, values

# Where clients read a base URL. The official SDK's comes first; LlamaIndex, LangChain and LiteLLM read the second.
OPENAI_URLS = ("OPENAI_BASE_URL", "OPENAI_API_BASE")
ANTHROPIC_URLS = ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE", "ANTHROPIC_API_URL")
AZURE_URLS = ("AZURE_OPENAI_ENDPOINT", "AZURE_API_BASE")
_FORWARD_PROXIES = ("http_proxy", "all_proxy")


class Redirection(Struct, frozen=True):
    options: Options  # with the upstreams that the command had
    paths: Mapping[str, str]  # the variables to point at the proxy, each with the path that its readers expect
    left_alone: Sequence[str]  # they name a second upstream, whose keys must not go to the first


def redirect(options: Options, config: Config, environment: Mapping[str, str]) -> Redirection:
    """`config` is loaded from `options`. `--upstream` wins over the environment, which wins over the file."""
    paths = dict.fromkeys(OPENAI_URLS, "/v1") | dict.fromkeys(ANTHROPIC_URLS, "")
    if options.upstream:
        return Redirection(options, paths, ())
    given = {name: url for name in (*paths, *AZURE_URLS) if (url := environment.get(name, "").strip().rstrip("/"))}
    uses_openai = given.keys() & OPENAI_URLS or environment.get("OPENAI_API_KEY")
    openai_style = AZURE_URLS if given.keys() & AZURE_URLS and not uses_openai else OPENAI_URLS
    paths, upstreams = {}, []
    for names, otherwise in ((openai_style, config.upstream), (ANTHROPIC_URLS, config.anthropic_upstream)):
        first = next((name for name in names if name in given), None)
        url = _checked(first, given[first]) if first else _setting_for(otherwise, config)
        # To an upstream that is a bare origin, the proxy passes the client's path as it is.
        path = "/v1" if names is OPENAI_URLS and (not first or urlsplit(url).path) else ""
        paths |= {name: path for name in names if given.get(name, url) == url}
        upstreams.append(url)
    options = replace(options, upstream=upstreams[0], anthropic_upstream=upstreams[1])
    return Redirection(options, paths, [name for name in given if name not in paths])


def environment_for(
    redirection: Redirection, config: Config, origin: str, environment: Mapping[str, str]
) -> dict[str, str]:
    changed = dict(environment) | {name: origin + path for name, path in redirection.paths.items()}
    if any(name.lower() in _FORWARD_PROXIES for name in environment):
        exempt = environment.get("no_proxy") or environment.get("NO_PROXY")
        if exempt != "*":
            changed["no_proxy"] = changed["NO_PROXY"] = ",".join(filter(None, [exempt, "127.0.0.1"]))
    if config.unknown_keys == "refuse":  # with a provider's key, the command could go round its budget
        for upstream in config.upstreams.values():
            changed.pop(upstream.key_env or "", None)
    return changed


def arguments_for(arguments: Sequence[str], origin: str) -> list[str]:
    """Codex reads no variable, so it is told on its command line."""
    program, *rest = arguments
    if Path(program).name == "codex" and not any("openai_base_url" in argument for argument in rest):
        return [program, "-c", f"openai_base_url={json.dumps(origin + '/v1')}", *rest]
    return [program, *rest]


def _checked(name: str, url: str) -> str:
    try:
        return values.base_url(url)
    except ValueError as error:
        raise ConfigError(f"${name}: {error}") from None


def _setting_for(upstream: Upstream, config: Config) -> str:
    if upstream.name in config.upstreams:
        return upstream.name
    return f"{upstream.url}?{upstream.query}" if upstream.query else upstream.url
