"""Anthropic's Messages."""

import re
from functools import partial

from loopstop.dialects.base import Dialect, headers_at_top
from loopstop.dialects.codec import Json, encodable
from loopstop.dialects.messages.reader import MessagesReader
from loopstop.dialects.messages.request import MessagesRequest
from loopstop.dialects.messages.writer import MessagesWriter
from loopstop.dialects.questions import DEEPSEEK, MAX_OUTPUT, Question
from loopstop.dialects.sse import NAMED_SSE

_PING = NAMED_SSE.frame({"type": "ping"})
_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
}


class MessagesQuestion(Question):
    # Several of these reject any attempt to turn thinking off.
    thinking_rules = (
        ("", rf"claude-(fable|mythos|(opus|sonnet|haiku)-[5-9])|{DEEPSEEK}", {"output_config": {"effort": "low"}}),
    )

    def _completed(self, fields: Json, host: str, named: set[str]) -> Json:
        return fields | {"messages": self._asked, "max_tokens": MAX_OUTPUT}


def _error(status: int, code: str, message: str) -> Json:
    kind = _ERROR_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": encodable(message), "code": code}}


def _carry_headers(event: Json, headers: Json) -> Json | None:
    """The SDK's stream helper puts an event of its own in place of `message_stop`."""
    return headers_at_top(event, headers) if event.get("type") == "message_delta" else None


MESSAGES = Dialect(
    name="messages",
    paths=re.compile(r"/messages/?\Z"),
    path="/v1/messages",
    framing=NAMED_SSE,
    request_type=MessagesRequest,
    question_type=MessagesQuestion,
    reader=partial(MessagesReader, MessagesWriter()),
    error=_error,
    keep_alive=_PING,
    first_keep_alive=_PING,
    carry_headers=_carry_headers,
)
