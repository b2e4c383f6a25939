"""Each run here is stopped, marked wrong, and played again under the setting that is then offered."""

import random
import shlex
import sys
import tomllib
from contextlib import suppress
from dataclasses import dataclass, field

import openai
import pytest

from loopstop.analysis.reports.remedies.exemptions import entry_for
from loopstop.config import Options, load
from loopstop.config.tables import dotted, merged
from loopstop.guard.progress.assessments import CallAssessment
from loopstop.guard.spending.spend import DOLLAR
from loopstop.guard.verdicts import Reason
from loopstop.store import opened_store
from tests.admin import ask, latest_run, named
from tests.commands import loopstop
from tests.guard.scripts import prose, word
from tests.past import add_run, sha256
from tests.provider import Call, Reply
from tests.provider.agent import read

DONE = "All done."
KEY = 'night "shift" 🌙.eu'
ODD_TOOL = 'get(*)"\\\n[x] 🔧'
AGENT = """
import json, os, urllib.request
body = {"model": "gpt-4o", "messages": [{"role": "user", "content": "word " * 400}]}
request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", json.dumps(body).encode())
urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
"""
STRICT = {"profile": "strict"}


@dataclass
class Case:
    reason: str
    turn: object  # from a step's number to the model's reply
    result: object = read
    policy: dict = field(default_factory=dict)
    steps: int = 20
    options: dict = field(default_factory=dict)


def calling(tool, arguments, text="", **reply):
    return lambda step: Reply(text, [Call(tool, arguments(step))], **reply)


def same(step):
    return {"query": "the report"}


READING = calling("read", lambda step: {"page": step})
CASES = {
    "one call": Case("loop", calling("search", same), lambda _: "No results."),
    "a tool with an odd name": Case("loop", calling(ODD_TOOL, same), lambda _: "No results."),
    "two tools in turn": Case("loop", lambda step: calling("ab"[step % 2], same)(step), lambda _: "No results."),
    "a call that has an entry of its own": Case(
        "loop", calling("bash", same), lambda _: "No results.", {"tools": {"bash(the *)": {"polling": False}}}
    ),
    "reworded searches that fail": Case(
        "loop",
        calling("search", lambda step: {"query": f"quarterly sales report {word(step)}"}),
        lambda _: "Error: nothing matches",
    ),
    "changes without anything read": Case(
        "loop", calling("write", lambda step: {"text": prose(step, 2)}), lambda _: "ok", steps=45
    ),
    "identical calls with new results": Case(
        "loop", calling("next", same), lambda _: prose(random.random(), 3), STRICT, steps=12
    ),
    "results judged useless": Case(
        "useless",
        calling("read", lambda step: {"page": step}, "That result is useless."),
        policy={"signals_off": ["drift"]},
    ),
    "babble": Case(
        "babble",
        lambda step: Reply("I will now look at the file again. " * 300 * (step == 1), READING(step).calls),
        steps=3,
        options={"stream": True},
    ),
    "attempts": Case(
        "attempts", calling("pay", same), lambda _: "Error: declined", {"tools": {"pay": {"attempts": 1}}}
    ),
    "failures": Case("failures", READING, lambda page: f"Error: {read(page)}", STRICT, steps=12),
    "an open breaker": Case(
        "breaker",
        calling("fetch", lambda step: {"url": f"https://down.example/{word(step)}"}),
        lambda page: f"Error: 503 Service Unavailable. {read(page)}",
        {"tools": {"*": {"backoff": "0s", "breaker": {"scope": "key", "outages": 3}}}},
    ),
    "rounds, and then tool calls": Case("rounds", READING, policy={"run": {"rounds": 4, "tool_calls": 9}}),
    "tool calls": Case("tool_calls", READING, policy={"run": {"tool_calls": 3}}),
    "tokens": Case("tokens", READING, policy={"run": {"tokens": 3_000}}),
    "dollars": Case("dollars", READING, policy={"run": {"dollars": 0.0008}}),
    "dollars, before any answer": Case("dollars", READING, policy={"run": {"dollars": 0.000001}}),
    "time": Case(
        "time", calling("read", lambda step: {"page": step}, delay=0.05), policy={"run": {"time": "120ms"}}, steps=5
    ),
    "a session's budget": Case("rounds", READING, policy={"session": {"rounds": 4}}),
    "a day's budget": Case("tokens", READING, policy={"day": {"tokens": 3_000}}),
    "a month's budget": Case("dollars", READING, policy={"month": {"dollars": 0.0008}}),
    "observed to its end": Case("tokens", READING, policy={"enforce": False, "run": {"tokens": 3_000, "rounds": 9}}),
    "observed, with a second loop": Case(
        "loop",
        lambda step: (
            calling("search", same)(step) if step < 7 else READING(step) if step == 7 else calling("list", same)(step)
        ),
        lambda arguments: read(arguments) if "page" in arguments else "No results.",
        STRICT | {"enforce": False},
    ),
}


async def play(case, provider, proxy, make_agent, session="first"):
    """Its last answer. The model persists, whatever it is told."""
    provider.script = lambda asked: case.turn(asked.step) if asked.step < case.steps else Reply(DONE)
    tools = {call.name: case.result for step in range(case.steps) for call in case.turn(step).calls}
    agent = make_agent(proxy, tools=tools, **named(session), **case.options)
    with suppress(openai.APIStatusError):
        await agent.run(limit=case.steps + 1)
    return agent.heard[-1].text if agent.heard else ""


async def offered(proxy, run):
    await ask(proxy, f"/runs/{run}/review", "POST", json={"mark": "wrong"})
    return (await ask(proxy, f"/runs/{run}"))["remedy"]["setting"]


def test_every_reason_that_can_end_a_run_has_a_case():
    never_ends = {Reason.NONE, Reason.DRIFT, Reason.TIMEOUT}
    tested_elsewhere = {Reason.OPERATOR, Reason.PLAN_RESERVE, Reason.SUBAGENTS}
    assert {case.reason for case in CASES.values()} == set(Reason) - never_ends - tested_elsewhere


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
async def test_the_setting_lets_the_run_pass(provider, start_proxy, make_agent, case):
    settings = {"keys": {KEY: {"sha256": sha256("sk-test"), "policy": case.policy}}}
    proxy = await start_proxy(**settings)
    await play(case, provider, proxy, make_agent)
    run = await latest_run(proxy)
    assert (bool(run["stopped_at"]), run["reason"]) == (True, case.reason)

    pasted = merged(settings, tomllib.loads(await offered(proxy, run["id"])))
    again = await start_proxy(**merged(pasted, {"keys": {KEY: {"policy": {"enforce": True}}}}))

    # In its own session, the guard would take it for another try at a task that has just failed.
    assert await play(case, provider, again, make_agent, "first" if "session" in case.policy else "second") == DONE
    assert {record.action for record in again.records} <= {"pass", "notice"}
    assert set(case.policy.get("signals_off", ())) <= load(Options(overrides=pasted)).keys[KEY].policy.signals_off


async def test_it_can_be_added_to_the_end_of_a_file(provider, start_proxy, make_agent, tmp_path, db):
    case, file = CASES["a tool with an odd name"], tmp_path / "loopstop.toml"
    file.write_text('[policy]\ntell_budget = true\n\n[policy.tools."*"]\nattempts = 3\n')
    proxy = await start_proxy(config=file, db=db)
    await play(case, provider, proxy, make_agent)

    file.write_text(file.read_text() + await offered(proxy, proxy.records[0].run))

    assert await play(case, provider, await start_proxy(config=file, db=db), make_agent, "second") == DONE


async def test_an_agent_that_acts_in_text_has_no_tool_to_name(provider, start_proxy, make_agent):
    async def actions(proxy):
        agent = make_agent(proxy, tools={})
        agent.say("Wait for the build.")
        for _ in range(12):
            if "[loopstop]" in (await agent.step()).text:
                break
            agent.say("Observation: nothing there")
        return {heard.action for heard in agent.heard}

    provider.script = [Reply("Action: look\nAction Input: build")]
    proxy = await start_proxy()
    assert await actions(proxy) & {"finish", "stop"}

    assert await actions(await start_proxy(**tomllib.loads(await offered(proxy, proxy.records[0].run)))) == {"pass"}


async def test_a_request_that_is_sent_again_and_again(provider, start_proxy, http):
    async def actions(proxy, session):
        tools = [{"type": "function", "function": {"name": "read"}}]
        body = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Sample."}], "tools": tools}
        replies = [await http.post(f"{proxy.url}/s/{session}/v1/chat/completions", json=body) for _ in range(40)]
        return {reply.headers["x-loopstop-action"] for reply in replies}

    provider.script = [READING(0)]
    proxy = await start_proxy()
    assert "stop" in await actions(proxy, "first")

    again = await start_proxy(**tomllib.loads(await offered(proxy, proxy.records[0].run)))
    assert await actions(again, "second") == {"pass"}


async def test_a_run_that_the_lock_turned_away_gets_the_setting_for_the_stops_before_it(provider, proxy, make_agent):
    provider.script = lambda asked: calling("search", same)(0)
    agent = make_agent(proxy)
    with pytest.raises(openai.APIStatusError, match="3 times in a row"):
        for _ in range(4):
            await agent.run()

    assert await offered(proxy, proxy.records[-1].run) == "[policy.tools.search]\npolling = true"


async def test_a_limit_of_loopstop_run_is_raised_by_its_option(provider, start_proxy):
    proxy = await start_proxy()
    rest = ("--db", proxy.db, "--upstream", provider.url, "--", sys.executable, "-c", AGENT)
    assert (await loopstop("run", "--tokens", "100", *rest)).status == 123

    _, *command = shlex.split(await offered(proxy, (await latest_run(proxy))["id"]))

    assert (await loopstop(*command, *rest)).status == 0


async def test_raising_the_default_dollars_does_not_turn_away_unpriced_models(proxy):
    async with opened_store(proxy.db) as store:
        run = await add_run(store, stop="dollars", stop_scope="run", money=50 * DOLLAR)

    policy = load(Options(overrides=tomllib.loads(await offered(proxy, run)))).policy

    assert (policy.run.money, policy.needs_price) == (110 * DOLLAR, False)


def test_any_name_stays_one_name_in_toml_and_covers_its_tool():
    chance = random.Random(0)
    for _ in range(300):
        name = "".join(
            chance.choices("ab *?[]!()\"'\\\n\r\t\x00\x1b\x7f\x85.=#é\u202e🔧", k=chance.choice((1, 2, 4, 12, 20_000)))
        )
        text = f"[{dotted(('policy', 'tools', entry_for(CallAssessment(name, 0, 0, 0))))}]"

        policy = load(Options(overrides=tomllib.loads(f"{text}\npolling = true"))).policy

        assert text.isprintable()
        assert policy.tool(name).polling
        assert not policy.tool("another").polling
