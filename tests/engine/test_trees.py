"""Checkpoints count a run together with its sub-agents. The model and its opinions are scripted."""

import asyncio
import tomllib
import uuid
from collections import deque
from dataclasses import replace

import anthropic
import pytest

from loopstop.guard.verdicts import Reason
from loopstop.store import opened_store
from tests.admin import ask
from tests.commands import loopstop
from tests.guard.scripts import prose, word
from tests.provider import Call, Reply
from tests.provider.script import declaring

KEYS = {"with opinions": "sk-ant-test", "on a subscription": "sk-ant-oat01-one"}
on_both = pytest.mark.parametrize("key", KEYS.values(), ids=KEYS)
HANDBOOK = prose("handbook", 20)
TOPICS = [word(number) for number in range(12)]


def brief_for(number):
    first, second = TOPICS[number % 12], TOPICS[number // 12 % 12]
    return f"Look into the {first} and the {second} of our rivals. Read the handbook first, and report with sources."


def task_of(asked):
    return next(said.text for said in asked.history if said.role == "user")


def delegating(asked):
    """Reads the handbook, and starts three more."""
    if "start" not in asked.tools or asked.step > 3:
        return Reply("I have handed it on.")
    number = hash((task_of(asked), asked.step))
    return Reply(calls=[Call("start", {"brief": brief_for(number)}) if asked.step else Call("handbook")])


def working(steps):
    def script(asked):
        if "read" not in asked.tools or asked.step > steps:
            return Reply("Here is my report.")
        return Reply(calls=[Call("read", {"page": uuid.uuid4().hex}) if asked.step else Call("handbook")])

    return script


@pytest.fixture
def team(make_agent):
    """Makes agents of one session. Those that are started wait in `team.started`."""

    class Team:
        def __init__(self, proxy, key="sk-ant-test", session="night"):
            self.proxy, self.key, self.session, self.started = proxy, key, session, deque()

        def agent(self, **headers):
            tools = {"handbook": lambda _: HANDBOOK, "read": lambda page: prose(page, 3), "start": self.start}
            headers = {"x-claude-code-session-id": self.session} | headers
            return make_agent(self.proxy, "messages", key=self.key, tools=tools, headers=headers)

        def subagent(self):
            return self.agent(**{"x-claude-code-agent-id": uuid.uuid4().hex})

        def start(self, arguments):
            self.started.append(arguments["brief"])
            return f"Agent {uuid.uuid4().hex} was started in the background."

        async def begin(self):
            """The main agent, after its first step."""
            main = self.agent()
            await main.run("Survey our rivals.", limit=1)
            return main

        async def grow(self, most):
            """Runs the agents that are started, and returns how many there were before the first stop."""
            for count in range(most):
                if "[loopstop]" in (await self.subagent().run(self.started.popleft())).text:
                    return count
            return None

    return Team


def checkpoints_in(*proxies):
    return [record.checkpoint for proxy in proxies for record in proxy.records if record.checkpoint]


@on_both
async def test_subagents_that_only_start_subagents_are_ended(provider, start_proxy, team, db, key):
    provider.script, tree = delegating, team(await start_proxy(db=db), key)
    main = tree.agent()
    await main.run("Survey our rivals.", limit=2)

    assert await tree.grow(60) == 31

    with pytest.raises(anthropic.APIStatusError, match="32 sub-agents"):
        await tree.subagent().run(tree.started.popleft())
    assert "32 sub-agents" in (await main.step()).text
    assert {record.reason for record in tree.proxy.records[-3:]} == {Reason.SUBAGENTS}

    # The client's own news of an agent's end does not revive the tree, but a person's message begins a new one.
    provider.script = lambda asked: Reply(calls=[Call("read", {"page": uuid.uuid4().hex})])
    with pytest.raises(anthropic.APIStatusError, match="32 sub-agents"):
        await main.run("<task-notification>An agent has ended.</task-notification>")
    main.history.pop()
    assert (await main.run("Use one agent only, and have it read the pages.", limit=1)).calls
    assert (await tree.subagent().run("Read the pages.", limit=1)).calls


async def test_the_question_shows_the_task_the_briefs_and_what_they_brought(provider, proxy, team):
    provider.script, tree = delegating, team(proxy)
    await tree.agent().run("Survey our rivals.")
    await tree.grow(60)

    [question] = [asked.history[-1].text for asked in provider.opinions]
    assert "Survey our rivals." in question and "32 sub-agents" in question
    assert question.count("Read the handbook first") >= 10 and "start (3)" in question and "was started" in question


@on_both
async def test_a_wide_tree_whose_workers_really_work_passes(provider, start_proxy, team, db, key):
    provider.script, provider.opinion = working(2), lambda _: Reply("WORKING")
    replicas = [await start_proxy(db=db), await start_proxy(db=db)]
    await team(replicas[0], key).begin()

    workers = [team(replicas[number % 2], key).subagent().run(brief_for(number)) for number in range(70)]
    assert {heard.text for heard in await asyncio.gather(*workers)} == {"Here is my report."}

    reached = sorted((each.amount, each.is_passed) for each in checkpoints_in(*replicas))
    assert reached in ([(32, True), (64, True)], [(64, True)]), "one request decides each"


async def test_a_few_agents_that_only_delegate_are_no_runaway(provider, proxy, team):
    tree = team(proxy, KEYS["on a subscription"])
    provider.script = delegating
    await tree.agent().run("Survey our rivals.")
    assert await tree.grow(10) is None
    provider.script = working(1)
    assert await tree.grow(23) is None
    assert [each.is_passed for each in checkpoints_in(proxy)] == [True]


async def test_many_leads_whose_workers_have_only_just_begun_are_no_runaway(provider, proxy, team):
    provider.script, tree = working(1), team(proxy, KEYS["on a subscription"])
    await tree.begin()
    provider.script, leads = delegating, [tree.subagent() for _ in range(18)]
    await asyncio.gather(*(lead.run(brief_for(number), limit=1) for number, lead in enumerate(leads)))
    for _ in range(2):
        await asyncio.gather(*(lead.step() for lead in leads))

    provider.script = working(2)
    ends = await asyncio.gather(*(tree.subagent().run(brief) for brief in tree.started))
    assert {heard.text for heard in ends} == {"Here is my report."}
    assert checkpoints_in(proxy)[0].is_passed


async def test_a_declared_batch_passes_a_checkpoint_of_its_tree(provider, proxy, team):
    def deleting(asked):
        if asked.step == 90 or "delete" not in asked.tools:
            return Reply("All are gone.")
        return Reply(calls=[Call("delete", {"query": f"tmp/{word(100 + asked.step)}"})], input_tokens=1_200_000)

    provider.script, tree = working(1), team(proxy, KEYS["on a subscription"])
    main = await tree.begin()
    await tree.subagent().run(brief_for(1))
    provider.script, main.tools["delete"] = declaring(deleting), lambda _: "ok"
    while (await main.step()).calls:
        pass

    assert main.heard[-1].text == "All are gone."
    assert [(each.has_subagents, each.is_passed) for each in checkpoints_in(proxy)] == [(True, True)]


@pytest.mark.parametrize("by", ["a resume", "a person's message"])
async def test_a_subagent_of_a_failed_tree_can_be_sent_back_to_work(provider, start_proxy, team, db, by):
    provider.script, tree = delegating, team(await start_proxy(db=db))
    main, subagent = tree.agent(), tree.subagent()
    await main.run("Survey our rivals.", limit=2)
    await subagent.run(brief_for(0), limit=1)
    await tree.grow(60)
    assert all(["32 sub-agents" in (await agent.step()).text for agent in (subagent, main)])
    with pytest.raises(anthropic.APIStatusError, match="32 sub-agents"):
        await subagent.run("Read the pages yourself.")

    provider.script = working(9)
    if by == "a resume":
        await loopstop("resume", str(tree.proxy.records[0].run), "--db", tree.proxy.db)
    else:
        await main.run("Have the first agent read the pages itself.", limit=1)
    assert (await subagent.step()).calls


async def test_rounds_count_for_the_whole_tree_and_time_by_the_clock(provider, proxy, team, http, capfd):
    provider.script, tree = working(60), team(proxy)
    await tree.begin()
    title = team(proxy).agent()
    title.tools = {}
    await title.run("Name this conversation.")  # a later run of the session, which is not the root

    began = asyncio.get_running_loop().time()
    ends = await asyncio.gather(*(tree.subagent().run(brief_for(number), limit=70) for number in range(10)))

    assert all("500 rounds, which it shares with its sub-agents" in heard.text for heard in ends)
    assert 500 <= len(provider.asked) <= 550
    [deciding] = [record for record in proxy.records if record.checkpoint]
    assert "Checkpoint at 500 rounds failed" in (await loopstop("show", str(deciding.run), "--db", proxy.db)).out
    metrics = (await http.get(f"{proxy.url}/metrics")).text
    assert 'loopstop_checkpoints_total{passed="false",reason="rounds"} 1.0' in metrics
    assert '"checkpoint":"500 rounds","checkpoint_passed":false' in capfd.readouterr().err
    async with opened_store(proxy.db) as store:
        [(root, seconds)] = await store.read("SELECT root, seconds FROM trees")
    assert root == proxy.records[0].run
    assert seconds <= asyncio.get_running_loop().time() - began + 1 < sum(r.spend.seconds for r in proxy.records)

    await ask(proxy, f"/runs/{deciding.run}/review", "POST", json={"mark": "wrong"})
    setting = tomllib.loads((await ask(proxy, f"/runs/{deciding.run}"))["remedy"]["setting"])
    assert setting["policy"]["run"].keys() == {"rounds"} and setting["policy"]["run"]["rounds"] >= 5000


async def test_the_default_dollars_are_a_checkpoint_for_the_tree(provider, start_proxy, team):
    provider.script = lambda asked: replace(working(3)(asked), output_tokens=1000)
    provider.opinion = lambda _: Reply("WORKING")
    tree = team(await start_proxy(prices={"*": {"input": 0, "output": 2000}}))  # $2 for each answer
    await tree.begin()
    for number in range(6):
        assert (await tree.subagent().run(brief_for(number))).text == "Here is my report."
    assert [(each.reached, each.is_passed) for each in checkpoints_in(tree.proxy)] == [("$50.00", True)]


async def test_a_subagent_with_a_session_of_its_own_joins_its_parents_tree(provider, proxy, team):
    provider.script = working(1)
    await team(proxy, session="parent").begin()
    for number in range(32):
        child = f"child{number}"
        parent = {"x-parent-session-id": f"child{number - 1}" if number else "parent", "x-session-id": child}
        await team(proxy, session=child).agent(**parent).run(brief_for(number))
    assert [each.reached for each in checkpoints_in(proxy)] == ["32 sub-agents"]


async def test_the_setting_that_is_offered_for_a_wrong_stop_lets_the_tree_grow(provider, proxy, start_proxy, team):
    provider.script, tree = delegating, team(proxy)
    await tree.agent().run("Survey our rivals.")
    await tree.grow(60)
    run = proxy.records[-1].run
    await ask(proxy, f"/runs/{run}/review", "POST", json={"mark": "wrong"})

    tree = team(
        await start_proxy(**tomllib.loads((await ask(proxy, f"/runs/{run}"))["remedy"]["setting"])), session="2"
    )
    await tree.agent().run("Survey our rivals.")
    assert await tree.grow(40) is None


async def test_a_passed_checkpoint_holds_after_a_restart_and_in_a_fork(provider, start_proxy, make_agent, db):
    provider.script = lambda asked: Reply(calls=[Call("read", {"page": uuid.uuid4().hex})], input_tokens=30_000_000)
    provider.opinion, free = lambda _: Reply("WORKING"), {"*": {"input": 0, "output": 0}}
    agent = make_agent(await start_proxy(db=db, prices=free))
    await agent.run(limit=5)
    earlier = agent.history.copy()
    await agent.step()

    fork = make_agent(await start_proxy(db=db, prices=free))
    fork.history = [*earlier[:-1], earlier[-1] | {"content": prose("another result")}]
    assert [(await fork.step()).action for _ in range(2)] == ["pass", "pass"]
    assert ["100,000,000 tokens" in asked.history[-1].text for asked in provider.opinions] == [True]
