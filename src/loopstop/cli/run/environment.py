"""Points a command's base URLs at the proxy, and makes their former values the proxy's upstreams."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from msgspec import Struct, field
from msgspec.structs import replace

from loopstop.cli.run import claude_code, codex
from loopstop.cli.run.agents import AGENTS, VERTEX_URL, may_start
from loopstop.cli.run.claude_code import FileVariables
from loopstop.cli.setup import agents
from loopstop.cli.setup.agents import GEMINI_CLI, GEMINI_URL, gemini_auth_type, is_local, is_on
from loopstop.config import Config, ConfigError, Options, Upstream, aws, load, values
from loopstop.config.providers import GOOGLE, VERTEX, issuer_of
from loopstop.config.upstreams import AGENT_UPSTREAM, agent_upstream_name
from loopstop.defaults import default_config

# Where clients read a base URL. The official SDK's comes first; LlamaIndex, LangChain and LiteLLM read the second.
OPENAI_URLS = ("OPENAI_BASE_URL", "OPENAI_API_BASE")
ANTHROPIC_URLS = ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE", "ANTHROPIC_API_URL")
AZURE_URLS = ("AZURE_OPENAI_ENDPOINT", "AZURE_API_BASE")
GEMINI_KEYS = ("GOOGLE_API_KEY", "GEMINI_API_KEY")
VERTEX_SWITCHES = ("GOOGLE_GENAI_USE_VERTEXAI", "GOOGLE_GENAI_USE_ENTERPRISE")


class Redirection(Struct):
    options: Options  # with the upstreams that the command had
    paths: dict[str, str] = {}  # the variables to point at the proxy, each with the path that its readers expect
    programs: dict[str, str] = {}  # the same for the programs that are told on their command line
    left_alone: list[str] = []  # variables whose requests the proxy cannot pass on
    claude: FileVariables = field(default_factory=FileVariables)
    codex_setting: str = "openai_base_url"  # the one that holds Codex's base URL
    codex_problem: str = ""  # why Codex is not redirected

    def path_to(self, url: str) -> str:
        """Adds an upstream that gets only the requests under the returned path, and so no other provider's key."""
        name, overrides = agent_upstream_name(url), self.options.overrides
        upstreams = {**overrides.get("upstreams", {}), name: {"url": url}}
        self.options = replace(self.options, overrides={**overrides, "upstreams": upstreams})
        return f"/{name}{urlsplit(url).path.rstrip('/')}"


def redirect(options: Options, config: Config, environment: Mapping[str, str], arguments: Sequence[str]) -> Redirection:
    """`config` is loaded from `options`. `--upstream` wins over the environment, which wins over the file.

    A base URL of an agent other than the command stays that agent's upstream in any case.
    """
    command, service = Path(arguments[0]).name, _service(environment)
    former = {name: _before_setup(environment.get(name, ""), service) for name in OPENAI_URLS + ANTHROPIC_URLS}
    former |= {name: environment.get(name, "").strip().rstrip("/") for name in AZURE_URLS}
    given = {name: url for name, url in former.items() if url and not options.upstream}
    redirection = _for_sdks(options, config, given, bool(environment.get("OPENAI_API_KEY")))
    # An agent that ignores the SDKs' variables must not have its key sent to a gateway that they name.
    has_gateway = {OPENAI_URLS[0]: given.keys() - ANTHROPIC_URLS, ANTHROPIC_URLS[0]: given.keys() & ANTHROPIC_URLS}
    google_urls = {GEMINI_URL: _gemini_url(command, environment, service), VERTEX_URL: _vertex_url(environment)}
    for program, agent in AGENTS.items():
        for name in agent.variables:
            url = environment.get(name, "").strip() or google_urls.get(name, "")
            like = agent.defaults.get(name)
            if url and (not _is_base_url(url) or (service and is_local(url, service.port))):
                redirection.left_alone.append(name)
            elif url:
                redirection.paths[name] = "" if options.upstream and program == command else redirection.path_to(url)
            elif like and not has_gateway[like] and may_start(program, command, environment):
                redirection.paths[name] = redirection.paths[like]
    redirection.claude = claude_code.read_variables(environment)
    in_files = {"claude": url} if (url := claude_code.base_url(redirection.claude, environment)) else {}
    try:
        redirection.codex_setting, in_files["codex"] = codex.base_url(arguments, environment)
    except ValueError as error:
        redirection.codex_problem = str(error)
    for program, in_file in in_files.items():
        if not may_start(program, command, environment):
            continue
        if (url := _before_setup(in_file, service)) and not (options.upstream and program == command):
            if _is_base_url(url):
                redirection.programs[program] = redirection.path_to(url)
        elif program == "claude":
            redirection.programs[program] = ""
        elif program == command or not has_gateway[OPENAI_URLS[0]]:
            redirection.programs[program] = "/v1"
    if command == "claude" or command not in AGENTS:
        is_overridden = bool(options.upstream) and command == "claude"
        _redirect_clouds(redirection, config, environment, service, is_overridden)
    return redirection


def _redirect_clouds(
    redirection: Redirection,
    config: Config,
    environment: Mapping[str, str],
    service: Config | None,
    is_overridden: bool,
) -> None:
    """For Claude Code. As with its usual base URL, one in a project's settings is never adopted."""
    own, of_project = redirection.claude.own, redirection.claude.of_project
    variables = {**environment, **own, **of_project}
    for cloud, name, usual in claude_code.clouds_in(variables):
        if name in of_project:
            continue
        given = _before_setup(variables.get(name, ""), service)
        configured = (each.url for each in (config.anthropic_upstream, config.upstream) if cloud.is_at(each.host))
        if is_overridden:
            redirection.paths[name] = cloud.path
        elif _is_base_url(url := given or next(configured, usual)):
            redirection.paths[name] = redirection.path_to(url)
        if name in own and name in redirection.paths:
            redirection.programs.setdefault("claude", "")


def environment_for(
    redirection: Redirection, config: Config, origin: str, environment: Mapping[str, str]
) -> dict[str, str]:
    changed = dict(environment) | {name: origin + path for name, path in redirection.paths.items()}
    if any(name in environment or name in redirection.claude.files for name in agents.FORWARD_PROXIES):
        exempt = environment.get("no_proxy") or environment.get("NO_PROXY")
        if exempt != "*":
            changed["no_proxy"] = changed["NO_PROXY"] = ",".join(filter(None, [exempt, "127.0.0.1"]))
    if config.unknown_keys == "refuse":  # with a provider's key, the command could go round its budget
        for upstream in config.upstreams.values():
            for name in aws.VARIABLES if upstream.aws_credentials == aws.ENVIRONMENT else [upstream.key_env or ""]:
                changed.pop(name, None)
    return changed


def _for_sdks(options: Options, config: Config, given: Mapping[str, str], has_openai_key: bool) -> Redirection:
    if options.upstream:
        return Redirection(options, dict.fromkeys(OPENAI_URLS, "/v1") | dict.fromkeys(ANTHROPIC_URLS, ""))
    uses_openai = given.keys() & OPENAI_URLS or has_openai_key
    openai_style = AZURE_URLS if given.keys() & AZURE_URLS and not uses_openai else OPENAI_URLS
    paths: dict[str, str] = {}
    upstreams = []
    for names, otherwise in ((openai_style, config.upstream), (ANTHROPIC_URLS, config.anthropic_upstream)):
        first = next((name for name in names if name in given), None)
        url = _checked(first, given[first]) if first else _setting_for(otherwise, config)
        # To an upstream that is a bare origin, the proxy passes the client's path as it is.
        path = "/v1" if names is OPENAI_URLS and (not first or urlsplit(url).path) else ""
        paths |= {name: path for name in names if given.get(name, url) == url}
        upstreams.append(url)
    options = replace(options, upstream=upstreams[0], anthropic_upstream=upstreams[1])
    return Redirection(options, paths, left_alone=[name for name in given if name not in paths])


def _gemini_url(command: str, environment: Mapping[str, str], service: Config | None) -> str:
    """The one in Gemini CLI's file, or else Google's if the key is Google's too.

    Given a base URL, Gemini CLI fails unless a way to sign in was chosen.
    """
    if command == "gemini" and (in_file := agents.base_url(GEMINI_CLI, environment)):
        is_for_google = service and service.gemini_upstream.host == GOOGLE.host
        return _before_setup(in_file, service) or (f"https://{GOOGLE.host}" if is_for_google else "")
    issuers = {issuer_of(key) for name in GEMINI_KEYS if (key := environment.get(name))}
    would_fail = may_start("gemini", command, environment) and not gemini_auth_type(environment)
    return f"https://{GOOGLE.host}" if issuers == {GOOGLE} and not would_fail else ""


def _vertex_url(environment: Mapping[str, str]) -> str:
    """Given a base URL, Google's SDK no longer looks for a project or a location by itself."""
    is_used = (
        any(is_on(environment.get(name, "")) for name in VERTEX_SWITCHES)
        or gemini_auth_type(environment) == "vertex-ai"
    )
    has_place = environment.get("GOOGLE_CLOUD_PROJECT") and environment.get("GOOGLE_CLOUD_LOCATION")
    return f"https://{VERTEX.host}" if is_used and (has_place or environment.get("GOOGLE_API_KEY")) else ""


def _service(environment: Mapping[str, str]) -> Config | None:
    """The configuration of the proxy that `loopstop setup` has pointed an agent at."""
    with suppress(ConfigError):
        if (file := default_config()) and agents.agents_using((config := load(Options(config=file))).port, environment):
            return config
    return None


def _before_setup(url: str, service: Config | None) -> str:
    """Where a base URL led before it was pointed at the service, which would guard and charge each request again."""
    if not (service and is_local(url, service.port)):
        return url.strip().rstrip("/")
    if not (name := AGENT_UPSTREAM.search(url)):
        return ""
    return _with_query(service.upstreams[name[0]]) if name[0] in service.upstreams else url


def _is_base_url(url: str) -> bool:
    with suppress(ValueError):
        return bool(values.base_url(url))
    return False


def _checked(name: str, url: str) -> str:
    try:
        return values.base_url(url)
    except ValueError as error:
        raise ConfigError(f"${name}: {error}") from None


def _setting_for(upstream: Upstream, config: Config) -> str:
    return upstream.name if upstream.name in config.upstreams else _with_query(upstream)


def _with_query(upstream: Upstream) -> str:
    return f"{upstream.url}?{upstream.query}" if upstream.query else upstream.url
