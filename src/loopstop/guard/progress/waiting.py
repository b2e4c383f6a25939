"""Words which say that the agent is waiting. They make a repeated step weigh less, and never excuse it."""

import re

SHORT = 300  # characters: in a result this short, one word anywhere tells
HEAD = 2_000  # in a longer one, only a status near the start

_STATES = (
    r"pending|running|queued|in[ _-]?progress|processing|waiting|starting|building|provisioning|deploying|creating"
    r"|initiali[sz]ing|loading|scheduled|submitted|updating|rendering|indexing|transcoding|syncing"
    r"|downloading|uploading|installing|compiling|remaining|eta"
)
# Each pattern starts with a fixed text, which is found many times faster than one of several.
_NOT_YET = [
    re.compile(pattern).search
    for pattern in (
        rf"still (?:{_STATES}|working|busy)",
        r"no(?:t (?:yet|ready|finished|done|complete)| (?:new|\w{1,20} yet))",
        r"yet(?<!\wyet)\W*$",
        "please wait",
        "process running",
    )
]
_NOT_READY = re.compile(r"(?:ready|done|finished|completed?)\W{1,3}false")
_ONGOING = re.compile(r"(?:진행|처리|대기|실행|준비) ?중|(?:进行|处理|运行|等待|排队|処理|実行)中")
_STATE = re.compile(rf"\b(?:{_STATES})\b")
_STATUS = re.compile(rf"(?:status|state|phase)\W{{1,4}}(?:{_STATES})\b")
_SLEEP = re.compile(r"\b(?:sleep|wait)[ (\[]\s?(?:seconds=)?(?:[1-9]|0\.[5-9])")
_SLEEPERS = re.compile(r"sleep|wait|pause", re.IGNORECASE)


def sleeps(tool: str, arguments: str) -> bool:
    """In long arguments, a sleep is code that is being written."""
    return bool(_SLEEPERS.search(tool, 0, SHORT) or (len(arguments) < SHORT and _SLEEP.search(arguments)))


def is_pending(result: str, *, failed: bool) -> bool:
    head = result[:HEAD].lower()
    if any(search(head) for search in _NOT_YET) or ("false" in head and _NOT_READY.search(head)):
        return True
    if not head.isascii() and _ONGOING.search(head):
        return True
    return not failed and (_STATE if len(result) <= SHORT else _STATUS).search(head) is not None
