"""Reading a Chat answer, with its calls assembled from however the provider splits them."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.json import Decoder

from loopstop.dialects.chat.history import ChatCall, ChatMessage, Function, answer_of
from loopstop.dialects.chat.tokens import decode_token
from loopstop.dialects.chat.writer import ChatSnapshot, ChatWriter
from loopstop.dialects.codec import MALFORMED, arguments_of, mapping, read, string
from loopstop.dialects.reader import Event, Reader, Rendered
from loopstop.dialects.sse import SSE
from loopstop.dialects.usage import openai_usage
from loopstop.guard.history.steps import Answer, Call
from loopstop.guard.spending.spend import Usage


class _ChunkChoice(Struct, gc=False):
    index: int | None = None
    delta: ChatMessage | None = None
    finish_reason: Any = None
    error: Any = None


class _CompletionChoice(Struct, gc=False):
    message: ChatMessage | None = None
    finish_reason: Any = None
    error: Any = None


class _Reply(Struct, gc=False):
    id: Any = None
    model: Any = None
    usage: Any = None
    service_tier: Any = None
    x_groq: Any = None
    error: Any = None


class _Chunk(_Reply, gc=False):
    choices: list[_ChunkChoice] | None = None


class _Completion(_Reply):
    choices: list[_CompletionChoice] | None = None


_CHUNK, _COMPLETION = Decoder(_Chunk), Decoder(_Completion)


class _CallDraft(Struct):
    id: str = ""
    name: str = ""
    arguments: list[str] = []

    def is_followed_by(self, id_: str, name: str, arguments: str) -> bool:
        """Whether a fragment under the same index, or under none, begins another call."""
        if not (name and self.name):
            return False
        if id_ and self.id:
            return id_ != self.id
        return arguments.startswith("{") and bool(self.arguments) and self.arguments[-1].rstrip().endswith("}")


class _Draft(Struct):
    """One choice so far."""

    text: list[str] = []
    reasoning: list[str] = []
    calls: list[_CallDraft] = []
    latest: dict[int | None, _CallDraft] = {}  # by the provider's index
    has_role: bool = False

    def answer(self) -> Answer:
        calls = tuple([Call(call.id, call.name, arguments_of("".join(call.arguments))) for call in self.calls])
        return answer_of("".join(self.text), calls, "".join(self.reasoning))


class ChatReader(Reader):
    def __init__(self, writer: ChatWriter, streamed: bool, hides_usage: bool = False) -> None:
        super().__init__(SSE, streamed)
        self._writer = writer
        self._hides_usage = hides_usage
        self._tier: Any = None
        self._drafts: dict[int, _Draft] = {}
        self._finished: set[int] = set()
        self._answers: list[Answer] = []

    def answers(self) -> Sequence[Answer]:
        if self._answers:
            return self._answers
        answers = [self._drafts[index].answer() for index in sorted(self._drafts)] or [Answer()]
        if self._closed:  # nothing more can come, so they are put together only once
            self._answers = answers
        return answers

    def _rest(self, shown: dict[int, ChatSnapshot], ending: Answer, usage: Usage) -> Rendered:
        written = {index: "".join(draft.text) for index, draft in self._drafts.items()}
        return self._writer.rest(self.id, shown, written, ending, usage)

    def _snapshot(self) -> dict[int, ChatSnapshot]:
        return {index: ChatSnapshot("".join(draft.text), draft.has_role) for index, draft in self._drafts.items()}

    def _read_body(self, body: bytes) -> None:
        completion = read(_COMPLETION, body) or _Completion()
        self.id, self.model = string(completion.id), string(completion.model)
        self.usage = openai_usage(completion.usage, completion.service_tier)
        self.broken, self.ended = bool(completion.error), bool(completion.choices)
        for choice in completion.choices or ():
            self.broken |= bool(choice.error)
            self.finish_reason = string(choice.finish_reason)
            if message := choice.message:
                self._answers.append(answer := message.answer())
                self._write_whole(answer)
                self.has_reasoning_content |= bool(message.reasoning_content)

    def _read_event(self, data: bytes) -> Event:
        """The quick way, for an event that does no more than bring a token."""
        draft = self._drafts.get(0)
        if draft is None or not self.id or self.ended:
            return self._read_chunk(data)
        try:
            delta = decode_token(data).choices[0].delta
        except (*MALFORMED, RecursionError):
            return self._read_chunk(data)
        if delta.tool_calls:
            (fragment,) = delta.tool_calls
            if delta.content or delta.reasoning_content or not (call := draft.latest.get(fragment.index)):
                return self._read_chunk(data)
            self._write(call.arguments, fragment.function.arguments)
        elif not delta.reasoning_content:
            self._write(draft.text, delta.content or "")
        elif not delta.content:
            self._write(draft.reasoning, delta.reasoning_content)
            self.has_reasoning_content = True
        else:
            return self._read_chunk(data)
        return Event.TOKEN

    def _read_chunk(self, data: bytes) -> Event:
        if len(data) < 16 and data.strip() == b"[DONE]":
            self._hold()
            self.ended = self.over = True
            return Event.OTHER
        if not data or (chunk := read(_CHUNK, data)) is None:
            return Event.OTHER
        if not self.id:  # Azure's first chunk has blanks
            self.id, self.model = string(chunk.id), string(chunk.model) or self.model
        if chunk.error:
            self._hold()
            self.broken = True
        choices = chunk.choices or ()
        for choice in choices:
            if choice.finish_reason or choice.error:
                self._finish(choice)
            elif (delta := choice.delta) and (delta.tool_calls or delta.function_call):
                self._hold()
        for choice in choices:
            if choice.delta:
                self._read_delta(choice.index or 0, choice.delta)
        self._tier = chunk.service_tier or self._tier
        if chunk.usage or chunk.x_groq:
            self.usage = openai_usage(chunk.usage or mapping(chunk.x_groq).get("usage"), self._tier) or self.usage
            if self._hides_usage and chunk.usage and not choices and not chunk.error:
                return Event.HIDDEN
        return Event.OTHER

    def _finish(self, choice: _ChunkChoice) -> None:
        self._hold()
        self._finished.add(choice.index or 0)
        self.finish_reason = string(choice.finish_reason)
        self.ended = self.ended or len(self._finished) >= self._writer.choices
        self.broken = self.broken or bool(choice.error) or choice.finish_reason == "error"

    def _read_delta(self, index: int, delta: ChatMessage) -> None:
        if (draft := self._drafts.get(index)) is None:
            draft = self._drafts[index] = _Draft()
        if delta.role:
            draft.has_role = True
        if thought := delta.thought():
            self._write(draft.reasoning, thought)
        self.has_reasoning_content |= bool(delta.reasoning_content)
        if delta.content or delta.refusal:
            self._write(draft.text, delta.said())
        if delta.tool_calls:
            for fragment in delta.tool_calls:
                self._read_fragment(draft, fragment)
        elif (legacy := delta.function_call) and (legacy.name or legacy.arguments):
            self._read_fragment(draft, ChatCall(id=legacy.name, function=legacy))

    def _read_fragment(self, draft: _Draft, fragment: ChatCall) -> None:
        function = fragment.function or fragment.custom or Function()
        id_, name = string(fragment.id), function.name or ""
        written = function.arguments or function.input
        arguments = arguments_of(written) if written else ""
        call = draft.latest.get(fragment.index)
        if call is None or call.is_followed_by(id_, name, arguments):
            call = draft.latest[fragment.index] = draft.latest[None] = _CallDraft()
            draft.calls.append(call)
        call.id = call.id or id_
        if name != call.name:  # some repeat it in every fragment, a few split it
            call.name += name
        self._write(call.arguments, arguments)
