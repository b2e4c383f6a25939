"""Runs are told apart, and followed, without any header."""

import asyncio
import copy
import itertools
from collections import Counter

import openai
import pytest

from loopstop.store import open_store
from tests.provider import Call, Reply, diligent, stubborn


def same_ids(script):
    """As a local server would answer: every call is `call_0`."""

    def numbered(asked):
        reply = script(asked)
        for call in reply.calls:
            call.id = "call_0"
        return reply

    return numbered


def slide(agent):
    del agent.history[:-4]


def tick(agent, clock=itertools.count()):  # noqa: B008
    agent.history[0] = {"role": "system", "content": f"It is now 09:{next(clock):02}."}


def compact(agent):
    agent.history[:-2] = [{"role": "user", "content": f"Summary of {len(agent.heard)} steps so far."}]


async def run_rewriting(agent, rewrite, limit=30):
    agent.history.append({"role": "system", "content": "Be brief."})
    agent.say("Find the quarterly report.")
    while (await agent.step()).calls and len(agent.heard) < limit:
        rewrite(agent)
    return agent.heard[-1]


async def test_a_hundred_runs_of_one_prompt_pool_nothing(provider, start_proxy, make_agent, db):
    provider.script = same_ids(diligent(4))
    proxy = await start_proxy(db=db, policy={"run": {"rounds": 6}})
    answers = await asyncio.gather(*(make_agent(proxy).run() for _ in range(100)))
    assert {(answer.text, answer.action) for answer in answers} == {("All pages are read.", "pass")}
    assert set(Counter(record.run for record in proxy.records).values()) == {5}


async def test_a_looping_run_does_not_taint_its_twin(provider, proxy, make_agent):
    provider.script = same_ids(stubborn("read", {"page": 1}))
    pages = (" ".join(f"{word}{letter}" for word in ("north", "south", "east")) for letter in "abcdefghijklmnop")
    stuck = make_agent(proxy, tools={"read": lambda _: "Error: no such page"})
    learning = make_agent(proxy, tools={"read": lambda _: next(pages)})
    await asyncio.gather(stuck.run(limit=12), learning.run(limit=12))
    assert "[loopstop]" in stuck.heard[-1].text
    assert [heard.action for heard in learning.heard] == ["pass"] * 12


async def test_a_retry_is_charged_and_is_no_step(provider, proxy, make_agent):
    provider.script = stubborn()
    agent = make_agent(proxy)
    agent.say("Find it.")
    await agent.step()
    for _ in range(8):
        await agent.step()
        del agent.history[-2:]  # the answer never arrived
    last = proxy.records[-1]
    assert {record.action for record in proxy.records} == {"pass"}
    assert (last.step, last.run_spend.rounds, last.run) == (1, 9, proxy.records[0].run)


async def test_a_retry_after_an_error_stays_in_its_run(provider, proxy, make_agent):
    provider.script = [Reply(calls=[Call("read", {"page": 1})]), Reply("busy", status=500), Reply("Done.")]
    agent = make_agent(proxy)
    with pytest.raises(openai.InternalServerError):
        await agent.run()
    assert (await agent.step()).text == "Done."
    assert len({record.run for record in proxy.records}) == 1
    assert proxy.records[-1].run_spend.rounds == 2


async def test_a_fork_inherits_its_parents_evidence(provider, proxy, make_agent):
    provider.script = stubborn()
    parent, fork = make_agent(proxy), make_agent(proxy)
    await parent.run(limit=2)
    fork.history = copy.deepcopy(parent.history)
    fork.history[-1]["content"] += "\n"
    await parent.step()
    await fork.step()
    of_parent, of_fork = proxy.records[-2:]
    assert of_fork.run != of_parent.run
    assert of_fork.session == of_parent.session
    assert (of_fork.step, of_fork.loop_count, of_fork.state) == (2, of_parent.loop_count, of_parent.state)
    assert of_fork.loop_count
    assert of_fork.run_spend.rounds >= 3


@pytest.mark.parametrize("rewrite", [slide, tick, compact])
@pytest.mark.parametrize("ids", [same_ids, lambda script: script], ids=["call_0", "fresh_ids"])
async def test_a_rewritten_history_resets_no_budget(provider, start_proxy, make_agent, rewrite, ids):
    pages = itertools.count()
    provider.script = ids(lambda _: Reply(calls=[Call("read", {"page": next(pages)})]))
    proxy = await start_proxy(policy={"run": {"rounds": 8}})
    # A short call with a common id is all that this compaction leaves, and that could be anybody's.
    headers = {"x-loopstop-session": "job"} if (rewrite, ids) == (compact, same_ids) else None
    last = await run_rewriting(make_agent(proxy, headers=headers), rewrite)
    assert last.headers["x-loopstop-reason"] == "rounds"
    assert len(provider.asked) == 8
    assert len({record.run for record in proxy.records}) == 1


@pytest.mark.parametrize("rewrite", [slide, tick, compact])
async def test_a_rewritten_history_resets_no_evidence(provider, proxy, make_agent, rewrite):
    provider.script = stubborn()
    whole, rewritten = make_agent(proxy), make_agent(proxy)
    await run_rewriting(whole, lambda _: None)
    assert "[loopstop]" in (await run_rewriting(rewritten, rewrite)).text
    assert [heard.action for heard in rewritten.heard] == [heard.action for heard in whole.heard]


async def test_a_notice_moves_with_a_sliding_window_and_leaves_with_its_answer(provider, proxy, make_agent):
    def script(asked):
        heeded = any(earlier.notices for earlier in provider.asked)
        return Reply(calls=[Call("read", {"page": len(provider.asked)}) if heeded else Call("search", {"query": "x"})])

    provider.script = script
    await run_rewriting(make_agent(proxy), slide, limit=12)
    noticed = [asked for asked in provider.asked if asked.notices]
    places = [next(n for n, said in enumerate(asked.history) if "Loopstop notice" in said.text) for asked in noticed]
    assert places == [4, 2]


async def test_a_named_sessions_budget_survives_anything(provider, start_proxy, http):
    proxy = await start_proxy(policy={"session": {"rounds": 3}})

    async def ask(name, number):
        body = {"model": "gpt-4o-mini", "messages": [{"role": "user", "content": f"Question {number}"}]}
        return await http.post(f"{proxy.url}/s/{name}/v1/chat/completions", json=body)

    replies = [await ask("night%20job", number) for number in range(4)]
    assert [reply.status_code for reply in replies] == [200, 200, 200, 402]
    assert replies[0].headers["x-loopstop-session"] == "night job"
    assert provider.asked[0].path == "/v1/chat/completions"
    assert (await ask("other", 0)).status_code == 200


async def test_a_client_may_send_back_the_name_that_it_was_given(provider, proxy, make_agent):
    provider.script = diligent()
    agent = make_agent(proxy)
    first = await agent.run(limit=1)
    agent.options["extra_headers"] = {"x-loopstop-session": first.headers["x-loopstop-session"]}
    await agent.step()
    assert len({(record.session, record.run) for record in proxy.records}) == 1
    assert "x-loopstop-session" not in provider.asked[-1].headers


async def test_sub_agents_share_a_budget_and_not_evidence(provider, proxy, make_agent):
    provider.script = lambda asked: (diligent() if "pages" in asked.history[0].text else stubborn())(asked)
    looping, healthy = (make_agent(proxy, headers={"x-loopstop-session": "team"}) for _ in range(2))
    await asyncio.gather(looping.run(), healthy.run("Read the pages."))
    assert "[loopstop]" in looping.heard[-1].text
    assert {heard.action for heard in healthy.heard} == {"pass"}
    store = await open_store(proxy.db)
    assert await store.read("SELECT name, rounds FROM sessions") == [("team", len(provider.asked))]
    await store.close()


async def test_a_summary_of_a_suspect_run_is_left_alone(provider, proxy, make_agent):
    provider.script = stubborn()
    agent, summary = make_agent(proxy), make_agent(proxy, tools={})
    await agent.run(limit=3)
    summary.history = copy.deepcopy(agent.history)
    assert (await summary.run("Sum this up.")).action == "pass"
    await agent.step()
    assert proxy.records[-1].run == proxy.records[0].run


async def test_a_history_never_seen_is_judged_the_same(provider, proxy, make_agent):
    provider.script = stubborn("read", {"page": 1})
    direct = make_agent(provider)
    await direct.run(limit=12)
    agent = make_agent(proxy)
    agent.history = direct.history
    assert "[loopstop]" in (await agent.step()).text
    assert proxy.records[0].step == 12


async def test_another_key_cannot_continue_a_run(provider, proxy, make_agent):
    provider.script = diligent()
    owner, stranger = make_agent(proxy), make_agent(proxy, key="sk-other")
    await owner.run(limit=2)
    stranger.history = owner.history
    await stranger.step()
    assert proxy.records[-1].session != proxy.records[0].session


async def test_a_run_that_has_left_the_cache_is_judged_the_same(provider, start_proxy, make_agent, db):
    provider.script = stubborn()
    alone = make_agent(await start_proxy(db=db))
    await alone.run()
    cramped = await start_proxy(db=db, cache="1KB")
    agents = [make_agent(cramped) for _ in range(3)]
    await asyncio.gather(*(agent.run() for agent in agents))
    for agent in agents:
        assert [heard.action for heard in agent.heard] == [heard.action for heard in alone.heard]


async def test_plans_are_traced_once_each(provider, proxy, make_agent):
    provider.script = stubborn()
    await make_agent(proxy).run()
    store = await open_store(proxy.db)
    [(step, tool, times, similarity)] = await store.read("SELECT step, tool, times, result_similarity FROM plan_trace")
    await store.close()
    assert (step, tool) == (1, "search")
    assert times > 2
    assert 0 <= similarity <= 1


async def test_three_stops_in_a_row_end_in_errors_until_the_lock_lets_an_attempt_through(
    provider, proxy, make_agent, monkeypatch
):
    provider.script = stubborn()
    agent = make_agent(proxy)
    for _ in range(3):
        assert "[loopstop]" in (await agent.run("Go on.")).text
    asked = len(provider.asked)
    with pytest.raises(openai.APIStatusError, match="3 times in a row") as raised:
        await agent.run("Go on.")
    assert raised.value.status_code == 402
    assert len(provider.asked) == asked

    monkeypatch.setattr("loopstop.guard.lineage.position.LOCK_SECONDS", 0)
    assert (await agent.step()).calls


async def test_an_agent_that_acts_in_text_is_stopped_and_stays_stopped(provider, proxy, make_agent):
    provider.script = [Reply("```bash\n./deploy.sh\n```")]
    agent = make_agent(proxy, tools={})
    agent.say("Deploy. Write one command at a time.")
    while "[loopstop]" not in (await agent.step()).text:
        agent.say("Observation: ./deploy.sh: Permission denied")
    asked = len(provider.asked)
    agent.say("Observation: nothing was run")
    assert (await agent.step()).action == "stop"
    assert len(provider.asked) == asked < 12


async def test_a_healthy_history_that_only_resembles_a_stopped_run_is_not_taken_for_it(provider, proxy, make_agent):
    provider.script = same_ids(stubborn("read", {"page": 1}))
    await make_agent(proxy, tools={"read": lambda _: "Error: no such page"}).run()
    pages = (f"{word}ward {word}ern {word}bound" for word in ("north", "south", "east", "west", "home", "out"))
    direct = make_agent(provider, tools={"read": lambda _: next(pages)})
    await direct.run(limit=4)
    agent = make_agent(proxy, tools=direct.tools)
    agent.history = direct.history
    assert (await agent.step()).action == "pass"
    assert proxy.records[-1].step == 4


async def test_prompts_that_share_an_example_are_runs_of_their_own(provider, proxy, make_agent):
    provider.script = [Reply("not spam")]
    agent = make_agent(proxy, tools={})
    for number in range(5):
        agent.history = [{"role": "user", "content": "Lunch at noon?"}, {"role": "assistant", "content": "not spam"}]
        await agent.run(f"Mail {number}")
    assert len({record.run for record in proxy.records}) == 5


async def test_a_history_never_seen_inherits_no_spend_from_a_run_of_the_same_task(provider, start_proxy, make_agent):
    provider.script = diligent(9)
    proxy = await start_proxy(policy={"run": {"rounds": 6}})
    await make_agent(proxy).run()
    direct, agent = make_agent(provider), make_agent(proxy)
    await direct.run(limit=1)
    agent.history = direct.history
    assert (await agent.step()).action == "pass"
    assert proxy.records[-1].run_spend.rounds == 1
