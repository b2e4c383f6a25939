"""Tool calls as plain text, which both models can read: the tools are listed in the prompt, and a grammar holds each
answer to one call. Which tool and which argument is the model's own choice.
"""

import json
import uuid

from bench.rescue.models import Completion, Models
from bench.rescue.tasks import Call

MAX_ARGUMENT = 80  # characters
RULES = "You answer questions with tools. Reply with exactly one call, and you will get its result. The tools:"


def next_call(models: Models, model: str, messages: list[dict], tools: list[dict]) -> tuple[Call, Completion]:
    names = " | ".join(json.dumps(tool["function"]["name"]) for tool in tools)
    grammar = rf"""root ::= ({names}) "(" ([0-9]{{1,9}} | "\"" [^"\n]{{1,{MAX_ARGUMENT}}} "\"") ")" """
    completion = models.complete(model, _plain(messages, tools), grammar)
    tool, _, argument = completion.text.partition("(")
    return Call(tool, argument.removesuffix(")").strip('"')), completion


def message_of(call: Call, tools: list[dict]) -> dict:
    function = {"name": call.tool, "arguments": json.dumps({_parameters(tools)[call.tool]: call.argument})}
    return {"role": "assistant", "tool_calls": [{"id": uuid.uuid4().hex, "type": "function", "function": function}]}


def call_in(message: dict) -> Call:
    function = message["tool_calls"][0]["function"]
    return Call(function["name"], *json.loads(function["arguments"]).values())


def result_of(message: dict, text: str) -> dict:
    return {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": text}


def _parameters(tools: list[dict]) -> dict[str, str]:
    return {tool["function"]["name"]: tool["function"]["parameters"]["required"][0] for tool in tools}


def _plain(messages: list[dict], tools: list[dict]) -> list[dict]:
    parameters, functions = _parameters(tools), [tool["function"] for tool in tools]
    listed = [f"{each['name']}({parameters[each['name']]}): {each['description']}" for each in functions]
    plain = [{"role": "system", "content": "\n".join([RULES, *listed])}]
    for message in messages:
        if message["role"] == "assistant":
            tool, argument = call_in(message)
            text = f"{tool}({argument})" if argument.isdigit() else f'{tool}("{argument}")'
            plain.append({"role": "assistant", "content": text})
        elif plain[-1]["role"] == "user":
            plain[-1]["content"] += f"\n\n{message['content']}"
        else:
            plain.append({"role": "user", "content": "Result: " * (message["role"] == "tool") + message["content"]})
    return plain
