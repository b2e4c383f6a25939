"""Contents and their parts: what they mean, and how notices and a switch of model change them.

Calls seldom have ids, and clients invent or drop them, so ids are ignored and results pair with calls by name and
order. What tells two equal answers apart is the thought signature on the first call, which clients must send back. Its
digest serves as the id of that answer's calls.
"""

import re
from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from msgspec import Raw, Struct
from xxhash import xxh3_64_hexdigest

from loopstop.dialects.codec import (
    ABSENT,
    Json,
    arguments_of,
    elements_of,
    encode,
    mapping,
    object_of,
    string,
    value_of,
)
from loopstop.dialects.content import Inserted, attachment, paragraphs
from loopstop.dialects.gemini.fields import camel, objects_in
from loopstop.guard.history.fingerprints import encoded
from loopstop.guard.history.steps import Answer, Call, Message, Result, Role

MODEL = "model"
UNSIGNED = "skip_thought_signature_validator"  # Google takes this on a call that its model did not sign
_NO_SIGNATURES = ("", UNSIGNED, b64encode(UNSIGNED.encode()).decode())
_URL_SAFE = bytes.maketrans(b"+/", b"-_")  # the Python SDK sends a signature back in this alphabet
# A result must be an object, so clients wrap a tool's text in one of these.
_WRAPPERS = frozenset(("output", "result", "error", "content", "response", "return_value"))
_PATH_STEP = re.compile(r"\.([^.\[]+)|\['(.*?)'\]|\[(\d{1,9})\]")


class Content(Struct, gc=False, omit_defaults=True):
    role: Any = None
    parts: Raw = ABSENT

    @property
    def is_answer(self) -> bool:
        """Any spelling counts, since a history whose answers are missed has no steps to guard."""
        if self.role:
            return string(self.role).lower() in (MODEL, "assistant")
        return any(part.get("functionCall") for part in parts_in([self]))


def parts_in(contents: Iterable[Content]) -> list[Json]:
    return [camel(part) for content in contents for part in objects_in(value_of(content.parts))]


def message_of(contents: Sequence[Content]) -> Message:
    """A streamed answer may be kept as one content for each chunk."""
    parts = parts_in(contents)
    if contents[0].is_answer:
        answer = answer_of(parts)
        return Message(Role.ASSISTANT, answer.text, answer.calls, reasoning=answer.reasoning)
    results = tuple([_result_of(mapping(part["functionResponse"])) for part in parts if _is_result(part)])
    return Message(Role.TOOL if results else Role.USER, text_of(parts), results=results)


def answer_of(parts: Iterable[Json], *, with_id: bool = True) -> Answer:
    text: list[str] = []
    thoughts: list[str] = []
    calls: list[tuple[str, Json]] = []
    signature = ""
    for part in parts:
        if call := camel(part.get("functionCall")):
            if not calls:
                signature = string(part.get("thoughtSignature"))
            if call.get("name") or not calls:  # one without a name goes on with the call before it
                calls.append((string(call.get("name")), mapping(call.get("args"))))
            for fragment in objects_in(call.get("partialArgs")):
                calls[-1] = calls[-1][0], _with_fragment(calls[-1][1], camel(fragment))
        else:
            (thoughts if part.get("thought") else text).append(string(part.get("text")))
    id_ = _id_of(signature) if with_id else ""
    return Answer(
        "".join(text), tuple([Call(id_, name, arguments_of(args)) for name, args in calls]), "".join(thoughts)
    )


def text_of(parts: Iterable[Json]) -> str:
    """What a person or a tool said. A file is replaced by its digest."""
    return "\n".join([_part_text(part) for part in parts if not _is_result(part)])


def _part_text(part: Json) -> str:
    if type(text := part.get("text")) is str:
        return text
    media_type = string(camel(part.get("inlineData") or part.get("fileData")).get("mimeType"))
    return attachment("image" if media_type.startswith("image/") else "file", part)


def _id_of(signature: str) -> str:
    return "" if signature in _NO_SIGNATURES else xxh3_64_hexdigest(encoded(signature).translate(_URL_SAFE, b"="))


def _with_fragment(arguments: Json, fragment: Json) -> Json:
    """Vertex AI can stream arguments, value by value. A string may come in several pieces."""
    new = fragment.get("stringValue", fragment.get("numberValue", fragment.get("boolValue")))

    def placed(old: Any, steps: list[str | int]) -> Any:
        if not steps:
            return string(old) + new if type(new) is str else new
        if isinstance(step := steps[0], str):
            return mapping(old) | {step: placed(mapping(old).get(step), steps[1:])}
        items = old if type(old) is list else []
        return [*items[:step], placed(items[step] if step < len(items) else None, steps[1:]), *items[step + 1 :]]

    path = _PATH_STEP.findall(string(fragment.get("jsonPath")))
    with suppress(RecursionError):
        return mapping(placed(arguments, [int(index) if index else name or quoted for name, quoted, index in path]))
    return arguments


def _is_result(part: Json) -> bool:
    return bool(part.get("functionResponse"))


def _result_of(result: Json) -> Result:
    response = mapping(result.get("response"))
    value = next(iter(response.values())) if len(response) == 1 and response.keys() <= _WRAPPERS else response
    text = value if type(value) is str else encode(value).decode()
    if files := result.get("parts"):
        text = paragraphs(text, text_of(map(camel, objects_in(files))))
    return Result(string(result.get("name")), text, bool(response.get("error")))


def with_signed_calls(contents: Sequence[Content], *, is_foreign: bool) -> Sequence[Content]:
    """The answer with a signature on its first call, as Gemini 3 demands. A foreign one loses its own reasoning."""
    parts = parts_in(contents)
    if is_foreign:
        parts = [part | {"thoughtSignature": None} for part in parts if not part.get("thought")]
    if first := next((part for part in parts if part.get("functionCall")), None):
        first["thoughtSignature"] = first.get("thoughtSignature") or UNSIGNED
    parts = [{name: value for name, value in part.items() if value is not None} for part in parts]
    return [Content(MODEL, Raw(encode(parts)))] if any(parts) else contents


def with_notices(messages: Iterable[Sequence[Content]], notices: Mapping[int, Inserted]) -> list[Content]:
    """Each notice in the user's turn before its place, so that the roles still alternate."""
    contents = [Content("user", Raw(encode(_text_parts(notices[0]))))] if 0 in notices else []
    for place, message in enumerate(messages, 1):
        contents += message
        if place in notices:
            contents[-1] = Content(contents[-1].role, Raw(encode(_with_notice(contents[-1].parts, notices[place]))))
    return contents


def _with_notice(written: Raw, notice: Inserted) -> list[Raw | Json]:
    """Text after a result can be rejected, so it goes before the first one, or inside it."""
    parts = elements_of(written) or [written]
    for index, part in enumerate(camel(object_of(raw)) for raw in parts):
        if _is_result(part) and notice.joined:
            result = mapping(part["functionResponse"])
            response = mapping(result.get("response")) | {"loopstop_notice": paragraphs(*notice.texts)}
            return [*parts[:index], part | {"functionResponse": result | {"response": response}}, *parts[index + 1 :]]
        if _is_result(part):
            return [*parts[:index], *_text_parts(notice), *parts[index:]]
    return [*parts, *_text_parts(notice)]


def _text_parts(notice: Inserted) -> list[Json]:
    return [{"text": text} for text in notice.texts]
