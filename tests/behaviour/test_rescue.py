"""A confirmed loop goes to a stronger model for a few steps. Both models are scripted."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from loopstop.guard.records import Action
from loopstop.guard.rescue import RescueEnd
from loopstop.guard.spending.spend import DOLLAR
from tests.commands import loopstop
from tests.provider import Call, Reply, diligent, own_reasoning_only, require, stubborn
from tests.provider.agent import TOOLS, read

WEAK, STRONG = "gpt-4o-mini", "strong"
PRICES = {WEAK: {"input": 10, "output": 20, "cache_read": 1}, STRONG: {"input": 100, "output": 200, "cache_read": 10}}
USAGE = {"input_tokens": 1000, "output_tokens": 100}
ANSWER = "The report is on page 2."


def team(asked):
    """The weak model searches in vain until it has seen a page. The strong one fails once, and then reads."""
    results = [said.text for said in asked.history if said.role == "tool"]
    pages = sum(len(text) > 200 for text in results)
    if asked.model == STRONG:
        call = Call("read", {"page": pages + 1}) if "Error: locked" in results else Call("archive")
    elif pages:
        return (
            Reply(ANSWER, **USAGE)
            if pages > 2
            else Reply(calls=[Call("read", {"page": pages + 1})], thinking="On.", **USAGE)
        )
    elif "search" in asked.tools:
        call = Call("search", {"query": "report"})
    else:
        return Reply("I found nothing.", **USAGE)
    return Reply(calls=[call], thinking="Let me see.", **USAGE)


@pytest.fixture
def rescuing(start_proxy, provider):
    provider.script, provider.opinion = team, lambda asked: Reply("STUCK", **USAGE)

    def start(steps=8, prices=PRICES, **policy):
        return start_proxy(prices=prices, policy={"rescue": {"model": STRONG, "steps": steps}} | policy)

    return start


@pytest.fixture
def make_agent(make_agent):
    return lambda *given, **options: make_agent(*given, tools=TOOLS | {"archive": lambda _: "Error: locked"}, **options)


def ends(proxy):
    return [record.rescue.end for record in proxy.records if record.rescue and record.rescue.end]


async def test_a_loop_is_rescued_and_finishes_on_its_own_model(provider, rescuing, make_agent, dialect, stream):
    proxy = await rescuing()
    agent = make_agent(proxy, dialect, stream=stream)

    assert (await agent.run()).text == ANSWER

    assert [heard.action for heard in agent.heard] == ["pass"] * 3 + ["rescue"] * 3 + ["pass"] * 2
    # Its own model has the fold first. The stronger one takes one more step after its progress.
    assert [asked.model for asked in provider.asked] == [WEAK] * 5 + [STRONG] * 3 + [WEAK] * 2
    assert provider.asked[5].history == provider.asked[4].history and provider.asked[5].step == 1
    assert provider.asked[-1].notices == provider.asked[5].notices
    assert ends(proxy) == [RescueEnd.PROGRESS]
    # Seven answers and an opinion at 1.2 cents, and three answers at 12.
    assert proxy.records[-1].run_spend.money == round(0.456 * DOLLAR)
    assert sum(record.rescue.money for record in proxy.records if record.rescue) == round(0.36 * DOLLAR)


async def test_without_a_fold_the_rescue_begins_at_once_and_is_told_what_has_not_worked(provider, rescuing, make_agent):
    assert (await make_agent(await rescuing(fold=False)).run()).text == ANSWER
    assert [asked.model for asked in provider.asked][:5] == [WEAK] * 4 + [STRONG]
    assert "calls to search" in provider.asked[4].notices[-1]


@pytest.mark.parametrize(
    ("dialect", "state"), [("messages", "echo"), *(("responses", state) for state in ("echo", "reference", "chain"))]
)
@pytest.mark.parametrize("rejecting", [(), (WEAK,), (STRONG,), (WEAK, STRONG)], ids=repr)
async def test_each_replica_keeps_from_a_model_the_reasoning_that_it_rejects(
    provider, rescuing, make_agent, dialect, state, rejecting
):
    provider.rule = lambda asked: own_reasoning_only(asked) if asked.model in rejecting else None
    proxies = [await rescuing(), await rescuing()]
    agent = make_agent(proxies[0], dialect, state=state)
    agent.say("Find the report.")
    while (await agent.step()).calls:
        agent.client.base_url = proxies[len(agent.heard) % 2].url + ("" if dialect == "messages" else "/v1")

    # Reasoning that the provider holds cannot be left out on the way there.
    is_possible = not (state == "chain" and STRONG in rejecting)
    assert (agent.heard[-1].text == ANSWER) is is_possible
    assert ("[loopstop]" in agent.heard[-1].text) is not is_possible
    assert len(provider.rejections) <= len(rejecting)
    assert all("another model" in rejection for rejection in provider.rejections)
    provider.rejections.clear()


async def test_what_only_the_runs_own_model_accepts_is_adapted(provider, rescuing, make_agent, dialect):
    def rule(asked):
        if asked.model == STRONG:
            require(asked.max_output <= 8192, f"max_tokens: {asked.max_output} > 8192, the most for strong-2026-05")
            require("temperature" not in asked.json, "this model takes no such setting")

    provider.rule, limit = rule, "max_output_tokens" if dialect == "responses" else "max_tokens"
    agent = make_agent(await rescuing(), dialect, extra_body={"temperature": 0.2}, **{limit: 16000})
    assert (await agent.run()).text == ANSWER
    assert len(provider.rejections) == 2
    assert (provider.asked[-1].max_output, provider.asked[-1].json["temperature"]) == (16000, 0.2)
    provider.rejections.clear()


async def test_the_limit_moves_to_the_field_that_the_stronger_model_takes(provider, start_proxy, make_agent):
    provider.script = stubborn()
    await make_agent(await start_proxy(policy={"rescue": {"model": {"gpt-4*": "gpt-5.5"}}}), max_tokens=900).run()
    sent = next(asked.json for asked in provider.asked if asked.model == "gpt-5.5")
    assert (sent["max_completion_tokens"], "max_tokens" in sent) == (900, False)


@pytest.mark.parametrize("varies", [False, True], ids=["the same call", "other calls"])
async def test_a_rescue_that_does_not_help_ends_in_a_partial_answer(provider, rescuing, make_agent, dialect, varies):
    def script(asked):
        query = f"report {asked.step}" if varies and asked.model == STRONG else "report"
        return stubborn(arguments={"query": query})(asked)

    proxy, provider.script = await rescuing(steps=5), script
    last = await make_agent(proxy, dialect).run()
    assert (last.action, "I found nothing." in last.text, provider.asked[-1].model) == ("finish", True, WEAK)
    assert [asked.model for asked in provider.asked].count(STRONG) == (5 if varies else 2)
    assert ends(proxy) == [RescueEnd.NO_PROGRESS]


async def test_the_steps_count_over_all_rescues_of_a_run_and_anew_in_the_next(provider, rescuing, make_agent):
    looping = stubborn()
    proxy = await rescuing(steps=3)
    provider.script = lambda asked: (
        Reply(calls=[Call("read", {"page": asked.step})]) if asked.model == STRONG else looping(asked)
    )
    agent = make_agent(proxy)
    for runs in (1, 2):
        assert "[loopstop]" in (await agent.run(read(runs), limit=90)).text
        assert [asked.model for asked in provider.asked].count(STRONG) == 3 * runs
    assert sum(record.rescue.has_begun for record in proxy.records if record.rescue) == 4


FAULTS = {
    "unknown model": Reply("no such model", status=404),
    "rejected": Reply("no", status=400),
    "overloaded": Reply("later", status=529),
    "broken off": Reply("One two three four.", fault="reset", after=3),
    "error in the stream": Reply("One two three four.", fault="error", after=3),
    "only reasoning": Reply(thinking="Hm."),
}


@pytest.mark.parametrize("fault", FAULTS)
async def test_the_client_never_sees_a_failure_of_the_stronger_model(provider, rescuing, make_agent, dialect, fault):
    proxy = await rescuing()
    provider.script = lambda asked: FAULTS[fault] if asked.model == STRONG else team(asked)
    agent = make_agent(proxy, dialect, stream=True)
    assert "I found nothing." in (await agent.run()).text
    assert "rescue" not in [heard.action for heard in agent.heard]
    assert ends(proxy) == [RescueEnd.PROVIDER]


@pytest.mark.parametrize(
    ("settings", "agent", "end"),
    [
        ({"run": {"dollars": 0.25}}, {}, RescueEnd.BUDGET),
        ({"day": {"dollars": 0.25}}, {}, RescueEnd.BUDGET),
        ({"run": {"dollars": 9}, "prices": {WEAK: PRICES[WEAK]}}, {}, RescueEnd.NO_PRICE),
        ({}, {"dialect": "responses", "state": "conversation"}, RescueEnd.STORED),
        ({}, {"dialect": "messages", "state": "thread"}, RescueEnd.STORED),
    ],
)
async def test_a_rescue_that_cannot_be_had_is_not_begun(provider, rescuing, make_agent, settings, agent, end):
    proxy = await rescuing(**settings)
    assert "I found nothing." in (await make_agent(proxy, **agent).run()).text
    assert {asked.model for asked in provider.asked} == {WEAK}
    assert ends(proxy) == [end]
    assert not any(record.rescue and record.rescue.has_begun for record in proxy.records)


async def test_the_first_request_after_a_switch_is_not_taken_for_cached(provider, rescuing, make_agent):
    """Cached, this prompt would cost the stronger model $1, and uncached $10."""
    proxy = await rescuing(run={"dollars": 8})
    provider.script = lambda asked: replace(team(asked), input_tokens=100_000, cached_tokens=99_000)
    await make_agent(proxy).run()
    assert ends(proxy) == [RescueEnd.BUDGET]


@pytest.mark.parametrize("case", ["healthy", "unconfirmed", "steer"])
async def test_only_a_confirmed_loop_is_rescued(provider, rescuing, make_agent, case):
    proxy = await rescuing(profile="steer" if case == "steer" else "balanced")
    provider.script, provider.opinion = diligent(12) if case == "healthy" else team, lambda asked: Reply("WORKING")
    await make_agent(proxy).run(limit=30)
    assert {asked.model for asked in provider.asked} == {WEAK}


async def test_under_observe_it_is_only_recorded(provider, rescuing, make_agent):
    proxy = await rescuing(enforce=False, opinion={"enabled": True})
    agent = make_agent(proxy)
    await agent.run(limit=16)
    assert [asked.body for asked in provider.asked] == agent.sent
    assert {heard.action for heard in agent.heard} == {"pass"}
    [begun] = [record for record in proxy.records if record.rescue and record.rescue.has_begun]
    assert (begun.action, begun.enforced, begun.step, begun.rescue.money) == (Action.RESCUE, False, 5, 0)


async def test_on_azure_the_deployment_changes(provider, rescuing, http):
    proxy, agent = await rescuing(), [{"role": "user", "content": "Find the report."}]
    tools = [{"type": "function", "function": {"name": "search"}}]
    for _ in range(4):
        url = f"{proxy.url}/openai/deployments/{WEAK}/chat/completions?api-version=1"
        message = (await http.post(url, content=json.dumps({"messages": agent, "tools": tools, "model": WEAK}))).json()
        agent += [said := message["choices"][0]["message"]]
        agent += [{"role": "tool", "tool_call_id": said["tool_calls"][0]["id"], "content": "No results found."}]
    assert provider.asked[-1].path == f"/openai/deployments/{STRONG}/chat/completions?api-version=1"


async def test_a_provider_that_turns_strict_between_two_rescues_causes_no_error(provider, rescuing, make_agent):
    looping, proxy = stubborn(thinking="Again."), await rescuing(steps=2)
    page = lambda asked: Reply(calls=[Call("read", {"page": asked.step})], thinking="So.")  # noqa: E731
    provider.script = lambda asked: page(asked) if asked.model == STRONG else looping(asked)
    provider.rule = lambda asked: own_reasoning_only(asked) if asked.model == STRONG and asked.step > 4 else None
    assert "I found nothing." in (await make_agent(proxy, "messages").run()).text
    provider.rejections.clear()


async def test_the_timeline_and_the_report_show_a_rescue(provider, rescuing, make_agent, db, start_proxy):
    proxy = await start_proxy(db=db, prices=PRICES, policy={"rescue": {"model": STRONG}})
    await make_agent(proxy).run()
    provider.script = stubborn(**USAGE)
    await make_agent(proxy).run()
    await make_agent(proxy, "messages", state="thread").run()

    shown = " ".join((await loopstop("show", str(proxy.records[0].run), "--db", db)).out.split())
    assert "Rescue: 1 answer from strong for $0.12" in shown
    assert "Progress, so back to the run's own model" in shown
    report = " ".join((await loopstop("report", "--db", db)).out.split())
    assert "2 rescues in 2 runs used 5 answers, 5,500 tokens, $0.60." in report
    assert "1 went on to finish, and 1 had to be stopped. The stronger model was given up in 1 run" in report


async def test_the_summary_of_a_command_shows_a_rescue(provider, tmp_path):
    provider.script = lambda asked: Reply("Found.", **USAGE) if asked.model == "gpt-4o" else stubborn()(asked)
    (tmp_path / "rescue.toml").write_text('policy.rescue.model = "gpt-4o"')
    agent = (sys.executable, Path(__file__).parents[1] / "cli/small_agent.py", "sk-a")
    ran = await loopstop("run", "--config", tmp_path / "rescue.toml", "--", *agent, OPENAI_BASE_URL=provider.url)
    assert ran.status == 0
    assert "1 rescue in 1 run cost $0.0035; 1 went on to finish." in ran.err


async def test_the_metrics_show_a_rescue(rescuing, make_agent, http):
    proxy = await rescuing()
    await make_agent(proxy).run()
    metrics = (await http.get(f"{proxy.url}/metrics")).text.splitlines()
    assert {
        'loopstop_rescues_total{enforced="true"} 1.0',
        'loopstop_rescue_ends_total{cause="progress"} 1.0',
        "loopstop_rescue_dollars_total 0.36",
        'loopstop_rescued_runs_total{outcome="finished"} 1.0',
    } <= set(metrics)


async def test_a_runs_unpriced_tokens_are_counted_once(provider, start_proxy, make_agent, db, store):
    provider.script = stubborn(**USAGE)
    proxy = await start_proxy(db=db)
    await make_agent(proxy, model="unheard-of").run()
    assert any(record.refusals for record in proxy.records)
    ((tokens, unpriced),) = await store.read("SELECT tokens, unpriced FROM runs")
    assert unpriced == tokens
