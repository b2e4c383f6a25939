"""The configuration at work in a running proxy."""

import asyncio

import openai
import pytest

from loopstop.proxy.routing.keys import sha256_of
from tests.provider import Provider, Reply

COUNTING = " ".join(f"word{number * number}" for number in range(80))


async def test_an_open_stream_outlives_a_reload_that_changes_its_upstream(provider, start_proxy, make_agent, tmp_path):
    file = tmp_path / "loopstop.toml"
    file.write_text(f'upstream = "{provider.url}"')
    proxy = await start_proxy(config=file, upstream=None)
    provider.script = lambda asked: Reply(COUNTING, gap=0.02) if asked.json.get("stream") else Reply("Old.")
    streaming = asyncio.create_task(make_agent(proxy, stream=True).run())
    async with asyncio.timeout(10), Provider([Reply("New.")]) as other:
        while not (provider.asked and provider.asked[0].sent):
            await asyncio.sleep(0.01)
        file.write_text(f'upstream = "{other.url}"')
        while (await make_agent(proxy).run()).text != "New.":
            await asyncio.sleep(0.05)
        assert (await streaming).text == COUNTING


async def test_the_proxy_is_degraded_while_its_file_is_not_in_force(provider, start_proxy, http, tmp_path):
    (file := tmp_path / "loopstop.toml").write_text("[policy]")
    proxy = await start_proxy(config=file)

    async def health_once(status):
        async with asyncio.timeout(10):
            while (health := (await http.get(f"{proxy.url}/healthz")).json())["status"] != status:
                await asyncio.sleep(0.05)
        return health

    with_key = f'unknown_keys = "forward"\n[upstreams.opinions]\nurl = "{provider.url}"\n'
    file.write_text(f'{with_key}key_env = "A_VARIABLE_THAT_THE_PROXY_LACKS"')
    assert (await health_once("degraded"))["configuration"] == "not reloaded"
    (tmp_path / "opinion.key").write_text("sk-opinions\n")
    file.write_text(f'{with_key}key_file = "opinion.key"')
    assert "configuration" not in await health_once("ok")


async def test_each_request_reaches_only_the_upstream_of_its_style_or_its_key(provider, start_proxy, make_agent):
    async with Provider() as claude, Provider() as private:
        proxy = await start_proxy(
            anthropic_upstream=claude.url.removesuffix("/v1"),
            upstreams={"private": {"url": private.url}},
            keys={"team": {"sha256": sha256_of("team-key"), "upstream": "private"}},
        )
        await make_agent(proxy, "responses", key="sk-proj-1").run()
        agent = make_agent(proxy, "messages", key="sk-ant-1")
        await agent.run()
        await agent.client.models.list()
        await make_agent(proxy, "messages", key="team-key").run()
        with pytest.raises(openai.AuthenticationError, match="did not send this key"):
            await make_agent(proxy, "chat", key="sk-ant-1").run()

    assert [(asked.path, asked.headers["authorization"]) for asked in provider.asked] == [
        ("/v1/responses", "Bearer sk-proj-1")
    ]
    assert [asked.path for asked in claude.asked] == ["/v1/messages", "/v1/models"]
    assert [asked.headers["authorization"] for asked in private.asked] == ["Bearer team-key"]
