"""Claude Code and Codex: sub-agents, hooks, notifications, sign-ins and idle timers. The model is scripted."""

import base64
import json
import sys
from dataclasses import replace
from itertools import count

import pytest

from loopstop.cli.exit_status import STOPPED
from loopstop.guard.records import Action
from loopstop.guard.spending.spend import DOLLAR
from loopstop.proxy.http import response
from loopstop.store import opened_store
from tests.admin import ask
from tests.clients import models
from tests.clients.frameworks import FRAMEWORKS, SUPERVISOR, TASK
from tests.clients.installs import installed
from tests.clients.models import FULL_CONTEXT, is_for_summary, led
from tests.provider import Call, Reply, own_reasoning_only
from tests.provider.script import declaring
from tests.provider.websocket import TIME_LIMIT

pytestmark = pytest.mark.timeout(900)

CLAUDE, CODEX = FRAMEWORKS["claude-code"], FRAMEWORKS["codex"]
both = pytest.mark.parametrize("agent", [CLAUDE, CODEX], ids=["claude-code", "codex"])
SUBAGENT_HEADERS = {"x-claude-code-agent-id", "x-codex-parent-thread-id"}
DONE = Reply(models.ANSWER)
ERRAND = "Look through the notes for the summer timetable, and report."


@pytest.fixture(autouse=True)
def _installed():
    installed("coding")


@pytest.fixture
def run(provider, tmp_path):
    """The agent under `loopstop run`."""

    async def run(agent, *options):
        wrapper = (sys.executable, "-m", "loopstop", "run", *options, "--")
        return await agent.run(provider.url.removesuffix("/v1"), tmp_path, wrapper=wrapper)

    return run


def resumed(agent, message):
    more = ("--continue",) if agent is CLAUDE else ("resume", "--last")
    return replace(
        agent, command=tuple(part for each in agent.command for part in ((*more, message) if each == TASK else [each]))
    )


def delegating(agent, subagent):
    """The main agent hands an errand to a sub-agent, waits for it and finishes."""
    if agent is CLAUDE:
        calls = [Call("Agent", {"description": "Look", "prompt": ERRAND, "run_in_background": False})]
    else:
        spawn = Call("spawn_agent", {"task_name": "look", "message": ERRAND}, namespace="collaboration")
        calls = [spawn, Call("wait_agent", namespace="collaboration")]
    main = models.in_turn(*(Reply(calls=[call], thinking="Delegate.") for call in calls), DONE)
    return lambda asked: (subagent if asked.headers.keys() & SUBAGENT_HEADERS else main)(asked)


@both
async def test_the_limit_on_tool_calls_holds(agent, provider, run, tmp_path):
    provider.script = lambda asked: agent.manner.run(f"echo {len(provider.asked)} | tee -a calls.txt")
    ran = await run(agent, "--tool-calls", "3")
    assert ran.status == STOPPED, ran.output
    assert len((tmp_path / "calls.txt").read_text().split()) == 3


@both
async def test_the_status_follows_the_main_agent(agent, provider, run, tmp_path):
    (tmp_path / "CLAUDE.md").write_text("".join(f"Rule {word}: mind it.\n" for word in models.ANSWER.split() * 9))
    provider.script = delegating(agent, lambda asked: agent.manner.read(models.MISSING))
    ran = await run(agent)
    assert ran.status == 0, ran.output
    assert models.ANSWER in ran.output
    assert "in 2 runs" in ran.output
    assert "stopped a sub-agent" in ran.output


@both
async def test_a_run_is_named_by_its_agent_and_folder(agent, provider, start_proxy, tmp_path):
    folder, proxy = tmp_path / "r&d <ü>", await start_proxy(folders=True)
    folder.mkdir()
    provider.script = delegating(agent, lambda asked: DONE)
    await agent.run(proxy.url, folder)
    name = "Claude Code" if agent is CLAUDE else "Codex"
    assert [run["name"] for run in (await ask(proxy, "/runs"))["runs"]] == [f"{name} in r&d <ü>"] * 2


async def test_the_status_follows_a_supervisor_that_names_no_sub_agent(provider, run):
    provider.script = led(lambda asked: SUPERVISOR.manner.read(models.MISSING))
    ran = await run(SUPERVISOR)
    assert ran.status == 0, ran.output
    assert "stopped a sub-agent" in ran.output


async def test_a_notification_goes_on_in_the_main_agents_lineage(provider, proxy, tmp_path):
    errand = Call("Agent", {"description": "Look", "prompt": ERRAND, "run_in_background": True})
    main = models.in_turn(Reply(calls=[errand]), Reply("I am waiting."), DONE)
    subagent = models.in_turn(CLAUDE.manner.run("sleep 1; cat winter.txt"), Reply("There is only a winter one."))
    provider.script = lambda asked: (subagent if asked.headers.keys() & SUBAGENT_HEADERS else main)(asked)
    assert models.ANSWER in (await CLAUDE.run(proxy.url, tmp_path)).output
    own, others = (
        [each for each in proxy.records if each.is_subagent is wanted and each.run] for wanted in (False, True)
    )
    assert [record.step for record in own + others] == [0, 1, 0, 0, 1]
    assert not {record.run for record in own} & {record.run for record in others}
    assert {(record.session, record.action) for record in own + others} == {(own[0].session, Action.PASS)}


async def test_a_stop_hook_that_is_never_satisfied_is_ended(provider, proxy, tmp_path):
    hook = {"type": "command", "command": "echo The check failed in process $$ >&2; exit 2"}
    (tmp_path / ".claude").mkdir()
    (tmp_path / ".claude/settings.json").write_text(json.dumps({"hooks": {"Stop": [{"hooks": [hook]}]}}))
    provider.script = [Reply("All is done.", thinking="It is.")]
    await CLAUDE.run(proxy.url, tmp_path, variables={"CLAUDE_CODE_STOP_HOOK_BLOCK_CAP": "100"})
    assert proxy.records[-1].status == 402
    assert len(provider.asked) < 60


@both
async def test_a_new_message_goes_on_after_a_stop_even_if_it_needs_a_compaction(agent, provider, start_proxy, tmp_path):
    steps, proxy = count(), await start_proxy(policy={"run": {"rounds": 4}})
    provider.script = lambda asked: (
        replace(agent.manner.run(f"echo {next(steps)}"), thinking="")
        if asked.tools
        else Reply("I got no further.", input_tokens=FULL_CONTEXT)
    )
    assert "loopstop show " in (await agent.run(proxy.url, tmp_path)).output
    provider.script = lambda asked: (
        Reply("<summary>Some numbers were printed.</summary>") if is_for_summary(asked) else DONE
    )
    ran = await resumed(agent, "Never mind that, when does the ferry leave?").run(proxy.url, tmp_path)
    assert (ran.status, models.ANSWER in ran.output) == (0, True), ran.output
    assert [record.status for record in proxy.records if record.side] == [200]
    assert len({record.run for record in proxy.records if record.run}) == 2


def sign_in(agent, folder, token):
    """Returns the variables for a subscription with this token."""
    if agent is CLAUDE:
        return {"ANTHROPIC_API_KEY": None, "CLAUDE_CODE_OAUTH_TOKEN": f"sk-ant-oat01-{token}"}
    claims = {"sub": "user", "jti": token, "exp": 2**32, "https://api.openai.com/auth": {"chatgpt_account_id": "acct"}}
    jwt = f"e30.{base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip('=')}.c2ln"
    tokens = {"id_token": jwt, "access_token": jwt, "refresh_token": "unused", "account_id": "acct"}
    (folder / ".codex").mkdir(exist_ok=True)
    (folder / ".codex/config.toml").write_text("features.apps = false")  # or it waits for a host that it cannot reach
    (folder / ".codex/auth.json").write_text(json.dumps({"tokens": tokens, "last_refresh": "2100-01-01T00:00:00Z"}))
    return {"OPENAI_API_KEY": None}


@both
async def test_a_conversation_goes_on_under_a_new_token(agent, provider, proxy, tmp_path):
    provider.script = lambda asked: (
        replace(DONE, thinking="So.") if asked.notices else agent.manner.read(models.MISSING)
    )
    await agent.run(proxy.url, tmp_path, variables=sign_in(agent, tmp_path, "first"))
    notices = provider.asked[-1].notices
    ran = await resumed(agent, "And on Sundays?").run(proxy.url, tmp_path, variables=sign_in(agent, tmp_path, "second"))
    assert ran.status == 0, ran.output
    assert notices and provider.asked[-1].notices == notices
    turns = [record for record in proxy.records if record.run]
    assert (len({turn.key for turn in turns}), len({turn.session for turn in turns})) == (2, 1)
    assert all(turn.notional for turn in turns)


@both
async def test_on_a_subscription_a_command_that_keeps_succeeding_ends_within_ten_steps(
    agent, provider, proxy, tmp_path
):
    provider.script = lambda asked: agent.manner.run("echo once >> calls.txt; echo Checked.")
    ran = await agent.run(proxy.url, tmp_path, variables=sign_in(agent, tmp_path, "first"))
    assert "[loopstop]" in ran.output
    assert len([asked for asked in provider.asked if asked.dialect]) <= 10 and not provider.opinions


@both
async def test_on_a_subscription_a_declared_batch_of_100_finishes(agent, provider, proxy, tmp_path):
    provider.script = declaring(models.in_turn(*[agent.manner.run("echo job >> queue.txt; echo Queued.")] * 100, DONE))
    ran = await agent.run(proxy.url, tmp_path, variables=sign_in(agent, tmp_path, "first"))
    assert (ran.status, models.ANSWER in ran.output, "[loopstop]" in ran.output) == (0, True, False), ran.output
    assert len((tmp_path / "queue.txt").read_text().split()) == 100
    assert len(provider.asked[-1].notices) <= 8


@both
async def test_an_agent_goes_on_after_a_fold(agent, provider, proxy, tmp_path):
    later = models.in_turn(agent.manner.read("season.txt"), agent.manner.read("winter.txt"), DONE)
    provider.script = lambda asked: (
        later(asked) if any("times in all" in each for each in asked.notices) else agent.manner.read(models.MISSING)
    )
    ran = await agent.run(proxy.url, tmp_path, variables=sign_in(agent, tmp_path, "first"))

    assert (ran.status, models.ANSWER in ran.output, "[loopstop]" in ran.output) == (0, True, False), ran.output
    [folded] = [record for record in proxy.records if record.folded_steps]
    assert folded.folded_steps >= 2
    assert provider.asked[-1].step == proxy.records[-1].step - folded.folded_steps


@both
async def test_a_subagent_counts_towards_its_parents_checkpoints(agent, provider, proxy, tmp_path):
    provider.script = delegating(agent, models.in_turn(agent.manner.read("winter.txt"), Reply("Only a winter one.")))
    assert models.ANSWER in (await agent.run(proxy.url, tmp_path)).output
    main = next(record.run for record in proxy.records if record.spend.tool_calls)
    async with opened_store(proxy.db) as store:
        trees = await store.read("SELECT root, subagents, rounds FROM trees")
    in_tree = [record for record in proxy.records if record.run == main or record.is_subagent]
    assert [tuple(row)[:2] for row in trees] == [(main, 1)]
    assert len(in_tree) - 1 <= trees[0][2] <= len(in_tree)  # a request of the parent may be under way as it begins


async def test_a_run_goes_on_with_its_notices_after_the_time_limit_of_a_websocket(provider, proxy, tmp_path):
    missing = CODEX.manner.read(models.MISSING)
    provider.script = models.in_turn(missing, missing, CODEX.manner.read("winter.txt"), TIME_LIMIT, DONE)
    ran = await CODEX.run(proxy.url, tmp_path)
    assert (ran.status, models.ANSWER in ran.output) == (0, True), ran.output
    *_, before, after = provider.asked
    assert after.socket not in (None, before.socket) and after.notices == before.notices != []
    assert len({record.run for record in proxy.records if record.run}) == 1


async def test_codex_hears_of_a_budget_that_is_too_small_even_for_its_warm_up(provider, start_proxy, tmp_path):
    ran = await CODEX.run((await start_proxy(policy={"day": {"tokens": 100}})).url, tmp_path)
    assert "100 tokens" in ran.output, ran.output
    assert not provider.warm_ups and not any(asked.dialect for asked in provider.asked)


@pytest.mark.parametrize("steps_before", [0, 3], ids=["a call is held", "the whole answer is held"])
async def test_codex_does_not_take_a_held_answer_for_an_idle_stream(
    provider, proxy, tmp_path, monkeypatch, steps_before
):
    monkeypatch.setattr(response, "KEEP_ALIVE_SECONDS", 0.2)
    slow = Reply(calls=[Call("list_agents", {"path_prefix": "/root"}, namespace="collaboration")], gap=0.6)
    provider.script = models.in_turn(*[CODEX.manner.read(models.MISSING)] * steps_before, slow, DONE)
    own = f'name="loopstop", base_url="{proxy.url}/v1", stream_idle_timeout_ms=1500, stream_max_retries=0'
    agent = replace(CODEX, command=(*CODEX.command, "-c", "model_provider=own", "-c", f"model_providers.own={{{own}}}"))
    ran = await agent.run(proxy.url, tmp_path)
    assert (ran.status, models.ANSWER in ran.output) == (0, True), ran.output
    assert len(provider.asked) == steps_before + 2


@both
@pytest.mark.parametrize("rule", [lambda asked: None, own_reasoning_only], ids=["skips", "rejects"])
async def test_a_rescued_agent_finishes_on_its_own_model(agent, provider, start_proxy, tmp_path, rule):
    """The provider skips another model's reasoning, or rejects it."""
    strong = "claude-fable-5-1" if agent is CLAUDE else "gpt-5.5-pro"
    later = models.in_turn(agent.manner.read("season.txt"), agent.manner.read("winter.txt"), DONE)

    def script(asked):
        if asked.model == strong:
            return later(asked) if asked.has_read("fish market") else agent.manner.read("harbour.txt")
        return later(asked) if asked.has_read("fish market") else agent.manner.read(models.MISSING)

    provider.script, provider.rule = script, rule
    prices = {strong: {"input": 30, "output": 150}, "*": {"input": 3, "output": 15}}
    proxy = await start_proxy(policy={"rescue": {"model": strong}}, prices=prices)
    ran = await agent.run(proxy.url, tmp_path)

    assert (ran.status, models.ANSWER in ran.output, "[loopstop]" in ran.output) == (0, True, False), ran.output
    assert [record.action for record in proxy.records][-4:] == [*[Action.RESCUE] * 2, *[Action.PASS] * 2]
    assert len({record.run for record in proxy.records if record.run}) == 1
    answered = [asked for asked in provider.asked + provider.opinions if asked.usage]
    per_token = {asked.model: prices.get(asked.model, prices["*"]) for asked in answered}
    cost = sum(asked.usage[kind] * per_token[asked.model][kind] for asked in answered for kind in ("input", "output"))
    assert proxy.records[-1].run_spend.money == cost * DOLLAR // 10**6
    assert len(provider.rejections) <= 2 * (rule is own_reasoning_only), provider.rejections
    provider.rejections.clear()


async def test_claude_code_in_auto_mode_runs_a_checked_call_from_our_answer(provider, start_proxy, tmp_path):
    status = {"type": "available", "tool_uses": {"toolu_1": {"type": "evaluated", "outcome": "not_flagged"}}}
    checked = {"safeguard_results": [{"type": "dangerous_tool_use", "status": status}]}
    calls = [Call("Bash", {"command": "python3 -c 'print(6 * 7)'"}, "toolu_1"), Call("finish", {"answer": "Done."})]
    provider.script = lambda asked: DONE if asked.step else Reply(calls=calls, fields=checked)
    proxy = await start_proxy(policy={"contract": "always"})
    await replace(CLAUDE, command=("claude", "-p", TASK, "--permission-mode", "auto")).run(proxy.url, tmp_path)
    assert [said.text[:2] for said in provider.asked[-1].history if said.role == "tool"] == ["42"]
