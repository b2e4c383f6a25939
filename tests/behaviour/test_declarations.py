"""Offers and declarations through the proxy, with a subscription's sign-in. The model is scripted."""

import pytest

from loopstop.guard.progress.assessments import ConfirmedBy, Declaration
from tests.admin import ask, latest_run
from tests.commands import loopstop
from tests.provider import Call, Reply, stubborn
from tests.provider.script import declaring, require

SIGNED_IN = {"key": "sk-ant-oat01-one", "tools": {"search": lambda _: "Nothing yet."}}


def batch(size):
    return lambda asked: Reply(calls=[Call("search", {"query": "next"})]) if asked.step < size else Reply("All done.")


async def test_a_loop_ends_within_ten_steps_without_a_request_of_ours(provider, proxy, make_agent, dialect, stream):
    provider.script, agent = stubborn(thinking="Once more."), make_agent(proxy, dialect, stream=stream, **SIGNED_IN)

    assert "[loopstop]" in (await agent.run()).text

    assert len(agent.heard) <= 10 and not provider.opinions
    assert proxy.records[-1].confirmed_by is ConfirmedBy.MISSED_OFFERS


async def test_going_on_after_a_stop_ends_soon_too(provider, proxy, make_agent):
    provider.script, agent = stubborn(), make_agent(proxy, "messages", **SIGNED_IN)
    await agent.run()
    first = len(agent.heard)

    assert "[loopstop]" in (await agent.run("Go on.")).text
    assert first < len(agent.heard) - first <= 20


@pytest.mark.parametrize(("dialect", "state"), [("chat", "echo"), ("messages", "echo"), ("responses", "chain")])
async def test_a_declared_batch_of_100_finishes_across_replicas(provider, start_proxy, make_agent, dialect, state):
    provider.script, replicas = declaring(batch(100)), [await start_proxy(), await start_proxy()]
    agent = make_agent(replicas[0], dialect, state=state, **SIGNED_IN)
    path = agent.client.base_url.path
    agent.say("Drain the queue.")
    while (await agent.step()).calls:
        agent.client.base_url = replicas[len(agent.heard) % 2].url + path

    assert agent.heard[-1].text == "All done."
    assert 3 <= [heard.action for heard in agent.heard].count("notice") <= 8


async def test_a_declaration_after_a_refusal_lets_the_call_through(provider, start_proxy, make_agent, dialect, stream):
    late, proxy = declaring(batch(12)), await start_proxy(policy={"fold": False})
    provider.script = lambda asked: late(asked) if "was discarded" in asked.history[-1].text else batch(12)(asked)
    agent = make_agent(proxy, dialect, stream=stream, **SIGNED_IN)

    assert (await agent.run()).text == "All done."
    assert "refusal" in [heard.action for heard in agent.heard]


@pytest.mark.parametrize(
    "option", [{"tool_choice": "required"}, {"response_format": {"type": "json_object"}}], ids=["forced", "JSON"]
)
async def test_a_model_that_cannot_write_free_text_gets_no_offer(provider, proxy, make_agent, option):
    provider.script, agent = batch(30), make_agent(proxy, **SIGNED_IN, **option)

    assert (await agent.run()).text == "All done."
    [notice] = provider.asked[-1].notices
    assert "on purpose" not in notice


async def test_an_offer_that_did_not_reach_the_model_is_no_miss(provider, proxy, make_agent):
    provider.script, provider.rule = batch(30), lambda asked: require(not asked.notices, "roles must alternate")

    assert (await make_agent(proxy, **SIGNED_IN).run()).text == "All done."
    assert not any(record.declarations for record in proxy.records)
    provider.rejections.clear()


async def test_under_observe_nothing_is_a_miss(provider, start_proxy, make_agent):
    provider.script, proxy = batch(30), await start_proxy(profile="observe")
    await make_agent(proxy, **SIGNED_IN).run()
    assert not any(record.declarations or record.refusals for record in proxy.records)


async def test_declarations_show_in_the_timeline_the_log_and_the_metrics(provider, proxy, make_agent, http, capfd):
    provider.script = lambda asked: declaring(batch(30))(asked) if len(asked.notices) == 2 else batch(30)(asked)
    await make_agent(proxy, **SIGNED_IN).run()
    run = (await latest_run(proxy))["id"]

    decisions = (await ask(proxy, f"/runs/{run}"))["decisions"]
    assert [each["declarations"] for each in decisions if each["declarations"]][:2] == [
        ["offered"],
        ["missed", "declared"],
    ]
    shown = (await loopstop("show", run, "--db", proxy.db)).out
    assert "declared that it repeats on purpose" in shown and "so the loop is confirmed" in shown
    metrics = (await http.get(f"{proxy.url}/metrics")).text
    assert f'loopstop_declarations_total{{outcome="{Declaration.DECLARED}"}} 1.0' in metrics
    log = capfd.readouterr().err
    assert '"declaration":"missed declared"' in log and '"confirmed_by":"missed_offers"' in log
