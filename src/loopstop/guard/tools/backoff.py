"""How long a call waits before it is tried again after an outage."""

from loopstop.guard.policy import ToolPolicy

MAX_DELAY = 60.0  # seconds; clients give up on a request that takes much longer


def backoff_delay(settings: ToolPolicy, outages: int) -> float:
    """The seconds to wait after this many outages of one call."""
    return min(settings.backoff * 2.0 ** min(outages - 1, 30), MAX_DELAY)
