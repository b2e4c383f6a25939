"""Chat messages: what they mean, and how notices and scrubbing change them."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Raw, Struct
from msgspec.json import Decoder

from loopstop.dialects.codec import ABSENT, Json, arguments_of, encode, fields_of, mappings, read_text, string, value_of
from loopstop.dialects.content import NO_REASONING, Inserted, retold, said_in, text_of, with_texts
from loopstop.dialects.ids import has_ending, is_made_up
from loopstop.dialects.quirks import NoticeStyle
from loopstop.guard.history.steps import Answer, Call, Message, Result, Role


class Function(Struct, gc=False):
    name: str | None = None
    arguments: Any = None
    input: Any = None  # a custom tool's free text


class ChatCall(Struct, gc=False):
    index: int | None = None
    id: Any = None
    function: Function | None = None
    custom: Function | None = None


class ChatMessage(Struct, gc=False):
    """A message, or a streamed piece of one."""

    role: str | None = None
    content: Any = None
    refusal: Any = None
    reasoning_content: Any = None
    reasoning: Any = None
    reasoning_details: Any = None
    tool_calls: list[ChatCall] | None = None
    function_call: Function | None = None
    tool_call_id: Any = None
    name: Any = None

    def said(self) -> str:
        said = said_in(self.content) if self.content else ""
        return said + string(self.refusal) if self.refusal else said

    def thought(self) -> str:
        """The reasoning, under whichever name this provider has for it."""
        if (thought := self.reasoning_content or self.reasoning) and type(thought) is str:
            return thought
        if self.reasoning_details:
            return "".join(string(part.get("text") or part.get("summary")) for part in mappings(self.reasoning_details))
        if type(self.content) is list:
            return "".join([said_in(part.get("thinking")) for part in mappings(self.content)])
        return ""

    def answer(self) -> Answer:
        calls = tuple(map(_call_of, self.tool_calls)) if self.tool_calls else ()
        if (legacy := self.function_call) and legacy.name:
            # It has no id: its result is matched by name.
            calls += (Call(legacy.name, legacy.name, arguments_of(legacy.arguments)),)
        return answer_of(self.said(), calls, self.thought())


_ENTRY = Decoder(ChatMessage)
_SIGNED_REASONING = ("reasoning_details", "thinking_blocks", "reasoning_items", "reasoning_opaque")


def _call_of(call: ChatCall) -> Call:
    function = call.function or call.custom or Function()
    return Call(string(call.id), function.name or "", arguments_of(function.arguments or function.input))


def answer_of(text: str, calls: tuple[Call, ...], reasoning: str) -> Answer:
    """Reasoning in `<think>` tags is set apart, since clients echo the text with or without it."""
    if "<think>" in text[:16] and "</think>" in text:
        thought, _, text = text.partition("</think>")
        reasoning += thought.replace("<think>", "", 1)
    return Answer(text, calls, reasoning)


def message_of(raw: Raw) -> Message:
    entry = read_text(_ENTRY, raw) or ChatMessage()
    if entry.role == "assistant":
        answer = entry.answer()
        return Message(Role.ASSISTANT, answer.text, answer.calls, reasoning=answer.reasoning)
    if entry.role in ("tool", "function"):
        return Message(Role.TOOL, results=(Result(string(entry.tool_call_id or entry.name), text_of(entry.content)),))
    return Message(Role.USER if entry.role == "user" else Role.SYSTEM, text_of(entry.content))


def scrubbed(raw: Raw, message: Message, *, with_reasoning: bool) -> Json | None:
    """What the provider gets for an answer of the proxy's, or for the result of its call. None for other messages."""
    reasoning = {"reasoning_content": message.reasoning or NO_REASONING} if with_reasoning else {}
    if any(is_made_up(call.id) for call in message.calls):
        return {"role": "assistant", "content": retold(message.text, message.calls)} | reasoning
    if reasoning and message.role is Role.ASSISTANT and not message.reasoning and has_ending(message.text):
        return fields_of(raw) | reasoning
    if message.results and is_made_up(message.results[0].call_id):
        return {"role": "user", "content": message.results[0].text or "(no output)"}
    return None


def without_reasoning(raw: Raw) -> Raw:
    """Without the fields in which gateways pass on signed reasoning. Reasoning in plain text suits any model."""
    fields = fields_of(raw)
    kept = {name: value for name, value in fields.items() if name not in _SIGNED_REASONING}
    return raw if len(kept) == len(fields) else Raw(encode(kept))


def with_notices(history: Sequence[Raw], notices: Mapping[int, Inserted], usual: NoticeStyle) -> list[Raw | Json]:
    entries: list[Raw | Json] = list(history)
    for index in sorted(notices, reverse=True):
        texts, style = notices[index].texts, NoticeStyle.APPENDED if notices[index].joined else usual
        before = fields_of(history[index - 1]) if index and style is not NoticeStyle.OWN_MESSAGE else {}
        role = value_of(before.get("role", ABSENT))
        if role == "user" or (style is NoticeStyle.APPENDED and role in ("tool", "function")):
            entries[index - 1] = before | {"content": with_texts(before.get("content", ABSENT), texts)}
        else:
            entries[index:index] = [{"role": "user", "content": text} for text in texts]
    return entries
