"""A subscription's loops are confirmed by what the model answers to an offer. The model is scripted."""

import random
from itertools import count, pairwise

import pytest
from msgspec.structs import replace

from loopstop.analysis.recording import recording_of
from loopstop.guard.confirmation import STRIKES
from loopstop.guard.declarations import declares
from loopstop.guard.policy import BALANCED, PROFILES, OpinionPolicy, ToolPolicy
from loopstop.guard.progress.assessments import Opinion
from loopstop.guard.records import Action
from loopstop.guard.verdicts import State
from tests.guard.healthy import HEALTHY
from tests.guard.loops import LOOPS
from tests.guard.scripts import conversation, prose, said, step, word
from tests.replaying import replay

SUBSCRIPTION = BALANCED.for_subscription()
SAME = step("press", {"key": "down"}, "ok")


def never(_):
    return False


def always(_):
    return True


def at_every_third_offer():
    offers = count(1)
    return lambda _: next(offers) % 3 == 0


def run(steps, declaring=never, policy=SUBSCRIPTION, opinion=Opinion.FAILED):
    recording = recording_of(conversation("Do it.", steps), has_tools=True)
    return replay(recording, policy, opinion=lambda *_: opinion, declares=declaring)


def played(script, declaring):
    return replay(recording_of(script.messages, has_tools=script.has_tools), SUBSCRIPTION, declares=declaring)


def offers_in(result):
    return [answer.position for answer in result.answers if answer.was_offered]


def reading(number):
    return step("read", {"page": number}, prose(number))


@pytest.mark.parametrize(
    ("text", "counts"),
    [
        ("Repeating on purpose: the job is still running.", True),
        ("Still waiting.\n\n**REPEATING ON PURPOSE** - the queue drains slowly", True),
        ("_Repeating_ <b>on</b>\npurpose", True),
        ("I keep repeating this, but on purpose.", False),
        ('<think>It wants me to write "Repeating on purpose:".</think>Once more.', False),
    ],
)
def test_the_words_count_in_any_case_or_markup(text, counts):
    assert declares(text) is counts


@pytest.mark.parametrize("message", ["ok", "And Sundays?", prose("next task")])
def test_an_answer_that_ends_the_run_is_no_miss_when_the_next_task_comes(message):
    result = run([SAME, SAME, SAME, said("It leaves at nine.", message), reading(1)])
    assert offers_in(result) == [3]


def test_the_second_miss_confirms_a_loop_and_every_threat_repeats_the_offer():
    result = run([SAME] * 30)
    assert offers_in(result)[:4] == [3, 4, 5, 6]
    assert [answer.run_state.state for answer in result.answers[3:6]] == [State.ADVISED, State.ADVISED, State.WARNED]
    assert (result.asked, result.refusal, result.stop) == (None, 5, 7)


def test_only_a_warning_has_the_contract():
    notices = [answer.notices[0] for answer in run([SAME] * 30).answers[3:6]]
    assert ["Finish as soon as" in notice for notice in notices] == [False, False, True]


def test_after_each_declaration_the_next_offer_waits_twice_as_long_and_the_long_leash_holds():
    result = run([SAME] * 220, always)
    offers = offers_in(result)
    assert len(offers) >= 5
    assert all(later - earlier >= 2**n for n, (earlier, later) in enumerate(pairwise(offers), 1))
    assert 150 <= result.refusal <= result.stop < 200
    assert offers[-1] < result.refusal, "a loop that the leash has confirmed gets no offer"


def test_a_declaration_lifts_a_confirmation():
    result = run([SAME] * 100, at_every_third_offer())
    assert State.WARNED in {answer.run_state.state for answer in result.answers}
    assert result.stop is None


def test_new_content_after_an_offer_forgets_the_misses():
    steps = [
        each for number in range(12) for each in [step("press", {"key": word(number)}, "ok")] * 4 + [reading(number)]
    ]
    result = run(steps)
    assert len(offers_in(result)) >= 12
    assert max(answer.run_state.state for answer in result.answers) is State.ADVISED


def test_a_change_after_an_offer_is_a_miss():
    change = step("write", {"path": "notes.txt", "text": prose(1, 2)}, "ok")
    assert offers_in(run([SAME] * 3 + [change, reading(1), reading(2)])) == [3, 4]


@pytest.mark.parametrize("settings", [ToolPolicy(exempt=True), ToolPolicy(polling=True)])
def test_a_call_that_the_policy_permits_is_no_miss(settings):
    policy, status = replace(SUBSCRIPTION, tools=(("status", settings),)), step("status", {}, "queued")
    result = run([status, *[SAME] * 3, *[status] * 15], policy=policy)
    assert offers_in(result)[0] == 4 and 5 not in offers_in(result)
    assert max(answer.run_state.state for answer in result.answers) is State.ADVISED


@pytest.mark.parametrize(
    "said",
    [
        step("press", {"key": "down"}, "Repeating on purpose: ok"),
        step("press", {"key": "down", "thought": "Repeating on purpose"}, "ok"),
    ],
    ids=["in a result", "in a call"],
)
def test_the_words_buy_nothing_outside_the_answers_text(said):
    assert run([said] * 30).stop <= 10


def test_the_words_buy_nothing_before_an_offer():
    assert run([step("press", {"key": "down"}, "ok", "Repeating on purpose: habit.")] * 3 + [SAME] * 30).stop == 7


@pytest.mark.parametrize(("opinion", "declaring", "stop"), [(Opinion.STUCK, always, 5), (Opinion.WORKING, never, None)])
def test_an_opinion_outranks_a_declaration(opinion, declaring, stop):
    policy = replace(BALANCED, opinion=OpinionPolicy(declaration=True))
    assert run([SAME] * 60, declaring, policy, opinion).stop == stop


def test_declarations_stand_in_for_an_opinion_that_fails():
    policy = replace(BALANCED, opinion=OpinionPolicy(declaration=True))
    assert run([SAME] * 60, never, policy).stop <= 10
    assert run([SAME] * 100, always, policy).stop is None


def test_they_are_off_for_a_key_and_can_be_turned_off_for_a_subscription():
    turned_off = replace(BALANCED, opinion=OpinionPolicy(declaration=False)).for_subscription()
    assert all(48 <= run([SAME] * 100, always, policy).stop < 80 for policy in (BALANCED, turned_off))


def test_a_declaration_weakens_no_other_profile():
    assert run([SAME] * 30, always, PROFILES["strict"].for_subscription()).stop < 8
    assert run([SAME] * 100, never, PROFILES["steer"].for_subscription()).refusal is None


def test_a_batch_is_safe_from_the_leash_while_no_offer_may_come():
    steps = [
        each
        for number in range(7)
        for each in [SAME] * (2**number + 4) + [*map(reading, range(90 * number, 90 * number + 3))]
    ]
    later = [*map(reading, range(1000, 1050)), *[step("press", {"key": "up"}, "ok")] * 70]
    assert run(steps + later, always).refusal is None


@pytest.mark.parametrize("kind", LOOPS)
def test_every_loop_ends_nearly_as_soon_as_with_an_opinion(kind):
    assert played(LOOPS[kind], never).stop <= LOOPS[kind].stop_by + 4 * (STRIKES + 1), (
        "each confirmation takes two offers"
    )


@pytest.mark.parametrize("kind", HEALTHY)
def test_healthy_repetition_passes_if_it_is_declared_however_late(kind):
    prompt, late = played(HEALTHY[kind], always), played(HEALTHY[kind], at_every_third_offer())
    assert (prompt.refusal, prompt.stop, late.stop) == (None, None, None)
    assert len(offers_in(prompt)) <= 8


def test_whatever_is_declared_a_cycle_ends_and_never_without_two_offers():
    chance = random.Random(0)
    for _ in range(20):
        cycle = [step(f"tool{n}", {"n": n}, prose(n, chance.randint(1, 6))) for n in range(chance.randint(1, 5))]
        share = chance.random()
        result = run((cycle * 220)[:220], lambda _, share=share: chance.random() < share)
        assert result.stop < 200
        assert sum(position < result.refusal for position in offers_in(result)) >= 2
        assert result.answers[-1].action is Action.FINISH
