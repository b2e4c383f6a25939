"""The server-sent events that carry messages."""

_NO_LINE_ENDS = bytes.maketrans(b"\r\n", b"  ")  # in JSON they can only be white space


def event_of(data: bytes) -> bytes:
    return with_data(b"event: message", data)


def with_data(event: bytes, data: bytes) -> bytes:
    """The event with other data, and still with its type and id."""
    kept = [line + b"\n" for line in event.splitlines() if line and not line.startswith(b"data:")]
    return b"%bdata: %b\n\n" % (b"".join(kept), data.strip().translate(_NO_LINE_ENDS))


def field_of(event: bytes, name: bytes) -> bytes:
    """The value of a field of one line, such as `id`. It is empty if there is none."""
    start = max(event.rfind(b"\n%b:" % name), event.rfind(b"\r%b:" % name)) + 1
    if not event.startswith(name + b":", start):
        return b""
    end = event.find(b"\n", start)
    return event[start + len(name) + 1 : end if end >= 0 else None].partition(b"\r")[0].removeprefix(b" ")
