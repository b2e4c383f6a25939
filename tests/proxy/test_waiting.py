"""A client that gives up on a wait of the proxy's gets past it with a retry. The models are scripted."""

import asyncio

import pytest

from tests.provider import Call, Reply, stubborn

NEVER = 60  # seconds
PATIENCE = 0.5


def slow_when(is_slow):
    usual = stubborn()
    return lambda asked: Reply("Late.", delay=NEVER) if is_slow(asked) else usual(asked)


# For each wait: the policy, the model, and the tool's result.
WAITS = {
    "opinion": ({}, stubborn(), "42"),
    "judge": ({"judge": {}}, slow_when(lambda asked: "x-loopstop-aside" in asked.headers), "42"),
    "backoff": ({"tools": {"*": {"backoff": "60s"}}}, stubborn(), "Error: 503"),
    "refusal": (
        {"tools": {"*": {"attempts": 1}}, "fold": False},
        slow_when(lambda asked: b"discarded" in asked.body),
        "Error: no",
    ),
    "rescue": (
        {"profile": "strict", "identical_calls": "none", "rescue": {"model": "gpt-4o"}},
        slow_when(lambda asked: asked.model == "gpt-4o"),
        "42",
    ),
}


async def gives_up(agent):
    try:
        await asyncio.wait_for(agent.step(), PATIENCE)
    except TimeoutError:
        return True
    return False


@pytest.mark.parametrize("wait", WAITS)
async def test_a_retry_on_another_replica_is_not_kept_waiting_again(provider, start_proxy, make_agent, wait):
    policy, provider.script, result = WAITS[wait]
    provider.opinion, tools = lambda _: Reply("WORKING", delay=NEVER), {"search": lambda _: result}
    first, second = [make_agent(await start_proxy(policy=policy), tools=tools) for _ in range(2)]
    first.say("Find it.")
    while not await gives_up(first):
        assert len(first.heard) < 6
    second.history = first.history
    assert (await asyncio.wait_for(second.step(), 5)).calls


async def test_a_retry_is_known_even_if_its_history_is_not(provider, proxy, make_agent):
    provider.script, provider.opinion = stubborn(), lambda _: Reply("WORKING", delay=NEVER)
    direct, agent = make_agent(provider), make_agent(proxy)
    await direct.run(limit=5)
    agent.history = direct.history
    assert await gives_up(agent)
    assert (await asyncio.wait_for(agent.step(), 5)).calls


async def test_a_request_that_was_answered_gets_its_opinion_when_it_is_sent_again(provider, proxy, make_agent):
    provider.script = lambda _: Reply(calls=[Call("search", {"page": 1})])
    provider.opinion, agent = lambda _: Reply("WORKING"), make_agent(proxy)
    await agent.run(limit=4)
    del agent.history[-2:]
    await agent.step()
    assert len(provider.opinions) == 2
