"""Plain transcripts: a request's body with the whole history in it, in any dialect, or just the list of messages."""

import re
from collections.abc import Iterable, Iterator

import msgspec
from msgspec import Raw, Struct

from loopstop.analysis.recording import recording_of
from loopstop.analysis.transcripts.base import Transcript, UnreadablePart
from loopstop.analysis.transcripts.values import Value, unreadable
from loopstop.dialects import DIALECTS, codec
from loopstop.dialects.base import TooDeepError, UnreadableError
from loopstop.dialects.codec import ABSENT, Json, elements_of, fields_of, value_of
from loopstop.frameworks import as_it_happened
from loopstop.guard.history.steps import Role

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "exit")  # the last is mini-swe-agent's
_CONTENT_BLOCK = re.compile(rb'"type"\s*:\s*"(?:tool_use|tool_result|redacted_thinking)"|"signature"\s*:')
_RESPONSES_ITEM = re.compile(rb'"type"\s*:\s*"(?:\w+_call(?:_output)?|(?:input|output)_text|reasoning)"')
_CHAT_CALL = re.compile(rb'"tool_calls"\s*:\s*\[\s*\{')
_GEMINI_PARTS = re.compile(rb'\[\s*\{\s*(?:"role"\s*:\s*"\w+"\s*,\s*)?"parts"\s*:')
_HISTORY_FIELDS = {"responses": "input", "gemini": "contents"}
_NO_CONVERSATION = 'no conversation here: expected a list of messages, or an object with one as "messages" or "input"'


class _Speaker(Struct):
    role: object = None


_SPEAKERS = msgspec.json.Decoder(list[_Speaker])


def is_line(fields: Json) -> bool:
    return not fields.keys().isdisjoint(("messages", "input", "contents", "request", "body", "role"))


def conversations_in(values: Iterable[Value | UnreadablePart], name: str) -> Iterator[Value | UnreadablePart]:
    """One value for each conversation: a list of them is taken apart, and loose messages are put together."""
    loose: list[Raw] = []
    for value in values:
        if isinstance(value, UnreadablePart):
            yield value
        elif not value.json.startswith(b"["):
            if _is_message(fields_of(value.json)):
                loose.append(Raw(value.json))
            else:
                yield value
        elif not (elements := elements_of(value.json)) or _is_message(fields_of(elements[0])):
            yield value
        else:
            yield from (Value(f"{value.place}#{number}", bytes(each)) for number, each in enumerate(elements, 1))
    if loose:
        yield Value(name, codec.encode(loose))


def _is_message(fields: Json) -> bool:
    if "role" in fields:
        return "messages" not in fields
    return "type" in fields and bool(_RESPONSES_ITEM.fullmatch(b'"type":%b' % bytes(fields["type"])))


def read(value: Value, fields: Json) -> Transcript | UnreadablePart:
    """`fields` are those of the value, if it is an object."""
    place, fields = value.place, fields or ({"messages": Raw(value.json)} if value.json.startswith(b"[") else {})
    body = fields_of(fields.get("request") or fields.get("body") or ABSENT) | fields
    history = body.pop("messages", None) or body.pop("contents", None) or body.pop("input", ABSENT)
    dialect = _dialect_of(bytes(history), body)
    try:
        written = codec.encode(body | {_HISTORY_FIELDS.get(dialect, "messages"): history})
        request = as_it_happened(DIALECTS[dialect].read("", written))
    except TooDeepError:
        return unreadable(place, "nested too deeply", value.json)
    except UnreadableError:
        return unreadable(place, _NO_CONVERSATION, value.json)
    # A provider would have refused an unknown role. Here the message would silently drop out of the run.
    for number, speaker in enumerate(codec.read(_SPEAKERS, history) or (), 1):
        if speaker.role not in (None, *_ROLES) and (dialect, speaker.role) != ("gemini", "model"):
            cause = f'message {number} has the role "{speaker.role}"; expected {", ".join(_ROLES)}'
            return unreadable(place, cause, value.json)
    messages = [request.message(index) for index in range(len(request))]
    if all(message.role is Role.SYSTEM for message in messages):
        return UnreadablePart(place, _NO_CONVERSATION)
    preamble = sum(len(body.get(field, b"")) for field in ("tools", "system", "instructions", "systemInstruction"))
    has_tools = request.has_tools or any(message.calls for message in messages)
    given = value_of(fields.get("id", ABSENT))
    return Transcript(
        id=str(given) if type(given) in (str, int) else place,
        outcome=codec.string(value_of(fields.get("outcome", ABSENT))).strip().lower(),
        request=request,
        recording=recording_of(messages, has_tools=has_tools, preamble=preamble),
    )


def _dialect_of(history: bytes, body: Json) -> str:
    """Quotes inside a text are escaped, so the patterns match structure only. Plain text reads the same in all."""
    if _GEMINI_PARTS.match(history):
        return "gemini"
    if _CHAT_CALL.search(history):
        return "chat"
    if _RESPONSES_ITEM.search(history) or history.startswith(b'"'):
        return "responses"
    return "messages" if "system" in body or _CONTENT_BLOCK.search(history) else "chat"
