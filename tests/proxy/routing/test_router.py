"""A remembered route is never one that the request would not get anew."""

import itertools

import pytest

from loopstop.engine.errors import DeniedError
from loopstop.proxy.routing import credentials
from loopstop.proxy.routing.keys import identify, new_key, sha256_of
from loopstop.proxy.routing.router import Router
from loopstop.proxy.routing.routes import destination
from loopstop.store import issued_keys
from loopstop.store.issued_keys import IssuedKey

pytestmark = pytest.mark.parametrize("db", ["sqlite"], indirect=True)

CHAT = "/v1/chat/completions"
LOCAL = "http://127.0.0.1:1/v1"
KEYS = [
    {},
    {"authorization": "Bearer sk-proj-one"},
    {"authorization": "Bearer sk-proj-two"},
    {"authorization": "Bearer a.token.of-a-sign-in"},
    {"authorization": "Bearer sk-proj-one", "x-api-key": "sk-ant-api03-three"},
    {"x-api-key": "sk-ant-oat01-four"},
    {"api-key": "sk-proj-one"},
    {"x-goog-api-key": "five"},
]
SIGNS = [{}, {"anthropic-version": "2023-06-01"}, {"chatgpt-account-id": "a"}, {"copilot-integration-id": "b"}]


async def outcome(routing):
    try:
        return await routing
    except DeniedError as error:
        return error.code


async def test_each_request_is_routed_as_if_it_were_the_first(configure, store):
    async def anew(config, method, path, query, headers):
        caller = await identify(headers, config, store, query)
        return caller, destination(config, caller, path, query, headers, method)

    router = Router(store)
    for config in (configure(), configure("policy.run.rounds = 3", upstream=LOCAL)):
        requests = itertools.product((CHAT, "/v1/messages", "/v1/../x"), ("", "beta=true", "key=six"), KEYS, SIGNS)
        for path, query, keys, signs in 2 * list(requests):
            request = config, "POST", path, query, keys | signs | {"user-agent": "any"}
            assert await outcome(router.route(*request)) == await outcome(anew(*request))


async def test_a_revoked_key_is_refused_at_once(configure, store):
    router, key = Router(store), new_key()
    config = configure(f'upstreams.local.url = "{LOCAL}"')
    await issued_keys.add(store, IssuedKey(sha256_of(key), "bot", "local", 0.0))
    request = config, "POST", CHAT, "", {"authorization": f"Bearer {key}"}
    assert (await router.route(*request))[0].name == "bot"
    await issued_keys.revoke(store, "bot", 1.0)
    assert await outcome(router.route(*request)) == "invalid_api_key"


async def test_a_key_that_becomes_the_admin_token_no_longer_goes_upstream(configure, store, tmp_path):
    router, key = Router(store), "a-key-that-is-long-enough-to-be-a-token"
    request = configure('dashboard.token_file = "token"', upstream=LOCAL), "POST", CHAT, "", {"api-key": key}
    assert (await router.route(*request))[0].key == sha256_of(key)
    (tmp_path / "token").write_text(key)
    credentials._admin_token.cache_clear()  # as after a second
    assert await outcome(router.route(*request)) == "invalid_api_key"


async def test_no_key_is_remembered(configure, store):
    router, config = Router(store), configure()
    for query, keys in itertools.product(("", "key=sk-proj-one"), KEYS):
        await outcome(router.route(config, "POST", CHAT, query, keys))
    assert router._known
    assert "sk-" not in repr(router._known)
