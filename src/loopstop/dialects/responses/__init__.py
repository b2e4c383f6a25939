"""OpenAI's Responses, where the provider may hold the history."""

import re
from functools import partial

from loopstop.dialects.base import Dialect, headers_at_top
from loopstop.dialects.chat import CHAT
from loopstop.dialects.codec import Json, mapping
from loopstop.dialects.questions import TAKES_OPENAI_EFFORT, Question
from loopstop.dialects.responses.reader import ResponsesReader
from loopstop.dialects.responses.request import ResponsesRequest
from loopstop.dialects.responses.writer import ResponsesWriter
from loopstop.dialects.sse import COMMENT, NAMED_SSE


class ResponsesQuestion(Question):
    thinking_rules = (("", TAKES_OPENAI_EFFORT, {"reasoning": {"effort": "low"}}),)

    def _completed(self, fields: Json, host: str, named: set[str]) -> Json:
        # Under Codex's "responses-lite" header, which the question keeps, OpenAI rejects a request without these two.
        if context := mapping(self._value("reasoning")).get("context"):
            fields["reasoning"] = mapping(fields.get("reasoning")) | {"context": context}
        if self._value("parallel_tool_calls") is False:
            fields["parallel_tool_calls"] = False
        # Responses are stored unless they say otherwise. A server that does not know the field stores nothing.
        if "store" not in named:
            fields["store"] = False
        return fields | {"input": self._asked} | self._limit("max_output_tokens", named)


def _carry_headers(event: Json, headers: Json) -> Json | None:
    """Where OpenAI puts its own for Codex."""
    if response := mapping(event.get("response")):
        return event | {"response": headers_at_top(response, mapping(response.get("headers")) | headers)}
    return headers_at_top(event, headers)


RESPONSES = Dialect(
    name="responses",
    paths=re.compile(r"/responses/?\Z"),
    path="/v1/responses",
    framing=NAMED_SSE,
    request_type=ResponsesRequest,
    question_type=ResponsesQuestion,
    reader=partial(ResponsesReader, ResponsesWriter()),
    error=CHAT.error,
    # Codex takes a stream of comments for idle. The SDKs skip this event, but only after `response.created`.
    keep_alive=NAMED_SSE.frame({"type": "keepalive"}),
    first_keep_alive=COMMENT,
    carry_headers=_carry_headers,
)
