"""Requests and streams for the dialects' tests."""

import json

from loopstop.dialects import DIALECTS
from loopstop.dialects.base import Amendments
from tests.provider import Asked, Call, Reply
from tests.provider.chat import Chat
from tests.provider.messages import Messages
from tests.provider.responses import Responses

STAND_INS = {"chat": Chat, "responses": Responses, "messages": Messages}
CALLS = [Call("search", {"query": "naïve \u2028 café"}, "call_1"), Call("read", {}, "call_2")]
REPLY = Reply("Two things to do.", CALLS, "First think.", input_tokens=100, output_tokens=20, cached_tokens=60)
USER = {"role": "user", "content": "Find the report."}


def request_of(dialect, history=(USER,), **fields):
    body = {"model": "m", "input" if dialect == "responses" else "messages": history} | fields
    return DIALECTS[dialect].read("", json.dumps(body).encode())


def amended(request, host="localhost", **amendments):
    return json.loads(request.amend(Amendments(**amendments), host))


def answered(dialect, streamed, reply=REPLY):
    """The body that the stand-in would send."""
    provider = STAND_INS[dialect]()
    asked = Asked("POST", "", {}, b"", {"model": "m", "messages": [USER], "stream_options": {"include_usage": True}})
    answer = provider.answer(asked, reply)
    return b"".join(provider.events(asked, answer)) if streamed else json.dumps(answer).encode()


def frames(*events):
    return b"".join(b"data: %b\n\n" % (each if type(each) is bytes else json.dumps(each).encode()) for each in events)


def passing(reader, chunk):
    """What the reader lets pass once it has read this chunk."""
    reader.feed(chunk)
    return reader.take()


def read(request, *chunks, streamed=True, **amendments):
    """The reader after these chunks, and all that it gave the client."""
    reader = request.reader(Amendments(**amendments), streamed)
    passed = b"".join(passing(reader, chunk) for chunk in chunks)
    reader.close()
    return reader, passed + reader.release()


def meaning(answer):
    return answer.text.strip(), [(call.id, call.tool, json.loads(call.arguments)) for call in answer.calls]
