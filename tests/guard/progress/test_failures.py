import pytest

from loopstop.guard.history.steps import Result
from loopstop.guard.progress.assessments import CallOutcome
from loopstop.guard.progress.failures import outcome_of

RESULTS = {
    CallOutcome.OK: [
        "",
        "503",
        '{"error": null, "rows": 3}',
        '{"failed": 0}',
        "Errors are explained in chapter 3.",
        "ERROR 2031-01-01 09:00:00 connection refused",
        "connection refused\nexit code: 0",
        '{"timeout": 30, "rate_limit": 100}',
    ],
    CallOutcome.FAILURE: [
        "Error: no such order",
        "An error occurred while running the tool.",
        '{"ok": false}',
        "<returncode>2</returncode>",
        "Traceback (most recent call last):\nKeyError: 1",
        "Error: 403 Forbidden (timeout=10)",
        "Error: 503 not found",
        "FAILED test_retry - TimeoutError\n1 failed in 2s\nexit code: 1",
        "오류: 권한이 없습니다",
    ],
    CallOutcome.OUTAGE: [
        "Error: 503 Service Unavailable",
        "Error: 503 report service unavailable",
        "backend unavailable",
        "HTTP 429",
        "Tool 'fetch' timed out after 1 seconds.",
        '{"error":"Timed out after 1 seconds."}',
        '{"status": 502}',
        "curl: (7) Failed to connect to a.test\nProcess exited with code 7",
    ],
}


@pytest.mark.parametrize(("outcome", "text"), [(outcome, text) for outcome in RESULTS for text in RESULTS[outcome]])
def test_a_result_tells_its_outcome(outcome, text):
    assert outcome_of(Result("", text)) is outcome


def test_the_wire_formats_flag_is_believed():
    assert outcome_of(Result("", "hm", flagged=True)) is CallOutcome.FAILURE
