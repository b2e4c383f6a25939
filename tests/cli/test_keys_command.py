"""`loopstop keys`, with a running proxy that holds the provider's key."""

import asyncio
import json
from pathlib import Path

import anthropic
import openai
import pytest
from click.testing import CliRunner
from structlog.testing import capture_logs

from loopstop.cli import main
from tests.provider import Provider, Reply

HELD = "sk-held-marker"
UNAUTHORIZED = (openai.AuthenticationError, anthropic.AuthenticationError)


@pytest.fixture
def file(tmp_path, provider):
    (tmp_path / "key").write_text(HELD + "\n")
    file = tmp_path / "team.toml"
    file.write_text(f"""
        db = "loopstop.db"
        upstreams.main = {{ url = "{provider.url}", key_file = "key" }}
        prices.scripted = {{ input = 2, output = 10, cache_read = 0.5 }}
        keys.ci.policy.day.dollars = 5
    """)
    return file


@pytest.fixture
def keys(file):
    return lambda *arguments: asyncio.to_thread(CliRunner().invoke, main, ["keys", *arguments, "--config", str(file)])


async def test_an_issued_key_is_swapped_charged_and_revoked(
    provider, start_proxy, make_agent, file, keys, dialect, stream
):
    provider.script = [Reply("Hello.", input_tokens=3000, cached_tokens=2000, output_tokens=100)]
    key = (await keys("create", "ci")).stdout.strip()
    proxies = [await start_proxy(config=file, upstream="main") for _ in range(2)]
    agents = [make_agent(proxy, dialect, stream=stream, key=key, model="scripted") for proxy in proxies]
    with capture_logs() as logs:
        for agent, proxy in zip(agents, proxies, strict=True):
            assert (await agent.run()).text == "Hello."
            await proxy.recorded(1)

    sent = provider.asked[0].headers
    assert sent["authorization"] == f"Bearer {HELD}"
    (listed,) = json.loads((await keys("list", "--json")).stdout)
    assert (listed["name"], listed["today"]["tokens"], listed["month"]["dollars"]) == ("ci", 6200, 0.008)

    assert (await keys("revoke", "ci")).exit_code == 0
    for agent in agents:
        with pytest.raises(UNAUTHORIZED, match="revoked"):
            await agent.run()
    assert len(provider.asked) == 2
    kept = str(logs).encode() + b"".join(path.read_bytes() for path in file.parent.glob("loopstop.db*"))
    assert key not in str(sent)
    assert key.encode() not in kept
    assert HELD.encode() not in kept


async def test_nothing_but_an_issued_key_on_a_metered_path_reaches_the_provider(
    provider, start_proxy, http, file, keys
):
    issued = {"authorization": "Bearer " + (await keys("create", "ci")).stdout.strip()}
    proxy = await start_proxy(config=file, upstream="main")
    body = {"model": "scripted", "input": "text"}

    assert (await http.post(f"{proxy.url}/v1/embeddings", json=body)).status_code == 401
    assert (await http.post(f"{proxy.url}/v1/batches", json=body, headers=issued)).status_code == 403
    assert (await http.get(f"{proxy.url}/v1/chat/completions", headers=issued)).status_code == 403
    unpriced = await http.post(f"{proxy.url}/v1/embeddings", json=body | {"model": "gpt-99"}, headers=issued)
    assert 'prices."gpt-99"' in unpriced.json()["error"]["message"]
    assert not provider.asked
    assert (await http.post(f"{proxy.url}/v1/embeddings", json=body, headers=issued)).status_code == 200


async def test_a_key_tied_to_azure_goes_there_with_azures_path_and_header(provider, start_proxy, file, keys):
    async with Provider() as azure:
        origin = azure.url.removesuffix("/v1")
        added = f'upstreams.azure = {{ url = "{origin}", key_file = "key", provider = "azure" }}'
        file.write_text(file.read_text() + added)
        key = (await keys("create", "bot", "--upstream", "azure")).stdout.strip()
        proxy = await start_proxy(config=file, upstream="main")
        async with openai.AsyncAzureOpenAI(azure_endpoint=proxy.url, api_key=key, api_version="2024-10-21") as client:
            await client.chat.completions.create(model="support", messages=[{"role": "user", "content": "Hi"}])

    (asked,) = azure.asked
    assert asked.path == "/openai/deployments/support/chat/completions?api-version=2024-10-21"
    assert (asked.headers["api-key"], asked.headers.get("authorization"), provider.asked) == (HELD, None, [])


async def test_the_list_shows_each_key_and_needs_no_providers_key(file, keys):
    assert "no keys yet" in (await keys("list")).stdout
    Path(file.parent, "key").unlink()
    file.write_text(file.read_text() + f'keys."[own]".sha256 = "{"0" * 64}"')
    await keys("create", "ci")
    await keys("revoke", "ci")
    await keys("create", "ci", "--upstream", "main")
    await keys("create", "old")
    await keys("revoke", "old")

    rows = [line.split()[:4] for line in (await keys("list")).stdout.splitlines()[1:]]
    assert rows == [
        ["[own]", "configured", "default", "$0.00"],
        ["ci", "issued", "main", "$0.00"],
        ["old", "revoked", "default", "$0.00"],
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["create", "ci"], "is in use"),
        (["create", "CI"], 'spells this name "ci"'),
        (["create", "two words"], "64 letters, digits"),
        (["create", "new", "--upstream", "man"], 'did you mean "main"?'),
        (["revoke", "cii"], 'did you mean "ci"?'),
    ],
)
async def test_a_mistake_gets_one_clear_line(keys, arguments, message):
    await keys("create", "ci")
    result = await keys(*arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr


async def test_revoking_in_a_mistyped_store_creates_none(keys, tmp_path):
    result = await keys("revoke", "ci", "--db", str(tmp_path / "typo.db"))
    assert "there is no store at" in result.stderr
    assert not (tmp_path / "typo.db").exists()
