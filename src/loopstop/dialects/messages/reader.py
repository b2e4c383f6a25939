"""Reading a Messages answer."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.json import Decoder
from msgspec.structs import replace

from loopstop.dialects.codec import Json, mapping, mappings, object_of, read, string
from loopstop.dialects.messages.history import answer_of, compaction_in
from loopstop.dialects.messages.writer import MessagesSnapshot, MessagesWriter
from loopstop.dialects.reader import Event, Reader, Rendered
from loopstop.dialects.stored import id_of
from loopstop.dialects.usage import anthropic_usage
from loopstop.guard.history.steps import Answer
from loopstop.guard.spending.spend import Usage

_WRITTEN_FIELDS = {"text": "text", "thinking": "thinking", "tool_use": "input", "compaction": "content"}


class _BlockDelta(Struct, gc=False):
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    content: Any = None
    container: Any = None
    stop_reason: Any = None
    safeguard_results: Any = None


class _MessagesEvent(Struct, gc=False):
    type: str = ""
    index: int = 0
    delta: _BlockDelta | None = None
    content_block: Any = None
    message: Any = None
    usage: Any = None
    error: Any = None


_EVENT = Decoder(_MessagesEvent)


class _Block(Struct):
    start: Json
    pieces: list[str] = []
    open: bool = True

    def assembled(self) -> Json:
        field = _WRITTEN_FIELDS.get(string(self.start.get("type")))
        if not (field and self.pieces):
            return self.start
        return self.start | {field: string(self.start.get(field)) + "".join(self.pieces)}


class MessagesReader(Reader):
    def __init__(self, writer: MessagesWriter, streamed: bool) -> None:
        super().__init__(writer.framing, streamed)
        self._writer = writer
        self._started = False
        self._blocks: dict[int, _Block] = {}
        self._reported: Json = {}
        self._safeguard_results: Any = None

    def answers(self) -> Sequence[Answer]:
        return [answer_of([block.assembled() for block in self._blocks.values()])]

    def writer(self) -> MessagesWriter:
        """The writer of an answer in place of this one."""
        safeguards = replace(self._writer.safeguards, results=self._safeguard_results, checked=self.answers()[0].calls)
        return replace(self._writer, safeguards=safeguards)

    def _rest(self, shown: MessagesSnapshot, ending: Answer, usage: Usage) -> Rendered:
        return self.writer().rest(shown, self.answers()[0].text, ending, usage)

    def _snapshot(self) -> MessagesSnapshot:
        if not self._blocks:
            return MessagesSnapshot(self.id, self._started)
        last = max(self._blocks)
        open_block = string(self._blocks[last].start.get("type")) if self._blocks[last].open else None
        return MessagesSnapshot(self.id, self._started, self.answers()[0].text, last + 1, open_block)

    def _read_body(self, body: bytes) -> None:
        message = object_of(body)
        self.ended = type(message.get("content")) is list
        self._read_message(message)
        self._safeguard_results = message.get("safeguard_results")
        self._add_summary_handle()

    def _read_event(self, data: bytes) -> Event:
        if not data or (event := read(_EVENT, data)) is None:
            return Event.OTHER
        kind = event.type
        if kind == "content_block_delta":
            if (delta := event.delta) and (block := self._blocks.get(event.index)):
                self._write(block.pieces, delta.text or delta.thinking or delta.partial_json or string(delta.content))
                return Event.TOKEN
        elif kind == "content_block_start":
            start = mapping(event.content_block)
            if start.get("type") == "tool_use":
                self._hold()
            self._blocks[event.index] = _Block(start)
        elif kind == "content_block_stop":
            if block := self._blocks.get(event.index):
                block.open = False
        elif kind == "message_start":
            self._read_message(mapping(event.message))
        elif kind in ("message_delta", "message_stop"):
            self._hold()
            self.ended, self.over = True, kind == "message_stop"
            self._read_usage(event.usage)
            self._add_summary_handle()
            if delta := event.delta:
                self.finish_reason = string(delta.stop_reason)
                self.stored_ids |= {id_of(delta.container)}
                self._safeguard_results = delta.safeguard_results or self._safeguard_results
        elif kind == "error" or event.error:
            self._hold()
            self.broken = True
        return Event.OTHER

    def _read_message(self, message: Json) -> None:
        """A whole message or the start of one, which can already have calls."""
        blocks = list(mappings(message.get("content")))
        if any(block.get("type") == "tool_use" for block in blocks):
            self._hold()
        self.id, self._started = string(message.get("id")), True
        self.handles = self._writer.handles(self.id)
        self.model, self.finish_reason = string(message.get("model")), string(message.get("stop_reason"))
        self.stored_ids |= {id_of(message), id_of(message.get("container"))}
        self._read_usage(message.get("usage"))
        for index, block in enumerate(blocks):
            self._blocks[index] = _Block(block, open=False)
        self._write_whole(answer_of(blocks))

    def _add_summary_handle(self) -> None:
        if len(self._blocks) == 1 and (summary := compaction_in([each.assembled() for each in self._blocks.values()])):
            self.handles = (*self._writer.handles(self.id), summary)

    def _read_usage(self, usage: Any) -> None:
        """Counts are running totals, and one that is left out keeps its earlier value."""
        if counts := {name: value for name, value in mapping(usage).items() if value}:
            self._reported |= counts
            self.usage = anthropic_usage(self._reported)
