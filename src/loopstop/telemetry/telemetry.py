"""Hands each record, alert and trace to all that consume it, and keeps their faults from the request."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import structlog

from loopstop.config import ConfigSource
from loopstop.engine.trace import RequestTrace
from loopstop.guard.progress.assessments import Opinion
from loopstop.guard.records import Alert, Record
from loopstop.store import Store
from loopstop.telemetry import otlp
from loopstop.telemetry.events import log_alert, log_decision
from loopstop.telemetry.health import Health
from loopstop.telemetry.metrics import Metrics
from loopstop.telemetry.programs import AlertPrograms
from loopstop.telemetry.webhook import Webhook

if TYPE_CHECKING:
    from loopstop.telemetry.traces import Traces

FAILED_OPINIONS = 3  # in a row, after which opinions count as failing
FORGET_AFTER = 3600.0  # seconds: opinions are rare, so the one that would show a recovery may never come


class Telemetry:
    def __init__(self, source: ConfigSource, store: Store, embedder_status: Callable[[], str]) -> None:
        self._source, self._store, self._embedder_status = source, store, embedder_status
        self._failed_opinions, self._failed_at = 0, 0.0
        self.metrics = Metrics(self.health)
        self._webhook = Webhook(source, self.metrics.count_delivery)
        self._programs = AlertPrograms(source)
        self.traces = _start_traces() if otlp.is_wanted() and not otlp.problem() else None

    def health(self) -> Health:
        is_failing = self._failed_opinions >= FAILED_OPINIONS and time.monotonic() - self._failed_at < FORGET_AFTER
        return Health(self._embedder_status(), self._store.problem, is_failing, self._source.problem)

    def publish(self, record: Record) -> None:
        if record.opinion is Opinion.FAILED:
            self._failed_opinions, self._failed_at = self._failed_opinions + 1, time.monotonic()
        elif record.opinion in (Opinion.STUCK, Opinion.WORKING):
            self._failed_opinions = 0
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
            self._programs.send(alert)
        except Exception:
            _report_fault()

    def export_trace(self, trace: RequestTrace) -> None:
        try:
            if self.traces:
                self.traces.export(trace)
        except Exception:
            _report_fault()

    async def close(self) -> None:
        await asyncio.gather(*(each.close() for each in (self._webhook, self._programs, self.traces) if each))


def _start_traces() -> "Traces | None":
    try:
        from loopstop.telemetry.traces import Traces

        return Traces()
    except Exception as error:  # such as a number or a certificate that the SDK rejects
        structlog.get_logger().error("no traces are exported: check the OTEL_* variables", cause=str(error))
        return None


def _report_fault() -> None:
    with suppress(Exception):  # the log itself may be what failed
        structlog.get_logger().exception("telemetry failed")
