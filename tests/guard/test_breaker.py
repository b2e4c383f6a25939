from loopstop.guard.policy import ToolPolicy
from loopstop.guard.progress.assessments import CallAssessment, CallOutcome
from loopstop.guard.tools.breaker import after_result, with_probe

POLICY = ToolPolicy()


def after(outcomes, breaker=None, run=1, start=0, every=1):
    for number, outcome in enumerate(outcomes):
        call = CallAssessment("search", 1, 1, 7, outcome)
        breaker = after_result(breaker, call, run, POLICY, start + number * every)
    return breaker


def test_five_outages_running_open_it():
    assert after([CallOutcome.OUTAGE] * 4).verdict(5) is None
    assert after([CallOutcome.OUTAGE] * 5).verdict(5).futile == {7}


def test_a_failure_that_is_no_outage_shows_that_the_tool_is_up():
    assert after([*[CallOutcome.OUTAGE] * 4, CallOutcome.FAILURE, CallOutcome.OUTAGE]).outages == 1


def test_outages_far_apart_never_open_it():
    assert after([CallOutcome.OUTAGE] * 20, every=100).verdict(2000) is None


def test_only_the_probe_decides():
    opened = after([CallOutcome.OUTAGE] * 5)
    assert (opened.may_probe(63), opened.may_probe(64)) == (False, True)
    probing = with_probe(opened, 2, POLICY, 70)
    assert probing.verdict(71).futile
    assert after([CallOutcome.OK], probing, run=3, start=71) == probing
    assert after([CallOutcome.OK], probing, run=2, start=71) is None
    assert after([CallOutcome.OUTAGE], probing, run=2, start=71).open_until == 131


def test_a_lost_probe_is_replaced():
    assert with_probe(after([CallOutcome.OUTAGE] * 5), 2, POLICY, 70).may_probe(130)
