"""Reading a Gemini answer. Each event of a stream has the form of a whole answer.

No event ends a stream. Where Google runs code, a finish reason comes before the code's result, and again at the end.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from msgspec import Raw, Struct
from msgspec.json import Decoder

from loopstop.dialects.codec import ABSENT, Json, encode, mapping, object_of, read, string
from loopstop.dialects.gemini.history import answer_of
from loopstop.dialects.gemini.writer import GeminiWriter
from loopstop.dialects.reader import Event, Reader, Rendered
from loopstop.dialects.sse import SSE
from loopstop.dialects.usage import gemini_usage
from loopstop.guard.history.steps import Answer
from loopstop.guard.spending.spend import Usage


class _Content(Struct, gc=False):
    parts: list[Json] | None = None


class _Candidate(Struct, gc=False, rename="camel"):
    index: int | None = None
    content: _Content | None = None
    finish_reason: Any = None


class _Chunk(Struct, gc=False, rename="camel"):
    candidates: list[_Candidate] | None = None
    usage_metadata: Raw = ABSENT
    model_version: Any = None
    response_id: Any = None
    prompt_feedback: Any = None
    error: Any = None


_CHUNK = Decoder(_Chunk)
_BODY: Decoder[_Chunk | list[_Chunk]] = Decoder(_Chunk | list[_Chunk])


class _Choice(Struct):
    text: list[str] = []
    thoughts: list[str] = []
    calls: list[Json] = []  # their parts
    is_finished: bool = False


class GeminiReader(Reader):
    def __init__(self, writer: GeminiWriter, streamed: bool, *, with_id: bool = True) -> None:
        """`with_id` is false for a client that drops signatures."""
        super().__init__(SSE, streamed)
        self._writer, self._with_id = writer, with_id
        self._choices: defaultdict[int, _Choice] = defaultdict(_Choice)
        self._reported = ABSENT  # the latest usage, until it is decoded
        self._usage: Usage | None = None

    @property
    def usage(self) -> Usage | None:  # type: ignore[override]
        """Every event has the running totals, so they are decoded only when they are needed."""
        if self._reported is not ABSENT:
            self._reported, self._usage = ABSENT, gemini_usage(object_of(self._reported)) or self._usage
        return self._usage

    def answers(self) -> Sequence[Answer]:
        return [
            Answer("".join(choice.text), answer_of(choice.calls, with_id=self._with_id).calls, "".join(choice.thoughts))
            for _, choice in sorted(self._choices.items())
        ] or [Answer()]

    def _rest(self, shown: str, ending: Answer, usage: Usage) -> Rendered:
        return self._writer.rest(shown, self.answers()[0].text, ending, usage)

    def _snapshot(self) -> str:
        return "".join(self._choices[0].text) if 0 in self._choices else ""

    def _read_body(self, body: bytes) -> None:
        chunks = read(_BODY, body) or []
        for chunk in chunks if isinstance(chunks, list) else [chunks]:
            self._read_chunk(chunk)
        self.ended = self.ended or (bool(self._choices) and not isinstance(chunks, list))

    def _read_event(self, data: bytes) -> Event:
        if not data or (chunk := read(_CHUNK, data)) is None:
            return Event.OTHER
        self._read_chunk(chunk)
        return Event.TOKEN if self._shown is None else Event.OTHER

    def _read_chunk(self, chunk: _Chunk) -> None:
        if chunk.usage_metadata is not ABSENT:
            self._reported = chunk.usage_metadata
        self.id, self.model = string(chunk.response_id) or self.id, string(chunk.model_version) or self.model
        for candidate in chunk.candidates or ():
            self._read_candidate(candidate)
        if chunk.error:
            self._hold()
            self.broken = True
        elif chunk.prompt_feedback and mapping(chunk.prompt_feedback).get("blockReason"):
            self._hold()
            self.ended = True

    def _read_candidate(self, candidate: _Candidate) -> None:
        choice, parts = self._choices[candidate.index or 0], (candidate.content and candidate.content.parts) or ()
        if choice.is_finished and any(map(_has_content, parts)):
            choice.is_finished = False
            if not any(each.calls for each in self._choices.values()):
                self._stop_holding()
        if candidate.finish_reason or any("functionCall" in part for part in parts):
            self._hold()
        for part in parts:
            if "text" in part:
                self._write(choice.thoughts if part.get("thought") else choice.text, string(part["text"]))
            if call := part.get("functionCall"):
                choice.calls.append(part)
                self._write([], encode(call).decode())
        if candidate.finish_reason:
            choice.is_finished, self.finish_reason = True, string(candidate.finish_reason)
        if candidate.finish_reason or self.ended:
            self.ended = all(each.is_finished for each in self._choices.values())


def _has_content(part: Json) -> bool:
    return any(value for name, value in part.items() if name not in ("thought", "thoughtSignature"))
