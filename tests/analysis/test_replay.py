from msgspec.structs import replace

from loopstop.analysis.recording import recording_of
from loopstop.guard.policy import BALANCED, PROFILES, Limits
from loopstop.guard.progress.assessments import Opinion
from loopstop.guard.records import Action
from loopstop.guard.verdicts import Reason
from tests.guard.scripts import conversation, prose, step
from tests.replaying import replay

SAME = step("search", {"query": "report"}, "No results found.")


def pages(first, last):
    return [step("read", {"page": page}, prose(page)) for page in range(first, last)]


def played(messages, policy=BALANCED):
    return replay(recording_of(messages, has_tools=True), policy, opinion=lambda *_: Opinion.STUCK)


def test_a_healthy_run_is_read_to_its_end_untouched():
    result = played(conversation("Read it.", pages(0, 30)))

    assert (result.notice, result.refusal, result.stop) == (None, None, None)
    assert [moment.action for moment in result.answers] == [Action.PASS] * 31


def test_a_loop_is_read_no_further_than_its_stop():
    result = played(conversation("Find it.", [SAME] * 30))

    assert result.notice <= result.refusal < result.stop == len(result.answers) - 1 < 10


def test_after_a_refused_answer_the_next_recorded_one_is_offered():
    failing = step("refund", {"order": 7}, "Error: the order is not refundable")
    refusal = played(conversation("Refund it.", [failing] * 30)).refusal

    result = played(conversation("Refund it.", [failing] * (refusal + 1) + pages(0, 5)))

    refused, following = result.answers[refusal : refusal + 2]
    assert (refused.action, refused.assessment) == (Action.REFUSAL, None)
    assert (following.action, following.assessment.number) == (Action.PASS, refusal + 1)
    assert result.stop is None


def test_observe_shows_what_enforcing_would_have_done():
    loop = conversation("Find it.", [SAME] * 30)

    assert played(loop, PROFILES["observe"]).stop == played(loop).stop


def test_a_new_task_has_a_new_run_budget_but_the_same_session_budget():
    messages = conversation("Read it.", pages(0, 6)) + conversation("Read on.", pages(6, 12))

    assert played(messages, replace(BALANCED, run=Limits(rounds=10))).stop is None
    result = played(messages, replace(BALANCED, session=Limits(rounds=10)))
    assert (result.stop, result.answers[-1].run_state.reason) == (9, Reason.ROUNDS)


def test_a_recording_that_ends_on_a_refused_answer_insists_on_it():
    refusal = played(conversation("Find it.", [SAME] * 30)).refusal

    result = played(conversation("Find it.", [SAME] * (refusal + 1))[:-1])

    assert result.refusal == result.stop == refusal
