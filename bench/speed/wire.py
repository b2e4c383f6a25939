"""Recorded Chat messages as requests and answers of each dialect.

A stream has an event for every four characters, or for every hundred in Gemini's, which sends a call whole.
"""

import uuid

from msgspec.json import decode, encode

MODEL = "gpt-4o-mini"
PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
DIALECTS = (*PATHS, "gemini", "websocket")
MAX_STREAMED = 2**21  # characters; a longer text comes in one event
TAG = "bench-answer-"  # followed by the number of the answer that the provider is to give


def _calls(message):
    return [
        (call["id"], call["function"]["name"], call["function"]["arguments"])
        for call in message.get("tool_calls") or ()
    ]


def _tokens(text, size=4):
    size = size if len(text) <= MAX_STREAMED else len(text)
    return [text[start : start + size] for start in range(0, len(text), size)]


def path(dialect, stream):
    action = "streamGenerateContent?alt=sse" if stream else "generateContent"
    return f"/v1beta/models/{MODEL}:{action}" if dialect == "gemini" else PATHS[dialect]


def entries(dialect, message):
    """One message as the entries that a history has for it."""
    role, text = message["role"], message.get("content") or ""
    if dialect == "chat":
        return [message]
    if dialect == "gemini":
        return [_content(message)]
    if dialect == "responses":
        if role == "tool":
            return [{"type": "function_call_output", "call_id": message["tool_call_id"], "output": text}]
        calls = [
            {"type": "function_call", "call_id": id_, "name": name, "arguments": text}
            for id_, name, text in _calls(message)
        ]
        return [{"role": role, "content": text}] * bool(text or not calls) + calls
    if role == "tool":
        return [
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": text}],
            }
        ]
    blocks = [
        {"type": "tool_use", "id": id_, "name": name, "input": decode(text)} for id_, name, text in _calls(message)
    ]
    blocks = [{"type": "text", "text": text}] * bool(text or not blocks) + blocks
    return [{"role": role if role in ("assistant", "system") else "user", "content": blocks}]


def _content(message):
    role, text = message["role"], message.get("content") or ""
    if role == "tool":
        return {"role": "user", "parts": [{"functionResponse": {"name": "tool", "response": {"output": text}}}]}
    calls = [
        {"functionCall": {"name": name, "args": decode(args)}, "thoughtSignature": id_.encode()}
        for id_, name, args in _calls(message)
    ]
    return {
        "role": "model" if role == "assistant" else role,
        "parts": [{"text": text}] * bool(text or not calls) + calls,
    }


def request(dialect, history, tools, answer, stream):
    tag = {"answer": f"{TAG}{answer}"}  # not as the end user, since different users' requests are not linked
    body, declared = {"model": MODEL, "stream": stream, "metadata": tag}, [tool["function"] for tool in tools]
    if dialect == "chat":
        usage = {"stream_options": {"include_usage": True}} if stream else {}
        return encode(body | {"tools": tools, "messages": history} | usage)
    if dialect == "responses":
        return encode(body | {"tools": [{"type": "function", **tool} for tool in declared], "input": history})
    if dialect == "gemini":
        system = {"parts": [part for entry in history if entry["role"] == "system" for part in entry["parts"]]}
        body = {"labels": tag, "tools": [{"functionDeclarations": declared}], "systemInstruction": system}
        return encode(body | {"contents": [entry for entry in history if entry["role"] != "system"]})
    declared = [{"name": tool["name"], "input_schema": tool.get("parameters", {})} for tool in declared]
    system = [block for entry in history if entry["role"] == "system" for block in entry["content"]]
    body |= {"max_tokens": 8192, "system": system, "tools": declared}
    return encode(body | {"messages": [entry for entry in history if entry["role"] != "system"]})


def answer(dialect, message, prompt):
    """The whole answer, and its events."""
    write = {"chat": _chat, "responses": _responses, "messages": _messages, "gemini": _gemini}[dialect]
    whole, events = write(message, prompt)
    if dialect == "gemini":
        return encode(whole), [b"data: %s\r\n\r\n" % encode(event) for event in events]
    if dialect == "chat":
        return encode(whole), [b"data: %s\n\n" % data for data in (*map(encode, events), b"[DONE]")]
    return encode(whole), [b"event: %s\ndata: %s\n\n" % (event["type"].encode(), encode(event)) for event in events]


def _chat(message, prompt):
    deltas = [{"role": "assistant"}, *({"content": token} for token in _tokens(message.get("content") or ""))]
    for index, (id_, name, text) in enumerate(_calls(message)):
        deltas.append({"tool_calls": [{"index": index, "id": id_, "type": "function", "function": {"name": name}}]})
        deltas += ({"tool_calls": [{"index": index, "function": {"arguments": token}}]} for token in _tokens(text))
    finish = {"index": 0, "finish_reason": "tool_calls" if _calls(message) else "stop"}
    usage = {"usage": {"prompt_tokens": prompt, "completion_tokens": len(deltas), "total_tokens": prompt + len(deltas)}}
    about = {"id": f"chatcmpl-{uuid.uuid4().hex}", "object": "chat.completion.chunk", "created": 1, "model": MODEL}
    choices = [*({"index": 0, "delta": delta, "finish_reason": None} for delta in deltas), finish | {"delta": {}}]
    events = [*(about | {"choices": [choice]} for choice in choices), about | {"choices": []} | usage]
    return about | {"object": "chat.completion", "choices": [finish | {"message": message}]} | usage, events


def _responses(message, prompt):
    about, output = {"id": f"resp_{uuid.uuid4().hex}", "object": "response", "model": MODEL}, []
    events = [{"type": "response.created", "response": about | {"status": "in_progress", "output": []}}]
    for index, entry in enumerate(entries("responses", message)):
        if "role" in entry:
            kind, text, empty = "output_text", entry["content"], {"content": []}
            item = entry | {
                "type": "message",
                "id": f"msg_{uuid.uuid4().hex}",
                "content": [{"type": kind, "text": text}],
            }
        else:
            kind, text, empty = "function_call_arguments", entry["arguments"], {"arguments": ""}
            item = entry | {"id": f"fc_{uuid.uuid4().hex}"}
        place = {"output_index": index, "item_id": item["id"], "content_index": 0}
        events.append({"type": "response.output_item.added", "output_index": index, "item": item | empty})
        events += ({"type": f"response.{kind}.delta", "delta": token} | place for token in _tokens(text))
        events.append({"type": "response.output_item.done", "output_index": index, "item": item})
        output.append(item)
    usage = {"input_tokens": prompt, "output_tokens": len(events), "total_tokens": prompt + len(events)}
    whole = about | {"status": "completed", "output": output, "usage": usage}
    events.append({"type": "response.completed", "response": whole})
    return whole, [event | {"sequence_number": number} for number, event in enumerate(events)]


def _messages(message, prompt):
    blocks = entries("messages", message)[0]["content"]
    about = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": MODEL}
    events = [
        {
            "type": "message_start",
            "message": about | {"content": [], "usage": {"input_tokens": prompt, "output_tokens": 1}},
        }
    ]
    for index, block in enumerate(blocks):
        if block["type"] == "text":
            empty, deltas = {"text": ""}, [{"type": "text_delta", "text": token} for token in _tokens(block["text"])]
        else:
            tokens = _tokens(encode(block["input"]).decode())
            empty, deltas = {"input": {}}, [{"type": "input_json_delta", "partial_json": token} for token in tokens]
        events.append({"type": "content_block_start", "index": index, "content_block": block | empty})
        events += ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        events.append({"type": "content_block_stop", "index": index})
    stop, output = {"stop_reason": "tool_use" if _calls(message) else "end_turn"}, {"output_tokens": len(events)}
    events += [{"type": "message_delta", "delta": stop, "usage": output}, {"type": "message_stop"}]
    return about | stop | {"content": blocks, "usage": {"input_tokens": prompt} | output}, events


def _gemini(message, prompt):
    def chunk(parts, output, **end):
        usage = {"promptTokenCount": prompt, "candidatesTokenCount": output, "totalTokenCount": prompt + output}
        candidate = {"content": {"role": "model", "parts": parts}, "index": 0} | end
        return {"candidates": [candidate], "usageMetadata": usage, "modelVersion": MODEL}

    parts = _content(message)["parts"]
    pieces = [{"text": text} for text in _tokens(message.get("content") or "", 100)]
    pieces += [part for part in parts if "functionCall" in part]
    events = [chunk([piece], 25 * number) for number, piece in enumerate(pieces, 1)]
    output = 25 * len(events)
    return chunk(parts, output, finishReason="STOP"), [*events, chunk([{"text": ""}], output, finishReason="STOP")]
