"""Tells from a result's words whether its call failed, met an outage, or is waiting for something.

A loop is detected even if no pattern here matches, but the patterns decide a good deal:

- Without an opinion, a call that keeps failing is confirmed as a loop after 9 tries, and any other repeat after 52.
- Failures are what `attempts` and `failures_running` count, and they double a stale step's weight.
- Outages get more attempts and a backoff, and they open breakers.
- Waiting lowers a stale step's weight and stretches the 9 tries. Unless late, it is no outage. `running` skips it.
"""

import re

from loopstop.guard.history.steps import Result
from loopstop.guard.progress.assessments import CallOutcome
from loopstop.guard.progress.words import SHORT

BARE = 100  # characters of an exception's bare message, or at the start of JSON, in which a failure is sought
MAX_STATUS = 2_000  # characters in which a status is sought; a tool that says more was reached, so it had no outage

_EXIT_STATUS = re.compile(r"(?:returncode|exit(?:ed with)?[ _]?(?:code|status))[\"'>:= ]{1,4}(-?\d+)")
_FAILURE_OPENING = re.compile(
    r"\W{0,8}(?:(?:observation(?: \d+)?|output|result):\s*|call id: \S+\s+)?"
    # A log line that opens with its level and a clock is content.
    r"(?:(?:\w{0,40}(?:error|exception)|fatal)\b(?!\W{1,3}\d{2,4}[-:/]\d"
    r"|[\"']?: ?(?:null|none|false|0\b|\"\"|''|\[\]|\{\}))"
    r"|traceback \(|failed\b(?![\"']?: ?(?:0|false|\[\]))|invalid\b"
    r"|could not|couldn't|cannot|can't|unable to|an error occurred|unknown (?:tool|command)"
    r"|tool_use_error|(?:permission|access) denied|(?:file |page )?not found|no such"
    r"|(?:http\S* )?[45]\d\d:? (?:bad|unauth|forb|not |client error|server error)"
    r"|오류|에러|실패|错误|失败|エラー)"
)
_FAILURE_FIELD = re.compile(
    r"[\"'](?:error[\"']: ?(?:[\"'][^\"']|\{[\"'\s]|true)|(?:ok|success)[\"']: ?false|is_?error[\"']: ?true"
    r"|status(?:_?code)?[\"']: ?(?:[45]\d\d\b|[\"']error))"
)
_FAILURE_WORDS = ("traceback (most recent", "command not found", "no such file or", "permission denied", "syntax error")
_TRANSIENT = re.compile(
    r"timed out|timeout(?:error|exception)|(?:read|connect|connection|request|gateway|exceeding|error:) ?timeout\b(?!=)"
    r"|deadline exceeded|connect(?:ion)? ?(?:error|refused|reset|aborted|closed|failed)|(?:failed|unable) to connect"
    r"|e(?:connrefused|connreset|timedout)|network (?:error|is unreachable)|temporar(?:y failure|ily)"
    r"|(?:service|backend|server|upstream)(?: is)? ?(?:unavailable|overloaded|busy)|bad gateway|internal server error"
    r"|too many requests|rate[ _-]?limit(?:ed|error|[ _](?:exceeded|reached|error))|try again later"
    r"|(?:http|status|code|error)\S{0,6}[ :=]{1,2}(?:429|50[0234]|529)\b(?! not)"
)
_TEST_REPORT = re.compile(r"\d (?:failed|passed|failing)|assert|failed \S*test|tests? (?:run|failed)|ran \d+ test")
_SLEEP = re.compile(r"\b(?:sleep|wait)[ (\[]\s?(?:seconds=)?(?:[1-9]|0\.[5-9])")
_SLEEPING_TOOL = re.compile(r"sleep|wait|pause", re.IGNORECASE)
_STATES = (
    r"pending|running|queued|in[ _-]?progress|processing|waiting|starting|building|provisioning|deploying|creating"
    r"|initiali[sz]ing|loading|scheduled|submitted|updating|rendering|indexing|transcoding|syncing"
    r"|downloading|uploading|installing|compiling|remaining|eta"
)
_STATE = re.compile(rf"\b(?:{_STATES})\b")
_STATUS = re.compile(rf"(?:status|state|phase)\W{{1,4}}(?:{_STATES})\b")
_NOT_YET = re.compile(
    rf"still (?:{_STATES}|working|busy)|no(?:t (?:yet|ready|finished|done|complete)| (?:new|\w{{1,20}} yet))"
    r"|yet(?<!\wyet)\W*$|please wait|process running|(?:ready|done|finished|completed?)\W{1,3}false"
    r"|(?:진행|처리|대기|실행|준비) ?중|(?:进行|处理|运行|等待|排队|処理|実行)中"
)


def outcome_of(result: Result) -> CallOutcome:
    ends = _ends(result.text)
    status = _EXIT_STATUS.search(ends) if "code" in ends or "exit" in ends else None
    if status and not result.flagged and status[1] == "0":
        return CallOutcome.OK
    failed = result.flagged or status is not None or _reads_as_failure(ends)
    # Some frameworks give an exception's message and nothing else. A line of a log or of JSON is not such a message.
    is_bare = len(ends) <= BARE and ends.count(":") < 2 and not ends.startswith(("{", "["))
    if (
        (failed or is_bare)
        and len(result.text) <= MAX_STATUS
        and _TRANSIENT.search(ends)
        and not _TEST_REPORT.search(ends)
    ):
        return CallOutcome.OUTAGE
    return CallOutcome.FAILURE if failed else CallOutcome.OK


def fails_only_by_status(result: Result) -> bool:
    """Whether only the exit status says that the call failed, as when grep finds nothing."""
    ends = _ends(result.text)
    return _EXIT_STATUS.search(ends) is not None and not _reads_as_failure(ends)


def is_waiting(tool: str, arguments: str, result: str, *, failed: bool) -> bool:
    """Whether the call sleeps, or its result says that something is still under way."""
    # In long arguments, a sleep is part of code that is being written.
    if _SLEEPING_TOOL.search(tool, 0, SHORT) or (len(arguments) < SHORT and _SLEEP.search(arguments)):
        return True
    head = result[:MAX_STATUS].lower()
    # A word such as "running" is a status only in a short result or after a label, and never in "error running x".
    return bool(_NOT_YET.search(head) or (not failed and (_STATE if len(result) <= SHORT else _STATUS).search(head)))


def _ends(text: str) -> str:
    return (text if len(text) <= 2 * SHORT else f"{text[:SHORT]}\n{text[-SHORT:]}").lower()


def _reads_as_failure(ends: str) -> bool:
    if _FAILURE_OPENING.match(ends):
        return True
    if ends.startswith("{"):
        return _FAILURE_FIELD.search(ends, 0, BARE) is not None
    return any(map(ends.__contains__, _FAILURE_WORDS))
