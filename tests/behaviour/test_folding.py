"""After a refusal, the model sees each repeated step once. It is scripted, and the provider checks signed thinking."""

import json

import pytest

from tests.admin import ask
from tests.commands import loopstop
from tests.provider import Call, Reply, require, stubborn
from tests.provider.script import declaring

FOUND = "Found it."
HISTORIES = [("chat", "echo"), ("messages", "echo"), *(("responses", each) for each in ("echo", "reference", "chain"))]


def results_in(asked):
    return [said.text for said in asked.history if said.role == "tool"]


def copying(asked):
    """Copies a loop for as long as it sees one, or has not been told. Then it reads three pages."""
    pages = sum(len(text) > 200 for text in results_in(asked))
    if "search" not in asked.tools or pages == 3:
        return Reply(FOUND if pages else "I found nothing.", thinking="Enough.")
    if pages or (asked.notices and len(results_in(asked)) == 1):
        return Reply(calls=[Call("read", {"page": pages})], thinking="Another way.")
    return Reply(calls=[Call("search", {"query": "report"})], thinking="Once more.")


async def until_folded(agent):
    agent.say("Find the report.")
    while (await agent.step()).action != "refusal":
        pass


@pytest.mark.parametrize(("dialect", "state"), HISTORIES)
async def test_a_model_that_copies_its_loop_gets_out_of_it(provider, proxy, make_agent, dialect, state, stream):
    provider.script, agent = copying, make_agent(proxy, dialect, state=state, stream=stream)

    assert (await agent.run()).text == FOUND

    assert [heard.action for heard in agent.heard] == ["pass"] * 3 + ["refusal"] + ["pass"] * 3
    seen, folded = provider.asked[1], provider.asked[4]
    [notice] = folded.notices
    assert "search was made 3 times" in notice
    assert [said for said in folded.history if notice not in said.text] == seen.history
    assert provider.asked[-1].history[: len(folded.history)] == folded.history
    assert not any(b"Loopstop notice" in body for body in agent.sent)


@pytest.mark.parametrize(("dialect", "state"), HISTORIES)
async def test_the_count_of_a_long_loop_is_of_all_its_steps(provider, proxy, make_agent, dialect, state):
    provider.script, agent = stubborn(), make_agent(proxy, dialect, state=state)
    provider.opinion = lambda _: Reply("WORKING" if len(agent.heard) < 15 else "STUCK")
    await agent.run()
    assert any(f"made {len(agent.heard) - 1} times in all" in notice for notice in provider.asked[-1].notices)


async def test_without_folding_it_is_stopped(provider, start_proxy, make_agent, dialect):
    provider.script, agent = copying, make_agent(await start_proxy(policy={"fold": False}), dialect)
    assert "[loopstop]" in (await agent.run()).text
    assert len(results_in(provider.asked[-1])) == 3


async def test_the_fold_holds_after_a_restart_and_on_another_replica(provider, start_proxy, make_agent, db, dialect):
    provider.script, first = copying, await start_proxy(db=db)
    agent = make_agent(first, dialect)
    await until_folded(agent)
    await first.stop()
    for _ in range(3):
        successor = make_agent(await start_proxy(db=db), dialect)
        successor.history, agent = agent.history, successor
        await agent.step()
    assert agent.heard[-1].text == FOUND
    assert results_in(provider.asked[-1]).count("No results found.") == 1


async def test_the_fold_holds_in_a_request_for_a_summary_and_ends_with_the_compaction(provider, proxy, make_agent):
    provider.script, session = copying, {"x-claude-code-session-id": "one"}
    agent = make_agent(proxy, "messages", headers=session)
    await until_folded(agent)
    summary = "The search finds nothing, so I am reading the pages one by one. The first page had no report on it."
    provider.script = [Reply(summary, thinking="Sum up.")]
    await agent.run("CRITICAL: Respond with TEXT ONLY. Sum up the conversation.")
    assert results_in(provider.asked[-1]).count("No results found.") == 1

    provider.script, agent.history = copying, []
    await agent.run(f"This session is being continued. {summary}", limit=2)
    assert provider.asked[-1].body == agent.sent[-1]


@pytest.mark.parametrize(("dropped", "searches"), [(0, 1), (2, 2), (4, 1), (6, 0)])
async def test_a_copy_that_the_client_has_dropped_is_not_counted_on(provider, proxy, make_agent, dropped, searches):
    provider.script, agent = copying, make_agent(proxy)
    await until_folded(agent)
    agent.history = [{"role": "system", "content": "It is noon."}, agent.history[0], *agent.history[1 + dropped :]]
    await agent.step()
    assert results_in(provider.asked[-1]).count("No results found.") == searches
    assert provider.asked[-1].history[1].text == "Find the report."


async def test_a_second_loop_is_folded_too(provider, proxy, make_agent, dialect):
    def script(asked):
        folds = [notice for notice in asked.notices if "times in all" in notice]
        if len(folds) == 2:
            return Reply(FOUND, thinking="So.")
        return Reply(
            calls=[Call("read", {"page": 1}) if folds else Call("search", {"query": "report"})], thinking="So."
        )

    provider.script = script
    assert (await make_agent(proxy, dialect).run()).text == FOUND
    assert len(results_in(provider.asked[-1])) == 2


async def test_a_loop_that_goes_on_after_a_fold_is_folded_with_it(provider, start_proxy, make_agent, dialect):
    def script(asked):
        is_folded_now = "times in all" in asked.history[-1].text
        if is_folded_now and "made 3 times" not in asked.history[-1].text:
            return Reply(FOUND, thinking="So.")
        calls = [Call("search", {"query": "report"})] + [Call("read", {"page": 1})] * is_folded_now
        return Reply(calls=calls, thinking="So.")

    provider.script = script
    assert (await make_agent(await start_proxy(), dialect).run()).text == FOUND
    assert len(provider.asked[-1].notices) == 2


@pytest.mark.parametrize(("dialect", "state"), HISTORIES)
async def test_a_fold_that_the_provider_rejects_is_done_without(provider, proxy, make_agent, dialect, state):
    provider.rule = lambda asked: require(not any("times in all" in each for each in asked.notices), "not found")
    provider.script = lambda asked: (
        Reply(FOUND, thinking="So.") if any("discarded" in each for each in asked.notices) else copying(asked)
    )
    agent = make_agent(proxy, dialect, state=state)

    assert (await agent.run()).text == FOUND
    await agent.run("Thank you.")

    assert (len(provider.rejections), len(results_in(provider.asked[-1]))) == (1, 3)
    assert not any(record.folded_steps for record in proxy.records)
    provider.rejections.clear()


@pytest.mark.parametrize(("dialect", "state"), HISTORIES)
async def test_a_declaration_drops_the_fold(provider, proxy, make_agent, dialect, state):
    def batch(asked):
        return Reply(calls=[Call("search", {"query": "next"})] * (len(results_in(asked)) < 9), thinking="On.")

    provider.script = lambda asked: (declaring(batch) if "times in all" in asked.history[-1].text else batch)(asked)
    agent = make_agent(proxy, dialect, state=state, key="sk-ant-oat01-one")

    assert "[loopstop]" not in (await agent.run()).text
    assert len(agent.heard) == 10 and len(results_in(provider.asked[-1])) == 9


async def test_a_rescuers_error_does_not_cost_a_fold_that_was_accepted(provider, start_proxy, make_agent):
    provider.script = lambda asked: Reply("no such model", status=404) if asked.model == "big" else stubborn()(asked)
    await make_agent(await start_proxy(policy={"rescue": {"model": "big"}})).run()
    assert [len(results_in(asked)) for asked in provider.asked[4:]] == [1] * len(provider.asked[4:])


async def test_the_clients_cache_mark_moves_to_the_end_of_the_folded_request(provider, proxy, make_agent):
    provider.script, agent = copying, make_agent(proxy, "messages")
    await agent.run(limit=3)
    agent.history[-1]["content"][-1]["cache_control"] = mark = {"type": "ephemeral", "ttl": "1h"}
    await agent.step()
    assert provider.asked[-1].json["messages"][-1]["content"][-1]["cache_control"] == mark
    assert json.dumps(provider.asked[-1].json).count("cache_control") == 1
    await agent.step()


async def test_the_timeline_shows_what_was_folded(provider, proxy, make_agent, http):
    provider.script = copying
    await make_agent(proxy).run()
    run = proxy.records[0].run

    [decision] = [each for each in (await ask(proxy, f"/runs/{run}"))["decisions"] if each["folds"]]
    assert (decision["after_step"], decision["folds"], len(decision["notices"])) == (3, {"1": 2}, 2)
    assert "Answer refused, and steps 2 to 3 folded" in (await loopstop("show", str(run), "--db", proxy.db)).out
    assert "loopstop_folds_total 1.0" in (await http.get(f"{proxy.url}/metrics")).text
