"""The manual's recipes for a service with customers and for a team, run as they are written."""

import asyncio
import os
import re
import shlex
from pathlib import Path

import openai
import pytest

from tests.commands import loopstop
from tests.provider import Reply, stubborn
from tests.recipes import recipe

SERVICE, TEAM = "Serve many customers", "Cap a team's spend"
QUESTION = {"model": "gpt-4o", "input": "Where is my parcel?"}
SEARCH = {"type": "function", "name": "search", "parameters": {"type": "object"}}
SORRY = "Sorry, I could not finish that."
BABBLE = Reply("Let me think about the parcel once more. " * 500, gap=0.0001)


def costing(dollars):
    return Reply("On its way.", usage={"cost": dollars})


async def events_of(stream):
    return await asyncio.to_thread(list, stream)


def text_of(events):
    return "".join(event.delta for event in events if event.type == "response.output_text.delta")


@pytest.fixture
def config(tmp_path):
    return tmp_path / "loopstop.toml"


@pytest.fixture
async def proxy(start_proxy, config):
    config.write_text(recipe(SERVICE, "toml"))
    return await start_proxy(config=config)


@pytest.fixture
def ask(proxy, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-test")
    names = {}
    exec(recipe(SERVICE, "python").replace("http://127.0.0.1:8787", proxy.url), names)
    with names["client"]:
        yield lambda customer, **request: asyncio.to_thread(names["ask"], customer, **(QUESTION | request))


async def test_each_customer_has_a_budget_of_their_own(provider, ask):
    provider.script = [costing(1)]
    for customer in ("ann@example.com", "bob@example.com", "zoë@acme.com", "zoë@acme.com"):
        response, stopped, _ = await ask(customer)
        assert (response.output_text, stopped) == ("On its way.", False)
    with pytest.raises(openai.APIStatusError, match="end user's daily budget") as refused:
        await ask("ann@example.com")
    assert refused.value.status_code == 402
    assert (await ask("cy@example.com"))[0].output_text == "On its way."


@pytest.mark.parametrize("closing", [None, "I found nothing."])
async def test_a_customer_reads_the_services_words_and_the_service_finds_the_run(provider, proxy, ask, stream, closing):
    provider.script = stubborn(closing=closing)
    more, stopped = {}, False
    while not stopped:
        answer, stopped, run = await ask("ann@example.com", tools=[SEARCH], stream=stream, **more)
        response = (await events_of(answer))[-1].response if stream else answer
        assert stopped == response.output_text.startswith(SORRY)
        if not stopped:
            result = {"type": "function_call_output", "call_id": response.output[0].call_id, "output": "Nothing."}
            more = {"input": [result], "previous_response_id": response.id}

    assert "loopstop" not in response.output_text
    assert "ann@example.com" in (await loopstop("show", run, "--db", proxy.db)).out


async def test_a_stop_that_fits_no_answer_is_an_error(provider, proxy, ask):
    provider.script, more = stubborn(closing=None), {}
    with pytest.raises(openai.APIStatusError, match=SORRY) as refused:
        for _ in range(20):
            response, _, _ = await ask("ann@example.com", tools=[SEARCH], tool_choice="required", **more)
            result = {"type": "function_call_output", "call_id": response.output[0].call_id, "output": "Nothing."}
            more = {"input": [result], "previous_response_id": response.id}
    assert refused.value.status_code == 402


async def test_a_plain_answer_that_is_cut_says_so_in_its_headers(provider, ask):
    provider.script = [Reply("On its way.", output_tokens=95_000), Reply("Lorem ipsum. " * 3000)]
    await ask("ann@example.com")
    response, stopped, _ = await ask("ann@example.com")
    assert (stopped, SORRY in response.output_text) == (True, True)


async def test_a_stream_that_is_cut_says_so_in_its_text(provider, ask):
    provider.script = [BABBLE]
    answer, stopped, _ = await ask("ann@example.com", stream=True)
    assert (stopped, SORRY in text_of(await events_of(answer))) == (False, True)


async def test_so_does_a_websocket(provider, proxy):
    provider.script, provider.handshake_status, events = [BABBLE], 101, []
    client = openai.AsyncOpenAI(base_url=f"{proxy.url}/v1", api_key="sk-test")
    async with client, client.responses.connect(extra_headers={"x-loopstop-user": "ann"}) as connection:
        await connection.response.create(**QUESTION)
        while not events or events[-1].type != "response.completed":
            events.append(await connection.recv())
    assert SORRY in text_of(events)
    assert (await proxy.recorded(1))[0].user == "ann"


async def test_a_teams_keys_share_its_cap_and_can_ask_what_is_left(
    provider, start_proxy, make_agent, config, monkeypatch
):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-provider")
    monkeypatch.chdir(config.parent)
    (config := config.with_name("team.toml")).write_text(recipe(TEAM, "toml"))
    _, create, _, spend = (shlex.split(line, comments=True)[1:] for line in recipe(TEAM, "sh").splitlines())
    printed = [await loopstop(*(name if word == "ann" else word for word in create)) for name in ("ann", "ci-1", "bob")]
    db = str(Path(os.environ["XDG_DATA_HOME"], "loopstop", "loopstop.db"))
    proxy = await start_proxy(config=config, db=db, upstream=None, upstreams={"openai": {"url": provider.url}})
    ann, ci, bob = (make_agent(proxy, key=re.search(r"lsk-\S+", each.out)[0]) for each in printed)

    provider.script = [costing(500), costing(1)]
    await ci.run()
    with pytest.raises(openai.APIStatusError, match="Team platform's monthly budget"):
        await ann.run()
    assert (await bob.run()).text == "On its way."
    left = await ann.client.get("/loopstop/budget", cast_to=object)
    assert [(each["owner"], each["left"]) for each in left["budgets"]] == [("key", 20), ("team", 0)]
    assert re.search(r"platform +ci-1 .*\$500", (await loopstop(*spend)).out)
