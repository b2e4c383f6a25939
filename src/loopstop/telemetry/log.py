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

from loopstop.analysis.wording import dollars, printable
from loopstop.telemetry.line_queue import LineQueue

log = structlog.get_logger()

_encode = msgspec.json.Encoder(enc_hook=str).encode
_USUAL = {"state": "healthy", "status": 200, "judgment": "none", "enforced": True}
_TOO_LONG_FOR_A_LINE = frozenset({"turn", "session", "dialect", "run_tokens", "run_dollars", "added_ms"})


def configure_logging(level: int = logging.INFO, stream: TextIO | None = None) -> None:
    """Send this process's log, and its libraries' warnings, to `stream` or else to standard error."""
    terminal = (stream or sys.stderr).isatty()
    output.level, output.stream, output.queue = level, stream, _queue_for(stream or sys.stderr)
    output.render = _console_renderer() if terminal else _as_json
    structlog.configure(
        processors=_processors,
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        logger_factory=lambda *_: output,
        cache_logger_on_first_use=True,
    )
    logging.basicConfig(level=logging.WARNING, handlers=[_LibraryHandler()], force=True)


@atexit.register
def flush_log() -> None:
    """Wait for the lines that are not yet written, unless their reader has stopped reading."""
    if output.queue:
        output.queue.flush()


def _queue_for(stream: TextIO) -> LineQueue | None:
    """None for a file, which has no reader to wait for."""
    try:
        return None if stat.S_ISREG(os.fstat(stream.fileno()).st_mode) else _queue_at(stream.fileno())
    except (OSError, ValueError):  # it is in memory, or closed
        return None


@cache
def _queue_at(descriptor: int) -> LineQueue:
    return LineQueue(descriptor, lambda count: log.warning("log_dropped", lines=count))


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


output = _Output()
_processors: list[Processor] = [output.process]  # always this list: cached loggers keep the one that they met


class _LibraryHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = logging.ERROR if record.levelno >= logging.ERROR else logging.WARNING
        trace = {"exc_info": record.exc_info} if record.exc_info and record.exc_info[0] else {}
        # asyncio goes on, after the first line, to quote the task and its exception.
        log.log(level, record.getMessage().strip().partition("\n")[0], library=record.name, **trace)
