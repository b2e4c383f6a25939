"""Tells a tool that gave up waiting for something in one call from a tool whose service does not answer."""

import re

from loopstop.guard.history.fingerprints import strings_in
from loopstop.guard.history.steps import Result
from loopstop.guard.progress.assessments import Outcome
from loopstop.guard.progress.failures import outcome_of
from loopstop.mcp.messages import RpcMessage, arguments_of, error_text_of

_TIMEOUT = re.compile(r"timed out|timeout")
_OWN_LIMIT = re.compile(r"\d ?(?:ms|s|m|(?:milli)?sec\w*|min\w*)\b|\bwait")
_NETWORK = re.compile(
    r"connect|socket|request|\bread ?time|http|gateway|upstream|backend|server|service|\bapi\b|database"
)


def is_own_wait(call: RpcMessage, response: RpcMessage) -> bool:
    """Whether this outage is only a wait that ran out, as for a selector that matches nothing on the page.

    Such an error states the limit or what was awaited. It blames no other party, and shows no other sign of an outage.
    """
    text = error_text_of(response).lower()
    for argument in map(str.lower, strings_in(arguments_of(call))):
        # An address is another party, but "#connect" is only the caller's word.
        if argument in text and "://" not in argument:
            text = re.sub(rf"(?<!\w){re.escape(argument)}(?!\w)", "", text)
    blames_network = any(_TIMEOUT.search(line) and _NETWORK.search(line) for line in text.splitlines())
    if blames_network or not _OWN_LIMIT.search(text):
        return False
    return outcome_of(Result("", _TIMEOUT.sub("", text), flagged=True)) is not Outcome.OUTAGE
