"""Claude on Bedrock and Vertex AI, with Anthropic's clients for them. The model is scripted."""

import json

import anthropic
import pytest

from loopstop.guard.spending.spend import DOLLAR
from loopstop.proxy.http import response
from tests.behaviour.test_cuts import FIRST, OVERLONG, closed
from tests.behaviour.test_declarations import batch
from tests.behaviour.test_folding import FOUND, copying
from tests.commands import loopstop
from tests.provider import Call, Reply, diligent, stubborn
from tests.provider.clouds import MODELS, frame
from tests.provider.script import declaring

ARN = "arn:aws:bedrock:us-east-1:123456789012"
OTHER_MODELS = {
    "bedrock": f"{ARN}:inference-profile/us.anthropic.claude-opus-5-5",
    "vertex": "claude-opus-5-5@20261101",
}
USAGE = {"input_tokens": 100_000, "output_tokens": 180_000}  # which cost as much as a million tokens of input


@pytest.fixture(params=MODELS)
def cloud(request):
    return request.param


async def test_a_healthy_run_passes_both_ways_byte_for_byte(provider, proxy, make_agent, cloud, stream):
    provider.script, agent, received = diligent(thinking="On."), make_agent(proxy, cloud, stream=stream), []

    async def record(reply):
        received.append(await reply.aread())

    agent.http.event_hooks["response"].insert(0, record)
    assert (await agent.run()).text == "All pages are read."

    assert [(asked.body, asked.sent) for asked in provider.asked] == list(zip(agent.sent, received, strict=True))
    assert {(each.dialect, each.model, each.action) for each in proxy.records} == {(cloud, MODELS[cloud], "pass")}
    assert proxy.records[-1].run_spend.tokens == sum(sum(asked.usage.values()) for asked in provider.asked)


async def test_a_loop_gets_notices_an_opinion_and_a_clean_ending(provider, proxy, make_agent, cloud, stream):
    provider.script = stubborn(closing=None, thinking="Once more.")
    last = await make_agent(proxy, cloud, stream=stream).run()

    assert "[loopstop]" in last.text and last.final.stop_reason == "end_turn"
    assert provider.asked[-1].notices
    assert {(asked.model, asked.json["stream"]) for asked in provider.opinions} == {(MODELS[cloud], False)}


async def test_a_batch_finishes_on_an_opinion(provider, proxy, make_agent, cloud):
    provider.script, provider.opinion = batch(20), lambda asked: Reply("WORKING")
    assert (await make_agent(proxy, cloud, stream=True).run()).text == "All done."


async def test_a_batch_finishes_on_a_declaration(provider, start_proxy, make_agent, cloud):
    provider.script, proxy = declaring(batch(20)), await start_proxy(policy={"opinion": {"enabled": False}})
    agent = make_agent(proxy, cloud, stream=True, tools={"search": lambda _: "Nothing yet."})
    assert (await agent.run()).text == "All done."
    assert any("Repeating on purpose" in heard.text for heard in agent.heard)


async def test_a_refused_loop_is_folded(provider, proxy, make_agent, cloud):
    provider.script, agent = copying, make_agent(proxy, cloud, stream=True)
    assert (await agent.run()).text == FOUND
    assert [heard.action for heard in agent.heard] == ["pass"] * 3 + ["refusal"] + ["pass"] * 3


@pytest.mark.parametrize("status", [200, 403], ids=["helps", "is not enabled"])
async def test_a_rescue_goes_to_the_stronger_models_path(provider, start_proxy, make_agent, cloud, stream, status):
    strong, looping = OTHER_MODELS[cloud], stubborn()
    provider.script = lambda asked: Reply(FOUND, status=status) if asked.model == strong else looping(asked)
    proxy = await start_proxy(policy={"rescue": {"model": strong}})
    last = await make_agent(proxy, cloud, stream=stream).run()

    assert {asked.json["stream"] for asked in provider.asked if asked.model == strong} == {stream}
    assert (last.text == FOUND) if status == 200 else ("I found nothing." in last.text)


@pytest.mark.parametrize("aside", ["opinion", "judge"])
async def test_an_aside_can_go_to_another_model(provider, start_proxy, make_agent, cloud, aside):
    provider.script, model = stubborn(), OTHER_MODELS[cloud]
    await make_agent(await start_proxy(policy={aside: {"enabled": True, "model": model}}), cloud, stream=True).run()
    asides = [each for each in provider.asked + provider.opinions if each.headers.get("x-loopstop-aside") == aside]
    assert {(asked.model, asked.json["stream"]) for asked in asides} == {(model, False)}


@pytest.mark.parametrize("is_same", [True, False], ids=["the same cloud", "another upstream"])
async def test_an_opinion_can_use_a_key_that_the_proxy_holds(
    provider, start_proxy, make_agent, cloud, is_same, monkeypatch
):
    monkeypatch.setenv("HELD", "held")
    url = provider.url if is_same else provider.url.replace("/v1", "/other")
    settings = {"upstreams": {"own": {"url": url, "key_env": "HELD"}}, "unknown_keys": "forward"}
    provider.script, proxy = stubborn(), await start_proxy(policy={"opinion": {"upstream": "own"}}, **settings)
    await make_agent(proxy, cloud, stream=True, key="token").run()

    assert {asked.dialect for asked in provider.opinions} == {cloud if is_same else "messages"}
    assert "held" in str(provider.opinions[0].headers) and "token" not in str(provider.opinions[0].headers)


async def test_a_stream_is_cut_when_the_tokens_run_out(provider, start_proxy, make_agent, cloud):
    provider.script, proxy = [FIRST, OVERLONG["call"]], await start_proxy(policy={"run": {"tokens": 1800}})
    last = await make_agent(proxy, cloud, stream=True).run()

    assert "[loopstop]" in last.text and not last.calls
    await closed(provider.asked[1])
    assert 1800 <= (await proxy.recorded(2))[1].run_spend.tokens < 2600


@pytest.mark.parametrize(("fault", "words"), [("reset", "broke off"), ("error", "the model failed")])
async def test_a_stream_that_breaks_is_an_error(provider, proxy, make_agent, cloud, fault, words):
    provider.script = [Reply("One two three.", fault=fault, after=3)]
    with pytest.raises(anthropic.APIError, match=words):
        await make_agent(proxy, cloud, stream=True).run()
    assert (await proxy.recorded(1))[0].spend.tokens


async def test_an_error_has_the_fields_that_awss_clients_read(start_proxy, make_agent):
    proxy = await start_proxy(policy={"run": {"rounds": 0}, "on_stop": "error"})
    with pytest.raises(anthropic.APIStatusError) as raised:
        await make_agent(proxy, "bedrock", stream=True).run()
    assert (raised.value.status_code, raised.value.body["__type"]) == (402, "ValidationException")
    assert "[loopstop]" in raised.value.body["message"]


async def test_keep_alives_do_not_disturb_a_binary_stream(provider, proxy, make_agent, monkeypatch):
    monkeypatch.setattr(response, "KEEP_ALIVE_SECONDS", 0.01)
    provider.script, agent = (
        [Reply(calls=[Call("read", {"page": 1})], gap=0.03)],
        make_agent(proxy, "bedrock", stream=True),
    )
    agent.http.event_hooks["response"].append(lambda reply: reply.aread())
    assert (await agent.run(limit=1)).calls[0].arguments == {"page": 1}
    assert b"keepAlive" in agent.replies[0].content


@pytest.mark.parametrize(
    ("cloud", "model", "dollars"),
    [
        ("bedrock", "us.anthropic.claude-haiku-4-5-20251001-v1:0", 1.1),
        ("bedrock", "global.anthropic.claude-haiku-4-5-20251001-v1:0", 1),
        ("bedrock", "ap-new.anthropic.claude-opus-5-5", 4.4),
        ("bedrock", f"{ARN}:inference-profile/global.anthropic.claude-opus-5-5", 4),
        ("bedrock", f"{ARN}:application-inference-profile/abc123", 1),
        ("vertex", "claude-haiku-4-5@20251001", 1),
        ("vertex", "claude-opus-4@20250514", 15),
    ],
)
async def test_a_clouds_name_for_a_model_has_its_price(provider, proxy, make_agent, cloud, model, dollars):
    provider.script = [Reply("Hello.", fields={"model": "claude-haiku-4-5-20251001"}, **USAGE)]
    await make_agent(proxy, cloud, model=model, max_tokens=200_000, stream=True).run()
    [record] = await proxy.recorded(1)
    assert (record.model, record.spend.money) == (model, round(dollars * DOLLAR))


async def test_the_default_dollar_limit_holds_for_a_profile_that_does_not_show_its_model(provider, proxy, make_agent):
    provider.script = diligent(30, fields={"model": "claude-opus-4-1"}, **USAGE)
    model = f"{ARN}:application-inference-profile/abc123"
    last = await make_agent(proxy, "bedrock", model=model, max_tokens=200_000, stream=True).run()
    assert "[loopstop]" in last.text and proxy.records[-1].reason == "dollars"


async def test_a_run_goes_on_under_a_new_access_token(provider, proxy, make_agent):
    provider.script, agent = stubborn(thinking="Once more."), make_agent(proxy, "vertex", key="ya29.first")
    await agent.run(limit=3)
    agent.client.access_token = "ya29.second"
    while (await agent.step()).calls:
        pass
    assert (len({each.key for each in proxy.records}), len({each.run for each in proxy.records})) == (2, 1)
    assert provider.opinions and not any(each.notional for each in proxy.records)


async def test_a_saved_request_can_be_replayed(provider, make_agent, cloud, tmp_path):
    provider.script, agent = stubborn(), make_agent(provider, cloud)
    await agent.run(limit=15)
    (tmp_path / "request.json").write_bytes(agent.sent[-1])
    ran = await loopstop("replay", "--json", str(tmp_path / "request.json"))
    assert json.loads(ran.out).items() >= {"steps": 14, "asked": 3, "reason": "loop"}.items()


async def test_converse_is_metered_and_said_to_be_unguarded(provider, proxy, http, logged, stream):
    usage = {"inputTokens": 400_000, "outputTokens": 100_000, "cacheReadInputTokens": 1_000_000}
    sent = [frame("messageStop", {"stopReason": "end_turn"}), frame("metadata", {"usage": usage})]
    provider.script = [Reply(raw=sent if stream else [json.dumps({"usage": usage}).encode()])]
    url = f"{proxy.url}/model/global.anthropic.claude-haiku-4-5-20251001-v1%3A0/converse{'-stream' * stream}"
    answer = await http.post(url, json={"messages": [{"role": "user", "content": [{"text": "Hello."}]}]})

    assert answer.content == provider.asked[0].sent
    [record] = await proxy.recorded(1)
    assert (record.spend.tokens, record.spend.money) == (1_500_000, DOLLAR)
    await proxy.stop()
    assert "unguarded" in logged.getvalue()
