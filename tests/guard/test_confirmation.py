import random
from itertools import chain, repeat
from math import inf

import pytest
from msgspec.structs import replace

from loopstop.analysis.recording import recording_of
from loopstop.guard.policy import BALANCED, PROFILES, BreakerPolicy, ToolPolicy
from loopstop.guard.progress.assessments import Opinion
from tests.guard.runs import played
from tests.guard.scripts import Script, conversation, prose, said, step, word
from tests.replaying import replay

SAME = step("press", {"key": "down"}, "ok")
FAILING = step("refund", {"order": 7}, "Error: the order is not refundable")


def run(steps, opinion, policy=BALANCED):
    return played(Script(conversation("Do it.", steps), True), policy, opinion=opinion)


@pytest.mark.parametrize(
    ("repeated", "opinion", "least", "most"),
    [
        (SAME, Opinion.STUCK, 4, 8),
        (SAME, Opinion.FAILED, 48, 80),
        (SAME, Opinion.WORKING, 150, 200),
        (FAILING, Opinion.FAILED, 8, 12),
        (FAILING, Opinion.WORKING, 150, 200),
    ],
)
def test_an_opinion_moves_the_end_within_the_leash(repeated, opinion, least, most):
    assert least <= run([repeated] * 220, opinion).stop < most


def test_after_working_it_asks_again_when_the_repetition_has_doubled():
    asked = [moment.position for moment in run([SAME] * 100, Opinion.WORKING).answers if moment.asked]
    assert asked == [3, 5, 9, 17, 33, 65]


def test_the_first_notice_is_conditional_and_threatens_nothing():
    [notice] = [text for moment in run([SAME] * 30, Opinion.WORKING).answers for text in moment.notices]
    assert "If you are repeating on purpose" in notice
    assert "ended" not in notice


def test_after_stuck_the_agent_gets_its_chance():
    result = run([SAME] * 4 + [step("read", {"page": n}, prose(n)) for n in range(9)] + [SAME], Opinion.STUCK)
    assert (result.refusal, result.stop) == (3, None)


@pytest.mark.parametrize("policy", [PROFILES["strict"], replace(BALANCED, tools=(("*", ToolPolicy(attempts=1)),))])
def test_a_stricter_count_needs_no_opinion(policy):
    result = run([FAILING] * 30, Opinion.WORKING, policy)
    assert result.refusal <= 3
    assert result.stop < 8


def for_all_tools(policy, **settings):
    return replace(policy, tools=(("*", ToolPolicy(**settings)),))


# For each count: how to set it, and the nth step of a run that meets it.
COUNTS = {
    "attempts": (lambda policy, count: for_all_tools(policy, attempts=count), lambda _: FAILING),
    "attempts after outages": (
        lambda policy, count: for_all_tools(policy, attempts=count),
        lambda _: step("fetch", {"page": "index"}, "Error: 503"),
    ),
    "outages": (
        lambda policy, count: for_all_tools(policy, breaker=BreakerPolicy(outages=count)),
        lambda n: step("fetch", {"page": word(n)}, "Error: 503"),
    ),
    "useless_streak": (
        lambda policy, count: replace(policy, useless_streak=count),
        lambda n: step("search", {"query": word(n)}, prose(n, 2), "No results were found."),
    ),
}


@pytest.mark.parametrize("name", COUNTS)
@pytest.mark.parametrize("opinion", [Opinion.STUCK, Opinion.WORKING, Opinion.NOT_ASKED])
def test_raising_a_count_never_ends_a_run_sooner(name, opinion):
    (with_count, nth_step), chance = COUNTS[name], random.Random(name + opinion)
    # Replay counts a refused answer as a step, which would blur the moment at which `failures_running` ends a run.
    strict = replace(PROFILES["strict"], failures_running=None)
    for policy, other_work in ((BALANCED, 0), (BALANCED, 0.1), (strict, 0.1)):
        steps = [step("read", {"n": n}, prose(n)) if chance.random() < other_work else nth_step(n) for n in range(170)]
        counts = [1, 2, 3, 4, 5, 6, chance.randint(7, 15), chance.randint(53, 70)]
        stops = [run(steps, opinion, with_count(policy, count)).stop or inf for count in counts]
        assert stops == sorted(stops), counts
        assert stops[0] < inf


def test_a_breaker_with_another_cooldown_still_needs_confirmation():
    steps = [step("fetch", {"page": word(n)}, "Error: 503") for n in range(20)]
    assert run(steps, Opinion.WORKING, for_all_tools(BALANCED, breaker=BreakerPolicy(cooldown=5))).refusal is None


def test_whatever_the_opinions_say_a_cycle_ends_within_the_long_leash():
    chance = random.Random(0)
    for _ in range(10):
        cycle = [step(f"tool{n}", {"n": n}, prose(n, chance.randint(1, 6))) for n in range(chance.randint(1, 5))]
        opinion = chance.choice([Opinion.WORKING, Opinion.FAILED, Opinion.NOT_ASKED])
        assert run((cycle * 220)[:220], opinion).stop < 200


def stuck_once(steps):
    """The first opinion says STUCK, and all later ones WORKING."""
    opinions = chain([Opinion.STUCK], repeat(Opinion.WORKING))
    recording = recording_of(conversation("Do it.", [SAME] * 4 + steps), has_tools=True)
    return replay(recording, BALANCED, opinion=lambda *_: next(opinions))


def test_an_old_stuck_does_not_end_other_work():
    writes = [step("write", {"path": word(n), "text": prose(n, 2)}, "ok") for n in range(45)]
    tickets = [step("close", {"ticket": n}, "ok") for n in range(100, 130)]
    assert stuck_once(writes).stop is None
    assert stuck_once([said("I gave up.", "Close tickets 100 to 130."), *tickets]).stop is None
    assert stuck_once([said("I gave up.", "That is expected, keep pressing."), *[SAME] * 20]).stop is None


def test_strict_leaves_a_long_batch_to_its_budgets():
    policy = replace(PROFILES["strict"], run=BALANCED.run)
    assert run([step("close", {"ticket": n}, "ok") for n in range(100, 190)], Opinion.FAILED, policy).stop is None


def test_a_finding_says_that_calls_were_repeated_only_if_they_were():
    pages = [step("list", {"page": n}, f"No items on this page. It took {n * 37 + 100} ms") for n in range(1, 30)]
    assert "repeated" not in run(pages, Opinion.STUCK).answers[-1].run_state.finding


def test_a_breaker_that_is_set_for_an_argument_is_obeyed_as_written():
    policy = replace(BALANCED, tools=(("bash(curl *)", ToolPolicy(breaker=BreakerPolicy(outages=2))),))
    steps = [step("bash", {"command": f"curl http://a.test/{word(n)}"}, "Error: 503") for n in range(20)]
    assert run(steps, Opinion.WORKING, policy).refusal == 2
