"""OpenAI's Chat Completions, which most other providers speak too."""

import re
from functools import partial

from loopstop.dialects.base import Dialect
from loopstop.dialects.chat.reader import ChatReader
from loopstop.dialects.chat.request import ChatRequest
from loopstop.dialects.chat.writer import ChatWriter
from loopstop.dialects.codec import Json, encodable
from loopstop.dialects.questions import TAKES_OPENAI_EFFORT, Question
from loopstop.dialects.quirks import quirks_of
from loopstop.dialects.sse import COMMENT, SSE


class ChatQuestion(Question):
    thinking_rules = (
        ("", TAKES_OPENAI_EFFORT, {"reasoning_effort": "low"}),
        # These switches are the makers' own, and other hosts of the same models have others.
        (r"\.aliyuncs\.com\b", r"qwen", {"enable_thinking": False}),
        (r"\.(z\.ai|bigmodel\.cn|moonshot\.(ai|cn))\b", r"glm|kimi", {"thinking": {"type": "disabled"}}),
    )

    def _completed(self, fields: Json, host: str, named: set[str]) -> Json:
        if self._value("store"):
            fields.pop("metadata", None)  # OpenAI takes it only for what it stores
        return fields | {"messages": self._asked} | self._limit(quirks_of(host, self._model).limit_field, named)


def _error(status: int, code: str, message: str) -> Json:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": encodable(message), "type": kind, "param": None, "code": code}}


CHAT = Dialect(
    name="chat",
    paths=re.compile(r"/chat/completions/?\Z"),
    path="/v1/chat/completions",
    framing=SSE,
    request_type=ChatRequest,
    question_type=ChatQuestion,
    reader=partial(ChatReader, ChatWriter()),
    error=_error,
    keep_alive=COMMENT,
    first_keep_alive=COMMENT,
)
