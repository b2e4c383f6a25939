"""AWS's event streams.

A frame has its size, the size of its headers and a checksum of those two. Then come the headers, a payload of JSON and
a checksum of it all. The payload of a `chunk` holds one event of the model's own format, in base64.
"""

import struct
from collections.abc import Iterator
from zlib import crc32

from msgspec import Struct
from msgspec.json import Decoder

from loopstop.dialects.codec import Json, encode, read
from loopstop.dialects.reader import Framing, Splitter

_PRELUDE = struct.Struct(">III")
_SIZES, _CHECKSUM = 8, 4  # bytes
_STRING = 7  # the type of a header's value
_ERROR = b'{"type":"error"}'  # for the reader, in place of an exception's payload


class _Payload(Struct, gc=False, rename={"event": "bytes"}):
    event: bytes = b""


_PAYLOAD = Decoder(_Payload)


def _header(name: str, value: str) -> bytes:
    return struct.pack(f">B{len(name)}sBH", len(name), name.encode(), _STRING, len(value)) + value.encode()


_IS_EVENT = _header(":message-type", "event")


class FrameSplitter(Splitter):
    """After a frame whose sizes are damaged, no other can be found, so the rest passes unread."""

    def __init__(self) -> None:
        self._buffer = bytearray()  # the start of a frame, until its end comes
        self._size = 0  # of that frame, if it is known
        self._is_lost = False

    def events(self, data: bytes) -> Iterator[tuple[bytes, bytes, bool]]:
        if self._buffer:
            self._buffer += data
            if len(self._buffer) < self._size:
                return
            data, self._buffer, self._size = bytes(self._buffer), bytearray(), 0
        start = 0
        while len(data) - start >= _PRELUDE.size and not self._is_lost:
            size, headers, checksum = _PRELUDE.unpack_from(data, start)
            payload = _PRELUDE.size + headers
            if checksum != crc32(data[start : start + _SIZES]) or size < payload + _CHECKSUM:
                self._is_lost = True
            elif len(frame := data[start : start + size]) < size:
                self._size = size
                break
            else:
                yield frame, _json_in(frame[:payload], frame[payload:-_CHECKSUM]), False
                start += size
        if self._is_lost:
            yield data[start:], b"", False
        else:
            self._buffer += data[start:]

    def rest(self) -> tuple[bytes, bytes]:
        rest, self._buffer = bytes(self._buffer), bytearray()
        return rest, b""


def _json_in(headers: bytes, payload: bytes) -> bytes:
    """Converse's events are the payloads themselves."""
    if (chunk := read(_PAYLOAD, payload)) and chunk.event:
        return chunk.event
    return payload if _IS_EVENT in headers else _ERROR


def _frame(kind: str, name: str, payload: object) -> bytes:
    headers = _header(f":{kind}-type", name) + _header(":content-type", "application/json")
    headers += _header(":message-type", kind)
    body = headers + encode(payload)
    sizes = struct.pack(">II", _PRELUDE.size + len(body) + _CHECKSUM, len(headers))
    frame = sizes + crc32(sizes).to_bytes(_CHECKSUM) + body
    return frame + crc32(frame).to_bytes(_CHECKSUM)


def _frame_of(event: Json) -> bytes:
    if name := event.get("__type"):  # an error
        return _frame("exception", name[0].lower() + name[1:], {"message": event["message"]})
    return _frame("event", "chunk", _Payload(encode(event)))


EVENT_STREAM = Framing(b"application/vnd.amazon.eventstream", FrameSplitter, _frame_of)
KEEP_ALIVE = _frame("event", "keepAlive", {})  # clients skip an event whose name they do not know
