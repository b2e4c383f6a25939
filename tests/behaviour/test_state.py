"""Responses, where the provider holds the history."""

import pytest

from tests.provider import Call, Reply, diligent, stubborn

STATES = ("chain", "reference", "conversation")
QUESTION = "Never mind. What is the capital of France?"


@pytest.mark.parametrize("state", STATES)
async def test_a_healthy_run_is_one_untouched_run(provider, proxy, make_agent, state, stream):
    provider.script = diligent(4, thinking="One more page.")
    agent = make_agent(proxy, "responses", stream=stream, state=state)
    await agent.run()
    assert [asked.body for asked in provider.asked] == agent.sent
    records = await proxy.recorded(5)
    assert [record.step for record in records] == [0, 1, 2, 3, 4]
    assert len({record.run for record in records}) == 1


@pytest.mark.parametrize("state", STATES)
async def test_a_loop_is_ended_and_the_conversation_goes_on(provider, proxy, make_agent, state, stream):
    provider.script = stubborn(thinking="Once more.")
    agent = make_agent(proxy, "responses", stream=stream, state=state)
    assert "[loopstop]" in (await agent.run()).text
    notices = provider.asked[-1].notices
    assert notices.count(notices[0]) == 1

    provider.script = [Reply("Paris.")]
    last = await agent.run(QUESTION)
    assert (last.text, last.action) == ("Paris.", "pass")
    results = [said.text for said in provider.asked[-1].history if said.role == "tool"]
    stays_folded = state == "reference"  # a chain goes on from the last answer that the client took from the model
    assert results == ["No results found."] * (1 if stays_folded else len(agent.heard) - 2)
    assert (await agent.run("And of Spain?")).action == "pass"


@pytest.mark.parametrize("state", ["chain", "reference"])
async def test_the_conversation_goes_on_from_a_cut(provider, start_proxy, make_agent, state):
    stalling = Reply("So far so good.", thinking="Hm.", fault="stall", after=11)
    provider.script = [Reply(calls=[Call("search")]), stalling, Reply("Paris.")]
    agent = make_agent(await start_proxy(policy={"run": {"time": "0.3s"}}), "responses", stream=True, state=state)
    cut = await agent.run()
    assert cut.text.startswith("So far") and "[loopstop]" in cut.text

    assert (await agent.run(QUESTION)).text == "Paris."
    assert [said.text for said in provider.asked[-1].history if said.role == "tool"] == ["No results found."]


async def test_a_chain_goes_on_after_a_restart_without_the_lost_text(provider, start_proxy, make_agent):
    provider.script = stubborn(closing=None)
    first = await start_proxy()
    stop = await make_agent(first, "responses", state="chain").run()
    await first.stop()

    provider.script = [Reply("Paris.")]
    successor = make_agent(await start_proxy(), "responses", state="chain", previous_response_id=stop.final.id)
    assert (await successor.run(QUESTION)).text == "Paris."
    history = provider.asked[-1].history
    assert history[0].text == "Find the quarterly report."
    assert "not kept" in [said.text for said in history if said.role == "tool"][-1]


@pytest.mark.parametrize("state", ["chain", "reference"])
async def test_calls_go_on_when_finish_is_taken_from_among_them(provider, start_proxy, make_agent, state, stream):
    calls = [Call("read", {"page": 1}), Call("finish", {"answer": "Too early."})]
    provider.script = [Reply("Both.", calls, thinking="Hm."), Reply("Done.")]
    agent = make_agent(await start_proxy(profile="strict"), "responses", stream=stream, state=state)
    assert (await agent.run()).text == "Done."
    assert provider.asked[-1].history[-1].answers == agent.heard[0].calls[0].id


async def test_nothing_in_a_stored_conversation_is_discarded(provider, proxy, make_agent, stream):
    provider.script = stubborn()
    agent = make_agent(proxy, "responses", stream=stream, state="conversation")
    await agent.run()
    assert len(provider.asked) == len(agent.heard)


@pytest.mark.parametrize("closing", [None, Reply("Overloaded.", status=503)], ids=["calls again", "fails"])
async def test_a_stored_conversation_gets_the_results_that_it_missed(provider, proxy, make_agent, closing):
    provider.script = lambda asked: closing if closing and not asked.tools else stubborn(closing=None)(asked)
    agent = make_agent(proxy, "responses", state="conversation")
    assert "[loopstop]" in (await agent.run()).text
    provider.script = [Reply("Paris.")]
    assert (await agent.run(QUESTION)).text == "Paris."


async def test_a_background_response_is_charged_once_when_fetched(provider, proxy, make_agent):
    provider.script = [Reply("Done.", input_tokens=700, output_tokens=300)]
    client = make_agent(proxy, "responses").client
    queued = await client.responses.create(model="gpt-4o-mini", input="Take your time.", background=True)
    assert queued.status == "queued"
    for _ in range(3):
        assert (await client.responses.retrieve(queued.id)).output_text == "Done."
    await proxy.stop()
    assert sum(record.spend.tokens for record in proxy.records) == 1000


async def test_a_loop_of_background_responses_is_ended(provider, proxy, make_agent):
    provider.script = stubborn()
    client = make_agent(proxy, "responses").client
    request = {"model": "gpt-4o-mini", "background": True, "tools": [{"type": "function", "name": "search"}]}
    chain = {"input": "Find the report."}
    for _ in range(15):
        response = await client.responses.create(**request, **chain)
        if response.status == "queued":
            response = await client.responses.retrieve(response.id)
        call = response.output[-1]
        if call.type != "function_call":
            break
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "No results found."}
        chain = {"input": [result], "previous_response_id": response.id}
    assert call.type == "message"
    assert provider.asked[-2].notices or provider.asked[-1].notices
