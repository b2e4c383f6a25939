"""The log: lines for people on a terminal, and JSON Lines anywhere else."""

import atexit
import json
import logging
import os
import stat
import sys
import traceback
from datetime import UTC, datetime
from functools import cache
from typing import TextIO

import msgspec
import structlog
from structlog.typing import EventDict, ExcInfo, Processor, WrappedLogger

from loopstop.analysis.wording import dollars, key_label, printable, run_name
from loopstop.guard.history.steps import Judgment
from loopstop.guard.records import Alert, Record
from loopstop.guard.spending.checkpoints import Checkpoint
from loopstop.guard.spending.spend import DOLLAR
from loopstop.guard.verdicts import State
from loopstop.telemetry.line_queue import LineQueue

log = structlog.get_logger()

_encode = msgspec.json.Encoder(enc_hook=str).encode
_LOWER_NAMES = {member: member.name.lower() for member in (*State, *Judgment)}
_USUAL = {"state": "healthy", "status": 200, "judgment": "none", "enforced": True}
_TOO_LONG_FOR_A_LINE = frozenset({"turn", "session", "dialect", "run_tokens", "run_dollars", "added_ms"})


def configure_logging(level: int = logging.INFO, stream: TextIO | None = None) -> None:
    """Send this process's log, and its libraries' warnings, to `stream` or else to standard error."""
    terminal = (stream or sys.stderr).isatty()
    _output.level, _output.stream, _output.queue = level, stream, _queue_for(stream or sys.stderr)
    _output.render = _console_renderer() if terminal else _as_json
    structlog.configure(
        processors=_processors,
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        logger_factory=lambda *_: _output,
        cache_logger_on_first_use=True,
    )
    logging.basicConfig(level=logging.WARNING, handlers=[_LibraryHandler()], force=True)


@atexit.register
def flush_log() -> None:
    """Wait for the lines that are not yet written, unless their reader has stopped reading."""
    if _output.queue:
        _output.queue.flush()


def _queue_for(stream: TextIO) -> LineQueue | None:
    """None for a file, which has no reader to wait for."""
    try:
        return None if stat.S_ISREG(os.fstat(stream.fileno()).st_mode) else _queue_at(stream.fileno())
    except (OSError, ValueError):  # it is in memory, or closed
        return None


@cache
def _queue_at(descriptor: int) -> LineQueue:
    return LineQueue(descriptor, lambda count: log.warning("log_dropped", lines=count))


def log_decision(record: Record) -> None:
    """One for each request, so it goes straight to the output: structlog would copy its fields three times."""
    if _output.level <= logging.INFO:
        _output.write(str(_output.render(None, "info", {"event": "decision", **decision_fields(record)})))


def decision_fields(record: Record) -> dict[str, object]:
    """A turn's span has them too."""
    spend, run_spend = record.spend, record.run_spend
    return {
        "action": str(record.action),
        "state": _LOWER_NAMES[record.state],
        "reason": str(record.reason),
        "enforced": record.enforced,
        "run": str(record.run),
        "step": record.step,
        "loop_count": record.loop_count,
        "refusals": record.refusals,
        **({"folded_steps": record.folded_steps} if record.folded_steps else {}),
        "opinion": str(record.opinion),
        "confirmed_by": str(record.confirmed_by),
        **({"declaration": " ".join(record.declarations)} if record.declarations else {}),
        **(_checkpoint_fields(record.checkpoint) if record.checkpoint else {}),
        **_rescue_fields(record),
        "failure": str(record.failure),
        "judgment": _LOWER_NAMES[record.judgment],
        "finished": record.finished,
        "status": record.status,
        "tokens": spend.tokens,
        "dollars": spend.money / DOLLAR,
        "notional": record.notional,
        **({"paid_dollars": record.paid_money / DOLLAR} if record.notional and record.paid_money else {}),
        "estimated": record.estimated,
        "run_tokens": run_spend.tokens,
        "run_dollars": run_spend.money / DOLLAR,
        "elapsed": round(run_spend.seconds * 1000) / 1000,  # `round` with digits goes by way of text
        "added_ms": round(record.added_seconds * 10**6) / 1000,
        "degraded": record.degraded,
        "key": key_label(record.key, record.key_name),
        **({"user": record.user} if record.user else {}),
        "model": record.model,
        "dialect": record.dialect,
        "session": record.session,
        "turn": str(record.turn),
        "finding": record.finding,
    }


def _checkpoint_fields(checkpoint: Checkpoint) -> dict[str, object]:
    return {
        "checkpoint": checkpoint.reached,
        "checkpoint_passed": checkpoint.is_passed,
        "checkpoint_opinion": str(checkpoint.opinion),
    }


def _rescue_fields(record: Record) -> dict[str, object]:
    if not (rescue := record.rescue):
        return {}
    return {"rescue_model": rescue.model, "rescue_dollars": rescue.money / DOLLAR, "rescue_end": rescue.end.value}


def log_gap(record: Record, method: str, path: str) -> None:
    """A request has passed unmetered or unguarded. `path` has no query, which could hold a key."""
    key = key_label(record.key, record.key_name)
    log.warning(str(record.gap), method=method, path=path, key=key, model=record.model, turn=str(record.turn))


def log_alert(alert: Alert) -> None:
    log.warning(
        "alert",
        kind=alert.kind.value,
        reason=alert.reason.value,
        enforced=alert.enforced,
        run=str(alert.run),
        name=run_name(alert.agent, alert.folder),
        key=key_label(alert.key, alert.key_name),
        user=alert.user,
        session=alert.session,
        finding=alert.finding,
    )


def _as_json(_logger: WrappedLogger, level: str, event: EventDict) -> str:
    entry = {"timestamp": datetime.now(UTC), "level": level, "event": event.pop("event"), **event}
    try:
        return _encode(entry).decode()
    except UnicodeEncodeError:  # a lone surrogate, which only an escape can carry
        return json.dumps(entry, default=str)


def _console_renderer() -> Processor:
    console = structlog.dev.ConsoleRenderer(sort_keys=False, pad_event_to=8, pad_level=False)

    def render(logger: WrappedLogger, level: str, event: EventDict) -> str:
        routine = event["event"] in {"decision", "alert"}
        shown = {
            name: printable(value) if isinstance(value, str) and name != "exception" else value
            for name, value in event.items()
            if not routine or _is_news(name, value)
        }
        if routine and "dollars" in shown:
            shown["dollars"] = dollars(event["dollars"])
        return console(logger, level, {"timestamp": f"{datetime.now():%H:%M:%S}", "level": level, **shown})

    return render


def _is_news(name: str, value: object) -> bool:
    if name in _USUAL:
        return value != _USUAL[name]
    return bool(value) and name not in _TOO_LONG_FOR_A_LINE


def _frames(exc_info: ExcInfo) -> str:
    """A traceback without the exception's message, which may quote a conversation or a key."""
    kind, _, trace = exc_info
    return f"Traceback (most recent call last):\n{''.join(traceback.format_tb(trace))}{kind.__qualname__}"


_add_frames = structlog.processors.ExceptionRenderer(_frames)


class _Output:
    """The current settings. structlog caches each logger for speed, so they cannot live in its configuration."""

    def __init__(self) -> None:
        self.level = logging.INFO
        self.stream: TextIO | None = None
        self.queue: LineQueue | None = None
        self.render: Processor = _as_json
        self._levels = {name.lower(): number for name, number in logging.getLevelNamesMapping().items()}

    def process(self, logger: WrappedLogger, level: str, event: EventDict) -> str:
        if self._levels[level] < self.level:
            raise structlog.DropEvent
        if "exc_info" in event:
            event = _add_frames(logger, level, event)
        return str(self.render(logger, level, event))

    def write(self, line: str) -> None:
        stream = self.stream or sys.stderr
        if self.queue:
            self.queue.put(f"{line}\n".encode(stream.encoding, "backslashreplace"))
            return
        try:
            stream.write(line + "\n")
            stream.flush()
        except (OSError, ValueError):  # a full disk or a closed pipe is no reason to stop serving
            return

    info = warning = error = critical = write


_output = _Output()
_processors: list[Processor] = [_output.process]  # always this list: cached loggers keep the one that they met


class _LibraryHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = logging.ERROR if record.levelno >= logging.ERROR else logging.WARNING
        trace = {"exc_info": record.exc_info} if record.exc_info and record.exc_info[0] else {}
        # asyncio goes on, after the first line, to quote the task and its exception.
        log.log(level, record.getMessage().strip().partition("\n")[0], library=record.name, **trace)
