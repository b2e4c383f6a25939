"""What a response says of its tool: that it worked, failed or had an outage."""

import re

from loopstop.guard.history.fingerprints import strings_in
from loopstop.guard.history.steps import Result
from loopstop.guard.progress.assessments import CallOutcome
from loopstop.guard.progress.failures import outcome_of
from loopstop.mcp.messages import INVALID_REQUEST, RpcMessage, objects_in

_CLIENT_FAULTS = (INVALID_REQUEST, -32601, -32602)  # also an unknown method, and invalid parameters
_TIMEOUT = re.compile(r"timed out|timeout")
_OWN_LIMIT = re.compile(r"\d ?(?:ms|s|m|(?:milli)?sec\w*|min\w*)\b|\bwait")
_NETWORK = re.compile(
    r"connect|socket|request|\bread ?time|http|gateway|upstream|backend|server|service|\bapi\b|database"
)


def outcome_of_response(response: RpcMessage) -> CallOutcome | None:
    """None if the call has no outcome yet: the client is to send it again, with the input that the server wants."""
    if response.result.is_error is not True and not response.error:
        return None if response.result.result_type == "input_required" else CallOutcome.OK
    if response.error.get("code") in _CLIENT_FAULTS:
        return CallOutcome.FAILURE
    return outcome_of(Result("", _error_text(response), flagged=True))


def _error_text(response: RpcMessage) -> str:
    if response.result.is_error is True:
        return "\n".join(str(block["text"]) for block in objects_in(response.result.content) if "text" in block)
    return str(response.error.get("message"))


def is_own_wait(arguments: dict[str, object], response: RpcMessage) -> bool:
    """Whether this outage is only a wait that ran out, as for a selector that matches nothing on the page.

    Such an error states the limit or what was awaited. It blames no other party, and shows no other sign of an outage.
    """
    text = _error_text(response).lower()
    for argument in map(str.lower, strings_in(arguments)):
        # An address is another party, but "#connect" is only the caller's word.
        if argument in text and "://" not in argument:
            text = re.sub(rf"(?<!\w){re.escape(argument)}(?!\w)", "", text)
    blames_network = any(_TIMEOUT.search(line) and _NETWORK.search(line) for line in text.splitlines())
    if blames_network or not _OWN_LIMIT.search(text):
        return False
    return outcome_of(Result("", _TIMEOUT.sub("", text), flagged=True)) is not CallOutcome.OUTAGE
