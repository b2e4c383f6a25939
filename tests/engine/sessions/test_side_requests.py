"""Summaries and sub-agents land in the right lineage, and disturb no other."""

import json

import openai
import pytest

from tests.admin import ask
from tests.provider import Call, Reply, diligent, stubborn
from tests.provider.agent import read

NAMED = {"x-loopstop-session": "night-job"}
TRIGGER = {"type": "compaction_trigger"}


async def compact(agent):
    agent.history.append(TRIGGER)
    await agent.step()
    agent.history = [agent.history[0], agent.history[-1]]


async def test_tools_that_are_declared_in_the_input_count(provider, start_proxy, make_agent):
    provider.script = diligent(9)
    agent = make_agent(await start_proxy(policy={"run": {"tool_calls": 3}}), "responses")
    declared = {"type": "namespace", "name": "files", "tools": [{"type": "function", "name": "read"}]}
    agent.options["tools"], agent.history = [], [{"type": "additional_tools", "role": "developer", "tools": [declared]}]
    assert "3 tool calls" in (await agent.run()).text
    assert sum(len(heard.calls) for heard in agent.heard) == 3


@pytest.mark.parametrize("replicas", [1, 2])
async def test_a_loop_is_followed_through_compaction_triggers(provider, start_proxy, make_agent, stream, replicas):
    provider.script, proxies = stubborn(), [await start_proxy() for _ in range(replicas)]
    agent = make_agent(proxies[0], "responses", stream=stream)
    await agent.run(limit=2)
    for turn in range(8):
        agent.client.base_url = f"{proxies[turn % replicas].url}/v1"
        await compact(agent)
        if not (await agent.step()).calls:
            break
    assert "[loopstop]" in agent.heard[-1].text
    assert len({record.run for proxy in proxies for record in proxy.records}) == 1


async def test_a_trigger_that_does_not_fit_gets_an_error_and_no_text(provider, start_proxy, make_agent):
    provider.script = lambda asked: Reply(calls=[Call("read")], input_tokens=400)
    agent = make_agent(
        await start_proxy(policy={"run": {"tokens": 3000}}), "responses", tools={"read": lambda _: "x " * 9000}
    )
    await agent.run(limit=1)
    with pytest.raises(openai.APIStatusError, match="loopstop show"):
        await compact(agent)


@pytest.mark.parametrize("goes_on", [False, True])
async def test_a_question_on_an_earlier_history_is_charged_to_the_run_unless_it_goes_on(
    provider, proxy, make_agent, goes_on
):
    provider.script = diligent(9)
    agent, side = (make_agent(proxy, "messages", headers=NAMED) for _ in range(2))
    await agent.run(limit=2)
    side.history = agent.history.copy()
    await agent.step()
    await side.run("Fasse alles zusammen.", limit=1 + goes_on)
    await agent.step()
    run = proxy.records[0].run
    assert [record.run == run for record in proxy.records] == [True] * 4 + [False] * goes_on + [True]
    assert proxy.records[-1].run_spend.rounds == 5


async def test_a_sub_agent_whose_task_quotes_its_parent_has_its_own_run(provider, proxy, make_agent):
    rules, errand = f"{read(1)}. {read(2)}. {read(3)}.", "Search the archive for the missing report"
    provider.script = [Reply(calls=[Call("search", {"query": errand})]), Reply("Done.")]
    parent, child = make_agent(proxy), make_agent(proxy, tools={"read": read})
    parent.history = [{"role": "system", "content": "You lead."}]
    await parent.run(f"{rules} Find it.", limit=1)
    await child.run(f"{rules} {errand}.")
    await parent.step()
    first, second, third = (record.run for record in proxy.records)
    assert first == third != second


async def test_a_sub_agent_that_begins_with_its_parents_history_has_its_own_run(provider, proxy, make_agent):
    provider.script, session = diligent(9, thinking="Next."), {"x-claude-code-session-id": "s"}
    parent = make_agent(proxy, "messages", headers=session)
    child = make_agent(proxy, "messages", headers=session | {"x-claude-code-agent-id": "a1"})
    await parent.run(limit=2)
    child.history = parent.history.copy()
    await child.run("Read on for me.", limit=2)
    await parent.step()
    assert [(record.run == proxy.records[0].run, record.step) for record in proxy.records[2:]] == [
        (False, 0),
        (False, 1),
        (True, 2),
    ]


async def test_a_rebuilt_history_that_quotes_only_short_fields_is_one_run(provider, proxy, make_agent):
    action = [{"evaluate": {"code": "document.querySelector('button').click()"}}]
    provider.script = [
        Reply(json.dumps({"thought": f"{read(1)}. {read(2)}. {read(3)}.", "goal": "Retry", "action": action}))
    ]
    agents = {task: make_agent(proxy, tools={}, response_format={"type": "json_object"}) for task in ("Ann", "Bob")}
    for step in range(3):
        for task, agent in agents.items():
            agent.history = []
            await agent.run(f"Task: Find {task}.\nHistory:\n" + "Retry\nClicked the button.\n" * step + "Page: empty.")
    runs = [record.run for record in proxy.records]
    assert runs == runs[:2] * 3 and runs[0] != runs[1]


@pytest.mark.parametrize("policy", [{}, {"on_stop": "error"}, {"day": {"rounds": 2}}])
async def test_an_ending_says_how_to_look_it_up_and_go_on(provider, start_proxy, make_agent, policy):
    provider.script, proxy = stubborn(), await start_proxy(policy=policy)
    agent = make_agent(proxy)
    for _ in range(4):  # the last meets the lock
        try:
            text = (await agent.run("Go on.")).text
        except openai.APIStatusError as error:
            text = error.message
        assert f"loopstop show {proxy.records[-1].run}" in text
        assert "send a new message" in text.lower() and "resume" not in text.lower()


async def test_a_side_request_leaves_its_runs_status_alone(provider, proxy, make_agent):
    provider.script, agent = diligent(3), make_agent(proxy, "responses")
    await agent.run()
    await compact(agent)
    [run] = (await ask(proxy, "/runs"))["runs"]
    assert (run["status"], run["steps"], run["spend"]["rounds"]) == ("finished", 3, 5)
