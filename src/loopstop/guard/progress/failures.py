"""Tells from a result whether its call failed, and whether that looks transient.

Clients report failures in every form or in none, so this only adds weight: no loop depends on it.
"""

import re

from loopstop.guard.history.steps import Result
from loopstop.guard.progress.assessments import Outcome

HEAD = 240  # characters
TAIL = 240
BARE = 100  # a result this short may be an exception's bare message
MAX_OUTAGE = 4_000  # a tool that says more than this was reached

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


def outcome_of(result: Result) -> Outcome:
    ends = _ends(result.text)
    status = _EXIT_STATUS.search(ends) if "code" in ends or "exit" in ends else None
    if status and not result.flagged and status[1] == "0":
        return Outcome.OK
    failed = result.flagged or status is not None or _reads_as_failure(ends)
    if (failed or _may_be_bare_message(ends)) and len(result.text) <= MAX_OUTAGE and _is_transient(ends):
        return Outcome.OUTAGE
    return Outcome.FAILURE if failed else Outcome.OK


def is_silent(result: Result) -> bool:
    """Whether a failed call says nothing of failure but its exit status, as a grep does that finds nothing."""
    ends = _ends(result.text)
    return _EXIT_STATUS.search(ends) is not None and not _reads_as_failure(ends)


def _ends(text: str) -> str:
    return (text if len(text) <= HEAD + TAIL else f"{text[:HEAD]}\n{text[-TAIL:]}").lower()


def _reads_as_failure(ends: str) -> bool:
    if _FAILURE_OPENING.match(ends):
        return True
    if ends.startswith("{"):
        return _FAILURE_FIELD.search(ends, 0, BARE) is not None
    return any(map(ends.__contains__, _FAILURE_WORDS))


def _may_be_bare_message(ends: str) -> bool:
    return (len(ends) <= BARE and ends.count(":") < 2 and not ends.startswith(("{", "["))) or ends.startswith(
        "the last command"
    )


def _is_transient(ends: str) -> bool:
    return _TRANSIENT.search(ends) is not None and _TEST_REPORT.search(ends) is None
