"""The text in a message's content, which most dialects write as a string or a list of parts."""

import re
from collections.abc import Iterable
from typing import Any

from msgspec import Raw, Struct
from xxhash import xxh3_64_hexdigest

from loopstop.dialects.codec import Json, elements_of, encode, mappings, string, value_of, without
from loopstop.guard.history.steps import Call

# DeepSeek wants `reasoning_content` on every answer in the history, and some of its models refuse an empty one.
NO_REASONING = "(no reasoning)"
# What an inline image or file is taken to cost, in bytes of text: about a thousand tokens.
PAGE = 4096

_BASE64 = re.compile(rb"[\w+/\\-]{64}")
_DATA_URL = re.compile(rb'"data:[^",]{0,200};base64,')
# Bare base64 in these fields is read by the model token by token, or stands for reasoning that is.
_TEXT_FIELD = re.compile(
    rb'"(?:text|content|output|input|arguments|instructions|system|stdout|stderr|thinking|signature|encrypted_content)"'
    rb'\s*:\s*"$'
)
_MEDIA = ("image", "file", "document", "audio", "video", "screenshot")


class Inserted(Struct, frozen=True):
    """The notices that go before one message."""

    texts: list[str]
    joined: bool = False  # inside the message before it, even a tool's result


def text_of(content: Any) -> str:
    """What a person or a tool said. An image or a file is replaced by its digest."""
    if type(content) is str:
        return content
    if content is None:
        return ""
    return "\n".join(map(_part_text, content)) if type(content) is list else _part_text(content)


def _part_text(part: Any) -> str:
    if type(part) is str:
        return part
    if type(part) is dict:
        if type(text := part.get("text")) is str and "type" in part:
            return text
        part = without(part, "cache_control")
        kind = string(part.get("type"))
        for medium in _MEDIA:
            if medium in kind:
                return attachment(medium, part)
    return encode(part).decode()


def attachment(medium: str, part: Json) -> str:
    """Its digest is in letters: a run of hex digits would be taken for a random id, which the guard ignores."""
    digest = xxh3_64_hexdigest(encode(part)).translate(str.maketrans("0123456789abcdef", "ghjkmnpqrstvwxyz"))
    return f"[{medium} {digest}]"


def said_in(content: Any) -> str:
    """What the model said. Its parts are pieces of one text, however a client regroups them."""
    if type(content) is str:
        return content
    return "".join([string(part.get("text") or part.get("refusal")) for part in mappings(content)])


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def with_texts(content: Raw, texts: list[str], kind: str = "text") -> str | list[Raw | Json]:
    """The content with these texts at its end. A string stays a string, since not every provider takes parts."""
    if parts := elements_of(content):
        return [*parts, *({"type": kind, "text": text} for text in texts)]
    return paragraphs(text_of(value_of(content)), *texts)


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def following(shown: str, written: str, ending: str) -> str:
    """The text to stream after `shown`: the rest of what the model has `written`, then `ending` as a new paragraph."""
    rest = written.removeprefix(shown) if written.startswith(shown) else ""
    if not rest.strip():  # providers refuse a block of white space in the next request
        rest = ""
    return f"{rest}\n\n{ending}" if ending and (shown or rest) else rest + ending


def retold(text: str, calls: Iterable[Call]) -> str:
    """An answer as plain text, which needs no id and no signature."""
    return paragraphs(text, *(f"{call.tool}({call.arguments})" for call in calls))


def inline_excess(written: bytes) -> int:
    """The bytes by which the inline images and files in this JSON exceed a page each.

    Only a string of more than a page matters, so one look at each page finds them all.
    """
    excess = end = 0
    while (place := end + PAGE) < len(written):
        if not _BASE64.match(written, place):
            end = place
            continue
        start, end = written.rfind(b'"', 0, place), written.find(b'"', place)
        if start < 0 or end < 0:
            break
        if _is_attachment(written, start, end):
            excess += max(end - start - PAGE, 0)
    return excess


def _is_attachment(written: bytes, start: int, end: int) -> bool:
    """Whether the bytes between these two quotes are one whole string that holds a file."""
    if written[start - 1 : start] == b"\\":  # JSON inside a text
        return False
    if _DATA_URL.match(written, start):
        return True
    is_bare = _BASE64.match(written, start + 1) is not None and written.find(b" ", start, end) < 0
    return is_bare and not _TEXT_FIELD.search(written, max(start - 64, 0), start + 1)
