"""Finds the usage in the answer to a request that is not guarded, in whichever shape it is reported."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.json import Decoder

from loopstop.dialects import dialect_at
from loopstop.dialects.bedrock.framing import EVENT_STREAM
from loopstop.dialects.chat import CHAT
from loopstop.dialects.codec import Json, count, mapping, mappings, read, string
from loopstop.dialects.metered.paths import is_stored_response, may_stream_unannounced
from loopstop.dialects.metered.request import AUDIO_TOKENS_PER_SECOND
from loopstop.dialects.reader import Event, Framing, Reader, Rendered
from loopstop.dialects.responses import RESPONSES
from loopstop.dialects.sse import SSE
from loopstop.dialects.usage import anthropic_usage, gemini_usage
from loopstop.guard.history.steps import Answer
from loopstop.guard.spending.spend import Usage

MAX_READ = 64 * 2**20  # bytes of a passing answer that are kept in order to find its usage

# Converse counts as Anthropic does, under other names.
_CONVERSE_COUNTS = {
    "input_tokens": "inputTokens",
    "output_tokens": "outputTokens",
    "cache_read_input_tokens": "cacheReadInputTokens",
    "cache_creation_input_tokens": "cacheWriteInputTokens",
}


class _Report(Struct, rename={"usage_metadata": "usageMetadata"}):
    id: Any = None
    model: Any = None
    usage: Any = None
    usage_metadata: Any = None
    service_tier: Any = None
    error: Any = None
    # An event may have all of the above inside one of these.
    message: Any = None
    response: Any = None
    interaction: Any = None


_REPORT = Decoder(_Report)


def reader_for(path: str, streamed: bool) -> Reader:
    dialect = dialect_at(path) or (RESPONSES if is_stored_response(path) else None)
    if dialect and dialect is not CHAT:  # a Chat answer has its usage at the top, where it is found with less work
        return dialect.reader(streamed)
    framing = EVENT_STREAM if path.endswith(("/converse-stream", "/invoke-with-response-stream")) else SSE
    return (_PassingReader if may_stream_unannounced(path) else _UsageReader)(framing, streamed)


def _usage_of(reported: Json, service_tier: Any) -> Usage | None:
    if reported.get("type") == "duration":
        seconds = count(reported.get("seconds"))
        return None if seconds is None else Usage(max(seconds, 1) * AUDIO_TOKENS_PER_SECOND, estimated=True)
    if "inputTokens" in reported:
        return _converse_usage(reported)
    # Gateways add Anthropic's names to OpenAI's shape, in which cached tokens are part of the input.
    has_openai_shape = reported.keys() & {"prompt_tokens", "total_tokens"}
    if not has_openai_shape and reported.keys() & {"cache_read_input_tokens", "cache_creation_input_tokens"}:
        return anthropic_usage(reported)
    return gemini_usage(reported, service_tier)


def _converse_usage(reported: Json) -> Usage | None:
    counts = {name: reported.get(own) for name, own in _CONVERSE_COUNTS.items()}
    writes = {string(each.get("ttl")): each.get("inputTokens") for each in mappings(reported.get("cacheDetails"))}
    return anthropic_usage(counts | {"cache_creation": {"ephemeral_1h_input_tokens": writes.get("1h")}})


class _UsageReader(Reader):
    """Looks for the model and the usage, and skips the rest without decoding it."""

    def __init__(self, framing: Framing, streamed: bool) -> None:
        super().__init__(framing, streamed)
        self._reported: Json = {}

    def answers(self) -> Sequence[Answer]:
        return [Answer()]

    def _rest(self, shown: bool, ending: Answer, usage: Usage) -> Rendered:
        """These formats have no place for an ending."""
        return Rendered(b"", Answer())

    def _snapshot(self) -> bool:
        return True

    def _read_event(self, data: bytes) -> Event:
        self._read_body(data)
        return Event.OTHER

    def _read_body(self, body: bytes) -> None:
        self.ended = True
        if (report := read(_REPORT, body)) is None:
            return
        inner = mapping(report.message or report.response or report.interaction)
        self.model = string(report.model or inner.get("model")) or self.model
        self.stored_ids |= {string(report.id)}
        self.broken = self.broken or bool(report.error)
        if usage := mapping(report.usage or report.usage_metadata or inner.get("usage") or inner.get("usageMetadata")):
            # Counts are running totals, and one that is left out keeps its earlier value.
            self._reported |= {name: value or self._reported.get(name, value) for name, value in usage.items()}
            self.usage = _usage_of(self._reported, report.service_tier) or self.usage


class _PassingReader(_UsageReader):
    """Holds nothing back, since a keep-alive would damage an answer that is no event stream."""

    _size = 0

    def feed(self, data: bytes) -> bool:
        self._size += len(data)
        ready = [*self._ready, data]
        if self._splitter or self._size <= MAX_READ:
            super().feed(data)
        self._ready = ready
        return True

    def release(self) -> bytes:
        return self.take()
