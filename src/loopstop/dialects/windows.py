"""Reads a subscription's windows from an answer's headers. No provider documents them, so odd ones are ignored."""

import re
import time
from collections.abc import Iterable, Iterator, Mapping
from math import isnan, nan

from loopstop.dialects.codec import mapping, object_of
from loopstop.guard.spending.windows import Window

MAX_WINDOWS = 8
MAX_USED = 110.0  # percent; the last request of a window can take it a little past its end
MAX_LENGTH = 32 * 86_400  # seconds
WINDOWS_EVENT = "codex.rate_limits"

_SHOWN = "%Y-%m-%d at %H:%M UTC"
_CLAUDE = re.compile(rb"(anthropic-ratelimit-unified-(\d{1,3}[a-z][\w-]{0,30}))-utilization")
_CHATGPT = (b"x-codex-primary", b"x-codex-secondary")


def windows_in(headers: Iterable[tuple[bytes, bytes]], now: float) -> tuple[Window, ...]:
    """The names of `headers` are in lower case."""
    values = dict(headers)
    return tuple(
        Window(name, min(round(used, 1), 100.0), resets_at, now, time.strftime(_SHOWN, time.gmtime(resets_at)))
        for name, used, resets_at in (*_of_claude(values), *_of_chatgpt(values, now))
        if 0 <= used <= MAX_USED and now < resets_at <= now + MAX_LENGTH
    )[:MAX_WINDOWS]


def headers_of_event(data: bytes) -> list[tuple[bytes, bytes]]:
    """Over a WebSocket, an error carries its headers, and ChatGPT reports the windows in an event of their own."""
    event = object_of(data)
    headers = mapping(event.get("headers"))
    # A limit with another name is that of a single model.
    if event.get("type") == WINDOWS_EVENT and event.get("metered_limit_name") in (None, "codex"):
        for which, window in mapping(event.get("rate_limits")).items():
            headers |= {f"x-codex-{which}-{name}".replace("_", "-"): value for name, value in mapping(window).items()}
    return [(name.lower().encode(), str(value).encode()) for name, value in headers.items()]


def _of_claude(headers: Mapping[bytes, bytes]) -> Iterator[tuple[str, float, float]]:
    for found in filter(None, map(_CLAUDE.fullmatch, headers)):
        yield found[2].decode(), 100 * _number(headers, found[0]), _number(headers, found[1] + b"-reset")


def _of_chatgpt(headers: Mapping[bytes, bytes], now: float) -> Iterator[tuple[str, float, float]]:
    """Either window may be the week, so each is named for its length."""
    for prefix in _CHATGPT:
        minutes, resets_at = _number(headers, prefix + b"-window-minutes"), _number(headers, prefix + b"-reset-at")
        if isnan(resets_at):
            resets_at = now + _number(headers, prefix + b"-reset-after-seconds")
        if 0 < minutes * 60 <= MAX_LENGTH:
            size, unit = next(((size, unit) for size, unit in ((1440, "d"), (60, "h")) if minutes >= size), (1, "m"))
            yield f"{round(minutes / size)}{unit}", _number(headers, prefix + b"-used-percent"), resets_at


def _number(headers: Mapping[bytes, bytes], name: bytes) -> float:
    """NaN if it is missing or no number. That fails every comparison."""
    try:
        return float(headers.get(name, b""))
    except ValueError:
        return nan
