"""The same traffic goes to an observing and an enforcing proxy, and "If enforced" must hold the difference."""

from contextlib import suppress
from dataclasses import dataclass

import anthropic
import openai
import pytest

from loopstop.analysis.wording import count
from tests.admin import ask, named
from tests.commands import loopstop
from tests.dashboard.test_states import page_text
from tests.engine.test_trees import HANDBOOK, brief_for, delegating
from tests.guard.scripts import prose
from tests.past import sha256
from tests.provider import Call, Reply, diligent, stubborn
from tests.provider.agent import TOOLS
from tests.provider.script import declaring

LOOP, WORK = "Find the quarterly report.", "Leave that. Please read all pages of our employee handbook instead."
FLAT = {"input_tokens": 10_000, "output_tokens": 100}
KEYS = {name: {"sha256": sha256(name)} for name in ("ann", "bob")}
EMBEDDING = {"model": "text-embedding-3-small", "input": "word " * 400}
SUBSCRIPTION = {"dialect": "messages", "key": "sk-ant-oat01-one"}


def model(steps=8, **reply):
    """It loops on one task, and reads pages for the other."""

    def script(asked):
        tasks = [number for number, said in enumerate(asked.history) if WORK in said.text]
        if not tasks:
            return stubborn(**reply)(asked)
        page = sum(said.role == "assistant" for said in asked.history[tasks[-1] :])
        if page < steps and "read" in asked.tools:
            return Reply(calls=[Call("read", {"page": 100 * len(tasks) + page})], **reply)
        return Reply("All pages are read.", **reply)

    return script


@dataclass
class Compared:
    proxy: object  # the observing one
    observed: dict  # of its overview
    saved: int  # tokens, in truth

    @property
    def least(self):
        return self.observed["sure_saving"]["tokens"]

    @property
    def most(self):
        return self.observed["saving"]["tokens"]


@pytest.fixture
def both_ways(start_proxy, make_agent, tmp_path):
    """`traffic(run)` is played twice. `await run(task, limit, **options)` has a new agent work, or else `agent`."""

    async def compare(traffic, *, opinions=False, db=None, **tables):
        policy = tables.pop("policy", {})
        enforcing = await start_proxy(db=str(tmp_path / "enforced.db"), policy=policy, **tables)
        policy = policy | {"enforce": False, "opinion": policy.get("opinion", {}) | {"enabled": opinions}}
        observing = await start_proxy(db=db, policy=policy, **tables)
        for proxy in (enforcing, observing):

            async def run(task, limit=30, agent=None, proxy=proxy, **options):
                agent = agent or make_agent(proxy, **{"model": "gpt-4o"} | options)
                with suppress(openai.APIStatusError, anthropic.APIStatusError):
                    await agent.run(task, limit) if task else await agent.client.embeddings.create(**EMBEDDING)
                return agent

            await traffic(run)
        with_guard, without = await ask(enforcing, "/overview"), await ask(observing, "/overview")
        observed = without["observed"]
        saved = {unit: without["spend"][unit] - with_guard["spend"][unit] for unit in ("tokens", "dollars")}
        for unit, amount in saved.items():
            assert observed["sure_saving"][unit] - 1e-9 <= amount <= observed["saving"][unit] + 1e-9
        return Compared(observing, observed, saved["tokens"])

    return compare


async def test_healthy_runs_save_nothing(provider, both_ways):
    provider.script = model()
    found = await both_ways(lambda run: run(WORK))
    assert (found.saved, found.most, found.observed["keys"]) == (0, 0, [])


@pytest.mark.parametrize("opinion", ["STUCK", "WORKING", "I cannot say."])
async def test_a_long_loop_is_within_the_range_whatever_the_opinions_say(provider, both_ways, opinion):
    provider.script, provider.opinion = model(**FLAT), lambda _: Reply(opinion)
    found = await both_ways(lambda run: run(LOOP, 180))
    assert found.least > 0
    assert found.saved > 0.95 * found.most or opinion != "STUCK"


@pytest.mark.parametrize(
    ("opinion", "policy"),
    [
        ("STUCK", {}),
        ("STUCK", {"rescue": {"model": "gpt-4o"}}),
        ("WORKING", {"opinion": {"model": "gpt-4o"}}),
        ("WORKING", {"contract": "always"}),
    ],
    ids=["refusals", "a rescue", "dear opinions", "the contract"],
)
@pytest.mark.parametrize("task", [LOOP, LOOP + HANDBOOK * 20], ids=["small", "large"])
async def test_enforcing_costs_more_where_a_loop_would_soon_have_ended(provider, both_ways, opinion, policy, task):
    provider.script = lambda asked: stubborn()(asked) if asked.step < 4 else Reply("There is none.")
    provider.opinion = lambda _: Reply(opinion)
    found = await both_ways(lambda run: run(task, model="gpt-4o-mini"), policy=policy)
    assert found.least < found.saved < 0
    assert f"{count(found.least)} to {count(found.most)}" in await page_text(found.proxy, "")


async def test_a_model_that_heeds_a_notice_may_give_up_before_any_opinion(provider, both_ways):
    def heeding(asked):
        if asked.notices:
            return Reply("I give up.")
        return (stubborn() if asked.step < 3 else diligent(20))(asked)

    provider.script = heeding
    found = await both_ways(lambda run: run(LOOP))
    assert found.saved > 0.9 * found.most > 0
    assert "Might end sooner" in await page_text(found.proxy, "/runs")


async def test_the_work_after_a_loop_is_no_sure_saving_if_a_refusal_would_have_led_to_it(provider, both_ways):
    def heeding(asked):
        page = sum(len(said.text) > 200 for said in asked.history if said.role == "tool")
        if not (page or asked.step >= 8 or asked.has_read("Change the arguments")):
            return stubborn(**FLAT)(asked)
        return Reply(calls=[Call("read", {"page": page})], **FLAT) if page < 20 else Reply("All are read.", **FLAT)

    provider.script = heeding
    found = await both_ways(lambda run: run(LOOP), opinions=True)
    assert found.saved < 0.3 * found.most


async def test_a_range_reads_as_one_with_an_unpriced_model_in_it(provider, both_ways):
    async def traffic(run):
        await run(LOOP, 9)
        await run(f"{LOOP} It is urgent.", 9, model="home-made")

    provider.script = model(**FLAT)
    found = await both_ways(traffic)
    least, most = (found.observed[end]["dollars"] for end in ("sure_saving", "saving"))
    assert f"-${-least:.2f} to ${most:.2f} + unpriced tokens" in await page_text(found.proxy, "")


async def test_a_loop_and_the_task_after_it_may_share_a_runs_budget(provider, both_ways):
    async def traffic(run):
        await run(WORK, agent=await run(LOOP, 8))

    provider.script, provider.opinion = model(27), lambda _: Reply("WORKING")
    assert (await both_ways(traffic, policy={"run": {"rounds": 30}})).saved > 0


async def test_observing_with_opinions_narrows_the_range(provider, both_ways):
    provider.script = model(**FLAT)
    found = await both_ways(lambda run: run(LOOP, 40), opinions=True)
    assert found.least > 0.8 * found.most > 0


async def test_a_strict_profile_needs_no_opinion(provider, both_ways):
    provider.script = model(**FLAT)
    found = await both_ways(lambda run: run(LOOP, 40), policy={"profile": "strict"})
    assert found.least > 0.8 * found.most > 0


@pytest.mark.parametrize("declares", [False, True])
async def test_a_loop_on_a_subscription(provider, both_ways, declares):
    provider.script = declaring(model(**FLAT)) if declares else model(**FLAT)
    found = await both_ways(lambda run: run(LOOP, 180 if declares else 30, **SUBSCRIPTION))
    assert found.saved > 0


@pytest.mark.parametrize("steps", [15, 60], ids=["asked", "ended"])
async def test_the_task_after_an_interruption_is_no_saving(provider, both_ways, dialect, steps):
    async def traffic(run):
        await run(WORK, agent=await run(LOOP, steps, dialect=dialect))

    provider.script = model(20, **FLAT)
    found = await both_ways(traffic)

    new_task, loop = (await ask(found.proxy, "/runs"))["runs"]
    assert (new_task["status"], new_task["saving"], loop["finished"]) == ("finished", None, False)
    assert loop["saving"]["tokens"] == found.most < steps * 10_100
    assert found.observed["ended"]["finished"] + found.observed["asked"]["finished"] == 0


async def test_a_loop_makes_the_later_tasks_of_its_conversation_dearer(provider, both_ways):
    async def traffic(run):
        await run(WORK, 50, agent=await run(LOOP, 20, tools=TOOLS | {"search": lambda _: HANDBOOK}))

    provider.script = model(40)
    found = await both_ways(traffic)

    new_task, loop = (await ask(found.proxy, "/runs"))["runs"]
    assert new_task["saving"] is None
    assert found.saved > loop["saving"]["tokens"]


@pytest.mark.parametrize(("every", "message"), [(1, "It is now {} past noon."), (3, "Carry on.")])
async def test_a_frameworks_messages_are_no_interruption(provider, both_ways, every, message):
    async def traffic(run):
        agent = await run(LOOP, every)
        while len(agent.heard) < 30 and agent.heard[-1].calls:
            await run(message.format(len(agent.heard)), every, agent)

    provider.script = model(**FLAT)
    found = await both_ways(traffic)
    assert found.saved > 0
    assert len((await ask(found.proxy, "/runs"))["runs"]) == 1


@pytest.mark.parametrize("limit", [{"dollars": 0.3}, {"rounds": 10}, {"tokens": 100_000}, {"tool_calls": 9}], ids=str)
async def test_a_runs_budget(provider, both_ways, limit):
    provider.script = model(25, **FLAT)
    found = await both_ways(lambda run: run(WORK), policy={"run": limit})
    assert found.least > 0.75 * found.most > 0


@pytest.mark.parametrize("steps", [0, 4], ids=["questions", "agents"])
@pytest.mark.parametrize(
    "settings",
    [
        *({"policy": {scope: {"dollars": 0.1}}} for scope in ("session", "day", "month")),
        {"policy": {"user": {"day": {"dollars": 0.1}}}},
        {"teams": {"all": {"keys": [*KEYS], "month": {"dollars": 0.2}}}},
    ],
    ids=["session", "day", "month", "user", "team"],
)
async def test_a_budget_over_many_runs(provider, both_ways, settings, steps):
    async def traffic(run):
        for number in range(8 if steps else 40):
            await run(f"{WORK} {prose(number, 1)}", key=[*KEYS][number % 2], user="cy", **named("shop"))

    provider.script = model(steps, **FLAT)
    found = await both_ways(traffic, keys=KEYS, **settings)
    assert found.least > 0.75 * found.most > 0


async def test_a_stopped_loop_leaves_room_under_a_budget(provider, both_ways):
    async def traffic(run):
        await run(LOOP, 30)
        for number in range(6):
            await run(f"{WORK} {prose(number, 1)}")

    provider.script = model(4)
    found = await both_ways(traffic, policy={"day": {"dollars": 0.04}})
    assert found.least > 0


async def test_a_budget_saves_requests_outside_runs_too(both_ways):
    async def traffic(run):
        for _ in range(20):
            await run(None)

    found = await both_ways(traffic, policy={"day": {"tokens": 1_000}})
    assert found.least > 0


async def test_a_checkpoint(provider, both_ways):
    provider.script = diligent(12, input_tokens=20_000_000)
    found = await both_ways(lambda run: run(WORK, model="home-made"))
    assert found.saved > 0 > found.least
    assert found.observed["asked"]["runs"] == 1


@pytest.mark.parametrize("is_tree", [False, True], ids=["of a loop", "that only delegate"])
async def test_subagents_that_would_not_have_begun(provider, both_ways, db, is_tree):
    async def traffic(run):
        started, session = [], {"x-claude-code-session-id": "night"}
        tools = TOOLS | {
            "handbook": lambda _: HANDBOOK,
            "start": lambda call: started.append(call["brief"]) or "Begun.",
        }
        await run(LOOP, 15, dialect="messages", tools=tools, headers=session)
        for number, brief in enumerate(started):
            headers = session | {"x-claude-code-agent-id": f"agent-{number}"}
            if number < 45:
                await run(brief, dialect="messages", tools=tools, headers=headers)

    def looping(asked):
        return (stubborn("start", {"brief": brief_for(0)}, **FLAT) if asked.has_read(LOOP) else diligent(**FLAT))(asked)

    provider.script = delegating if is_tree else looping
    assert (await both_ways(traffic, db=db)).saved > 0


async def test_the_pages_and_the_commands_show_one_range(provider, both_ways, db):
    provider.script = model(25, **FLAT)
    found = await both_ways(lambda run: run(WORK), db=db, policy={"run": {"rounds": 10}})

    [run] = found.observed["largest"]
    texts = [await page_text(found.proxy, path) for path in ("", "/runs", f"/runs/{run['id']}")]
    texts += [(await loopstop(*command, "--db", db)).out for command in (["report"], ["show", run["id"]])]
    for text in texts:
        assert f"{count(found.least)} to {count(found.most)}" in text
        assert f"${run['sure_saving']['dollars']:.2f} to ${run['saving']['dollars']:.2f}" in text
