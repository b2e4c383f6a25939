"""The stand-in's Messages. A thinking block is signed with everything that came before it."""

import json
import re

from tests.provider.script import NoThreadError, Said, check_order, digest, event, fresh_id, require, text_in, words


class Messages:
    def __init__(self):
        self._threads = {}  # each as a whole request, by the id of its last answer
        self._continued = set()

    def read(self, asked):
        body = self._whole(asked.json)
        require(body.get("messages") and "max_tokens" in body, "messages and max_tokens are required")
        require(body.get("tools") or "tool_choice" not in body, "tool_choice is only allowed with tools")
        choice = body.get("tool_choice", {"type": "auto"})
        if budget := body.get("thinking", {}).get("budget_tokens"):
            require(1024 <= budget < body["max_tokens"], "budget_tokens must be from 1024 to below max_tokens")
            require(choice["type"] in ("auto", "none"), "thinking does not go with a forced tool")
        _check_roles([message["role"] for message in body["messages"]])
        for index, message in enumerate(body["messages"]):
            blocks = _blocks(message["content"])
            require(blocks or message["role"] == "system", f"messages.{index} is empty")
            for block in blocks:
                require(block["type"] != "text" or block["text"].strip(), f"messages.{index}: blank text block")
                if block["type"] == "thinking":
                    require(block.get("signature"), f"messages.{index}: thinking without a signature")
                    model, _, signature = block["signature"].rpartition(" ")
                    is_bound = signature == _signature(body, index, block["thinking"])
                    require(is_bound, f"messages.{index}: the prefix of thinking has changed")
                    asked.reasoners.add(model)
            asked.history += _said(message["role"], blocks)
        check_order(asked.history)
        asked.tools = [] if choice["type"] == "none" else [tool["name"] for tool in body.get("tools", [])]
        asked.max_output = body["max_tokens"]

    def _whole(self, body):
        """The request with what its thread holds."""
        if not (previous := body.get("thread", {}).get("previous_message_id")):
            return body
        if previous not in self._threads:
            raise NoThreadError
        require(previous not in self._continued, "thread_already_continued")
        require(not body.keys() & {"system", "tools"}, "a thread keeps its system prompt and its tools")
        held = self._threads[previous]
        return held | body | {"messages": held["messages"] + body["messages"]}

    def answer(self, asked, reply):
        content, body = [], self._whole(asked.json)
        if reply.thinking:
            signature = f"{asked.model} {_signature(body, len(body['messages']), reply.thinking)}"
            content.append({"type": "thinking", "thinking": reply.thinking, "signature": signature})
        if reply.text:
            content.append({"type": "text", "text": reply.text})
        for call in reply.calls:
            content.append({"type": "tool_use", "id": call.id, "name": call.name, "input": json.loads(call.written)})
        return {
            "id": fresh_id("msg"),
            "type": "message",
            "role": "assistant",
            "model": asked.json["model"],
            "content": content,
            "stop_reason": "tool_use" if reply.calls else "end_turn",
            "stop_sequence": None,
            "usage": {
                "input_tokens": reply.input_tokens - reply.cached_tokens,
                "cache_read_input_tokens": reply.cached_tokens,
                "output_tokens": reply.output_tokens,
            },
        }

    def events(self, asked, answer):
        checks = {"safeguard_results": answer.pop("safeguard_results")} if "safeguard_results" in answer else {}
        start = answer | {"content": [], "stop_reason": None, "usage": answer["usage"] | {"output_tokens": 1}}
        yield event({"type": "message_start", "message": start})
        for index, block in enumerate(answer["content"]):
            empty, deltas = _pieces(block)
            yield event({"type": "content_block_start", "index": index, "content_block": block | empty})
            yield from (event({"type": "content_block_delta", "index": index, "delta": delta}) for delta in deltas)
            yield event({"type": "content_block_stop", "index": index})
        stop = {"stop_reason": answer["stop_reason"], "stop_sequence": None}
        usage = {"output_tokens": answer["usage"]["output_tokens"]}
        yield event({"type": "message_delta", "delta": stop | checks, "usage": usage})
        yield event({"type": "message_stop"})

    def keep(self, asked, answer):
        if thread := asked.json.get("thread"):
            whole = self._whole(asked.json)
            held = {name: whole[name] for name in whole.keys() & {"system", "tools"}}
            said = {"role": "assistant", "content": answer["content"]}
            self._threads[answer["id"]] = held | {"messages": [*whole["messages"], said]}
            self._continued.add(thread.get("previous_message_id"))

    def error(self, message):
        return {"type": "error", "error": {"type": "invalid_request_error", "message": message}}


def _check_roles(roles):
    turns = [role for role in roles if role != "system"]
    require(all(role == ("user", "assistant")[index % 2] for index, role in enumerate(turns)), "roles must alternate")
    order = "".join(role[0] for role in roles)
    require(not re.search("^s|as|su", order), "a system message must follow the user and precede an answer")


def _blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _said(role, blocks):
    for block in blocks:
        if block["type"] == "tool_result":
            yield Said("tool", text_in(block.get("content")), answers=block["tool_use_id"])
        elif role != "assistant":
            yield Said(role, block.get("text", ""))
    if role == "assistant":
        yield Said(role, text_in(blocks).strip(), [block["id"] for block in blocks if block["type"] == "tool_use"])


def _signature(body, count, thinking):
    messages = [_meaning(message["content"]) for message in body["messages"][:count]]
    return digest([_meaning(body.get("system", [])), _meaning(body.get("tools", [])), messages, thinking])


def _meaning(content):
    """Without what a client may change freely: cache marks, and a text as a string or a block."""
    return [
        {
            name: _meaning(value) if name == "content" else value
            for name, value in block.items()
            if name != "cache_control"
        }
        for block in _blocks(content)
    ]


def _pieces(block):
    if block["type"] == "text":
        return {"text": ""}, [{"type": "text_delta", "text": word} for word in words(block["text"])]
    if block["type"] == "thinking":
        deltas = [{"type": "thinking_delta", "thinking": word} for word in words(block["thinking"])]
        signature = {"type": "signature_delta", "signature": block["signature"]}
        return {"thinking": "", "signature": ""}, [*deltas, signature]
    written = json.dumps(block["input"])
    return {"input": {}}, [{"type": "input_json_delta", "partial_json": word} for word in words(written)]
