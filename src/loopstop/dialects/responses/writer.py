"""Writes the proxy's own answers in the Responses format."""

import time
from collections.abc import Iterator
from enum import IntEnum

from msgspec import Raw, Struct

from loopstop.dialects.codec import Json, encode, mappings, object_of, string
from loopstop.dialects.content import following
from loopstop.dialects.ids import make_id, with_ids
from loopstop.dialects.reader import Framing, Rendered
from loopstop.dialects.responses.items import answer_of, kind_of
from loopstop.dialects.sse import NAMED_SSE
from loopstop.dialects.usage import never_zero
from loopstop.guard.history.steps import Answer
from loopstop.guard.spending.spend import Usage


class Stage(IntEnum):
    """How far the events of an item have come. The last part of a message goes through the first two."""

    WRITING = 0
    TEXT_DONE = 1
    PART_DONE = 2
    DONE = 3


class ResponsesSnapshot(Struct, frozen=True):
    """What the client has seen of a stream."""

    response: Raw | None = None  # as it was created
    items: dict[int, tuple[Json, Stage]] = {}
    sequence: int = -1


class ResponsesWriter(Struct, frozen=True):
    """Writes in the form that one request asked for."""

    framing: Framing = NAMED_SSE
    model: str = ""
    stream: bool = False
    conversation: str = ""

    def whole(self, answer: Answer, usage: Usage) -> Rendered:
        if self.stream:
            return self.rest(ResponsesSnapshot(), "", answer, usage)
        response, output = self._response(), _items(with_ids(answer, "call"))
        return self._rendered(encode(_completed(response, output, usage)), response, output)

    def rest(self, shown: ResponsesSnapshot, written: str, ending: Answer, usage: Usage) -> Rendered:
        """The events that follow what was shown. `written` is the model's whole text."""
        events: list[Json] = []
        if shown.response is None:
            response = self._response()
            events += [{"type": f"response.{kind}", "response": response} for kind in ("created", "in_progress")]
        else:
            response = object_of(shown.response)  # SDKs insist that it keeps its id
        output = []
        for index, (item, stage) in shown.items.items():
            if stage is not Stage.DONE:
                item = item | {"status": "completed" if kind_of(item) == "message" else "incomplete"}
                events += _closing(index, item, stage)
            output.append(item)
        ending = with_ids(ending, "call")
        ours = _items(Answer(following(answer_of(output).text, written, ending.text), ending.calls))
        for index, item in enumerate(ours, max(shown.items, default=-1) + 1):
            events += _opening(index, item)
            events += _closing(index, item, Stage.WRITING)
        output += ours
        events.append({"type": "response.completed", "response": _completed(response, output, usage)})
        numbered = (event | {"sequence_number": number} for number, event in enumerate(events, shown.sequence + 1))
        return self._rendered(b"".join(map(self.framing.frame, numbered)), response, output)

    def handles(self, response_id: str, items: list[Json]) -> tuple[str, ...]:
        messages = (string(item.get("id")) for item in items if kind_of(item) == "message")
        return tuple(dict.fromkeys(filter(None, (response_id, *messages, self.conversation))))

    def _rendered(self, body: bytes, response: Json, output: list[Json]) -> Rendered:
        return Rendered(body, answer_of(output), self.handles(string(response.get("id")), output))

    def _response(self) -> Json:
        return {
            "id": make_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "model": self.model,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "instructions": None,
            "metadata": {},
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "usage": None,
        } | ({"conversation": {"id": self.conversation}} if self.conversation else {})


def _completed(response: Json, output: list[Json], usage: Usage) -> Json:
    input_tokens, output_tokens = never_zero(usage)
    counts = {
        "input_tokens": input_tokens,
        "input_tokens_details": {"cached_tokens": usage.cache_read, "cache_write_tokens": usage.cache_write},
        "output_tokens": output_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning},
        "total_tokens": input_tokens + output_tokens,
    }
    return response | {"status": "completed", "output": output, "usage": counts}


def _items(answer: Answer) -> list[Json]:
    items: list[Json] = []
    if answer.text or not answer.calls:
        part = {"type": "output_text", "text": answer.text, "annotations": [], "logprobs": []}
        items.append({"type": "message", "id": make_id("msg"), "role": "assistant", "content": [part]})
    for call in answer.calls:
        named = {"call_id": call.id, "name": call.tool, "arguments": call.arguments}
        items.append({"type": "function_call", "id": make_id("fc")} | named)
    return [item | {"status": "completed"} for item in items]


def _opening(index: int, item: Json) -> Iterator[Json]:
    """One of the proxy's items, up to the end of its text or arguments."""
    place = {"item_id": item["id"], "output_index": index}
    is_message = item["type"] == "message"
    empty: Json = {"content": []} if is_message else {"arguments": ""}
    started = item | empty | {"status": "in_progress"}
    yield {"type": "response.output_item.added", "output_index": index, "item": started}
    if is_message:
        part = item["content"][0]
        place["content_index"] = 0
        yield {"type": "response.content_part.added", **place, "part": part | {"text": ""}}
        yield {"type": "response.output_text.delta", **place, "delta": part["text"], "logprobs": []}
    else:
        yield {"type": "response.function_call_arguments.delta", **place, "delta": item["arguments"]}
        done = {"name": item["name"], "arguments": item["arguments"]}
        yield {"type": "response.function_call_arguments.done", **place, **done}


def _closing(index: int, item: Json, stage: Stage) -> Iterator[Json]:
    parts = list(mappings(item.get("content")))
    if kind_of(item) == "message" and parts:
        place = {"item_id": item.get("id"), "output_index": index, "content_index": len(parts) - 1}
        if stage < Stage.TEXT_DONE and parts[-1].get("type") == "output_text":
            yield {"type": "response.output_text.done", **place, "text": parts[-1].get("text"), "logprobs": []}
        if stage < Stage.PART_DONE:
            yield {"type": "response.content_part.done", **place, "part": parts[-1]}
    yield {"type": "response.output_item.done", "output_index": index, "item": item}
