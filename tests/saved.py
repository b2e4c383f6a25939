"""Made-up transcripts, in each format. A step is (tool, arguments, result)."""

import json

from tests.guard.scripts import prose

TASK = "Find the quarterly report."
LOOP = [("search", {"query": "quarterly report"}, "No results found.")] * 20


def assessment(pages):
    return [("read", {"page": page}, prose(page, 2)) for page in range(pages)]


def chat(steps, **fields):
    messages = [{"role": "user", "content": TASK}]
    for number, (tool, arguments, result) in enumerate(steps):
        call = {"id": f"c{number}", "type": "function", "function": {"name": tool, "arguments": json.dumps(arguments)}}
        messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": f"c{number}", "content": result})
    return {"messages": [*messages, {"role": "assistant", "content": "Done."}], **fields}


def responses(steps, **fields):
    items = [{"role": "user", "content": TASK}]
    for number, (tool, arguments, result) in enumerate(steps):
        items.append(
            {"type": "function_call", "call_id": f"c{number}", "name": tool, "arguments": json.dumps(arguments)}
        )
        items.append({"type": "function_call_output", "call_id": f"c{number}", "output": result})
    answer = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Done."}]}
    return {"input": [*items, answer], **fields}


def messages(steps, **fields):
    history = [{"role": "user", "content": TASK}]
    for number, (tool, arguments, result) in enumerate(steps):
        use = {"type": "tool_use", "id": f"c{number}", "name": tool, "input": arguments}
        outcome = {"type": "tool_result", "tool_use_id": f"c{number}", "content": result}
        history += [{"role": "assistant", "content": [use]}, {"role": "user", "content": [outcome]}]
    return {"messages": [*history, {"role": "assistant", "content": "Done."}], **fields}


def gemini(steps, **fields):
    contents = [{"role": "user", "parts": [{"text": TASK}]}]
    for tool, arguments, result in steps:
        call, outcome = {"name": tool, "args": arguments}, {"name": tool, "response": {"output": result}}
        contents.append({"role": "model", "parts": [{"functionCall": call}]})
        contents.append({"parts": [{"function_response": outcome}], "role": "user"})
    return {"contents": [*contents, {"role": "model", "parts": [{"text": "Done."}]}], **fields}


FORMATS = {"chat": chat, "responses": responses, "messages": messages, "gemini": gemini}


def json_lines(*values):
    return "".join(json.dumps(value) + "\n" for value in values)
