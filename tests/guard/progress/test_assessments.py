from msgspec import msgpack

from loopstop.guard.evidence import Evidence
from loopstop.guard.policy import BALANCED
from loopstop.guard.progress.assessments import StepKind, decode_assessments


def test_stored_steps_of_a_retired_kind_still_raise_a_suspicion():
    retired = 43
    stored = [[number, "stale", "", None, "-", [], retired, [[retired, 0, number]]] for number in range(1, 8)]
    evidence = Evidence()
    for assessment in decode_assessments(msgpack.encode(stored)):
        assert assessment.kind is assessment.traces[0].kind is StepKind.VARIED
        evidence.add(assessment)
    assert evidence.verdicts(BALANCED)[0].finding.facts["steps"] == 7
