import asyncio
import socket
import tomllib

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from click.testing import CliRunner

from loopstop.cli import main


@pytest.fixture
def check(tmp_path, provider):
    """Checks a file whose upstream is the stand-in, unless another is given."""

    def check(text, *arguments, upstream=provider.url):
        file = tmp_path / "loopstop.toml"
        file.write_text(f'upstream = "{upstream}"\nembedder.backend = "off"\n{text}')
        return asyncio.to_thread(CliRunner().invoke, main, ["check", "--config", str(file), *arguments])

    return check


def findings(result):
    return [tuple(line.split(None, 2)) for line in result.stdout.rpartition("\n\n")[2].splitlines()]


async def test_it_shows_a_keys_policy_and_what_can_be_reached(check, provider):
    text = f'policy.run.time = "30m"\n[keys.ci]\nsha256 = "{"0" * 64}"\npolicy.day.dollars = 0.5'
    result = await check(text, "--key", "ci")

    policy = tomllib.loads(result.stdout.rpartition("\n\n")[0])["keys"]["ci"]["policy"]
    assert (policy["run"]["time"], policy["run"]["rounds"], policy["day"]["dollars"]) == ("30m", 500, 0.5)
    assert [row[:2] for row in findings(result)] == [("ok", s) for s in ("configuration", "store", "upstream", "model")]
    assert [(asked.method, asked.path) for asked in provider.asked] == [("GET", "/v1/models")]
    assert result.exit_code == 0


async def test_an_unreachable_upstream_and_an_unusable_store_both_fail_it(check, tmp_path):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        result = await check(
            "", "--db", str(tmp_path), upstream=f"http://127.0.0.1:{unheard.getsockname()[1]}?k=marker"
        )
    assert [subject for grade, subject, _ in findings(result) if grade == "failed"] == ["store", "upstream"]
    assert result.exit_code == 1
    assert "marker" not in result.output


async def test_a_held_key_that_the_provider_refuses_fails_it(check, monkeypatch):
    async def answer(request):
        return web.Response(status=200 if request.headers["authorization"] == "Bearer right" else 401)

    async with RawTestServer(answer) as server:
        text = f'upstreams.main = {{ url = "{server.make_url("/v1")}", key_env = "HELD" }}'
        monkeypatch.setenv("HELD", "right")
        assert (await check(text, upstream="main")).exit_code == 0
        monkeypatch.setenv("HELD", "wrong")
        result = await check(text, upstream="main")
    assert result.exit_code == 1
    assert "refuses the key" in result.stdout


async def test_settings_that_would_do_nothing_get_a_warning(check, provider):
    text = f'[keys.ci]\n[prices.bot]\nsame_as = "gtp-4o"\n[upstreams.main]\nurl = "{provider.url}"\nprovider = "nobody"'
    result = await check(text, "--offline")
    warned = [subject for grade, subject, _ in findings(result) if grade == "warning"]
    assert (warned, result.exit_code, provider.asked) == (["keys.ci", "upstreams.main", "prices.bot"], 0, [])


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [("policy.run.token = 5", [], 'did you mean "tokens"?'), ("[keys.ci]", ["--key", "cii"], 'did you mean "ci"?')],
)
async def test_a_mistake_gets_one_clear_line(check, text, arguments, message):
    result = await check(text, *arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr


@pytest.mark.parametrize(("model", "warns"), [("gpt-4o", False), ("my-big-model", True)])
async def test_a_rescue_model_without_a_price_is_reported(check, model, warns):
    result = await check(f'policy.rescue.model = "{model}"', "--offline")
    assert any(row[:2] == ("warning", "policy.rescue") and model in row[2] for row in findings(result)) is warns


@pytest.mark.parametrize(
    ("upstream", "model", "warning"),
    [
        ("openai", '"gpt-5.5"', None),
        ("openai", '"gemini-2.5-pro"', None),
        ("openai", '{ "claude-*" = "claude-fable-5-2", "gpt-*" = "gpt-6-sol" }', None),
        ("anthropic", '{ "claude-haiku-*" = "gpt-5.5" }', "at api.anthropic.com, which does not serve it"),
        ("openai", '{ "gpt-4*" = "claude-opus-5-5" }', "at api.openai.com, which does not serve it"),
        ("https://api.deepseek.com/v1", '{ "deepseek-*" = "gpt-5.5" }', "at api.deepseek.com"),
        ("https://openrouter.ai/api/v1", '{ "deepseek/*" = "openai/gpt-6-astra" }', None),
        ("openai", '"gpt-6-astra"', "on Chat Completions"),
        ("openai", '{ "gpt-4o" = "gpt-5.5-pro" }', 'runs of "gpt-4o" on Chat Completions'),
        ("openai", '{ "gpt-5-codex" = "gpt-5.5-pro" }', None),
    ],
)
async def test_a_pair_of_models_that_cannot_work_is_reported(check, upstream, model, warning):
    result = await check(f"policy.rescue.model = {model}", "--offline", upstream=upstream)
    warnings = [text for _, subject, text in findings(result) if subject == "policy.rescue"]
    assert [warning in text for text in warnings] == ([True] if warning else [])


async def test_a_providers_key_that_goes_nowhere_is_reported(check, provider, monkeypatch):
    monkeypatch.setenv("TEAM_KEY", "sk-proj-unused")
    text = 'upstreams.openai.key_env = "TEAM_KEY"'
    for upstream, warned in ("openai", []), (provider.url, ["upstreams.openai"]):
        result = await check(text, "--offline", upstream=upstream)
        assert [subject for grade, subject, _ in findings(result) if grade == "warning"] == warned
