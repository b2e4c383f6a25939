"""Reading a Responses answer. Items are known by their index, since some providers change their ids."""

from collections.abc import Sequence
from typing import Any

from msgspec import Raw, Struct
from msgspec.json import Decoder

from loopstop.dialects.codec import ABSENT, Json, mapping, mappings, read, string
from loopstop.dialects.reader import Event, Reader, Rendered
from loopstop.dialects.responses.items import answer_of, compaction_in, is_call, kind_of
from loopstop.dialects.responses.writer import ResponsesSnapshot, ResponsesWriter, Stage
from loopstop.dialects.usage import openai_usage
from loopstop.guard.history.steps import Answer
from loopstop.guard.spending.spend import Usage

_BEGINNINGS = ("response.created", "response.queued", "response.in_progress")
ENDINGS = ("response.completed", "response.incomplete", "response.failed", "response.done")
_STAGES = {
    "response.output_text.done": Stage.TEXT_DONE,
    "response.refusal.done": Stage.TEXT_DONE,
    "response.content_part.done": Stage.PART_DONE,
}


class _ResponsesEvent(Struct, gc=False):
    type: str = ""
    output_index: int = 0
    sequence_number: int | None = None
    delta: Any = None
    item: Any = None
    part: Any = None
    response: Raw = ABSENT
    error: Any = None


class _Response(Struct, gc=False):
    id: Any = None
    model: Any = None
    status: Any = None
    background: Any = None
    output: Any = None
    usage: Any = None
    service_tier: Any = None
    error: Any = None


_EVENT, _RESPONSE = Decoder(_ResponsesEvent), Decoder(_Response)


class _OutputItem(Struct):
    fields: Json  # as it was added, or as it was done
    stage: Stage = Stage.PART_DONE
    parts: list[tuple[Json, list[str]]] = []  # of a message
    pieces: list[str] = []  # of what is being written

    def assembled(self) -> Json:
        if self.stage is Stage.DONE or not (self.parts or self.pieces):
            return self.fields
        kind, written = kind_of(self.fields), "".join(self.pieces)
        if kind == "message":
            parts = self.parts or [({"type": "output_text", "annotations": []}, self.pieces)]
            content = [part | {"refusal" if "refusal" in part else "text": "".join(pieces)} for part, pieces in parts]
            return self.fields | {"content": content}
        if kind == "reasoning":
            return self.fields | {"summary": [{"type": "summary_text", "text": written}]}
        return self.fields | {field: written for field in ("arguments", "input", "code") if field in self.fields}


class ResponsesReader(Reader):
    def __init__(self, writer: ResponsesWriter, streamed: bool) -> None:
        super().__init__(writer.framing, streamed)
        self._writer = writer
        self._created: Raw | None = None
        self._sequence = -1
        self._items: dict[int, _OutputItem] = {}
        self._output: list[Json] = []

    def answers(self) -> Sequence[Answer]:
        # The final output can be empty, or leave out items that were streamed.
        if len(self._output) >= len(self._items):
            return [answer_of(self._output)]
        return [answer_of(self._items[index].assembled() for index in sorted(self._items))]

    def next_sequence(self) -> int:
        shown: ResponsesSnapshot = self._hold()
        return shown.sequence + 1

    def _rest(self, shown: ResponsesSnapshot, ending: Answer, usage: Usage) -> Rendered:
        return self._writer.rest(shown, self.answers()[0].text, ending, usage)

    def _snapshot(self) -> ResponsesSnapshot:
        items = {index: (item.assembled(), item.stage) for index, item in sorted(self._items.items())}
        return ResponsesSnapshot(self._created, items, self._sequence)

    def _read_body(self, body: bytes) -> None:
        response = self._read_response(body)
        self.ended = self.pending or type(response.output) is list
        self._write_whole(self.answers()[0])

    def _read_event(self, data: bytes) -> Event:
        if not data or (event := read(_EVENT, data)) is None:
            if data.strip() == b"[DONE]":
                self._hold()
            return Event.OTHER
        kind = Event.OTHER
        if type(event.delta) is not str:
            self._read_structure(event)
        elif (item := self._items.get(event.output_index)) and "audio" not in event.type:
            self._write(item.pieces, event.delta)
            kind = Event.TOKEN
        self._sequence = self._sequence + 1 if event.sequence_number is None else event.sequence_number
        return kind

    def _read_structure(self, event: _ResponsesEvent) -> None:
        kind = event.type
        if kind in ("response.output_item.added", "response.output_item.done"):
            if fields := mapping(event.item):
                if is_call(fields):
                    self._hold()
                self._items[event.output_index] = _OutputItem(fields, Stage.DONE if "done" in kind else Stage.PART_DONE)
        elif kind in _BEGINNINGS:
            if self._created is None:
                self._created = event.response
                self.pending = self._read_response(event.response).background is True
        elif kind in ENDINGS:
            self._hold()
            self.ended = self.over = True
            self._read_response(event.response)
        elif kind == "error" or event.error:
            self._hold()
            self.broken = True
        elif (item := self._items.get(event.output_index)) and item.stage is not Stage.DONE:
            if kind == "response.content_part.added" and kind_of(item.fields) == "message":
                item.stage, item.pieces = Stage.WRITING, []
                item.parts.append((mapping(event.part), item.pieces))
            item.stage = _STAGES.get(kind, item.stage)

    def _read_response(self, data: bytes | Raw) -> _Response:
        response = read(_RESPONSE, data) or _Response()
        self._output = list(mappings(response.output))
        self.id = string(response.id) or self.id
        self.model = string(response.model) or self.model
        self.usage = openai_usage(response.usage, response.service_tier) or self.usage
        self.pending = response.status in ("queued", "in_progress")
        self.broken = self.broken or bool(response.error) or response.status == "failed"
        items = [*(item.fields for item in self._items.values()), *self._output]
        self.handles = self._writer.handles(self.id, items)
        self.handles += tuple(filter(None, [compaction_in(items)]))
        self.stored_ids |= {self.id, *(string(item.get(field)) for item in items for field in ("id", "container_id"))}
        return response
