"""Gemini's `generateContent`, on Google's own API and on Vertex AI."""

import re
from functools import partial

from loopstop.dialects.base import Dialect
from loopstop.dialects.codec import Json, encodable
from loopstop.dialects.gemini.reader import GeminiReader
from loopstop.dialects.gemini.request import GeminiRequest
from loopstop.dialects.gemini.writer import GeminiWriter
from loopstop.dialects.questions import MAX_BUDGET, MAX_OUTPUT, Question
from loopstop.dialects.sse import SSE

_BLANK_LINE = b"\n\n"  # Google's SDK fails on a comment
_STATUSES = {
    401: "UNAUTHENTICATED",
    402: "FAILED_PRECONDITION",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    504: "DEADLINE_EXCEEDED",
}


class GeminiQuestion(Question):
    thinking_rules = (
        ("", r"gemini-2\.5", {"thinkingConfig": {"thinkingBudget": MAX_BUDGET}}),
        ("", r"gemini-[3-9]", {"thinkingConfig": {"thinkingLevel": "low"}}),
    )

    def _completed(self, fields: Json, host: str, named: set[str]) -> Json:
        thinking = {"thinkingConfig": fields.pop("thinkingConfig")} if "thinkingConfig" in fields else {}
        contents = [{"role": "user", "parts": [{"text": each["content"]} for each in self._asked]}]
        return fields | {"contents": contents, "generationConfig": {"maxOutputTokens": MAX_OUTPUT} | thinking}


def _error(status: int, code: str, message: str) -> Json:
    kind = _STATUSES.get(status, "UNAVAILABLE" if status >= 500 else "INVALID_ARGUMENT")
    reason = {"@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": code, "domain": "loopstop"}
    return {"error": {"code": status, "message": encodable(message), "status": kind, "details": [reason]}}


GEMINI = Dialect(
    name="gemini",
    paths=re.compile(
        r"/(?:models|tunedModels|endpoints)/(?P<model>[^:]{1,200}):(?P<action>(?:g|streamG)enerateContent)/?\Z"
    ),
    plain_action="generateContent",
    path="/v1beta/models/MODEL:generateContent",
    framing=SSE,
    request_type=GeminiRequest,
    question_type=GeminiQuestion,
    reader=partial(GeminiReader, GeminiWriter()),
    error=_error,
    keep_alive=_BLANK_LINE,
    first_keep_alive=_BLANK_LINE,
)
