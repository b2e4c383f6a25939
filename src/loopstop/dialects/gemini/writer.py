"""Writes the proxy's own answers in Gemini's format."""

from msgspec import Struct

from loopstop.dialects.codec import Json, encodable, encode, object_of
from loopstop.dialects.content import following
from loopstop.dialects.gemini.history import MODEL, UNSIGNED, answer_of
from loopstop.dialects.ids import make_id
from loopstop.dialects.reader import Rendered
from loopstop.dialects.sse import SSE
from loopstop.dialects.usage import never_zero
from loopstop.guard.history.steps import Answer
from loopstop.guard.spending.spend import Usage


class GeminiWriter(Struct, frozen=True):
    """Writes in the form that one request asked for."""

    model: str = ""
    stream: bool = False
    in_array: bool = False  # as a JSON array of chunks

    def rest(self, shown: str, written: str, ending: Answer, usage: Usage) -> Rendered:
        """One last chunk, after the text that was `shown`. `written` is the model's whole text."""
        text = encodable(following(shown, written, ending.text))
        calls: list[Json] = [
            {"functionCall": {"name": call.tool, "args": object_of(encodable(call.arguments).encode())}}
            for call in ending.calls
        ]
        if calls:
            calls[0]["thoughtSignature"] = UNSIGNED
        parts = [{"text": text}, *calls] if text or not calls else calls
        input_, output = never_zero(usage)
        counts = {"promptTokenCount": input_, "candidatesTokenCount": output, "totalTokenCount": input_ + output}
        chunk = {
            "candidates": [{"content": {"role": MODEL, "parts": parts}, "finishReason": "STOP", "index": 0}],
            "usageMetadata": counts,
            "modelVersion": self.model,
            "responseId": make_id("response"),
        }
        body = SSE.frame(chunk) if self.stream else encode([chunk] if self.in_array else chunk)
        return Rendered(body, Answer(shown + text, answer_of(calls).calls))
