"""Messages threads: the provider holds the history and the tools, and a thread cannot branch."""

import pytest

from tests.provider import Reply, diligent, stubborn


async def test_a_healthy_thread_is_one_untouched_run(provider, start_proxy, make_agent, stream):
    provider.script, proxy = diligent(thinking="Next."), await start_proxy()
    agent = make_agent(proxy, "messages", stream=stream, state="thread")
    assert (await agent.run()).text == "All pages are read."
    assert [asked.body for asked in provider.asked] == agent.sent
    assert [(record.run, record.step) for record in proxy.records] == [(proxy.records[0].run, n) for n in range(5)]


@pytest.mark.parametrize("limit", [{"rounds": 4}, {"tool_calls": 3}])
async def test_a_run_budget_holds(provider, start_proxy, make_agent, stream, limit):
    provider.script = diligent(20)
    agent = make_agent(await start_proxy(policy={"run": limit}), "messages", stream=stream, state="thread")
    assert "[loopstop]" in (await agent.run()).text
    assert len(provider.asked) <= 4


@pytest.mark.parametrize("profile", ["balanced", "strict"])
@pytest.mark.parametrize("closing", ["I found nothing.", None])
@pytest.mark.parametrize("restarts", [False, True])
async def test_a_loop_is_ended_and_the_thread_goes_on(
    provider, start_proxy, make_agent, stream, profile, closing, restarts
):
    provider.script, proxy = stubborn(thinking="Once more.", closing=closing), await start_proxy(profile=profile)
    agent = make_agent(proxy, "messages", stream=stream, state="thread")
    assert "[loopstop]" in (await agent.run(limit=12)).text
    if restarts:
        agent.client.base_url = (await start_proxy(profile=profile)).url
    provider.script = [Reply("Hello.")]
    assert (await agent.run("Now greet me.")).text == "Hello."
    assert provider.asked[-1].json["thread"]["type"] == "continue"


async def test_a_thread_that_is_sent_anew_gets_its_notices_back(provider, proxy, make_agent):
    provider.script, provider.opinion = stubborn(thinking="Once more."), lambda asked: Reply("WORKING")
    agent = make_agent(proxy, "messages", state="thread")
    await agent.run(limit=6)
    notices, agent.thread = provider.asked[-1].notices, agent.thread.fork()
    await agent.step()
    assert provider.asked[-1].json["thread"] == {"type": "create"}
    assert notices and provider.asked[-1].notices == notices
    assert len({record.run for record in proxy.records}) == 1
