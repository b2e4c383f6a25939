import pytest

from loopstop.cli.run.environment import arguments_for, environment_for, redirect
from loopstop.config import ConfigError, Options, load

ORIGIN = "http://127.0.0.1:1"
OPENAI, ANTHROPIC = "https://api.openai.com/v1", "https://api.anthropic.com/v1"
GATEWAY, OTHER = "https://gateway.example/v1", "https://other.example/api"
AZURE = "https://team.openai.azure.com"


def redirected(environment, **options):
    """The two upstreams, and the command's environment."""
    redirection = redirect(Options(**options), load(Options(**options)), environment)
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
    assert redirect(Options(), load(Options()), environment).left_alone == ["OPENAI_API_BASE", "AZURE_OPENAI_ENDPOINT"]


def test_azure_is_adopted_where_it_is_the_only_one():
    upstream, _, given = redirected({"AZURE_OPENAI_ENDPOINT": AZURE})

    assert upstream.startswith(AZURE)
    assert given["AZURE_OPENAI_ENDPOINT"] == ORIGIN
    assert "OPENAI_BASE_URL" not in given


def test_a_bad_base_url_is_named():
    with pytest.raises(ConfigError, match=r"\$OPENAI_BASE_URL: expected a URL"):
        redirected({"OPENAI_BASE_URL": "localhost:4000"})


def test_a_forward_proxy_is_not_asked_for_the_private_one():
    assert redirected({"HTTP_PROXY": OTHER, "NO_PROXY": "intranet"})[2]["no_proxy"] == "intranet,127.0.0.1"


def test_a_provider_key_that_the_proxy_holds_is_kept_from_the_command():
    assert "HELD" not in redirected({"HELD": "sk-1"}, overrides={"upstreams": {"openai": {"key_env": "HELD"}}})[2]


def test_codex_is_told_on_its_command_line():
    assert arguments_for(["/bin/codex", "exec"], ORIGIN) == [
        "/bin/codex",
        "-c",
        f'openai_base_url="{ORIGIN}/v1"',
        "exec",
    ]
    assert arguments_for(["python", "codex"], ORIGIN) == ["python", "codex"]
