import random
from itertools import product

import pytest
from msgspec.structs import replace

from loopstop.guard.folding import fold_of_history
from loopstop.guard.history.steps import Message, Role
from loopstop.guard.policy import BALANCED
from tests.guard.scripts import conversation, fresh_id, prose, said, shell, step, word

SAME = step("search", {"query": "report"}, "No results.")
READ = step("read", {"page": 1}, prose(1))


def fold(steps, uses_tools=True):
    return fold_of_history(conversation("Do it.", steps)[:-1], BALANCED, uses_tools=uses_tools)


def test_one_copy_stays_and_the_count_is_of_all():
    found = fold([READ, *[SAME] * 6])
    assert (found.steps, found.messages, found.reach, found.counts) == (5, 10, 12, (("search", 6),))


def test_the_count_is_of_the_call_whatever_came_back():
    paid, queued = (step("charge", {}, text) for text in ("The card was charged.", "It waits in a queue."))
    assert fold([paid, *[queued] * 4]).counts == (("charge", 5),)


def test_noise_does_not_keep_a_repeat_in():
    steps = [shell("start", f"Port 80 is held by process {4100 + 37 * n}. Request {fresh_id(n)}", 1) for n in range(8)]
    assert fold(steps).steps >= 6


@pytest.mark.parametrize("seconds", [*product((0.1, 0.2), repeat=4)], ids=str)
def test_one_failure_is_folded_whenever_its_duration_first_changes(seconds):
    steps = [
        shell("cat notes", f"Wall time {each} seconds\ncat: notes: No such file or directory", 1) for each in seconds
    ]
    assert fold(steps).steps == 3


@pytest.mark.parametrize(
    "steps",
    [
        [step("send_email", {"to": word(n)}, "Sent.") for n in range(20)],
        [step("close", {"ticket": n}, "ok") for n in range(20)],
        [step("next", {}, prose(n)) for n in range(20)],
        [step("status", {}, text) for text in ("The job is queued here.", "The job is running here.")],
        [SAME, SAME, SAME, READ],
    ],
    ids=["other targets", "other figures", "other results", "another status", "a new step at the end"],
)
def test_what_is_no_true_repeat_is_never_left_out(steps):
    assert fold(steps) is None


@pytest.mark.parametrize(
    "between",
    [
        [Message(Role.USER, "Keep trying.")],
        [Message(Role.SYSTEM, "The sandbox is now read-only.")],
        [Message(Role.SYSTEM)],
    ],
    ids=["a person", "an instruction", "something unreadable"],
)
def test_a_fold_does_not_reach_past_a_message(between):
    assert fold([SAME] * 3 + [SAME + between] + [SAME] * 3).steps == 2


def test_a_persons_message_is_never_left_out_even_if_it_repeats():
    assert fold([[*SAME, Message(Role.USER, "Again.")]] * 6) is None


def test_a_persons_words_in_the_clients_own_tags_are_no_noise():
    notes = [f"<reminder>The user says: {words}</reminder>" for words in ("use tabs", "skip tests", "never push")]
    answer, result = SAME
    assert fold([SAME, *([answer, replace(result, text=note)] for note in notes)]) is None


def test_a_clients_clock_beside_each_result_is_left_out_with_it():
    assert fold([[*SAME, Message(Role.SYSTEM, f"{9000 - 70 * n} tokens left")] for n in range(5)]).steps == 4


def test_actions_in_text_are_folded_too():
    assert fold([said("Action: Search[report]", "Observation: No results.")] * 5, uses_tools=False).steps == 4


def test_what_stays_leaves_things_as_the_whole_history_did():
    """Each call sets one of two switches, and the model must believe them to be as they are."""
    chance, folded = random.Random(0), 0
    for _ in range(300):
        calls = [(chance.choice("ab"), chance.choice(["on", "off"])) for _ in range(chance.randint(2, 14))]
        if found := fold([step("set", {switch: value}, "ok") for switch, value in calls]):
            staying, folded = calls[: -found.steps], folded + 1
            assert set(staying) == set(calls)
            assert (dict(staying), staying[-1]) == (dict(calls), calls[-1])
    assert folded > 50
