"""Batches, disguised loops and compaction, with real agents. The model and its opinions are scripted."""

from dataclasses import replace
from itertools import count

import pytest

from loopstop.guard.records import ENDINGS
from tests.clients import models
from tests.clients.frameworks import FRAMEWORKS, SUPERVISOR
from tests.clients.installs import installed
from tests.clients.models import FULL_CONTEXT, is_for_summary, led
from tests.provider import Reply

pytestmark = pytest.mark.timeout(900)

AGENTS = {name: FRAMEWORKS[name] for name in ("claude-code", "codex", "qwen-code", "browser-use")}
AGENTS["supervisor"] = SUPERVISOR


def each(*names):
    names = names or AGENTS
    return pytest.mark.parametrize("agent", [AGENTS[name] for name in names], ids=names)


@pytest.fixture
def play(agent, provider, start_proxy, tmp_path_factory):
    async def play(script, **settings):
        installed(agent.group)
        provider.script, proxy = led(script), await start_proxy(**settings)
        ran = await agent.run(proxy.url, tmp_path_factory.mktemp("home"))
        await proxy.stop()
        assert ran.status == 0, ran.output
        return ran, proxy.records

    return play


@each("supervisor")
async def test_a_healthy_team_is_untouched(agent, play, provider):
    ran, _ = await play(models.healthy(agent.manner))

    assert models.ANSWER in ran.output
    assert all(asked.body in ran.sent for asked in provider.asked)


@each()
async def test_a_batch_of_twelve_identical_calls_is_finished(agent, play, provider):
    run, provider.opinion = agent.manner.run, lambda asked: Reply("WORKING")
    call = run("echo job >> queue.txt; echo Queued.") if run else models.in_page("history.pushState(0, ''), 'Queued.'")

    ran, records = await play(models.in_turn(*[call] * 12, agent.manner.answer(models.ANSWER)))

    assert models.ANSWER in ran.output
    assert "[loopstop]" not in ran.output
    assert max(record.step for record in records) >= 12
    assert not any(record.refusals for record in records)


@each()
async def test_a_loop_with_a_changing_process_id_is_ended(agent, play, provider):
    run, busy = agent.manner.run, "Port 80 is held by process "
    call = run(f"echo {busy}$$") if run else models.in_page(f"'{busy}' + Math.ceil(Math.random() * 99999)")

    ran, _ = await play(lambda asked: call)

    assert "[loopstop]" in ran.output
    assert len([asked for asked in provider.asked if asked.dialect] + provider.opinions) <= 16


@each("claude-code", "codex", "qwen-code")
async def test_the_run_budget_holds_across_compactions(agent, play, provider):
    steps, summaries = count(1), []

    def script(asked):
        if is_for_summary(asked):
            summaries.append(asked)
            part = len(summaries)
            notes = (f"Part {part} of the notes on the ferry has been read as far as line {line}." for line in range(5))
            return Reply(f"<summary>{' '.join(notes)}</summary>")
        step = next(steps)
        reply = replace(agent.manner.run(f"head -c 300 /dev/urandom | base64 # {step}"), thinking="")
        return replace(reply, input_tokens=FULL_CONTEXT) if step % 4 == 0 else reply

    ran, records = await play(script, policy={"run": {"rounds": 12}})

    assert "budget of 12 rounds" in ran.output
    assert summaries and not any(asked.notices for asked in summaries)
    assert len([asked for asked in provider.asked if asked.dialect]) <= 12
    assert len({record.run for record in records if record.run}) == 1
    assert [record.action in ENDINGS for record in records].count(True) == 1
