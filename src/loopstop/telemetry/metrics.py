"""Prometheus metrics. Anyone who reaches the port can read them, so every label is one of our own enums.

Under `--workers`, PROMETHEUS_MULTIPROC_DIR names a folder where each process keeps its counts, and
whichever is scraped adds them up. The MCP relay's counts come from the store, where `loopstop mcp` puts its own too.
"""

import os
from collections import deque
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest, multiprocess
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from loopstop.guard.progress.assessments import Declaration, Opinion
from loopstop.guard.records import ENDINGS, Alert, AlertKind, Failure, Record
from loopstop.guard.rescue import RescueEnd
from loopstop.guard.spending.checkpoints import CHECKPOINT_REASONS
from loopstop.guard.spending.spend import DOLLAR
from loopstop.guard.verdicts import Reason
from loopstop.store.tools.tool_events import ToolEvent, Totals
from loopstop.telemetry.health import Health
from loopstop.telemetry.webhook import DeliveryOutcome

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_LOOP_STEPS = (1, 2, 3, 5, 8, 13, 21)
_RUN_SECONDS = (1, 5, 15, 60, 300, 900, 3600, 4 * 3600)
_ADDED_SECONDS = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5)
_ENDS_REMEMBERED = 256  # a stopped run may go on asking, and its time is to be counted once


class ToolEvents(Collector):
    def __init__(self) -> None:
        self.totals: Totals | None = None  # until the store has been read; zeros would look like a counter's reset

    def collect(self) -> Iterator[CounterMetricFamily]:
        meaning = "Calls through the MCP relays that share the store, and what became of them."
        family = CounterMetricFamily("loopstop_mcp_events", meaning, labels=["event", "enforced"])
        if (totals := self.totals) is not None:
            for event in ToolEvent:
                for enforced in (True, False):
                    family.add_metric([event.value, _flag(enforced)], totals.get((event, enforced), 0))
        yield family


class Metrics:
    def __init__(self, health: Callable[[], Health]) -> None:
        self._health = health
        self._registry = registry = CollectorRegistry()
        self._ended: deque[int] = deque(maxlen=_ENDS_REMEMBERED)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"loopstop_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"loopstop_{name}", meaning, buckets=buckets, registry=registry)

        decisions = counter("decisions", "Requests, by what the guard did.", "action", "reason", "enforced")
        self._decisions = cache(lambda action, reason, enforced: decisions.labels(action, reason, _flag(enforced)))
        self._stops = counter("stops", "Runs stopped, or under observe those that would be.", "reason", "enforced")
        self._alerts = counter("alerts", "What an operator should hear of, such as stops and spent budgets.", "kind")
        self._failures = counter("failures", "Requests in which something went wrong.", "cause")
        self._opinions = counter("opinions", "Suspicions of a loop, by what came of them.", "outcome")
        self._declarations = counter("declarations", "Offers to declare a repetition, and their outcomes.", "outcome")
        self._checkpoints = counter("checkpoints", "Default limits that runs have reached.", "reason", "passed")
        self._deliveries = counter("webhook_deliveries", "Alerts for the webhook, by what became of them.", "outcome")
        self._tokens = counter("tokens", "Tokens charged, input and output.")
        self._dollars = counter("dollars", "Dollars charged.")
        self._notional = counter("notional_dollars", "What the tokens of subscriptions would have cost.")
        self._folds = counter("folds", "Requests that were sent again without their repeated steps.")
        self._rescues = counter("rescues", "Rescues begun, or under observe those that would be.", "enforced")
        self._rescue_ends = counter("rescue_ends", "Why rescues ended, or were not begun.", "cause")
        self._rescue_dollars = counter("rescue_dollars", "What the answers of stronger models cost.")
        self._rescued_runs = counter("rescued_runs", "Runs that ended after a rescue.", "outcome")
        self._loop_steps = histogram("loop_steps", "Stale steps in a row, at each request that had any.", _LOOP_STEPS)
        self._run_seconds = histogram("run_seconds", "How long runs took to finish or be stopped.", _RUN_SECONDS)
        self._added_seconds = histogram("added_seconds", "How long a request waited in the proxy.", _ADDED_SECONDS)
        self._degraded = Gauge(
            "loopstop_degraded",
            "1 while the guard works without this part.",
            ["part"],
            registry=registry,
            multiprocess_mode="livemax",
        )
        self.tool_events = ToolEvents()
        self._start_at_zero()

    def _start_at_zero(self) -> None:
        """`increase()` misses the first event of a series that did not exist before it."""
        for reason in filter(None, Reason):
            for enforced in (True, False):
                self._stops.labels(reason, _flag(enforced))
        for reason in CHECKPOINT_REASONS:
            for is_passed in (True, False):
                self._checkpoints.labels(reason, _flag(is_passed))
        for counter, values in (
            (self._rescues, ("true", "false")),
            (self._rescue_ends, RescueEnd),
            (self._rescued_runs, ("finished", "stopped")),
            (self._alerts, AlertKind),
            (self._failures, Failure),
            (self._opinions, Opinion),
            (self._declarations, Declaration),
            (self._deliveries, DeliveryOutcome),
        ):
            for value in filter(None, values):
                counter.labels(value)

    def count_decision(self, record: Record) -> None:
        self._decisions(record.action, record.reason, record.enforced).inc()
        self._tokens.inc(record.spend.tokens)
        self._dollars.inc((record.spend.money - record.notional_money) / DOLLAR)
        if record.notional:
            self._notional.inc(record.notional_money / DOLLAR)
        self._added_seconds.observe(record.added_seconds)
        if record.loop_count:
            self._loop_steps.observe(record.loop_count)
        if record.opinion:
            self._opinions.labels(record.opinion).inc()
        for declaration in record.declarations:
            self._declarations.labels(declaration).inc()
        if checkpoint := record.checkpoint:
            self._checkpoints.labels(checkpoint.reason, _flag(checkpoint.is_passed)).inc()
        if record.folded_steps and record.enforced:
            self._folds.inc()
        if record.failure:
            self._failures.labels(record.failure).inc()
        if rescue := record.rescue:
            self._rescues.labels(_flag(record.enforced)).inc(rescue.has_begun)
            self._rescue_dollars.inc(rescue.money / DOLLAR)
            if rescue.end and record.enforced:
                self._rescue_ends.labels(rescue.end).inc()
        is_stopped = record.enforced and record.action in ENDINGS
        is_side = record.side or record.label.is_side
        if (record.finished or is_stopped) and record.run and not is_side and record.run not in self._ended:
            if record.was_rescued and record.enforced:
                self._rescued_runs.labels("stopped" if is_stopped else "finished").inc()
            self._ended.append(record.run)
            self._run_seconds.observe(record.run_spend.seconds)

    def count_alert(self, alert: Alert) -> None:
        self._alerts.labels(alert.kind).inc()
        if alert.kind is AlertKind.STOP:
            self._stops.labels(alert.reason, _flag(alert.enforced)).inc()

    def count_delivery(self, outcome: DeliveryOutcome) -> None:
        self._deliveries.labels(outcome).inc()

    def note_health(self) -> None:
        """Each worker calls this regularly, since only one of them sees a scrape."""
        for component, is_degraded in self._health().components().items():
            self._degraded.labels(component).set(is_degraded)

    def exposition(self) -> bytes:
        self.note_health()
        folder = os.environ.get("PROMETHEUS_MULTIPROC_DIR")
        return generate_latest(_all_workers(folder) if folder else self._registry) + generate_latest(self.tool_events)


def _flag(value: bool) -> str:
    return "true" if value else "false"


def _all_workers(folder: str) -> CollectorRegistry:
    # A dead worker's counts still count, but its health no longer does.
    for file in Path(folder).glob("gauge_livemax_*.db"):
        try:
            os.kill(int(file.stem.rpartition("_")[2]), 0)
        except ProcessLookupError:
            file.unlink(missing_ok=True)
    registry = CollectorRegistry()
    multiprocess.MultiProcessCollector(registry, folder)  # type: ignore[no-untyped-call]
    return registry
