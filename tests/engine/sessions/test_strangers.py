"""One key serves many strangers. Their conversations are not linked, and a wrong guess would carry no text."""

import json
import random
from collections import defaultdict

import pytest

from tests.provider import Call, Reply, stubborn
from tests.provider.agent import read

NAMED = {"x-loopstop-session": "shop"}
TOOLS = {"tools": [{"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}]}
FACTS = [f"It is a fact that {read(number)[:40]}." for number in range(12)]
DISCLAIMER = " ".join(f"Please note that {read(-number)[:80]}." for number in range(1, 5))
TASKS = ["Answer the customer.", "Classify the ticket.", "Check the opening hours."]
SUMMARY = " ".join(f"So far {read(number)[:80]}." for number in range(20, 24))


def user(text):
    return {"role": "user", "content": text}


def conversation(dice, number):
    """Yields each request's body with the model's reply. Only one word of the prompt is the conversation's own."""
    rules = [dice.choice(TASKS), *dice.sample(FACTS, dice.randrange(6)), *[DISCLAIMER] * dice.randrange(2)]
    history = [user("\n".join([*rules, f"Customer: {read(number + 100)[:7]}"]))]
    said = " ".join([*dice.sample(FACTS, dice.randint(1, 2)), *[DISCLAIMER] * (DISCLAIMER in rules)])
    call = Call("read", {"topic": dice.choice(FACTS)}, dice.choice(["call_0", "functions.read:0"]))
    match dice.choice(["question", "json", "call", "examples", "agent", "earlier work"]):
        case "question":
            yield {"messages": history}, Reply(said)
        case "json":
            reply = Reply(json.dumps({"label": dice.choice(TASKS), "why": said}))
            yield {"messages": history, "response_format": {"type": "json_object"}}, reply
        case "call":
            yield {"messages": history, **TOOLS}, Reply(calls=[call])
        case "examples":
            example = [user(dice.choice(TASKS)), {"role": "assistant", "content": said}]
            yield {"messages": [*example, *history]}, Reply(said)
        case kind:
            if kind == "agent":  # the other kind made its call elsewhere
                yield {"messages": history, **TOOLS}, Reply(calls=[call])
            function = {"name": call.name, "arguments": json.dumps(call.arguments)}
            history += [
                {"role": "assistant", "tool_calls": [{"id": call.id, "type": "function", "function": function}]},
                {"role": "tool", "tool_call_id": call.id, "content": dice.choice(FACTS)},
            ]
            yield {"messages": history}, Reply(said)


async def test_thousands_of_conversations_that_share_prompts_facts_and_tasks_stay_apart(provider, proxy, http):
    dice, sessions = random.Random(1), defaultdict(set)
    waiting = [(number, conversation(dice, number)) for number in range(2000)]
    while waiting:
        number, requests = waiting[at := dice.randrange(min(len(waiting), 50))]
        body, reply = next(requests, (None, None))
        if not body:
            del waiting[at]
            continue
        provider.script = [reply]
        response = await http.post(f"{proxy.url}/v1/chat/completions", json={"model": "gpt-4o-mini", **body})
        assert response.headers["x-loopstop-action"] == "pass"
        sessions[response.headers["x-loopstop-session"]].add(number)
    assert sorted(map(sorted, sessions.values())) == [[number] for number in range(2000)]


async def summarise(provider, agent, summary=SUMMARY, task="Help Alice."):
    """The agent makes one call, and then asks for an answer without tools."""
    provider.script = [Reply(calls=[Call("read", {"page": "zebrafinch"})]), Reply(summary)]
    await agent.run(task, limit=1)
    agent.options["tool_choice"] = {"type": "none"} if agent.dialect == "messages" else "none"
    await agent.step()


@pytest.mark.parametrize(
    ("summary", "task", "quoted", "is_linked"),
    [
        (SUMMARY, "Help Alice.", SUMMARY, True),
        (SUMMARY, "Help Alice.", SUMMARY[:180], False),
        (SUMMARY, f"Help Alice. End with: {SUMMARY}", SUMMARY, False),
        (FACTS[0], "Help Alice.", FACTS[0], False),
    ],
    ids=["all of it", "half of it", "from the prompt", "one sentence"],
)
async def test_a_summary_is_most_of_a_long_text_of_the_models_own_and_is_continued_once(
    provider, proxy, make_agent, summary, task, quoted, is_linked
):
    await summarise(provider, make_agent(proxy), summary, task)
    for name in ("Bob", "Carol"):
        await make_agent(proxy).run(f"{quoted}\nHelp {name}.", limit=1)
    first, _, second, third = (record.session for record in proxy.records)
    assert (second == first, third == first) == (is_linked, False)


@pytest.mark.parametrize(
    ("dialect", "naming", "is_linked"),
    [
        ("chat", lambda name: {"headers": {"x-loopstop-user": name}}, False),
        ("chat", lambda name: {"user": name}, False),
        ("responses", lambda name: {"safety_identifier": name}, False),
        ("messages", lambda name: {"metadata": {"user_id": name}}, False),
        ("messages", lambda name: {"metadata": {"user_id": json.dumps({"device_id": "d", "session_id": name})}}, True),
        ("chat", lambda name: {"headers": {"x-loopstop-user": "Ann"}, "user": name}, True),
    ],
)
async def test_no_guess_links_different_end_users(provider, proxy, make_agent, dialect, naming, is_linked):
    await summarise(provider, make_agent(proxy, dialect, **naming("Alice")))
    await make_agent(proxy, dialect, **naming("Bob")).run(SUMMARY, limit=1)
    assert (proxy.records[-1].session == proxy.records[0].session) is is_linked
    assert not any("x-loopstop-user" in asked.headers for asked in provider.asked)


async def test_end_users_with_the_same_short_conversation_each_continue_their_own(provider, proxy, make_agent):
    provider.script = [Reply("Hello.")]
    agents = [make_agent(proxy, tools={}, user=name) for name in ("Alice", "Bob")]
    for text in ("Hi.", "Thanks."):
        for agent in agents:
            await agent.run(text)
    sessions = [record.session for record in proxy.records]
    assert sessions[:2] == sessions[2:] and sessions[0] != sessions[1]


async def test_another_answer_to_the_same_prompt_is_another_conversation(provider, proxy, make_agent):
    provider.script = [Reply("The shop opens at nine.")]
    await make_agent(proxy, tools={}).run("Hi.")
    other = make_agent(proxy, tools={})
    other.history = [user("Hi."), {"role": "assistant", "content": "Welcome! How can I help?"}]
    await other.run("Where is my order?")
    assert proxy.records[0].session != proxy.records[1].session


async def test_no_text_crosses_a_summary(provider, start_proxy, make_agent):
    proxy = await start_proxy()
    alice, bob = (make_agent(proxy, "responses", state="chain", headers=NAMED) for _ in range(2))
    await summarise(provider, alice, task="Help Alice with her zebrafinch.")
    provider.script, asked = stubborn(), len(provider.asked)
    last = await bob.run(f"{SUMMARY} Help Bob.")
    assert len({record.run for record in proxy.records}) == 1
    assert "[loopstop]" in last.text and "zebrafinch" not in last.text
    assert b"Help Bob" in provider.opinions[0].body
    assert not any(b"zebrafinch" in each.body for each in [*provider.asked[asked:], *provider.opinions])


async def test_no_text_crosses_a_rebuilt_history(provider, start_proxy, make_agent, tmp_path):
    proxy, goal = await start_proxy(excerpts=True), "Open the details of the company"
    agent = make_agent(proxy, tools={}, response_format={"type": "json_object"})
    for step in range(20):
        thought = "The card of Alice Zebrafinch is what I need next" if step < 2 else "I need to see it again"
        provider.script, agent.history = [Reply(json.dumps({"thought": thought, "goal": goal}))], []
        if (await agent.run("Find the date.\n" + f"{goal}\nClicked it.\n" * step)).action in ("finish", "stop"):
            break
    assert len({record.run for record in proxy.records}) == 1
    assert provider.opinions and all(goal.encode() in each.body for each in provider.opinions)
    assert not any(b"Zebrafinch" in each.body for each in provider.opinions)
    await proxy.stop()
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("loopstop.db*"))
    assert goal.encode() in stored and b"Zebrafinch" not in stored
