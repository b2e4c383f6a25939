"""Short extracts of a step, for partial answers and for operators who opt in to storing them."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from loopstop.guard.history.steps import Answer, Call, Result, Step

LENGTH = 400
MAX_CALLS = 8
HEAD, TAIL = 400, 800  # characters kept at the two ends of a stored text: an error is usually at its end
SLACK = 200  # characters that are not worth cutting out
MAX_ENTRIES = 20  # at each end of a list or an object in JSON
MAX_DEPTH = 4
MARKUP = 8  # colours can make a text this many times as long as it reads

# A terminal's escape sequences, and the control characters other than tabs and the ends of lines.
_CONTROLS = re.compile(
    r"(?:\x1b\[|\x9b)[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b[ -/]*[0-~]"
    r"|[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]"
)
_GAP = "\n[…]\n"
_CUT_IN_STRING = re.compile(r"(?:\\(?:u[0-9a-fA-F]{0,3})?)?…$")


class Excerpt(Struct, frozen=True):
    thought: str = ""  # for step 0, the task
    calls: tuple[str, ...] = ()
    results: tuple[str, ...] = ()


def clip(text: str, length: int = LENGTH) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def shortened(step: Step) -> Step:
    """The step, small enough to keep in memory."""
    calls = tuple(Call(call.id, call.tool, clip(call.arguments)) for call in step.answer.calls[:MAX_CALLS])
    results = tuple(Result(result.call_id, clip(result.text), result.flagged) for result in step.results[:MAX_CALLS])
    return Step(Answer(clip(step.answer.text or step.answer.reasoning), calls), results, clip(step.reply))


def excerpt_of(step: Step) -> Excerpt:
    results = [result.text for result in step.results[:MAX_CALLS]] + ([step.reply] if step.reply else [])
    calls = (f"{clip(call.tool)} {readable(call.arguments)}" for call in step.answer.calls[:MAX_CALLS])
    return Excerpt(_ends(step.answer.text or step.answer.reasoning), tuple(calls), tuple(map(readable, results)))


def readable(text: str) -> str:
    """The start and the end of a text as a person would read it: JSON unpacked, and colours removed."""
    if text.lstrip()[:1] in ("{", "[", '"'):
        with suppress(ValueError, RecursionError):
            text = "\n".join(_lines(msgspec.json.decode(text), "", 0)) or text
    return _ends(text)


def made_readable(stored: Excerpt) -> Excerpt:
    """Stores of formats 1 and 2 hold the raw start of each text, which may break off inside JSON."""

    def mended(text: str) -> str:
        is_cut_json = len(text) == LENGTH and text.startswith("{")
        whole = _CUT_IN_STRING.sub('…"}', text, 1) if is_cut_json else text
        return _ends(text) if (shown := readable(whole)) == whole else shown

    calls = (f"{tool} {mended(arguments)}" for tool, _, arguments in (call.partition(" ") for call in stored.calls))
    return Excerpt(_ends(stored.thought), tuple(calls), tuple(map(mended, stored.results)))


def _lines(value: object, name: str, depth: int) -> Iterator[str]:
    """Each value of JSON on lines of its own, after its name."""
    if depth < MAX_DEPTH and (entries := _entries(value, name)):
        for inner_name, inner in entries:
            yield from _lines(inner, inner_name, depth + 1)
        return
    text = _ends(value if isinstance(value, str) else msgspec.json.encode(value).decode())
    yield f"{name}:\n{text}" if name and "\n" in text else f"{name}: {text}" if name else text


def _entries(value: object, name: str) -> list[tuple[str, object]]:
    """The first and the last values inside this one, with their names. A list of numbers is left whole."""
    if isinstance(value, dict):
        return [(clip(f"{name}.{key}" if name else key), value.get(key, "…")) for key in _both_ends(list(value))]
    if isinstance(value, list) and any(isinstance(each, str | dict | list) for each in value[:MAX_ENTRIES]):
        return [(name, each) for each in _both_ends(value)]
    return []


def _both_ends(values: list[Any]) -> list[Any]:
    return values if len(values) <= 2 * MAX_ENTRIES else [*values[:MAX_ENTRIES], "…", *values[-MAX_ENTRIES:]]


def _ends(text: str) -> str:
    if len(text) <= MARKUP * (HEAD + TAIL):
        head = tail = without_controls(text)
        if len(head) <= HEAD + TAIL + SLACK:
            return head
    else:
        head, tail = without_controls(text[: MARKUP * HEAD]), without_controls(text[-MARKUP * TAIL :])
    head, tail = head[:HEAD], tail[-TAIL:]
    # Whole lines, where that loses little.
    head_end, tail_start = head.rfind("\n", HEAD // 2), tail.find("\n", 0, TAIL // 4) + 1
    return f"{head if head_end < 0 else head[:head_end]}{_GAP}{tail[tail_start:]}"


def without_controls(text: str) -> str:
    """What a terminal would show in the end: a progress bar writes over its line."""
    lines = _CONTROLS.sub("", text).split("\n")
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines).strip("\n")


def one_line(text: str, length: int) -> str:
    return clip(" ".join(without_controls(text[: 4 * length]).split()), length)
