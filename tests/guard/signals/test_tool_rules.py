from msgspec.structs import replace

from loopstop.guard.history.fingerprints import fingerprint
from loopstop.guard.history.steps import Answer
from loopstop.guard.policy import BALANCED, PROFILES, Policy, ToolPolicy
from loopstop.guard.progress.assessments import CallOutcome
from loopstop.guard.verdicts import Reason, State
from tests.guard.runs import fold, items_of, state_after, verdicts_after
from tests.guard.scripts import prose, shell, step, word

FAILS = step("pay", {}, "Error: declined")
PAY = Answer(calls=FAILS[0].calls)
STRICT = PROFILES["strict"]


def outage(n):
    return step("pay", {}, f"Error: 503 from node {word(n)}")


def with_pay(**settings):
    return Policy(tools=(("pay", ToolPolicy(**settings)),))


def is_futile(steps, policy=BALANCED):
    return any(fingerprint(PAY.calls[0]) in verdict.futile for verdict in verdicts_after(steps, policy))


def test_a_call_is_futile_once_it_has_failed_twice_the_same_way():
    assert [is_futile([FAILS] * count) for count in (1, 2)] == [False, True]
    assert not is_futile([FAILS, step("pay", {}, "Error: expired")])


def test_progress_in_between_earns_new_attempts():
    assert not is_futile([FAILS, step("set_card", {"card": 2}, "Saved"), FAILS])


def test_a_policy_can_permit_more_attempts():
    assert verdicts_after([FAILS] * 7, with_pay(attempts=8)) == []
    assert is_futile([FAILS] * 8, with_pay(attempts=8))


def test_an_outage_gets_two_more_attempts_however_it_is_worded():
    assert [is_futile(map(outage, range(count))) for count in (3, 4)] == [False, True]


def test_each_retry_of_an_outage_is_released_later():
    def delay(steps, answer=PAY):
        return fold(items_of(steps))[0].delay(answer, with_pay(backoff=0.5))

    assert [delay(map(outage, range(count))) for count in range(4)] == [0, 0.5, 1, 2]
    assert delay([FAILS]) == delay([outage(0)], Answer(calls=shell("ls")[0].calls)) == 0


def test_a_service_that_the_agent_sleeps_for_is_not_out():
    _, assessments = fold(items_of([shell("sleep 5; curl http://a.test", "Connection refused", 7)]))
    assert assessments[1].calls[0].outcome is CallOutcome.FAILURE


def test_a_late_result_is_an_outage_and_the_model_is_told():
    policy = with_pay(timeout=2)
    [task, paid] = items_of([step("pay", {}, "Paid")])
    evidence, assessments = fold([task, replace(paid, seconds=3)], policy)
    assert assessments[1].calls[0].outcome is CallOutcome.OUTAGE
    assert [verdict.reason for verdict in evidence.verdicts(policy)] == [Reason.TIMEOUT]
    assert fold([task, replace(paid, seconds=1)], policy)[0].verdicts(policy) == []


def test_strict_allows_no_third_identical_call_in_a_row():
    paid = [step("pay", {}, prose(n)) for n in range(2)]
    assert is_futile(paid, STRICT)
    assert not is_futile(paid)
    assert not is_futile([paid[0], shell("ls"), paid[1]], STRICT)


def test_strict_finishes_after_three_failures_running():
    failures = [step(word(n), {}, f"Error: {prose(n, 1)}") for n in range(3)]
    assert [state_after(failures[:count], STRICT) for count in (1, 2, 3)] == [
        State.HEALTHY,
        State.WARNED,
        State.FINISHING,
    ]
    assert state_after([*failures[:2], shell("ls", "a"), failures[2]], STRICT) is State.HEALTHY
