"""Decodes and encodes JSON, tolerating the mistakes that clients and providers make."""

import re
import secrets
import sys
from codecs import BOM_UTF8
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, TypeVar, cast

import msgspec
from msgspec import Raw, Struct
from msgspec.json import Decoder
from msgspec.structs import astuple

from loopstop.dialects.pieces import long_strings, pieces_of

T = TypeVar("T")
Json = dict[str, Any]

encode = msgspec.json.Encoder().encode
MALFORMED = (msgspec.DecodeError, UnicodeDecodeError)
ABSENT = Raw(b"null")
HUGE = 4 * 2**20  # bytes, which take up to 30 ms to decode

_ANY: Decoder[Any] = Decoder()
_FIELDS = Decoder(dict[str, Raw])
_ELEMENTS = Decoder(list[Raw])

_HIGH, _LOW = rb"[dD][89abAB][0-9a-fA-F]{2}", rb"[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE = re.compile(rb"\\u(?=%b(?!\\u%b)|(?<!\\u%b\\u)%b)" % (_HIGH, _LOW, _HIGH, _LOW))
# The replacement character, in a mix of cases that no encoder writes.
_STAND_IN = rb"\uFfFd"
_MAX_COUNT = 10**12


class TooDeepError(Exception):
    """The body is nested past the limit. It is refused."""

    def __str__(self) -> str:
        return f"The request is nested too deeply: the limit is about {sys.getrecursionlimit():,} levels."


def mend(data: bytes | Raw) -> bytes:
    """Make readable what a strict parser refuses: a BOM, invalid UTF-8, a text truncated inside an emoji."""
    return b"".join(map(_mended, pieces_of(data))).removeprefix(BOM_UTF8)


def _mended(piece: bytes) -> bytes:
    valid = piece.decode(errors="replace").encode()
    # Escaped backslashes are put aside, as a byte that UTF-8 never has, so that each one left begins an escape.
    pieces = _LONE_SURROGATE.split(valid.replace(b"\\\\", b"\xff"))
    return _STAND_IN.join(pieces).replace(b"\xff", b"\\\\")


def restore_surrogates(data: bytes) -> bytes:
    """Put back the halves of pairs that `mend` has set aside."""
    return data.replace(_STAND_IN, rb"\u")


def read(decoder: Decoder[T], data: bytes | Raw) -> T | None:
    """The decoded value, or None if it cannot be decoded."""
    try:
        return decoder.decode(data)
    except (msgspec.ValidationError, RecursionError):
        return None
    except MALFORMED:
        with suppress(*MALFORMED, RecursionError):
            return decoder.decode(mend(data))
    return None


def read_text(decoder: Decoder[T], data: bytes | Raw) -> T | None:
    """The same as `read`, for what may hold a huge text. The decoder's type must have no `Raw` in it.

    Each huge text is decoded in pieces, and a random name stands in for it while the rest is decoded.
    """
    if len(data) < HUGE:
        return read(decoder, data)
    view, rest, done, texts = memoryview(data), bytearray(), 0, dict[str, str]()
    with suppress(TypeError, RecursionError):  # a piece is malformed, or the value is too deep for `_filled`
        for start, end in long_strings(data):
            pieces: list[Any] = [read(_ANY, b'"%b"' % piece) for piece in pieces_of(view[start:end])]
            texts[name := secrets.token_hex()] = "".join(pieces)
            rest += bytes(view[done:start]) + name.encode()
            done = end
        if texts:
            return cast(T | None, _filled(read(decoder, bytes(rest + view[done:])), texts))
    return read(decoder, data)


def _filled(value: Any, texts: dict[str, str]) -> Any:
    """With each of these texts in place of its name."""
    if type(value) is dict:
        return {texts.get(key, key): _filled(each, texts) for key, each in value.items()}
    if type(value) is list:
        return [_filled(each, texts) for each in value]
    if isinstance(value, Struct):
        return type(value)(*_filled(list(astuple(value)), texts))
    return texts.get(value, value)


def value_of(data: bytes | Raw) -> Any:
    return read(_ANY, data) if len(data) < HUGE else read_text(_ANY, data)


def object_of(data: bytes | Raw) -> Json:
    return mapping(value_of(data))


def fields_of(data: bytes | Raw) -> Json:
    """An object's fields, each still as it was written; none for any other value."""
    return _parts(_FIELDS, data) or {}


def elements_of(data: bytes | Raw) -> list[Raw]:
    return _parts(_ELEMENTS, data) or []


def with_fields(data: bytes | Raw, changes: Json) -> bytes:
    """The object with these fields set, or removed for None. All other values keep their bytes."""
    return encode({name: value for name, value in (fields_of(data) | changes).items() if value is not None})


def _parts(decoder: Decoder[T], data: bytes | Raw) -> T | None:
    """Like `read`, but raises `TooDeepError`: these parts are encoded again, so None would lose data."""
    try:
        return decoder.decode(data)
    except MALFORMED:
        return read(decoder, data)
    except RecursionError:
        raise TooDeepError from None


def string(value: Any) -> str:
    return value if type(value) is str else ""


def mapping(value: Any) -> Json:
    return value if type(value) is dict else {}


def mappings(value: Any) -> Iterable[Json]:
    return [each for each in value if type(each) is dict] if type(value) is list else ()


def without(fields: Json, *names: str) -> Json:
    return {name: value for name, value in fields.items() if name not in names}


def count(value: Any) -> int | None:
    """A count in a plausible range, or None. Some SDKs write whole numbers as floats."""
    return int(value) if type(value) in (int, float) and 0 <= value < _MAX_COUNT else None


def arguments_of(value: Any) -> str:
    """A function's arguments as text. Clients echo none at all as an empty object."""
    if not value:
        return "{}"
    return value if type(value) is str else encode(value).decode()


def encodable(text: str) -> str:
    return text.encode(errors="replace").decode()
