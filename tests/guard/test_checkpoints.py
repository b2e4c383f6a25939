"""A default limit is a checkpoint, and a written one is final."""

import pytest
from msgspec.structs import replace

from loopstop.analysis.recording import recording_of
from loopstop.guard.policy import BALANCED, DEFAULT_RUN, ToolPolicy
from loopstop.guard.progress.assessments import Opinion
from loopstop.guard.spending.checkpoints import Tree, due
from loopstop.guard.spending.spend import DOLLAR, Spend
from loopstop.guard.verdicts import Reason
from tests.guard.scripts import conversation, prose, step
from tests.replaying import replay

POLLING = replace(BALANCED, tools=(("status", ToolPolicy(polling=True)),))
NO_OPINION = [Opinion.FAILED, Opinion.NOT_ASKED]


@pytest.fixture(scope="module")
def work():
    return [step("read", {"page": number}, f"{prose(number % 50, 1)} {prose(-number, 1)}") for number in range(5010)]


def waiting(count):
    return [step("status", {}, "queued")] * count


def run(steps, opinion, policy=POLLING):
    questions = []
    recording = recording_of(conversation("Port every module.", steps), has_tools=True)
    result = replay(recording, policy, opinion=lambda _, question: questions.append(question) or opinion)
    return result, questions


@pytest.mark.parametrize("opinion", [Opinion.WORKING, *NO_OPINION])
def test_a_nights_work_goes_on_untouched(work, opinion):
    result, questions = run(work[:1100], opinion)
    assert (result.notice, result.stop) == (None, None)
    assert ["500 rounds" in questions[0], "1,000 rounds" in questions[1], len(questions)] == [True, True, 2]


def test_an_opinion_decides_where_there_is_one(work):
    stuck, _ = run(work[:600], Opinion.STUCK)
    assert (stuck.stop, stuck.answers[-1].run_state.reason) == (499, Reason.ROUNDS)
    assert "second opinion" in stuck.answers[-1].run_state.finding
    assert run(waiting(600), Opinion.WORKING)[0].stop is None


@pytest.mark.parametrize("opinion", NO_OPINION)
def test_without_an_opinion_the_recent_steps_decide(work, opinion):
    assert run(work[:450] + waiting(100), opinion)[0].stop == 499
    assert run(waiting(450) + work[:100], opinion)[0].stop is None
    assert run(work[:480] + waiting(30), opinion)[0].stop is None, "a short wait is part of the work"


def test_a_declared_batch_of_new_calls_passes_on_a_subscription():
    steps = [step("close", {"ticket": 1000 + number}, "ok") for number in range(700)]
    recording = recording_of(conversation("Close all old tickets.", steps), has_tools=True)
    assert replay(recording, BALANCED.for_subscription(), declares=lambda _: True).stop is None


def test_the_tenth_is_final(work):
    policy = replace(BALANCED, run=replace(DEFAULT_RUN, tokens=None))
    result, _ = run(work, Opinion.WORKING, policy)
    assert result.stop == 4999
    assert "5,000 rounds" in result.answers[-1].run_state.finding


def test_a_written_limit_is_final_even_at_the_defaults_value(work):
    result, questions = run(work[:600], Opinion.WORKING, replace(BALANCED, written_limits=frozenset({"rounds"})))
    assert (result.stop, questions) == (499, [])


@pytest.mark.parametrize(
    ("spend", "reason"),
    [
        (Spend(tool_calls=2_000), Reason.TOOL_CALLS),
        (Spend(tokens=100_000_000), Reason.TOKENS),
        (Spend(seconds=4 * 3600), Reason.TIME),
        (Spend(money=50 * DOLLAR), Reason.DOLLARS),
    ],
)
def test_each_default_limit_is_a_checkpoint_once_for_each_multiple(spend, reason):
    assert due(Tree(1, spend, {}), BALANCED).reason is reason
    assert due(Tree(1, spend, {reason: 1}), BALANCED) is None
    assert due(Tree(1, spend + spend, {reason: 1}), BALANCED).number == 2


def test_the_default_dollars_stay_final_for_one_agent():
    assert due(Tree(0, Spend(money=50 * DOLLAR), {}), BALANCED) is None
    assert BALANCED.final_run.money == 50 * DOLLAR


def test_32_subagents_are_a_checkpoint_and_so_is_each_doubling():
    passed, reached = {}, []
    for subagents in range(300):
        if checkpoint := due(Tree(1, Spend(), passed, subagents), BALANCED):
            passed = {checkpoint.reason: checkpoint.number}
            reached.append((subagents, checkpoint.amount))
    assert reached == [(32, 32), (64, 64), (128, 128), (256, 256)]
