"""An agent that loops is warned, refused and ended, in a way that its provider accepts."""

from itertools import pairwise

import anthropic
import openai
import pytest

from tests.provider import Call, Reply, stubborn


def assert_each_request_extends_the_last(provider):
    """A fold goes back to an earlier one."""
    for earlier, later in pairwise(provider.asked):
        if "times in all" in later.history[-1].text:
            assert later.history[:-1] in [asked.history for asked in provider.asked]
        else:
            assert later.history[: len(earlier.history)] == earlier.history


async def test_a_loop_ends_with_the_models_own_marked_answer(provider, proxy, make_agent, dialect, stream):
    provider.script = stubborn(thinking="Once more.")
    agent = make_agent(proxy, dialect, stream=stream)
    last = await agent.run()

    assert "[loopstop]" in last.text and "I found nothing." in last.text
    assert (last.action, last.calls) == ("finish", [])
    assert last.headers["x-loopstop-reason"]
    assert len(agent.heard) < 8
    assert provider.asked[-1].tools == (["finish"] if dialect == "chat" else [])
    assert_each_request_extends_the_last(provider)
    assert not any(b"Loopstop notice" in body for body in agent.sent)


async def test_notices_stay_in_place_after_the_model_recovers(provider, proxy, make_agent, dialect, stream):
    def script(asked):
        if not asked.notices:
            return Reply(calls=[Call("search", {"query": "report"})], thinking="Once more.")
        if asked.step < 8:
            return Reply(calls=[Call("read", {"page": asked.step})], thinking="Another way.")
        return Reply("Found it.")

    provider.script = script
    agent = make_agent(proxy, dialect, stream=stream)
    last = await agent.run()

    assert (last.text, last.action) == ("Found it.", "pass")
    assert "notice" in [heard.action for heard in agent.heard]
    assert len(provider.asked[-1].notices) == 1
    assert_each_request_extends_the_last(provider)


async def test_a_futile_call_is_discarded_and_the_model_asked_again(provider, start_proxy, make_agent, dialect, stream):
    proxy = await start_proxy(policy={"fold": False})

    def script(asked):
        if not any("discarded" in notice for notice in asked.notices):
            return Reply("Trying again.", [Call("search", {"query": "report"})], thinking="Once more.")
        if asked.history[-1].role == "user":
            return Reply(calls=[Call("read", {"page": 1})], thinking="Another way.")
        return Reply("Found it.")

    provider.script = script
    agent = make_agent(proxy, dialect, stream=stream)

    assert (await agent.run()).text == "Found it."
    assert len(provider.asked) == len(agent.heard) + 1
    refused = agent.heard[-2]
    assert (refused.action, refused.text, refused.calls[0].name) == ("refusal", "", "read")
    assert_each_request_extends_the_last(provider)


async def test_a_model_that_never_finishes_gets_a_local_answer(provider, proxy, make_agent, dialect, stream):
    provider.script = stubborn(closing=None)
    last = await make_agent(proxy, dialect, stream=stream).run()
    assert "[loopstop]" in last.text and "search" in last.text
    assert (last.action, last.calls) == ("stop", [])
    assert last.final.usage


@pytest.mark.parametrize("closing", [Reply("Overloaded.", status=503), Reply(), Reply("Half", fault="reset", after=1)])
async def test_a_failed_closing_answer_gives_a_local_one(provider, proxy, make_agent, dialect, stream, closing):
    provider.script = lambda asked: stubborn()(asked) if "search" in asked.tools else closing
    last = await make_agent(proxy, dialect, stream=stream).run()
    assert "[loopstop]" in last.text and last.action == "stop"


async def test_the_tools_are_kept_where_trimming_is_rejected(provider, proxy, make_agent, stream):
    rejection = Reply("The history uses a tool that is not declared.", status=400)
    provider.script = lambda asked: rejection if asked.tools == ["finish"] else stubborn()(asked)
    last = await make_agent(proxy, "chat", stream=stream).run()
    assert "I found nothing." in last.text
    closing = provider.asked[-1].json
    assert closing["tool_choice"] == "none" and len(closing["tools"]) == 2


async def test_a_person_reopens_a_stopped_run(provider, proxy, make_agent, dialect, stream):
    provider.script = stubborn(thinking="Once more.")
    agent = make_agent(proxy, dialect, stream=stream)
    await agent.run()
    provider.script = [Reply("Paris.")]
    last = await agent.run("Never mind. What is the capital of France?")
    assert (last.text, last.action) == ("Paris.", "pass")
    assert "I found nothing." in provider.asked[-1].history[-2].text


async def test_a_restarted_proxy_puts_the_notices_back(provider, start_proxy, make_agent, dialect):
    provider.script = stubborn(thinking="Once more.")
    first = await start_proxy()
    agent = make_agent(first, dialect)
    agent.say("Find the report.")
    while not (provider.asked and provider.asked[-1].notices):
        await agent.step()
    await first.stop()
    successor = make_agent(await start_proxy(), dialect)
    successor.history = agent.history
    await successor.step()
    assert_each_request_extends_the_last(provider)


async def test_under_strict_the_finish_tool_becomes_a_normal_answer(provider, start_proxy, make_agent, dialect, stream):
    provider.script = [
        Reply(calls=[Call("read", {"page": 1})], thinking="First a page."),
        Reply("That settles it.", [Call("finish", {"answer": "It is 42."})], thinking="Enough."),
        Reply("You are welcome."),
    ]
    agent = make_agent(await start_proxy(profile="strict"), dialect, stream=stream)
    last = await agent.run()

    assert "finish" in provider.asked[0].tools and provider.asked[0].notices
    assert last.text.endswith("It is 42.") and "[loopstop]" not in last.text and not last.calls
    assert "\n\n\n" not in last.text
    assert (await agent.run("Thank you.")).text == "You are welcome."


async def test_finish_beside_another_call_never_reaches_the_client(provider, start_proxy, make_agent, dialect, stream):
    calls = [Call("read", {"page": 1}), Call("finish", {"answer": "Too early."})]
    provider.script = [Reply("Both.", calls, thinking="Hm."), Reply("Done.")]
    agent = make_agent(await start_proxy(profile="strict"), dialect, stream=stream)
    assert (await agent.run()).text == "Done."
    assert [call.name for call in agent.heard[0].calls] == ["read"]


async def test_the_agents_own_terminal_tool_ends_it(provider, start_proxy, make_agent, dialect, stream):
    provider.script = stubborn(closing=None)
    tools = {"search": lambda _: "No results found.", "final_answer": lambda _: "Recorded."}
    agent = make_agent(await start_proxy(policy={"terminal_tool": "final_answer"}), dialect, stream=stream, tools=tools)
    agent.say("Find the report.")
    while (call := (await agent.step()).calls[0]).name == "search":
        pass
    assert "[loopstop]" in call.written

    provider.script = [Reply("Paris.")]
    if dialect == "messages":
        agent.history[-1]["content"].append({"type": "text", "text": "What is the capital of France?"})
    else:
        agent.say("What is the capital of France?")
    assert (await agent.step()).text == "Paris."


async def test_a_policy_can_ask_for_an_error_instead(provider, start_proxy, make_agent, dialect, stream):
    provider.script = stubborn()
    agent = make_agent(await start_proxy(policy={"on_stop": "error"}), dialect, stream=stream)
    with pytest.raises((openai.APIStatusError, anthropic.APIStatusError), match=r"\[loopstop\]") as raised:
        await agent.run()
    assert raised.value.status_code == 402


async def test_observe_changes_nothing(provider, start_proxy, make_agent, dialect):
    provider.script = stubborn()
    agent = make_agent(await start_proxy(profile="observe"), dialect)
    assert (await agent.run(limit=12)).calls
    assert [asked.body for asked in provider.asked] == agent.sent
