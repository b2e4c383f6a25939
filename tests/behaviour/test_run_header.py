"""Every response to a request of a run names that run."""

import anthropic
import openai
import pytest
from google.genai.errors import APIError

from loopstop.proxy.http import response
from tests.provider import Reply, diligent, stubborn

REFUSED = (openai.APIStatusError, anthropic.APIStatusError, APIError)

every_dialect = pytest.mark.parametrize("dialect", ["chat", "responses", "messages", "gemini", "bedrock", "vertex"])


def runs_named_to(agent):
    return {int(reply.headers["x-loopstop-run"]) for reply in agent.replies}


@every_dialect
@pytest.mark.parametrize("script", [diligent(2), stubborn(), stubborn(closing=None)], ids=["pass", "finish", "stop"])
async def test_an_answer(provider, proxy, make_agent, dialect, stream, script):
    provider.script = script
    agent = make_agent(proxy, dialect, stream=stream)
    await agent.run()
    assert runs_named_to(agent) == {proxy.records[0].run}


@every_dialect
@pytest.mark.parametrize(
    ("settings", "status"),
    [
        ({}, 429),
        ({"policy": {"day": {"rounds": 0}}}, 402),
        ({"policy": {"user": {"day": {"rounds": 0}}}}, 402),
        ({"upstream_timeout": "0.05s"}, 504),
    ],
    ids=["provider", "key", "user", "silence"],
)
async def test_an_error(provider, start_proxy, make_agent, dialect, stream, settings, status):
    provider.script = [Reply("Slow down.", status=429, delay=1 if status == 504 else 0)]
    proxy = await start_proxy(**settings)
    agent = make_agent(proxy, dialect, stream=stream, headers={"x-loopstop-user": "ann"})
    with pytest.raises(REFUSED):
        await agent.run()
    assert agent.replies[-1].status_code == status
    assert runs_named_to(agent) == {(await proxy.recorded(1))[0].run}


async def events_of(agent):
    """As a program gets them from its SDK."""
    client, asked = agent.client, agent.options | {"messages": [{"role": "user", "content": "Write a poem."}]}
    if agent.dialect == "chat":
        return [chunk async for chunk in await client.chat.completions.create(**asked, stream=True)]
    if agent.dialect == "messages":
        async with client.messages.stream(**asked) as stream:
            return [event async for event in stream]
    async with client.responses.stream(model=asked["model"], input=asked["messages"]) as stream:
        return [await stream.get_final_response()]


@pytest.mark.parametrize("dialect", ["chat", "responses", "messages", "bedrock", "vertex"])
@pytest.mark.parametrize(
    ("reply", "reason"),
    [(Reply("Again and again and again. " * 1000), "babble"), (Reply("One two three. " * 20, gap=0.05), "time")],
    ids=["babble", "time"],
)
async def test_a_stream_that_is_stopped_after_its_headers_has_them_again_at_its_end(
    provider, start_proxy, make_agent, dialect, reply, reason
):
    provider.script = [reply]
    limits = {"time": "1s"} if reason == "time" else {}
    proxy = await start_proxy(policy={"stop_message": "Sorry.", "run": limits})
    agent = make_agent(proxy, dialect)

    [late] = [event.headers for event in await events_of(agent) if hasattr(event, "headers")]
    assert agent.replies[-1].headers["x-loopstop-action"] == "pass"
    assert (late["x-loopstop-action"], late["x-loopstop-reason"]) == ("stop", reason)
    assert late["x-loopstop-run"] == str(proxy.records[0].run)


async def test_so_has_a_stream_that_was_only_kept_alive(provider, proxy, make_agent, monkeypatch):
    monkeypatch.setattr(response, "KEEP_ALIVE_SECONDS", 0.005)
    provider.script = stubborn(gap=0.005)
    last = await make_agent(proxy, "responses", stream=True).run()
    assert last.final.headers["x-loopstop-action"] == "finish"


async def test_a_fetched_response_and_a_compaction(provider, proxy, make_agent):
    provider.script = diligent(2)
    agent = make_agent(proxy, "responses")
    last = await agent.run()
    await agent.client.responses.compact(model="gpt-4o-mini", input=agent.history)
    queued = await agent.client.responses.create(model="gpt-4o-mini", input="Take your time.", background=True)
    await agent.client.responses.retrieve(queued.id)

    *_, compacted, created, fetched = (reply.headers["x-loopstop-run"] for reply in agent.replies)
    assert compacted == last.headers["x-loopstop-run"] != created == fetched
