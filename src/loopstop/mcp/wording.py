"""What the agent is told when the relay answers in a server's place."""

from math import ceil

from loopstop.guard.wording import plural
from loopstop.mcp.messages import MAX_MESSAGE

MAY_HAVE_RUN = "The action may still have taken effect, so check before you repeat it."
OVER_LIMIT = f"over Loopstop's limit of {MAX_MESSAGE >> 20} MB"
REQUEST_TOO_LARGE = f"The message is {OVER_LIMIT}, and was not passed on."
ANSWER_TOO_LARGE = f"The answer is {OVER_LIMIT}, and was dropped."
OLD_TRANSPORT = (
    "The MCP server uses the older HTTP+SSE transport, which Loopstop does not relay. "
    "Put its Streamable HTTP URL under [mcp.NAME]."
)


def timed_out(tool: str, seconds: float, *, silent: bool) -> str:
    limit = f"{_seconds(seconds)} without {'an answer or progress' if silent else 'an answer'}"
    return f"{tool} timed out after {limit}. Loopstop told the server to cancel the call."


def breaker_open(tool: str, outages: int, wait: float) -> str:
    return (
        f"{tool} is temporarily unavailable: its circuit breaker is open after {plural(outages, 'outage')} "
        f"in a row, so Loopstop did not send this call. "
        f"Try again in {_seconds(ceil(wait))}, or use another way."
    )


def server_exited(status: int) -> str:
    how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
    return f"The MCP server {how} before it answered."


def _seconds(seconds: float) -> str:
    return f"{seconds:g} second{'s' * (seconds != 1)}"
