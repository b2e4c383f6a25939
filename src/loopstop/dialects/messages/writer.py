"""Writes the proxy's own answers in the Messages format."""

from collections.abc import Iterator

from msgspec import Struct

from loopstop.dialects.codec import Json, encode, object_of, value_of
from loopstop.dialects.content import following, text_part
from loopstop.dialects.ids import make_id, with_ids
from loopstop.dialects.messages.safeguards import Safeguards
from loopstop.dialects.reader import Framing, Rendered
from loopstop.dialects.sse import NAMED_SSE
from loopstop.dialects.usage import never_zero
from loopstop.guard.history.steps import Answer, Call
from loopstop.guard.spending.spend import Usage


class MessagesSnapshot(Struct, frozen=True):
    """What the client has seen of a stream."""

    id: str = ""
    started: bool = False
    text: str = ""
    blocks: int = 0
    open_block: str | None = None  # the type of the last block, if it has not stopped


class MessagesWriter(Struct, frozen=True):
    """Writes in the form that one request asked for."""

    framing: Framing = NAMED_SSE
    model: str = ""
    stream: bool = False
    threaded: bool = False  # the next request names this answer by its id
    safeguards: Safeguards = Safeguards()

    def whole(self, answer: Answer, usage: Usage, id_: str = "") -> Rendered:
        if self.stream:
            return self.rest(MessagesSnapshot(id=id_), "", answer, usage)
        answer, message = _sendable(answer), self._message(id_, usage)
        content = [text_part(answer.text)] if answer.text else []
        content += [_call_block(call, value_of(call.arguments.encode())) for call in answer.calls]
        message |= {"content": content} | self._stop(answer)
        return Rendered(encode(message), answer, self.handles(message["id"]))

    def rest(self, shown: MessagesSnapshot, written: str, ending: Answer, usage: Usage) -> Rendered:
        """The events that follow what was shown. `written` is the model's whole text."""
        ending, message = _sendable(ending), self._message(shown.id, usage)
        text = following(shown.text, written, ending.text)
        events = [] if shown.started else [{"type": "message_start", "message": message}]
        events += _blocks(shown, text, ending.calls)
        totals = {"output_tokens": never_zero(usage)[1]}
        events += [{"type": "message_delta", "delta": self._stop(ending), "usage": totals}, {"type": "message_stop"}]
        whole = Answer(shown.text + text, ending.calls)
        return Rendered(b"".join(map(self.framing.frame, events)), whole, self.handles(message["id"]))

    def handles(self, id_: str) -> tuple[str, ...]:
        return (id_,) if self.threaded and id_ else ()

    def _stop(self, answer: Answer) -> Json:
        stop = {"stop_reason": "tool_use" if answer.calls else "end_turn", "stop_sequence": None}
        return stop | self.safeguards.fields_for(answer.calls)

    def _message(self, id_: str, usage: Usage) -> Json:
        input_, output = never_zero(usage)
        return {
            "id": id_ or make_id("msg"),
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": input_, "output_tokens": output},
        }


def _sendable(answer: Answer) -> Answer:
    """With arguments that are an object, as `input` must be."""
    answer = with_ids(answer, "toolu")
    calls = (Call(call.id, call.tool, encode(object_of(call.arguments.encode())).decode()) for call in answer.calls)
    return Answer(answer.text, tuple(calls))


def _call_block(call: Call, input_: Json) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.tool, "input": input_}


def _blocks(shown: MessagesSnapshot, text: str, calls: tuple[Call, ...]) -> Iterator[Json]:
    blocks = [(text_part(""), {"type": "text_delta", "text": text})] if text else []
    blocks += [(_call_block(call, {}), {"type": "input_json_delta", "partial_json": call.arguments}) for call in calls]
    if shown.open_block is not None:
        # Continue an open text block: if it were closed empty, the provider would refuse it in the next request.
        if shown.open_block == "text" and text:
            yield {"type": "content_block_delta", "index": shown.blocks - 1, "delta": blocks.pop(0)[1]}
        yield {"type": "content_block_stop", "index": shown.blocks - 1}
    for index, (block, delta) in enumerate(blocks, shown.blocks):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
