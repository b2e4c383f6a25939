"""Requests as different agents send them."""

import json

from loopstop import frameworks
from loopstop.dialects import DIALECTS
from loopstop.guard.history.steps import Answer, Call
from loopstop.guard.policy import BALANCED

MARK = "[loopstop] The last 5 steps brought nothing new."
PARTIAL = "The ferry leaves from pier 4."
MARKED = f"{MARK}\n\n{PARTIAL}"
TEXT = {"type": "string"}
NUMBER = {"type": "integer"}


def record(**fields):
    """The schema of an object whose fields are all required."""
    return {"type": "object", "properties": fields, "required": list(fields)}


def request(*, system="Be brief.", task="When is the ferry?", tools=None, schema=None, history=(), **more):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": task}, *history]
    if tools:
        more["tools"] = [
            {"type": "function", "function": {"name": name, "parameters": parameters}}
            for name, parameters in tools.items()
        ]
    if schema is not None:
        more["response_format"] = {"type": "json_schema", "json_schema": {"name": "out", "schema": schema}}
    return DIALECTS["chat"].read("", json.dumps({"model": "m", "messages": messages, **more}).encode())


def calling(tool, **arguments):
    return Answer(calls=(Call("call_1", tool, json.dumps(arguments)),))


def ending(asked, policy=BALANCED, *, mark=MARK, text=PARTIAL, closing=None, library="OpenAI/Python 3"):
    return frameworks.ending(asked, {"user-agent": library}, policy, mark=mark, text=text, closing=closing)


def only_call(answer):
    (call,) = answer.calls
    return call.tool, json.loads(call.arguments)
