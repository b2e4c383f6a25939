"""Writes the proxy's own answers in the Chat format."""

import time

from msgspec import Struct

from loopstop.dialects.chat.history import answer_of
from loopstop.dialects.codec import Json, encodable, encode
from loopstop.dialects.content import following
from loopstop.dialects.ids import make_id, with_ids
from loopstop.dialects.reader import Rendered
from loopstop.dialects.sse import SSE
from loopstop.dialects.usage import never_zero
from loopstop.guard.history.steps import Answer, Call
from loopstop.guard.spending.spend import Usage


class ChatSnapshot(Struct, frozen=True):
    """What the client has seen of one choice."""

    text: str = ""
    has_role: bool = False


class ChatWriter(Struct, frozen=True):
    """Writes in the form that one request asked for."""

    model: str = ""
    stream: bool = False
    choices: int = 1
    usage_chunk: bool = True  # a client that did not ask for usage may not expect a chunk without choices
    legacy: bool = False  # it declared `functions`

    def whole(self, answer: Answer, usage: Usage, reasoning: str = "") -> Rendered:
        """`reasoning` becomes the answer's `reasoning_content`."""
        thought = {"reasoning_content": encodable(reasoning)} if reasoning else {}
        if self.stream:
            return self.rest("", {}, {}, answer, usage, thought)
        answer = self._sendable(answer)
        message: Json = {"role": "assistant", "content": answer.text or (None if answer.calls else ""), "refusal": None}
        message |= thought | self._calls(answer)
        choice = {"message": message, "logprobs": None, "finish_reason": self._reason(answer)}
        choices = [{"index": index} | choice for index in range(self.choices)]
        return Rendered(encode(self._head("", "chat.completion") | {"choices": choices} | _usage(usage)), answer)

    def rest(
        self,
        id_: str,
        shown: dict[int, ChatSnapshot],
        written: dict[int, str],
        ending: Answer,
        usage: Usage,
        thought: Json | None = None,
    ) -> Rendered:
        """The chunks that follow what was shown, for every choice. `written` has the model's whole text for each."""
        ending = self._sendable(ending)
        head = self._head(id_, "chat.completion.chunk")
        chunks = []
        for index in sorted({*range(self.choices), *shown}):
            seen = shown.get(index, ChatSnapshot())
            # SDKs join the deltas field by field, so the role must come exactly once.
            deltas: list[Json] = [] if seen.has_role else [{"role": "assistant", "content": ""}]
            if thought:
                deltas.append(thought)
            if text := following(seen.text, written.get(index, ""), ending.text):
                deltas.append({"content": text})
            if ending.calls:
                deltas.append(self._calls(ending))
            choices = [{"index": index, "delta": delta, "finish_reason": None} for delta in deltas]
            choices.append({"index": index, "delta": {}, "finish_reason": self._reason(ending)})
            chunks += [head | {"choices": [choice]} for choice in choices]
        if self.usage_chunk:
            chunks.append(head | {"choices": []})
        chunks[-1] |= _usage(usage)
        before = shown.get(0, ChatSnapshot()).text
        whole = answer_of(before + following(before, written.get(0, ""), ending.text), ending.calls, "")
        return Rendered(b"".join(map(SSE.frame, chunks)) + b"data: [DONE]\n\n", whole)

    def _sendable(self, answer: Answer) -> Answer:
        answer = with_ids(answer, "call")
        if not self.legacy:
            return answer
        return Answer(answer.text, tuple(Call(call.tool, call.tool, call.arguments) for call in answer.calls[:1]))

    def _head(self, id_: str, kind: str) -> Json:
        return {"id": id_ or make_id("chatcmpl"), "object": kind, "created": int(time.time()), "model": self.model}

    def _calls(self, answer: Answer) -> Json:
        calls: list[Json] = [
            {"id": call.id, "type": "function", "function": {"name": call.tool, "arguments": call.arguments}}
            for call in answer.calls
        ]
        if not calls:
            return {}
        if self.legacy:
            return {"function_call": calls[0]["function"]}
        return {"tool_calls": [{"index": index} | call for index, call in enumerate(calls)] if self.stream else calls}

    def _reason(self, answer: Answer) -> str:
        if not answer.calls:
            return "stop"
        return "function_call" if self.legacy else "tool_calls"


def _usage(usage: Usage) -> Json:
    input_, output = never_zero(usage)
    return {"usage": {"prompt_tokens": input_, "completion_tokens": output, "total_tokens": input_ + output}}
