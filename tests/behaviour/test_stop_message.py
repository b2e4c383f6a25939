"""A stop inside a program: its customer reads the operator's words, and the headers say what happened."""

import json

import openai
import pytest

from tests.provider import Call, Reply, stubborn

SORRY = "Sorry, I could not finish that."


def deaf(asked):
    return Reply(calls=[Call("search", {"query": "report"})])


async def test_it_replaces_our_mark_our_next_steps_and_our_findings(provider, start_proxy, make_agent, dialect, stream):
    provider.script = deaf
    proxy = await start_proxy(policy={"stop_message": SORRY})
    last = await make_agent(proxy, dialect, stream=stream).run()
    assert last.text == SORRY
    assert last.action in ("finish", "stop")
    assert last.headers["x-loopstop-run"] == str(proxy.records[0].run)


async def test_the_models_closing_words_follow_it_and_the_customer_can_go_on(provider, start_proxy, make_agent):
    provider.script = stubborn()
    agent = make_agent(await start_proxy(policy={"stop_message": SORRY}))
    last = await agent.run()
    assert last.text.startswith(f"{SORRY}\n\n")
    assert "loopstop" not in last.text.lower()
    provider.script = [Reply("Here is the other one.")]
    assert (await agent.run("Then find the annual accounts instead.")).text == "Here is the other one."


async def test_it_fills_a_typed_field(provider, start_proxy, make_agent):
    provider.script = deaf
    fields = {"reply": {"type": "string"}, "success": {"type": "boolean"}}
    schema = {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}
    typed = {"type": "json_schema", "json_schema": {"name": "Reply", "schema": schema}}
    last = await make_agent(await start_proxy(policy={"stop_message": SORRY}), response_format=typed).run()
    assert json.loads(last.text) == {"reply": SORRY, "success": False}


async def test_an_error_still_gives_its_cause(start_proxy, make_agent):
    proxy = await start_proxy(policy={"stop_message": SORRY, "day": {"rounds": 0}})
    with pytest.raises(openai.APIStatusError) as raised:
        await make_agent(proxy).run()
    message = raised.value.body["message"]
    assert message.startswith(f"{SORRY} The key's daily budget")
    assert "loopstop" not in message.lower()
    assert raised.value.response.headers["x-loopstop-run"] == str(proxy.records[0].run)
