"""Where records and alerts go: the `log`, the `metrics` and the `webhook`, whose messages `slack` writes.

None of them is given a key or the text of a conversation, and none can fail a request.
`health` says what is degraded, `stalls` finds stalled runs, and `urls` has the proxy's own addresses.
"""

from collections.abc import Callable
from contextlib import suppress

import structlog

from loopstop.config import ConfigSource
from loopstop.guard.records import Alert, Record
from loopstop.telemetry.health import Health
from loopstop.telemetry.log import log_alert, log_decision


class Telemetry:
    def __init__(self, source: ConfigSource, health: Callable[[], Health]) -> None:
        # `loopstop mcp` needs only the log, and would take twice as long to start with these two.
        from loopstop.telemetry.metrics import Metrics
        from loopstop.telemetry.webhook import Webhook

        self.metrics = Metrics(health)
        self._webhook = Webhook(source, self.metrics.count_delivery)

    def publish(self, record: Record) -> None:
        try:
            self.metrics.count_decision(record)
            log_decision(record)
        except Exception:
            _report_fault()

    def alert(self, alert: Alert) -> None:
        """The caller has made sure, through the store, that no other process raises the same alert."""
        try:
            self.metrics.count_alert(alert)
            self._webhook.send(alert)
            log_alert(alert)
        except Exception:
            _report_fault()

    async def close(self) -> None:
        await self._webhook.close()


def _report_fault() -> None:
    with suppress(Exception):  # the log itself may be what failed
        structlog.get_logger().exception("telemetry failed")
