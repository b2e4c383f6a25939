"""An agent that setup has pointed at the proxy names its own upstream in its base URL."""

import pytest

from loopstop.proxy.routing.keys import sha256_of
from tests.provider import Provider, Reply

NAME = "agent-0123abcd"
BODY = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hello"}]}


@pytest.fixture
async def gateway(provider):
    async with Provider() as gateway:
        gateway.script = provider.script = [Reply("Hello.")]
        yield gateway


async def test_only_requests_that_name_the_upstream_go_there(provider, gateway, start_proxy, http):
    proxy = await start_proxy(upstreams={NAME: {"url": gateway.url}})
    for path in (f"/{NAME}", "/v1", f"/{NAME}"):
        assert (await http.post(f"{proxy.url}{path}/chat/completions", json=BODY)).status_code == 200
    assert [asked.path for asked in gateway.asked] == ["/v1/chat/completions"] * 2
    assert len(provider.asked) == 1


async def test_without_its_upstream_a_request_goes_nowhere(provider, proxy, http):
    assert (await http.post(f"{proxy.url}/{NAME}/chat/completions", json=BODY)).status_code == 403
    assert not provider.asked


async def test_a_key_that_has_an_upstream_cannot_choose_another(provider, gateway, start_proxy, http):
    upstreams = {NAME: {"url": gateway.url}, "own": {"url": provider.url}}
    proxy = await start_proxy(upstreams=upstreams, keys={"bot": {"sha256": sha256_of("sk-test"), "upstream": "own"}})
    await http.post(f"{proxy.url}/{NAME}/chat/completions", json=BODY)
    assert (len(provider.asked), len(gateway.asked)) == (1, 0)
