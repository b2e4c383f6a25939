"""Messages and their blocks: what they mean, and how notices and scrubbing change them."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Raw, Struct
from msgspec.json import Decoder

from loopstop.dialects.base import Detour
from loopstop.dialects.codec import (
    ABSENT,
    Json,
    arguments_of,
    elements_of,
    encode,
    fields_of,
    mapping,
    mappings,
    object_of,
    read_text,
    string,
    value_of,
)
from loopstop.dialects.content import Inserted, retold, said_in, text_of, text_part, with_texts
from loopstop.dialects.ids import ENDED, LOST, TRACE, has_ending, is_made_up
from loopstop.dialects.stored import summary_handle
from loopstop.guard.history.steps import Answer, Call, Message, Result, Role

NO_TEXT = "(no text)"  # a message cannot be empty
_SERVER_CALLS = ("server_tool_use", "mcp_tool_use")


class _Entry(Struct, gc=False):
    role: Any = None
    content: Any = None


_ENTRY = Decoder(_Entry)


def _entry_of(raw: Raw) -> _Entry:
    return read_text(_ENTRY, raw) or _Entry()


def call_of(block: Json) -> Call:
    return Call(string(block.get("id")), string(block.get("name")), arguments_of(block.get("input")))


def answer_of(content: Any) -> Answer:
    blocks = mappings(content)
    calls = tuple([call_of(block) for block in blocks if block.get("type") == "tool_use"])
    return Answer(said_in(content), calls, "".join([string(block.get("thinking")) for block in blocks]))


def compaction_in(content: Any) -> str:
    """The handle of the provider's summary, if the content is nothing else."""
    block = mapping(content[0]) if type(content) is list and len(content) == 1 else {}
    return summary_handle(string(block.get("content"))) if block.get("type") == "compaction" else ""


def message_of(raw: Raw) -> Message:
    entry = _entry_of(raw)
    if entry.role == "assistant":
        if summary := compaction_in(entry.content):
            return Message(Role.ASSISTANT, reference=summary, is_summary=True)
        answer = answer_of(entry.content)
        return Message(Role.ASSISTANT, answer.text, answer.calls, reasoning=answer.reasoning)
    results = tuple(_result_of(block) for block in mappings(entry.content) if _is_result(block))
    if results:
        return Message(Role.TOOL, text_of([block for block in entry.content if not _is_result(block)]), results=results)
    return Message(Role.USER if entry.role == "user" else Role.SYSTEM, text_of(entry.content))


def _is_result(block: Any) -> bool:
    return mapping(block).get("type") == "tool_result"


def _result_of(block: Json) -> Result:
    return Result(string(block.get("tool_use_id")), text_of(block.get("content")), block.get("is_error") is True)


def scrubbed(raw: Raw) -> Raw:
    """The message without what a cut or a synthesized answer left in it."""
    if TRACE not in bytes(raw):
        return raw
    entry = _entry_of(raw)
    blocks = list(mappings(entry.content))
    kept = [_as_text(block) for block in blocks]
    end = next((index for index, block in enumerate(blocks) if _is_ending(block)), 0)
    # An answer with a real call only quotes an ending.
    if end and entry.role == "assistant" and all(block.get("type") != "tool_use" for block in kept):
        answered = {string(block.get("tool_use_id")) for block in blocks}
        # Local servers sign no thinking, so only the block that was open at the cut is taken for unfinished.
        is_cut = blocks[end - 1].get("type") == "thinking" and not blocks[end - 1].get("signature")
        kept[:end] = [block for block in kept[: end - is_cut] if not _is_unfinished(block, answered)]
    return raw if kept == blocks else Raw(encode(fields_of(raw) | {"content": kept}))


def _as_text(block: Json) -> Json:
    if block.get("type") == "tool_use" and is_made_up(string(block.get("id"))):
        return text_part(retold("", [call_of(block)]))
    if _is_result(block) and is_made_up(string(block.get("tool_use_id"))):
        return text_part(_result_of(block).text.strip() or "(no output)")
    return block


def _is_ending(block: Json) -> bool:
    """Whether the proxy wrote this block, or the end of it."""
    return is_made_up(string(block.get("id"))) or has_ending(string(block.get("text")))


def _is_unfinished(block: Json, answered: set[str]) -> bool:
    kind = block.get("type")
    if kind in _SERVER_CALLS:
        return string(block.get("id")) not in answered
    return kind == "text" and not string(block.get("text")).strip()


def without_reasoning(raw: Raw) -> Raw:
    blocks = list(mappings(_entry_of(raw).content))
    kept = [block for block in blocks if block.get("type") not in ("thinking", "redacted_thinking")]
    return raw if kept == blocks else Raw(encode(fields_of(raw) | {"content": kept or [text_part(NO_TEXT)]}))


def is_programmatic(raw: Raw) -> bool:
    """Whether code that the provider is running made this answer's calls. Only results may answer them."""
    if b'"caller"' not in bytes(raw):
        return False
    callers = (mapping(block.get("caller")).get("type") for block in mappings(_entry_of(raw).content))
    return any(caller not in (None, "direct") for caller in callers)


def with_notices(history: Sequence[Raw], notices: Mapping[int, Inserted]) -> list[Raw | Json]:
    """Each notice at the end of the user's turn, so that the roles still alternate: as a block, or in its result."""
    entries: list[Raw | Json] = list(history)
    for index in sorted(notices, reverse=True):
        parts = [text_part(text) for text in notices[index].texts]
        if not index:
            entries.insert(0, {"role": "user", "content": parts})
            continue
        before = fields_of(history[index - 1])
        blocks: Sequence[Raw | Json] = elements_of(before.get("content", ABSENT))
        if not blocks and (text := string(_entry_of(history[index - 1]).content)):
            blocks = [text_part(text)]
        last = fields_of(blocks[-1]) if notices[index].joined and blocks and isinstance(blocks[-1], Raw) else {}
        if "tool_use_id" in last:
            result = last | {"content": with_texts(last.get("content", ABSENT), notices[index].texts)}
            blocks, parts = blocks[:-1], [result]
        entries[index - 1] = before | {"content": [*blocks, *parts]}
    return entries


def with_cache_mark(entry: Raw | Json, left_out: Sequence[Raw]) -> Raw | Json:
    """The new last message takes over the latest `cache_control` of those after it, or no cache would be read."""
    blocks = (block for raw in reversed(left_out) for block in mappings(object_of(raw).get("content")))
    if not (mark := next(filter(None, (block.get("cache_control") for block in blocks)), None)):
        return entry
    fields = fields_of(encode(entry))
    content = fields.get("content", ABSENT)
    *earlier, last = elements_of(content) or [Raw(encode(text_part(string(value_of(content)))))]
    return fields | {"content": [*earlier, fields_of(last) | {"cache_control": mark}]}


def detour_of(previous: str, missed: Sequence[Raw], answer: Answer) -> Detour:
    """Continues a thread from an answer that the proxy gave alone."""
    whole = [*missed, {"role": "assistant", "content": retold(answer.text, answer.calls) or ENDED}]
    # The store keeps no text, so each awaited result is stored as a placeholder.
    awaited = message_of(missed[0]).results if missed else ()
    results = [{"type": "tool_result", "tool_use_id": result.call_id, "content": LOST} for result in awaited]
    lasting = [{"role": "user", "content": results or [text_part(LOST)]}, {"role": "assistant", "content": ENDED}]
    return Detour.after(previous, whole, lasting)
