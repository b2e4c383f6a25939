"""Where providers differ in what they accept: a row for each quirk of Chat Completions, and what errors reveal."""

import re
from enum import Enum, auto
from functools import lru_cache

from msgspec import Struct

from loopstop.guard.commands import REJECTED


class NoticeStyle(Enum):
    """Where a notice goes. Never in a system message: some providers refuse a late one, Gemini obeys only it."""

    OWN_MESSAGE = auto()  # a user message
    ALTERNATING = auto()  # the same, but joined to a user message before it: many chat templates refuse two
    APPENDED = auto()  # joined to the message before it, even a tool's result


class Quirks(Struct, frozen=True):
    notice_style: NoticeStyle = NoticeStyle.ALTERNATING
    limit_field: str = "max_tokens"
    only_limit_field: bool = False  # the other field is ignored or refused
    takes_usage_option: bool = True


class _Rule(Struct, frozen=True):
    quirks: Quirks
    host: str = ""  # a pattern
    model: str = ""  # a pattern, for models that are served under any host


_OPENAI = Quirks(NoticeStyle.OWN_MESSAGE, limit_field="max_completion_tokens")
_MAX_TOKENS_ONLY = Quirks(only_limit_field=True)

# The first row that fits decides.
_RULES = (
    # Reasoning models reject `max_tokens`, also behind a gateway.
    _Rule(_OPENAI, host=r"(^|\.)(api\.openai\.com|openai\.azure\.com)\b"),
    _Rule(_OPENAI, model=r"(^|/)(o\d|gpt-([5-9]|\d\d(?<!35)))"),
    # Mistral rejects fields that it does not know, and reports usage unasked.
    _Rule(Quirks(NoticeStyle.APPENDED, only_limit_field=True, takes_usage_option=False), host=r"\.mistral\.ai\b"),
    # Their templates refuse a user message after a tool's result, on any host.
    _Rule(Quirks(NoticeStyle.APPENDED, only_limit_field=True), model=r"[sx]tral|gemma"),
    # DeepSeek and Ollama silently ignore `max_completion_tokens`. Ollama names its models `name:tag`.
    _Rule(_MAX_TOKENS_ONLY, host=r"api\.deepseek\.com\b|ollama|:11434$"),
    _Rule(_MAX_TOKENS_ONLY, model=r":(latest|\d[\d.x]*[bm])"),
)
MAX_NAME = 200  # the cache must not keep whatever a client sends as a model's name
MIN_LIMIT = 1024  # tokens; no model has a lower limit on its output
_NUMBER = re.compile(rb"(?<![\w.-])\d{4,7}(?![\w-])")


def quirks_of(host: str, model: str) -> Quirks:
    """`host` ends in the port, if the upstream's URL has one."""
    return _look_up(host, model[:MAX_NAME])


@lru_cache(maxsize=256)
def _look_up(host: str, model: str) -> Quirks:
    for row in _RULES:
        if re.search(row.host, host, re.IGNORECASE) and re.search(row.model, model, re.IGNORECASE):
            return row.quirks
    return Quirks()


def rejects_usage_option(status: int, body: bytes) -> bool:
    """Whether this error is the provider's refusal of `stream_options`."""
    return status in REJECTED and (b"stream_options" in body or b"include_usage" in body)


def output_limit_in(error: bytes, asked: int | None) -> int | None:
    """The model's own limit, if this error is about ours. Providers name it, as in "128000 > 64000"."""
    if asked is None or not re.search(rb"max_\w*tokens", error):
        return None
    return max((number for number in map(int, _NUMBER.findall(error)) if MIN_LIMIT <= number < asked), default=None)
