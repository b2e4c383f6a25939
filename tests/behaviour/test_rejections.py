"""A request that the provider would have accepted never fails because of what the proxy added."""

from itertools import pairwise

import anthropic
import openai
import pytest

from tests.provider import Call, Reply, diligent, require, stubborn

ERRORS = (openai.APIStatusError, anthropic.APIStatusError)


def no_user_after_tool(asked):
    require(("tool", "user") not in pairwise(said.role for said in asked.history), "unexpected role 'user'")


def no_notice(asked):
    require(not asked.notices, "this text is not allowed")


@pytest.fixture(autouse=True)
def _rejections_are_expected(provider):
    yield
    assert not any("prefix of thinking" in rejection for rejection in provider.rejections)
    provider.rejections.clear()


async def test_a_rejected_notice_moves_into_the_result_and_stays_there(provider, proxy, make_agent, dialect, stream):
    provider.script, provider.rule = stubborn(thinking="Once more."), no_user_after_tool
    last = await make_agent(proxy, dialect, stream=stream).run()
    assert (last.action, len(provider.rejections)) == ("finish", 1)
    assert "I found nothing." in last.text
    assert len(provider.asked[-1].notices) > 1

    assert (await make_agent(proxy, dialect, stream=stream).run()).action == "finish"
    assert len(provider.rejections) == 1, "what worked is remembered"


async def test_another_replica_puts_each_notice_back_where_it_was_accepted(provider, start_proxy, make_agent):
    provider.script, provider.rule = stubborn(thinking="Once more."), no_user_after_tool
    first = make_agent(await start_proxy(profile="strict", policy={"identical_calls": "none"}), "messages")
    await first.run(limit=4)
    assert len(provider.asked[-1].notices) > 1
    second = make_agent(await start_proxy(profile="observe"), "messages")
    second.history, rejected = first.history, len(provider.rejections)
    await second.step()
    assert len(provider.rejections) == rejected


async def test_where_no_notice_is_accepted_a_loop_is_still_ended(provider, proxy, make_agent, dialect, stream):
    provider.script, provider.rule = stubborn(thinking="Once more."), no_notice
    agent = make_agent(proxy, dialect, stream=stream)
    last = await agent.run()
    assert (last.action, len(provider.rejections)) == ("stop", 2)
    assert "No results found." in last.text
    assert len(agent.heard) < 10
    assert not any(record.notices or record.refusals for record in proxy.records)


async def test_a_template_error_is_tried_elsewhere_too(provider, proxy, make_agent):
    looping = stubborn()
    provider.script = lambda asked: (
        Reply("roles must alternate", status=500)
        if ("tool", "user") in pairwise(said.role for said in asked.history)
        else looping(asked)
    )
    assert (await make_agent(proxy).run()).action == "finish"


async def test_a_rejected_finish_tool_is_left_out_for_good(provider, start_proxy, make_agent, dialect):
    provider.script = diligent(thinking="Next.")
    provider.rule = lambda asked: require("finish" not in asked.tools, "too many tools")
    agent = make_agent(await start_proxy(profile="strict"), dialect)
    assert (await agent.run()).text == "All pages are read."
    assert all(asked.step == 0 for asked in provider.asked if "finish" in asked.tools)


async def test_a_rejected_usage_option_need_not_be_named(provider, proxy, make_agent):
    provider.script = diligent()
    provider.rule = lambda asked: require("stream_options" not in asked.json, "champ inconnu")
    assert (await make_agent(proxy, stream=True).run()).text == "All pages are read."
    assert len(provider.rejections) == 1


async def test_the_clients_own_mistake_comes_back_and_teaches_nothing(provider, proxy, make_agent):
    provider.script, agent = stubborn(thinking="Once more."), make_agent(proxy, "messages")
    provider.opinion = lambda asked: Reply("WORKING")
    await agent.run(limit=5)
    provider.script = [Reply("prompt is too long", status=400)]
    with pytest.raises(ERRORS, match="prompt is too long"):
        await agent.step()
    provider.rejections.clear()  # the last try, without the earlier notices, did break the thinking

    provider.script = stubborn(thinking="Once more.")
    await agent.step()
    assert provider.asked[-1].notices


@pytest.mark.parametrize("side", [{"tool_choice": {"type": "none"}}, {}], ids=["side request", "judge"])
async def test_all_requests_of_a_conversation_have_the_same_tools(provider, start_proxy, make_agent, side):
    reading = diligent(thinking="Next.")
    provider.script = lambda asked: reading(asked) if asked.tools else Reply("USEFUL")
    agent = make_agent(await start_proxy(profile="strict", policy={"judge": {"enabled": not side}}), "messages")
    await agent.run(limit=3)
    agent.options |= side
    await agent.step()
    assert {"finish" in [tool["name"] for tool in asked.json["tools"]] for asked in provider.asked} == {True}
    assert any(not asked.tools for asked in provider.asked)
    assert provider.rejections == []


async def test_a_conversation_that_began_elsewhere_keeps_its_tools(provider, start_proxy, make_agent):
    provider.script, direct = diligent(thinking="Next."), make_agent(provider, "messages")
    await direct.run(limit=2)
    agent = make_agent(await start_proxy(profile="strict"), "messages")
    agent.history = direct.history
    await agent.step()
    provider.rejections.clear()
    await agent.step()
    assert ((await agent.step()).text, provider.rejections) == ("All pages are read.", [])


@pytest.mark.parametrize("ending", ["closing", "account", "finish tool", "terminal tool", "dropped by the client"])
async def test_every_answer_keeps_its_reasoning_content(provider, start_proxy, make_agent, stream, ending):
    def rule(asked):
        answers = [message for message in asked.json["messages"] if message["role"] == "assistant"]
        require(all(answer.get("reasoning_content") for answer in answers), "reasoning_content must be passed back")

    provider.rule, provider.script = rule, stubborn(thinking="Hm.", closing=None if ending == "account" else "None.")
    if ending == "finish tool":
        provider.script = [Reply(calls=[Call("finish", {"answer": "Done."})], thinking="Easy.")]
    tools = {"search": lambda _: "No results found."} | ({"final_answer": str} if ending == "terminal tool" else {})
    agent = make_agent(await start_proxy(profile="strict"), stream=stream, tools=tools)
    agent.say("Find it.")
    while (await agent.step()).calls and agent.heard[-1].action not in ("finish", "stop"):
        pass
    if ending == "dropped by the client":
        del agent.history[-1]["reasoning_content"]
    provider.script = [Reply("Hello.", thinking="Hm.")]
    assert (await agent.run("Now greet me.")).text == "Hello."
    assert provider.rejections == []


async def test_other_providers_get_no_reasoning_content(provider, proxy, make_agent):
    provider.script, agent = stubborn(), make_agent(proxy)
    await agent.run()
    await agent.run("Go on.", limit=1)
    assert b"reasoning_content" not in provider.asked[-1].body
