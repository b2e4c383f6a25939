"""The server-sent events that carry messages."""

from codecs import BOM_UTF8

_NO_LINE_ENDS = bytes.maketrans(b"\r\n", b"  ")  # in JSON they can only be white space


def event_of(data: bytes) -> bytes:
    return with_data(b"event: message", data)


def with_data(event: bytes, data: bytes) -> bytes:
    """The event with other data, and still with its type and id."""
    kept = [line + b"\n" for line in event.splitlines() if line and not line.startswith(b"data:")]
    return b"%bdata: %b\n\n" % (b"".join(kept), data.strip().translate(_NO_LINE_ENDS))


def fields_of(event: bytes) -> dict[bytes, bytes]:
    """Its `data`, `id`, `retry` and so on."""
    fields, data = {}, []
    for line in event.removeprefix(BOM_UTF8).splitlines():
        name, _, value = line.partition(b":")
        if name == b"data":
            data.append(value)
        else:
            fields[name] = value.removeprefix(b" ")
    return fields | {b"data": b"\n".join(data)}
