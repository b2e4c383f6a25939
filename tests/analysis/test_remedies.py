"""Each run here is stopped, marked wrong, and played again under the setting that is then offered."""

import json
import random
import re
import shlex
import sys
import time
import tomllib
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import openai
import pytest

from loopstop.analysis.reports.remedies.likeness import breaker_entry
from loopstop.config import Options, load
from loopstop.config.tables import dotted, merged
from loopstop.guard.history import steps
from loopstop.guard.history.fingerprints import tool_key
from loopstop.guard.progress.assessments import CallAssessment
from loopstop.guard.spending.spend import DOLLAR
from loopstop.guard.verdicts import Reason
from loopstop.store import opened_store
from loopstop.store.accounts import day_of
from tests.admin import ask, latest_run, named
from tests.commands import in_process, loopstop
from tests.guard.scripts import prose, word
from tests.past import DAY, add_run, charge, sha256
from tests.provider import Call, Reply
from tests.provider.agent import read
from tests.store.test_upgrade import FORMAT_1, FORMAT_3, restore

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


def shell(command, text=""):
    return calling("bash", lambda step: {"command": command(step), "description": f"Step {word(step)}"}, text)


def policy_of(setting):
    return load(Options(overrides=tomllib.loads(setting))).policy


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
CYCLE = ["npm run status", "npm run logs", "git status", "docker ps", "cat out.log", "ls dist", "df -h"]
CYCLE += [f"ls {word(each)}" for each in range(9)]
ON_A_SHELL = {
    "a poll": Case("loop", shell(lambda _: "kubectl get job nightly"), lambda _: "0/1 done"),
    "a poll with npm": Case("loop", shell(lambda _: "cd app && npm run status"), lambda _: "Error: not yet"),
    "a poll after failed tests": Case(
        "loop",
        shell(lambda step: "cd app && npm test" if step < 2 else "cat status"),
        lambda arguments: "Error: 1 failed" if "npm" in arguments["command"] else "nothing so far",
    ),
    "quotes, globs and newlines": Case("loop", shell(lambda _: "ls '*[a]?' \"(x)\" #beef\n\\"), lambda _: "none"),
    "a poll under a wide entry": Case(
        "loop", shell(lambda _: "cd app && npm ls"), lambda _: "empty", {"tools": {"bash(cd *)": {"backoff": "0s"}}}
    ),
    "a batch of figures": Case("loop", shell(lambda step: f"cd app && npm unpublish 1.{step}"), lambda _: "ok"),
    "a batch of names": Case("loop", shell(lambda step: f"cd app && npm unpublish {word(step)}"), lambda _: "ok"),
    "a batch of two commands": Case(
        "loop", shell(lambda step: f"cd app && npm {('pack', 'link')[step % 2]} {word(step)}"), lambda _: "ok", steps=30
    ),
    "a batch of hosts": Case(
        "loop", shell(lambda step: f"curl https://{word(step)}.example/up"), lambda _: "ok", steps=45
    ),
    "a long cycle": Case(
        "loop", shell(lambda step: CYCLE[step % 16]), lambda arguments: prose(arguments["command"], 2), steps=70
    ),
    "a cycle with another tool": Case(
        "loop", lambda step: (shell(lambda _: "npm ls"), calling("search", same))[step % 2](step), lambda _: "Nothing."
    ),
    "two calls in each answer": Case(
        "loop", lambda _: Reply("", [Call("bash", {"command": each}) for each in CYCLE[:2]]), lambda _: "Nothing."
    ),
    "results judged useless": Case("useless", shell(lambda step: f"cat {word(step)}", "That result is useless.")),
    "failures": Case(
        "failures", shell(lambda step: f"npm view {word(step)}"), lambda it: f"Error: {read(it)}", STRICT, 12
    ),
    "attempts": Case(
        "attempts",
        calling("bash", lambda _: {"command": "npm publish"}),
        lambda _: "Error: declined",
        {"tools": {"bash": {"attempts": 1}}},
    ),
    "an open breaker": Case(
        "breaker",
        shell(lambda step: f"curl https://down.example/{word(step)}"),
        lambda page: f"Error: 503 Service Unavailable. {read(page)}",
        {"tools": {"*": {"backoff": "0s", "breaker": {"outages": 2}}}},
    ),
    "identical calls with new results": Case(
        "loop",
        calling("bash", lambda _: {"command": "npm run next"}),
        lambda _: prose(random.random(), 3),
        STRICT,
        12,
    ),
}
FAILING_TESTS = Case("loop", shell(lambda _: "cd app && npm test"), lambda _: "Error: 1 failed", steps=60)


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


def team(**limits):
    return {"keys": ["*"], **limits}


FOUR, NINE = {"rounds": 4}, {"rounds": 9}
USER, TEAM = "ann*@example.com", "R&D's [eu].1"
OF_USER = ("users", "ann[*]@example.com")
SHARED = {
    "user's daily round": ({"policy": {"user": {"day": FOUR}}}, {(*OF_USER, "day")}),
    "user's monthly dollar": ({"users": {"ann*": {"month": {"dollars": 0.0008}}}}, {(*OF_USER, "month")}),
    "team's daily token": (
        {"teams": {"A": team(day={"tokens": 10**9}), TEAM: team(day={"tokens": 3_000})}},
        {("teams", TEAM, "day")},
    ),
    "team's monthly round": (
        {"policy": {"day": FOUR, "user": {"day": FOUR}, "month": {"rounds": 900}}, "teams": {TEAM: team(month=FOUR)}},
        {("teams", TEAM, "month"), ("policy", "day"), (*OF_USER, "day")},
    ),
    "key's daily round": ({"policy": {"day": FOUR, "session": NINE}}, {("policy", "day"), ("policy", "session")}),
}


@pytest.mark.parametrize("budget", SHARED)
async def test_a_shared_budget_is_named_and_raised_in_its_own_table(provider, start_proxy, make_agent, db, budget):
    (settings, tables), case = SHARED[budget], Case("", READING, options={"user": USER})
    proxy = await start_proxy(db=db, **settings)
    await play(case, provider, proxy, make_agent)
    run = proxy.records[0].run

    setting = await offered(proxy, run)

    assert {line for line in setting.splitlines() if line.startswith("[")} == {f"[{dotted(each)}]" for each in tables}
    shown = await in_process("show", run, "--db", db)
    assert f": {budget} budget" in shown
    assert "To continue" not in shown
    assert f"{budget.capitalize()} budget" in await in_process("runs", "--db", db)
    assert set(shown.partition("let it pass:")[2].split("\n\n")[1].splitlines()) <= set(setting.splitlines())
    again = await start_proxy(db=db, **merged(settings, tomllib.loads(setting)))
    assert await play(case, provider, again, make_agent, "second") == DONE
    if budget.startswith("user"):
        assert await play(Case("", READING, options={"user": "anna@example.com"}), provider, again, make_agent) != DONE


async def test_a_shared_limit_is_raised_above_what_its_owner_has_used(provider, start_proxy, make_agent):
    settings = {"policy": {"user": {"month": {"rounds": 5_000}}}, "teams": {"t": team(month={"rounds": 8_000})}}
    proxy = await start_proxy(**settings)
    async with opened_store(proxy.db) as store:
        for key, user, rounds in (("sk-test", "ann", 5_000), ("sk-test", "bob", 3_000), ("sk-other", "ann", 1_000)):
            await store.write(partial(charge, day=day_of(time.time()), key=key, user=user, rounds=rounds))
    await play(Case("", READING, options={"user": "ann"}), provider, proxy, make_agent)

    setting = tomllib.loads(await offered(proxy, proxy.records[0].run))

    assert setting == {"teams": {"t": {"month": {"rounds": 9_100}}}, "users": {"ann": {"month": {"rounds": 5_100}}}}


async def test_in_a_shared_chat_it_is_the_user_whose_budget_was_met(provider, start_proxy, make_agent):
    proxy = await start_proxy(users={"bob": {"day": {"rounds": 1}}})
    provider.script = lambda asked: Reply(prose(len(provider.asked), 3))
    agent = make_agent(proxy, tools={}, **named("room"))
    with suppress(openai.APIStatusError):
        for at, user in enumerate(("ann", "bob", "bob")):
            agent.options["user"] = user
            await agent.run(prose(100 + at, 1))

    run = await latest_run(proxy)

    assert (run["id"], run["user"]) == (str(proxy.records[0].run), "bob")
    assert (await offered(proxy, run["id"])).startswith("[users.bob.day]")


async def test_a_forgotten_end_user_is_left_to_be_filled_in(proxy):
    async with opened_store(proxy.db) as store:
        run = await add_run(store, stop="rounds", stop_scope="user.day", ago=2 * DAY)

    shown = await in_process("show", run, "--mark", "wrong", "--db", proxy.db)

    assert "[users.NAME.day]" in shown
    assert "no longer stored" in " ".join(shown.split())
    assert "To continue, send the agent a new message" in shown, "that day is over"


@pytest.mark.parametrize("case", ON_A_SHELL.values(), ids=ON_A_SHELL)
async def test_failing_tests_on_the_same_shell_still_end_as_early(provider, start_proxy, make_agent, tmp_path, case):
    async def steps_of_failing_tests(proxy):
        assert await play(FAILING_TESTS, provider, proxy, make_agent, "tests") != DONE
        return (await latest_run(proxy))["stopped_step"]

    proxy = await start_proxy(policy=case.policy)
    await play(case, provider, proxy, make_agent)
    run = await latest_run(proxy)
    assert (bool(run["stopped_at"]), run["reason"]) == (True, case.reason)
    setting = await offered(proxy, run["id"])

    again = await start_proxy(**merged({"policy": case.policy}, tomllib.loads(setting)))

    assert await play(case, provider, again, make_agent, "second") == DONE
    without = await start_proxy(db=str(tmp_path / "other.db"), policy=case.policy)
    assert await steps_of_failing_tests(again) == await steps_of_failing_tests(without)
    assert not re.search("npm|curl|kubectl", setting)


async def test_the_new_entry_keeps_the_settings_of_the_old(provider, start_proxy, make_agent):
    case = ON_A_SHELL["a poll under a wide entry"]
    proxy = await start_proxy(policy=case.policy)
    await play(case, provider, proxy, make_agent)

    pasted = merged({"policy": case.policy}, tomllib.loads(await offered(proxy, proxy.records[0].run)))

    tool = load(Options(overrides=pasted)).policy.for_call(steps.Call("", "bash", '{"command": "cd app && npm ls"}'))
    assert (tool.polling, tool.backoff) == (True, 0)


@pytest.mark.parametrize(
    ("folder", "version", "query"), [(FORMAT_1, 1, "the report"), (FORMAT_3, 3, "the missing report")], ids=["1", "3"]
)
async def test_a_stop_that_a_release_stored(db, start_proxy, folder, version, query):
    proxy = await start_proxy(db=await restore(db, folder, version))
    stops = [run for run in (await ask(proxy, "/runs"))["runs"] if run["stopped_at"]]
    assert stops

    for run in stops:
        settings = tomllib.loads(await offered(proxy, run["id"]))
        (entries,) = (each["policy"] for each in settings.get("keys", {"": settings}).values())
        policy = load(Options(overrides={"policy": entries})).policy
        assert policy.for_call(steps.Call("", "search", json.dumps({"query": query}))).polling
        assert not policy.for_call(steps.Call("", "search", '{"query": "the weather"}')).polling


async def test_it_can_be_added_to_the_end_of_a_file(provider, start_proxy, make_agent, tmp_path, db):
    case, file = CASES["a tool with an odd name"], tmp_path / "loopstop.toml"
    file.write_text('[policy]\ntell_budget = true\n\n[policy.tools."*"]\nattempts = 3\n')
    proxy = await start_proxy(config=file, db=db)
    await play(case, provider, proxy, make_agent)

    file.write_text(file.read_text() + await offered(proxy, proxy.records[0].run))

    assert await play(case, provider, await start_proxy(config=file, db=db), make_agent, "second") == DONE


async def test_an_action_in_text_is_allowed_and_no_other(provider, start_proxy, make_agent):
    async def actions(proxy, target="build"):
        provider.script = [Reply(f"Action: look\nAction Input: {target}")]
        agent = make_agent(proxy, tools={})
        agent.say(f"Wait for the {target}.")
        for _ in range(12):
            if "[loopstop]" in (await agent.step()).text:
                break
            agent.say("Observation: nothing there")
        return {heard.action for heard in agent.heard}

    proxy = await start_proxy()
    assert await actions(proxy) & {"finish", "stop"}

    again = await start_proxy(**tomllib.loads(await offered(proxy, proxy.records[0].run)))

    assert await actions(again) == {"pass"}
    assert await actions(again, "tests") & {"finish", "stop"}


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

    setting = await offered(proxy, proxy.records[-1].run)
    assert policy_of(setting).for_call(steps.Call("", "search", json.dumps(same(0)))).polling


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
        text = f"[{dotted(('policy', 'tools', breaker_entry(CallAssessment(name, 0, 0, tool_key(name)))))}]"

        policy = load(Options(overrides=tomllib.loads(f"{text}\npolling = true"))).policy

        assert text.isprintable()
        assert policy.tool(name).polling
        assert not policy.tool("another").polling
