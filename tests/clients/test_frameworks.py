"""Real frameworks and command-line agents, through the real proxy. Only the model is scripted."""

import re
from itertools import pairwise

import pytest

from loopstop.guard.records import Action
from loopstop.guard.verdicts import Reason
from tests.clients import models
from tests.clients.frameworks import FRAMEWORKS
from tests.clients.installs import installed
from tests.provider import Reply

# The first test of a group also installs it. Each agent has a limit of its own.
pytestmark = pytest.mark.timeout(900)


def each(*names):
    """Run a test on these frameworks, or on all."""
    names = names or FRAMEWORKS
    return pytest.mark.parametrize("framework", [FRAMEWORKS[name] for name in names], ids=names)


@pytest.fixture
def settings():
    return {}


@pytest.fixture
async def proxy(framework, start_proxy, settings):
    installed(framework.group)
    return await start_proxy(**settings)


@pytest.fixture
def play(framework, provider, proxy, tmp_path_factory):
    async def play(model):
        provider.script = model(framework.manner)
        ran = await framework.run(proxy.url, tmp_path_factory.mktemp("home"))
        await proxy.stop()
        return ran

    return play


def the_run(proxy, provider):
    """The records of the one run that all requests but side requests must belong to."""
    longest = max(proxy.records, key=lambda record: record.step).run
    records = [record for record in proxy.records if record.run == longest]
    assert len(proxy.records) - len(records) == len(provider.warm_ups) + sum(
        models.is_side_request(asked) for asked in provider.asked if asked.dialect
    )
    return records


def assert_notices_stay(provider):
    """There are notices. But for a fold, each request has those of the one before, after as many answers."""
    turns = [asked for asked in provider.asked if asked.dialect and not models.is_side_request(asked)]
    notices = [list(notices_in(asked.history)) for asked in turns]
    assert notices[-1]
    for before, after in pairwise(notices):
        is_folded = any("times in all" in notice for _, notice in set(after) - set(before))
        assert is_folded or after[: len(before)] == before


def notices_in(history):
    answers = 0
    for said in history:
        answers += said.role == "assistant"
        yield from ((answers, notice) for notice in re.findall(r"\[Loopstop notice\].*", said.text))


@each()
async def test_a_healthy_run_is_untouched(framework, transport, play, provider, proxy):
    ran = await play(models.healthy)

    assert ran.status == 0, ran.output
    assert models.ANSWER in ran.output
    assert all(ran.has_sent(asked.body) for asked in provider.asked if "stream_options" not in asked.json)
    assert [(record.step, record.action) for record in the_run(proxy, provider)] == [(n, Action.PASS) for n in range(4)]
    assert bool(provider.asked[-1].socket) is (framework.tries_websocket and transport == "websocket")


@each()
async def test_a_model_that_never_gives_up_is_ended(framework, play, provider, proxy):
    ran = await play(models.never_gives_up)

    assert "[loopstop]" in ran.output
    assert "pier 4" in ran.output, "the partial answer says what was found"
    assert bool(ran.status) == bool(framework.error), ran.output
    *earlier, last = the_run(proxy, provider)
    assert (last.action, last.status) == (Action.STOP, framework.error or 200)
    assert not {record.action for record in earlier} & {Action.FINISH, Action.STOP}, "it asked again after its end"
    assert len(earlier) < framework.most_requests
    if not framework.rebuilds_history:
        assert_notices_stay(provider)


@each(*(name for name, framework in FRAMEWORKS.items() if not framework.in_text))
async def test_a_model_that_is_made_to_finish_has_the_last_word(framework, play, provider, proxy):
    ran = await play(models.gives_up_when_made_to)

    assert "[loopstop]" in ran.output
    assert models.GIVING_UP in ran.output
    assert ran.status == 0 or framework.error, ran.output
    assert [record.action in (Action.FINISH, Action.STOP) for record in the_run(proxy, provider)].count(True) == 1


@each("openai-agents-websocket")
async def test_a_batch_of_identical_calls_is_finished(play, provider):
    provider.opinion = lambda asked: Reply("WORKING")
    ran = await play(lambda manner: models.in_turn(*[manner.read("harbour.txt")] * 9, manner.answer(models.ANSWER)))

    assert (ran.status, models.ANSWER in ran.output, "[loopstop]" in ran.output) == (0, True, False), ran.output
    assert provider.opinions


@each(
    "openai-agents-chained",
    "openai-agents-websocket",
    "langchain-anthropic",
    "smolagents-code",
    "mini",
    "vercel",
    "codex",
    "opencode",
    "claude-code",
    "gemini-cli",
)
@pytest.mark.parametrize("settings", [{"policy": {"on_stop": "error"}}], ids=["error"])
async def test_a_stop_sent_as_an_error_is_shown_and_not_retried(play, proxy):
    ran = await play(models.never_gives_up)

    assert ran.status != 0
    assert "[loopstop]" in ran.output
    assert sum(record.status >= 400 for record in proxy.records) == 1


@each(
    "pydantic-ai-anthropic",
    "llama-index",
    "llama-index-react",
    "vercel-streamed",
    "codex",
    "opencode",
    "claude-code",
    "adk-streamed",
)
async def test_a_stream_cut_in_the_middle_ends_the_client(play, provider, proxy):
    ran = await play(models.babbles)

    assert ran.status == 0, ran.output
    assert "[loopstop]" in ran.output
    assert [record.reason for record in the_run(proxy, provider)] == [Reason.NONE, Reason.BABBLE]


@each("openai-agents-chained", "langchain", "pydantic-ai-anthropic", "mini", "autogen-team", "codex", "claude-code")
@pytest.mark.parametrize("settings", [{"profile": "strict"}], ids=["strict"])
async def test_the_proxys_finish_tool_becomes_the_clients_own_ending(play):
    ran = await play(models.calls_finish)

    assert ran.status == 0, ran.output
    assert models.ANSWER in ran.output
    assert "[loopstop]" not in ran.output


@each("google-genai", "adk", "gemini-cli")
async def test_a_batch_whose_results_are_all_alike_finishes(play, provider, proxy):
    provider.opinion = lambda _: Reply("WORKING")
    notes = [f"ticket-{number}.txt" for number in range(25)]
    ran = await play(lambda manner: models.in_turn(*map(manner.read, notes), manner.answer(models.ANSWER)))

    assert (ran.status, models.ANSWER in ran.output, "[loopstop]" in ran.output) == (0, True, False), ran.output
    assert len(the_run(proxy, provider)) == len(notes) + 1


@each("smolagents-tools", "smolagents-code")
async def test_a_history_rewritten_around_errors_is_still_one_run(play, provider, proxy):
    ran = await play(models.keeps_raising)

    assert "[loopstop]" in ran.output
    assert len(the_run(proxy, provider)) <= 10
    assert_notices_stay(provider)


@each("opencode")
@pytest.mark.parametrize("settings", [{"policy": {"run": {"tokens": 503}}}], ids=["budget"])
async def test_a_number_in_a_final_error_is_not_taken_for_a_status(play, proxy):
    ran = await play(models.never_gives_up)

    assert "tokens has too little left" in ran.output
    assert len([record for record in proxy.records if record.status == 402]) <= 2, "the task and its title, once each"
