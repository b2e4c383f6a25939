"""A real server and a real model: llama.cpp with SmolLM2-135M-Instruct, in all three dialects."""

import asyncio

import pytest

from tests.clients.llama import llama_server

pytestmark = pytest.mark.timeout(900)

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
STORY = "Write a very long story about a lighthouse keeper."


@pytest.fixture(scope="module")
def llama():
    """The server's origin."""
    with llama_server(MODEL) as origin:
        yield origin


async def ask(agent, task):
    """The text of the answer."""
    if agent.dialect != "responses" or not agent.stream:
        return (await agent.run(task)).text
    # llama.cpp's events have no `output_index`, so the SDK's stream helper fails even without a proxy.
    events = [event async for event in await agent.client.responses.create(input=task, stream=True, **agent.options)]
    text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    assert (events[-1].type, events[-1].response.output_text) == ("response.completed", text)
    return text


async def test_an_answer_passes_as_the_server_gave_it(llama, start_proxy, make_agent, dialect, stream):
    proxy = await start_proxy(upstream=f"{llama}/v1")

    text = await ask(make_agent(proxy, dialect, stream=stream, tools={}), QUESTION)

    assert text == "The capital of France is Paris."
    (record,) = await proxy.recorded(1)
    assert (record.action, record.estimated) == ("pass", False)
    assert record.spend.tokens == 45  # the server's own count, cached tokens included


@pytest.mark.parametrize(("budget", "reason"), [({"tokens": 100}, "tokens"), ({"time": "5s"}, "time")])
async def test_a_real_stream_is_cut_by_a_budget(llama, start_proxy, make_agent, http, dialect, budget, reason):
    proxy = await start_proxy(upstream=f"{llama}/v1", policy={"run": budget})
    agent = make_agent(proxy, dialect, stream=True, tools={}, extra_body={"ignore_eos": True})

    story, mark, _ = (await ask(agent, STORY)).partition("[loopstop]")

    assert story.strip()
    assert mark
    (record,) = await proxy.recorded(1)
    assert (record.action, record.reason) == ("stop", reason)
    async with asyncio.timeout(10):  # the server stops generating
        while (await http.get(f"{llama}/slots")).json()[0]["is_processing"]:
            await asyncio.sleep(0.1)
