import json
import subprocess

import pytest

from loopstop.cli.run.bypasses import agent_bypasses
from loopstop.cli.run.environment import environment_for, redirect
from loopstop.cli.run.flags import with_flags
from loopstop.config import ConfigError, Options, load
from loopstop.config.upstreams import AGENT_UPSTREAM

ORIGIN = "http://127.0.0.1:1"
OPENAI, ANTHROPIC = "https://api.openai.com/v1", "https://api.anthropic.com/v1"
GATEWAY, OTHER = "https://gateway.example/v1", "https://other.example/api"
AZURE = "https://team.openai.azure.com"


pytestmark = pytest.mark.usefixtures("home")


@pytest.fixture
def codex(home):
    program = home.write("bin/codex", '#!/bin/sh\necho "$@"')
    program.chmod(0o700)
    return program


def leads_to(command, environment, **options):
    """For each variable and each program, its upstream if it has one of its own, and otherwise its path."""
    redirection = redirect(Options(**options), load(Options(**options)), environment, command.split())
    upstreams, paths = load(redirection.options).upstreams, redirection.paths | redirection.programs
    own = {name: found[0] for name, path in paths.items() if (found := AGENT_UPSTREAM.search(path))}
    return paths | {name: upstreams[upstream].url for name, upstream in own.items()}


def redirected(environment, **options):
    """The two upstreams, and the command's environment."""
    redirection = redirect(Options(**options), load(Options(**options)), environment, ["python"])
    config = load(redirection.options)
    return config.upstream.url, config.anthropic_upstream.url, environment_for(redirection, config, ORIGIN, environment)


@pytest.mark.parametrize(
    ("environment", "upstreams"),
    [
        ({}, (OPENAI, ANTHROPIC)),
        ({"OPENAI_BASE_URL": " "}, (OPENAI, ANTHROPIC)),
        ({"OPENAI_BASE_URL": f"{GATEWAY}/"}, (GATEWAY, ANTHROPIC)),
        ({"OPENAI_API_BASE": GATEWAY}, (GATEWAY, ANTHROPIC)),
        ({"ANTHROPIC_BASE_URL": OTHER}, (OPENAI, OTHER)),
        ({"OPENAI_BASE_URL": GATEWAY, "ANTHROPIC_BASE_URL": OTHER}, (GATEWAY, OTHER)),
    ],
)
def test_each_api_keeps_the_upstream_that_it_had(environment, upstreams):
    *found, given = redirected(environment)

    assert tuple(found) == upstreams
    assert given["OPENAI_BASE_URL"] == given["OPENAI_API_BASE"] == f"{ORIGIN}/v1"
    assert given["ANTHROPIC_BASE_URL"] == ORIGIN


def test_the_option_wins_over_the_environment_and_that_over_the_file():
    environment, file = {"OPENAI_BASE_URL": GATEWAY}, {"upstream": OTHER}

    assert redirected(environment, upstream=OTHER)[:2] == (OTHER, OTHER)
    assert redirected(environment, overrides=file)[:2] == (GATEWAY, OTHER)


def test_a_base_url_without_a_path_is_given_none():
    assert redirected({"OPENAI_BASE_URL": "http://localhost:4000"})[2]["OPENAI_BASE_URL"] == ORIGIN


def test_a_further_upstream_is_left_alone_so_that_its_key_goes_nowhere_else():
    environment = {"OPENAI_BASE_URL": GATEWAY, "OPENAI_API_BASE": OTHER, "AZURE_OPENAI_ENDPOINT": AZURE}

    given = redirected(environment)[2]

    assert (given["OPENAI_API_BASE"], given["AZURE_OPENAI_ENDPOINT"]) == (OTHER, AZURE)
    assert redirect(Options(), load(Options()), environment, ["sh"]).left_alone == [
        "OPENAI_API_BASE",
        "AZURE_OPENAI_ENDPOINT",
    ]


def test_azure_is_adopted_where_it_is_the_only_one():
    upstream, _, given = redirected({"AZURE_OPENAI_ENDPOINT": AZURE})

    assert upstream.startswith(AZURE)
    assert given["AZURE_OPENAI_ENDPOINT"] == ORIGIN
    assert "OPENAI_BASE_URL" not in given


def test_a_bad_base_url_is_named():
    with pytest.raises(ConfigError, match=r"\$OPENAI_BASE_URL: expected a URL"):
        redirected({"OPENAI_BASE_URL": "localhost:4000"})


@pytest.mark.parametrize("name", ["HTTP_PROXY", "HTTPS_PROXY", "all_proxy"])
def test_a_forward_proxy_is_not_asked_for_the_private_one(name):
    assert redirected({name: OTHER, "NO_PROXY": "intranet"})[2]["no_proxy"] == "intranet,127.0.0.1"


def test_a_forward_proxy_in_claude_codes_settings_is_not_asked_either(home):
    assert "NO_PROXY" not in redirected({})[2]
    home.write(".claude/settings.json", json.dumps({"env": {"HTTPS_PROXY": OTHER}}))
    assert redirected({})[2]["NO_PROXY"] == "127.0.0.1"


def test_a_provider_key_that_the_proxy_holds_is_kept_from_the_command():
    assert "HELD" not in redirected({"HELD": "sk-1"}, overrides={"upstreams": {"openai": {"key_env": "HELD"}}})[2]


def test_an_agents_own_variable_keeps_its_own_upstream():
    environment = {"OPENAI_BASE_URL": GATEWAY, "COPILOT_PROVIDER_BASE_URL": OTHER}

    assert redirected(environment)[0] == GATEWAY
    assert leads_to("sh", environment)["COPILOT_PROVIDER_BASE_URL"] == OTHER
    assert leads_to("sh", environment, upstream=GATEWAY)["COPILOT_PROVIDER_BASE_URL"] == OTHER
    assert leads_to("copilot", environment, upstream=GATEWAY)["COPILOT_PROVIDER_BASE_URL"] == ""


def test_a_variable_that_would_turn_on_another_provider_or_holds_no_base_url_is_not_set():
    assert "COPILOT_PROVIDER_BASE_URL" not in leads_to("copilot", {})
    assert "OPENAI_API_ENDPOINT" not in leads_to("crush", {"OPENAI_API_ENDPOINT": f"{GATEWAY}/chat/completions"})


def test_an_agent_that_ignores_a_gateways_variable_is_not_sent_to_that_gateway(codex):
    assert leads_to("goose", {})["ANTHROPIC_HOST"] == ""
    assert "ANTHROPIC_HOST" not in leads_to("goose", {"ANTHROPIC_BASE_URL": GATEWAY})
    installed = {"PATH": str(codex.parent)}
    assert "codex" in leads_to("sh", installed)
    assert "codex" not in leads_to("sh", installed | {"OPENAI_BASE_URL": GATEWAY})


def test_gemini_is_redirected_only_with_googles_key_and_if_that_does_not_break_it(home):
    key, name = {"GEMINI_API_KEY": "AIza-1"}, "GOOGLE_GEMINI_BASE_URL"
    assert leads_to("python", key, upstream=GATEWAY)[name].startswith("https://generativelanguage.googleapis.com")
    assert name not in leads_to("python", {"GEMINI_API_KEY": "of-a-gateway"})
    assert name not in leads_to("gemini", key)
    settings = '// Mine.\n{"$schema": "https://a", /* " */ "security": {"auth": {"selectedType": "gemini-api-key"}}}'
    home.write(".gemini/settings.json", settings)
    assert name in leads_to("gemini", key)


@pytest.mark.parametrize(
    ("url", "upstream"),
    [(OTHER, OTHER), ("http://127.0.0.1:8787", ""), ("http://127.0.0.1:8787/agent-0123abcd", GATEWAY)],
)
def test_claude_code_keeps_the_gateway_in_its_settings_and_goes_past_the_service(home, url, upstream):
    home.write(".claude/settings.json", json.dumps({"env": {"ANTHROPIC_BASE_URL": url}}))
    home.write(".config/loopstop/loopstop.toml", f'upstreams.agent-0123abcd.url = "{GATEWAY}"')

    assert leads_to("claude", {})["claude"] == upstream
    assert redirected({"ANTHROPIC_BASE_URL": url})[1] == (upstream or ANTHROPIC)


def test_a_base_url_in_a_projects_settings_gets_no_key_through_the_proxy(home, monkeypatch):
    for folder in (".", "project"):
        home.write(f"{folder}/.claude/settings.json", json.dumps({"env": {"ANTHROPIC_BASE_URL": OTHER}}))
    monkeypatch.chdir(home.path)
    assert "claude" in leads_to("claude", {})
    monkeypatch.chdir(home.path / "project")
    assert "claude" not in leads_to("claude", {})


@pytest.mark.parametrize("command", [["codex", "exec"], ["/bin/sh", "-c", "codex exec"]])
@pytest.mark.parametrize(
    ("settings", "flag"),
    [
        ("", f'openai_base_url="{ORIGIN}/v1"'),
        (
            f'model_provider = "own"\nmodel_providers.own.base_url = "{OTHER}"',
            f'model_providers.own.base_url="{ORIGIN}/agent-',
        ),
    ],
)
def test_codex_is_told_once_on_its_command_line_even_by_a_script(home, codex, command, settings, flag):
    home.write(".codex/config.toml", settings)
    environment = {"PATH": str(codex.parent)}

    redirection = redirect(Options(), load(Options()), environment, command)
    arguments, given = with_flags(command, redirection, ORIGIN, environment, home.path)

    option, value, rest = subprocess.check_output(arguments, env=given, text=True).split()
    assert (option, value.startswith(flag), rest) == ("-c", True, "exec")


@pytest.mark.parametrize("flag", ["-p work", "-pwork", "exec --profile work", "--profile=work"])
def test_codex_keeps_the_gateway_of_its_profile(home, flag):
    home.write(".codex/config.toml", f'model_providers.own.base_url = "{OTHER}"')
    home.write(".codex/work.config.toml", f'openai_base_url = "{GATEWAY}"')
    assert leads_to(f"codex {flag}", {})["codex"] == GATEWAY
    assert leads_to(f"codex -- {flag}", {})["codex"] == "/v1"
    home.write(".codex/work.config.toml", 'model_provider = "own"')
    assert leads_to(f"codex {flag}", {})["codex"] == OTHER


def test_codex_keeps_the_gateway_in_the_systems_file(home, monkeypatch):
    file = home.write("etc/config.toml", f'openai_base_url = "{GATEWAY}"\nanalytics = {{\n  enabled = false,\n}}')
    monkeypatch.setattr("loopstop.cli.run.codex.CODEX_SYSTEM_FILE", file)
    assert leads_to("codex", {})["codex"] == GATEWAY


@pytest.mark.parametrize(
    ("command", "name", "text"),
    [("codex", "config.toml", "model = "), ("sh", "work.config.toml", f'openai_base_url = "{GATEWAY}"')],
)
def test_codex_is_left_alone_with_a_warning_if_its_key_may_be_a_gateways(home, codex, command, name, text):
    file, environment = home.write(f".codex/{name}", text), {"PATH": str(codex.parent)}
    redirection = redirect(Options(), load(Options()), environment, [command])
    [warning] = agent_bypasses([command], redirection, environment)
    assert "codex" not in redirection.programs and str(file) in warning


@pytest.mark.parametrize(
    ("program", "name"),
    [("codex", "CODEX_HOME"), ("codex", "HOME"), ("claude", "ANTHROPIC_BASE_URL"), ("claude", "CLAUDE_CONFIG_DIR")],
)
def test_a_script_that_chooses_another_upstream_keeps_it_and_is_warned(home, program, name):
    home.write(".claude/settings.json", json.dumps({"env": {"ANTHROPIC_BASE_URL": OTHER}}))
    (real := home.write(f"bin/{program}", '#!/bin/sh\necho "$@"')).chmod(0o700)
    environment, command = {"PATH": str(real.parent)}, ["/bin/sh", "-c", f"{program} a; {name}=other {program} b"]

    redirection = redirect(Options(), load(Options()), environment, command)
    arguments, given = with_flags(command, redirection, ORIGIN, environment, home.path)
    ran = subprocess.run(arguments, env=given, text=True, capture_output=True, check=True)

    told, untold = ran.stdout.splitlines()
    assert ORIGIN in told and untold == "b"
    assert ran.stderr == f"loopstop: warning: {program} may not be guarded, because the command has changed ${name}.\n"


def test_a_users_own_wrapper_still_finds_the_real_program(home, codex):
    script = """#!/bin/sh
        IFS=:
        for folder in $PATH; do [ "$folder/codex" = "$0" ] || exec "$folder/codex" "$@"; done"""
    (own := home.write("own/codex", script)).chmod(0o700)
    environment = {"PATH": f"{own.parent}:{codex.parent}"}

    redirection = redirect(Options(), load(Options()), environment, ["codex"])
    arguments, given = with_flags(["codex", "exec"], redirection, ORIGIN, environment, home.path)

    assert subprocess.check_output(arguments, env=given, text=True, timeout=5).endswith("exec\n")


BEDROCK_URL, VERTEX_URL = "ANTHROPIC_BEDROCK_BASE_URL", "ANTHROPIC_VERTEX_BASE_URL"
ON_BEDROCK = {"CLAUDE_CODE_USE_BEDROCK": "1", "AWS_BEARER_TOKEN_BEDROCK": "ABSKa", "AWS_REGION": "eu-west-1"}


@pytest.mark.parametrize(
    ("variables", "upstream"),
    [
        ({}, "https://bedrock-runtime.eu-west-1.amazonaws.com"),
        ({BEDROCK_URL: OTHER, "AWS_REGION": ""}, OTHER),
        ({"AWS_BEARER_TOKEN_BEDROCK": ""}, None),
        ({"AWS_REGION": ""}, None),
        ({"AWS_REGION": "example.com/"}, None),
        ({"ANTHROPIC_SMALL_FAST_MODEL_AWS_REGION": "us-east-1"}, None),
    ],
)
def test_claude_code_on_bedrock_is_redirected_if_it_has_a_token_and_one_region(variables, upstream):
    assert leads_to("claude", ON_BEDROCK | {"ANTHROPIC_BASE_URL": GATEWAY} | variables).get(BEDROCK_URL) == upstream


def test_claude_code_on_vertex_keeps_its_users_base_url_and_never_gets_a_projects(home, monkeypatch):
    on_vertex = {"CLAUDE_CODE_USE_VERTEX": "1"}
    assert leads_to("claude", on_vertex)[VERTEX_URL] == "https://aiplatform.googleapis.com/v1"
    for folder in (".", "project"):
        home.write(f"{folder}/.claude/settings.json", json.dumps({"env": on_vertex | {VERTEX_URL: OTHER}}))
    monkeypatch.chdir(home.path)
    assert leads_to("claude", {}).items() >= {VERTEX_URL: OTHER, "claude": ""}.items()
    monkeypatch.chdir(home.path / "project")
    assert VERTEX_URL not in leads_to("claude", {})


def test_aws_credentials_that_the_proxy_signs_with_are_kept_from_the_command():
    own = {"url": GATEWAY, "aws_credentials": "environment", "aws_region": "eu-west-1"}
    given = redirected({"AWS_SECRET_ACCESS_KEY": "secret"}, overrides={"upstreams": {"own": own}})[2]
    assert "AWS_SECRET_ACCESS_KEY" not in given


def test_vertex_is_redirected_once_the_sdk_needs_no_default_project():
    name, switch = "GOOGLE_VERTEX_BASE_URL", {"GOOGLE_GENAI_USE_VERTEXAI": "true"}
    place = {"GOOGLE_CLOUD_PROJECT": "team", "GOOGLE_CLOUD_LOCATION": "us-east5"}
    assert leads_to("python", switch | place)[name] == "https://aiplatform.googleapis.com/v1"
    assert name not in leads_to("python", switch) | leads_to("python", place)


def test_gemini_cli_keeps_the_gateway_in_its_file(home):
    home.write(".gemini/.env", f"GOOGLE_GEMINI_BASE_URL={OTHER}")
    assert leads_to("gemini", {"GEMINI_API_KEY": "AIza-1"})["GOOGLE_GEMINI_BASE_URL"] == OTHER
