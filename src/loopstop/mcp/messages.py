"""JSON-RPC messages as MCP uses them. Only the fields that the relay needs are decoded, and the bytes are kept."""

import json
import re
import secrets
from collections.abc import Container, Sequence
from contextlib import suppress
from itertools import count
from math import isfinite
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct, field
from msgspec.json import Decoder, encode

T = TypeVar("T")
Id = int | float | str  # of a request, or a progress token

MAX_MESSAGE = 64 * 2**20  # bytes

CALL = "tools/call"
LIST = "tools/list"
LISTEN = "subscriptions/listen"  # it is open for as long as the client wants
LIST_CHANGED = "notifications/tools/list_changed"
CANCELLED = "notifications/cancelled"
PROGRESS = "notifications/progress"
RESERVED = "io.modelcontextprotocol/"  # the prefix of the protocol's own keys in `_meta`

INVALID_REQUEST = -32600
INTERNAL_ERROR = -32603

_OWN_ID = f"loopstop-{secrets.token_hex(4)}-"
_own_numbers = count(1)
_NULL = Raw(b"null")
_UNREADABLE = (ValueError, RecursionError)
_Other = list[Any] | str | int | float | bool | None  # any value but an object


class RpcParams(Struct, rename="camel"):
    name: Any = None
    arguments: Raw = _NULL
    meta: Any = field(default=None, name="_meta")
    task: Any = None
    request_id: Any = None
    progress_token: Any = None
    progress: Any = None
    elicitation_id: Any = None


class RpcResult(Struct, rename="camel"):
    is_error: Any = None
    result_type: Any = None
    content: Raw = _NULL
    tools: Raw = _NULL
    next_cursor: Any = None
    action: Any = None
    server_info: Any = None
    meta: Any = field(default=None, name="_meta")


class _Envelope(Struct):
    id: Any = None
    method: Any = None
    params: RpcParams | _Other = None
    result: RpcResult | _Other = None
    error: Any = None


_NO_PARAMS, _NO_RESULT, _EMPTY = RpcParams(), RpcResult(), _Envelope()
_ENVELOPE = Decoder(_Envelope)
_ELEMENTS = Decoder(list[Raw])
_FIELDS = Decoder(dict[str, Raw])
_ANY: Decoder[Any] = Decoder()
_BATCH = re.compile(rb"\s*\[")
_INTEGER = re.compile(r"-?[0-9]{1,40}")


class RpcMessage:
    """A request has an id and a method, a notification only a method, and a response only an id."""

    __slots__ = ("data", "error", "id", "method", "params", "result")

    def __init__(self, data: bytes) -> None:
        envelope = _read(_ENVELOPE, data) or _EMPTY
        self.data = data
        self.id = id_of(envelope.id)
        self.method: str = envelope.method if type(envelope.method) is str else ""
        self.params = envelope.params if type(envelope.params) is RpcParams else _NO_PARAMS
        self.result = envelope.result if type(envelope.result) is RpcResult else _NO_RESULT
        self.error = mapping(envelope.error)

    @property
    def is_call(self) -> bool:
        return self.method == CALL and self.id is not None and type(self.params.name) is str

    @property
    def is_stateless(self) -> bool:
        """Whether this request is of 2026-07-28 or later, where each one names its version."""
        return f"{RESERVED}protocolVersion" in mapping(self.params.meta)

    @property
    def progress_token(self) -> Id | None:
        """The one that this request offers."""
        return id_of(mapping(self.params.meta).get("progressToken"))

    def with_id(self, id: Id) -> "RpcMessage":
        return RpcMessage(_with_field(self.data, "id", id))


def parse(data: bytes) -> list[RpcMessage]:
    """One message, or those of a batch (2025-03-26). Anything but JSON-RPC gives one without id and method."""
    if _BATCH.match(data) and (elements := _read(_ELEMENTS, data)):
        return [RpcMessage(bytes(element)) for element in elements]
    return [RpcMessage(data)]


def joined(data: bytes, parsed: Sequence[RpcMessage], passed: Sequence[RpcMessage]) -> bytes:
    """The bytes that carry the `passed` messages. They are `data` itself if all that were `parsed` have passed."""
    if passed == parsed:
        return data
    elements = b",".join(message.data for message in passed)
    return b"[%b]" % elements if passed and _BATCH.match(data) else elements


def own_id() -> str:
    """A fresh id for a request of the relay's, which no client can have used."""
    return f"{_OWN_ID}{next(_own_numbers)}"


def is_own(id: Id) -> bool:
    return type(id) is str and id.startswith(_OWN_ID)


def id_of(value: Any) -> Id | None:
    return value if type(value) in (int, str, float) else None


def as_known(id: Id, known: Container[Id | None]) -> Id:
    """Some peers give the id 1 back as "1", or the reverse, and the official SDKs accept that."""
    if id in known:
        return id
    other = int(id) if type(id) is str and _INTEGER.fullmatch(id) else str(id)
    return other if other in known else id


def mapping(value: Any) -> dict[str, Any]:
    """As in `dialects.codec`, whose import would slow the start of `loopstop mcp`."""
    return value if type(value) is dict else {}


def objects_in(array: Raw) -> list[dict[str, Any]]:
    values = _read(_ANY, bytes(array))
    return [*map(mapping, values)] if type(values) is list else []


def message_of(**fields: object) -> RpcMessage:
    return RpcMessage(encode({"jsonrpc": "2.0", **fields}))


def error_response(id: Id | None, text: str, code: int = INTERNAL_ERROR) -> RpcMessage:
    return message_of(id=id, error={"code": code, "message": text})


def error_result(call: RpcMessage, text: str) -> RpcMessage:
    """A failure that the model gets to read."""
    if call.params.task is not None:  # its client accepts only a task, or an error
        return error_response(call.id, text)
    result = {"content": [{"type": "text", "text": text}], "isError": True}
    return message_of(id=call.id, result={"resultType": "complete", **result} if call.is_stateless else result)


def cancellation(id: Id | None, reason: str) -> RpcMessage:
    return message_of(method=CANCELLED, params={"requestId": id, "reason": reason})


def _read(decoder: Decoder[T], data: bytes) -> T | None:
    try:
        return decoder.decode(data)
    except msgspec.ValidationError:
        return None
    except _UNREADABLE:
        # Peers accept what a strict parser does not: NaN, half an emoji, invalid UTF-8.
        # If such an answer went unread, its call would time out.
        with suppress(*_UNREADABLE):
            value = json.loads(data.decode("utf-8-sig", "replace"), parse_constant=str, parse_float=_finite)
            return decoder.decode(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
    return None


def _finite(number: str) -> float | str:
    return value if isfinite(value := float(number)) else number


def _with_field(data: bytes, name: str, value: object) -> bytes:
    """The other fields stay as they were written, if the message is strict JSON."""
    try:
        return encode({**_FIELDS.decode(data), name: value})
    except ValueError:
        return json.dumps(json.loads(data.decode("utf-8-sig", "replace")) | {name: value}).encode()
