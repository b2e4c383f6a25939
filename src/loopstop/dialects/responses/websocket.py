"""Responses over a WebSocket, where each message is one event and a turn may bring only its new items."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Annotated, Any

from msgspec import Meta, Raw, Struct
from msgspec.json import Decoder
from msgspec.structs import replace

from loopstop.dialects.base import Dialect, UnreadableError
from loopstop.dialects.codec import (
    ABSENT,
    Json,
    encode,
    fields_of,
    object_of,
    read,
    restore_surrogates,
    with_fields,
    without,
)
from loopstop.dialects.reader import Framing, Splitter
from loopstop.dialects.responses import RESPONSES
from loopstop.dialects.responses.history import without_reasoning
from loopstop.dialects.responses.items import kind_of, user_item
from loopstop.dialects.responses.request import ResponsesRequest

SEPARATOR = b"\x1e"  # follows each event inside the proxy. JSON cannot hold it.
CREATE, STEER, INTERRUPT = "response.create", "response.steer", "response.interrupt"
NOT_FOUND, TIME_LIMIT = "previous_response_not_found", "websocket_connection_limit_reached"

_ITEM_DONE = b'"response.output_item.done"'


class History(Struct, frozen=True):
    """A conversation up to the end of one response."""

    response_id: str
    items: bytes  # with commas between them


class ClientEvent(Struct):
    type: str
    stream_id: Annotated[str, Meta(max_length=256)] | None = None
    previous_response_id: str | None = None
    input: list[Raw] | str | None = None
    conversation: Any = None
    store: Any = None
    generate: Any = None
    client_metadata: Any = None

    def items(self, parent: History | None = None) -> bytes | None:
        """All the items that the model is to read. None if only the provider knows some of them."""
        if self.conversation or (self.previous_response_id and not parent):
            return None
        new = [encode(user_item(self.input))] if isinstance(self.input, str) else self.input or []
        return _joined(parent.items if parent else b"", *new)


class _Response(Struct):
    id: str
    status: Any = None
    store: Any = None
    output: list[Raw] | None = None


class _ServerEvent(Struct):
    item: Raw = ABSENT
    response: _Response | None = None


_CLIENT_EVENT, _SERVER_EVENT = Decoder(ClientEvent), Decoder(_ServerEvent)


def client_event(data: bytes) -> ClientEvent:
    """Raises `UnreadableError`."""
    if (event := read(_CLIENT_EVENT, data)) is None:
        raise UnreadableError("The message is not an event of the Responses API.")
    return event


def with_input(body: bytes, items: bytes, previous: str | None = None) -> bytes:
    """The same request, with these items after that response."""
    return restore_surrogates(with_fields(body, {"input": Raw(b"[%b]" % items), "previous_response_id": previous}))


def shortened(body: bytes, items: bytes, held: History) -> bytes:
    """A request that has all its `items`, without those that the provider holds."""
    if not items.startswith(held.items):
        return body
    return with_input(body, items[len(held.items) :].removeprefix(b","), held.response_id)


def history_after(items: bytes | None, events: Sequence[bytes]) -> History | None:
    """The items of a request, followed by the answer in these events. None unless that has ended well."""
    last = read(_SERVER_EVENT, events[-1]) if events and items is not None else None
    if not (last and last.response and last.response.status in ("completed", "incomplete")):
        return None
    # The final output can be empty, or leave out items that were streamed.
    streamed = [done.item for event in events if _ITEM_DONE in event and (done := read(_SERVER_EVENT, event))]
    output: Sequence[Raw | bytes] = max(last.response.output or [], streamed, key=len)
    if last.response.store is False:  # then reasoning can be sent again only in its encrypted form
        answer = [object_of(item) for item in output]
        if any(kind_of(item) == "reasoning" and not item.get("encrypted_content") for item in answer):
            output = [encode(item) for item in without_reasoning(answer)]
    return History(last.response.id, _joined(items or b"", *output))


def steering_refused(data: bytes) -> bytes:
    """The answer to `response.steer`, on which the provider would begin a response that no budget has allowed."""
    message = "Loopstop does not relay steering. Send this input with the next response.create."
    error = {"type": "invalid_request_error", "code": "steering_not_supported", "message": message}
    steer = without(fields_of(data), "type")
    return encode({"type": "response.steer.failed", "sequence_number": 0, "steer": steer, "error": error})


def _joined(*items: bytes | Raw) -> bytes:
    return b",".join(filter(None, items))


class _MessageSplitter(Splitter):
    """It is given only whole events."""

    def events(self, data: bytes) -> Iterator[tuple[bytes, bytes, bool]]:
        return ((event + SEPARATOR, event, False) for event in data.split(SEPARATOR)[:-1])


class _WebSocketRequest(ResponsesRequest):
    _not_aside = (*ResponsesRequest._not_aside, "type", "stream_id", "generate")  # it goes over HTTP

    def __init__(self, dialect: Dialect, path: str, body: bytes) -> None:
        super().__init__(dialect, path, body)
        self.stream, self.background = True, False


@lru_cache(maxsize=64)
def dialect_for(stream_id: str | None) -> Dialect:
    """Each event that it writes names this lane."""
    lane = {} if stream_id is None else {"stream_id": stream_id}

    def frame(event: Json) -> bytes:
        return encode(event | lane) + SEPARATOR

    def error(status: int, code: str, message: str) -> Json:
        return {"type": "error", "status": status} | RESPONSES.error(status, code, message) | lane

    return replace(
        RESPONSES,
        framing=Framing(b"", _MessageSplitter, frame),
        request_type=_WebSocketRequest,
        error=error,
        keep_alive=frame({"type": "keepalive"}),
        first_keep_alive=b"",
    )
