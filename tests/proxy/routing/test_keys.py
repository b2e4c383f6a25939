import pytest

from loopstop.engine.errors import DeniedError
from loopstop.proxy.routing.keys import identify, new_key, sha256_of
from loopstop.store import issued_keys, open_store
from loopstop.store.issued_keys import IssuedKey

CONFIGURED = f'[keys.ci]\nsha256 = "{sha256_of("sk-ci")}"\npolicy.day.tokens = 5\n'


async def issue(store, name, upstream=None):
    key = new_key()
    assert await issued_keys.add(store, IssuedKey(sha256_of(key), name, upstream, 0.0))
    return {"authorization": f"Bearer {key}"}


async def denial(*arguments):
    with pytest.raises(DeniedError) as raised:
        await identify(*arguments)
    return raised.value


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
@pytest.mark.parametrize(
    "headers",
    [
        {"authorization": "Bearer sk-ci"},
        {"authorization": "bearer  sk-ci "},
        {"x-api-key": "sk-ci"},
        {"api-key": "sk-ci", "authorization": "Bearer <missing API key>"},
        {"api-key": "a-way-around-the-budget", "authorization": "Bearer sk-ci"},
    ],
)
async def test_a_configured_key_is_recognised_however_it_is_sent(configure, store, headers):
    caller = await identify(headers, configure(CONFIGURED), store)
    assert (caller.key, caller.name, caller.issued, caller.policy.day.tokens) == (sha256_of("sk-ci"), "ci", False, 5)


async def test_unknown_keys_pass_until_the_proxy_holds_a_providers_key(configure, store, monkeypatch):
    monkeypatch.setenv("HELD", "sk-held")
    assert (await identify({"x-api-key": "sk-1"}, configure(), store)).key == sha256_of("sk-1")
    assert (await identify({}, configure(), store)).key == sha256_of("")

    holding = configure(CONFIGURED + '[upstreams.openai]\nkey_env = "HELD"')
    for headers in ({}, {"x-api-key": "sk-1"}, {"x-api-key": "sk-held"}, {"x-api-key": new_key()}):
        assert (await denial(headers, holding, store)).status == 401
    assert not (await identify({"x-api-key": "sk-ci"}, holding, store)).issued


async def test_an_issued_key_gets_the_policy_and_upstream_under_its_name(configure, store):
    headers = await issue(store, "bot", "openai")
    assert (await identify(headers, configure(), store)).upstream == "openai"
    caller = await identify(headers, configure('keys.bot = { upstream = "anthropic", policy.run.rounds = 3 }'), store)
    assert (caller.name, caller.issued, caller.upstream, caller.policy.run.rounds) == ("bot", True, "anthropic", 3)


async def test_a_revocation_by_another_process_holds_from_the_next_request(configure, db, store):
    headers = await issue(store, "bot")
    await identify(headers, configure(), store)
    other = await open_store(db)
    assert await issued_keys.revoke(other, "bot", 1.0)
    await other.close()

    assert "revoked" in (await denial(headers, configure(), store)).message
    assert (await identify(await issue(store, "bot"), configure(), store)).issued


async def test_while_the_store_is_down_only_keys_last_seen_valid_go_on(configure, store):
    seen, unseen, revoked = [await issue(store, name) for name in ("seen", "unseen", "revoked")]
    for headers in (seen, revoked):
        await identify(headers, configure(), store)
    await issued_keys.revoke(store, "revoked", 1.0)
    await denial(revoked, configure(), store)
    await store.close()

    assert (await identify(seen, configure(), store)).name == "seen"
    assert [(await denial(headers, configure(), store)).status for headers in (unseen, revoked)] == [503, 503]
