"""The stand-in's Responses. It holds an answer and its items only if the answer was sent to its end."""

from collections import ChainMap
from itertools import pairwise

from tests.provider.script import Said, check_order, event, fresh_id, require, text_in, words


class Responses:
    def __init__(self):
        self.answers = {}
        self.histories = {}  # by response or conversation id
        self._items = {}

    def read(self, asked):
        body = asked.json
        require(not (body.get("previous_response_id") and body.get("conversation")), "both kinds of state")
        require(asked.socket or not body.keys() & {"type", "stream_id", "generate"}, "a field of the WebSocket")
        require(body.get("max_output_tokens", 16) >= 16, "max_output_tokens is below 16")
        context = self._context(asked)
        declared = [*body.get("tools", []), *(tool for item in context for tool in item.get("tools", []))]
        require(declared or body.get("tool_choice", "auto") == "auto", "tool_choice needs tools")
        require(all(item.get("type") != "compaction_trigger" for item in context[:-1]), "the trigger must be last")
        for item in context:
            kind = item.get("type", "message")
            if kind in ("additional_tools", "configuration_update", "compaction_trigger"):
                continue
            if kind == "reasoning":
                asked.reasoners.add(item.get("encrypted_content"))
            if kind == "compaction":
                asked.history.append(Said("system", item["encrypted_content"]))
            elif kind == "agent_message":
                asked.history.append(Said("user", text_in(item["content"])))
            elif kind.endswith("_output"):
                asked.history.append(Said("tool", text_in(item["output"]), answers=item["call_id"]))
            elif item.get("role", "assistant") != "assistant":
                asked.history.append(Said(item["role"].replace("developer", "system"), text_in(item["content"])))
            else:
                if not asked.history or asked.history[-1].role != "assistant":
                    asked.history.append(Said("assistant"))
                asked.history[-1].text += text_in(item["content"]) if kind == "message" else ""
                asked.history[-1].calls += [item["call_id"]] if "call_id" in item else []
        check_order(asked.history)
        tools = [tool.get("name", tool["type"]) for group in declared for tool in group.get("tools", [group])]
        asked.tools = [] if body.get("tool_choice") == "none" else tools
        asked.max_output = body.get("max_output_tokens")

    def _context(self, asked):
        body, histories = asked.json, ChainMap(asked.held, self.histories)
        previous = body.get("previous_response_id")
        require(not previous or previous in histories, f"previous_response_not_found: {previous}")
        items = body.get("input", [])
        items = [{"role": "user", "content": items}] if isinstance(items, str) else items
        for item in items:
            known = "id" not in item or item["id"] in self._items or body.get("store") is False
            require(known, f"item not found: {item.get('id')}")
        for item, following in pairwise([*items, {}]):
            if item.get("type") == "reasoning":
                require(following.get("id"), f"{item['id']} was sent without the item that followed it")
        resolved = [self._items[item["id"]] if item.get("type") == "item_reference" else item for item in items]
        return histories.get(previous or _conversation(body), []) + resolved

    def answer(self, asked, reply):
        compaction = {"type": "compaction", "id": fresh_id("cmp"), "encrypted_content": fresh_id("sealed")}
        output = [compaction] if asked.is_for_compaction else _output(reply, asked.model)
        return {
            "id": fresh_id("resp"),
            "object": "response",
            "created_at": 1_700_000_000,
            "status": "completed",
            "background": asked.json.get("background", False),
            "model": asked.json["model"],
            "output": [item | {"status": "completed"} for item in output],
            "error": None,
            "parallel_tool_calls": True,
            "tool_choice": asked.json.get("tool_choice", "auto"),
            "tools": asked.json.get("tools", []),
            "usage": {
                "input_tokens": reply.input_tokens,
                "input_tokens_details": {"cached_tokens": reply.cached_tokens},
                "output_tokens": reply.output_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": reply.input_tokens + reply.output_tokens,
            },
        }

    def events(self, asked, answer):
        events = [("created", {"response": unfinished(answer, "in_progress")})]
        for index, item in enumerate(answer["output"]):
            events += _item_events(index, item)
        for number, (kind, fields) in enumerate([*events, ("completed", {"response": answer})]):
            yield event({"type": f"response.{kind}", "sequence_number": number} | fields)

    def keep(self, asked, answer):
        if asked.socket:
            asked.socket.latest[asked.json.get("stream_id")] = answer["id"], self._context(asked) + answer["output"]
        if asked.json.get("store") is False:
            return
        self.answers[answer["id"]] = answer
        self._items |= {item["id"]: item for item in answer["output"]}
        history = self.histories[answer["id"]] = self._context(asked) + answer["output"]
        if conversation := _conversation(asked.json):
            self.histories[conversation] = history

    def error(self, message):
        return {"type": "error", "error": {"message": message, "type": "invalid_request_error", "code": None}}


def _output(reply, model):
    output = []
    if reply.thinking:
        summary = [{"type": "summary_text", "text": reply.thinking}]
        output.append({"type": "reasoning", "id": fresh_id("rs"), "summary": summary, "encrypted_content": model})
    if reply.text:
        content = [{"type": "output_text", "text": reply.text, "annotations": []}]
        output.append({"type": "message", "id": fresh_id("msg"), "role": "assistant", "content": content})
    for call in reply.calls:
        named = {"call_id": call.id, "name": call.name} | ({"namespace": call.namespace} if call.namespace else {})
        if call.custom:
            output.append({"type": "custom_tool_call", "id": fresh_id("ctc"), "input": call.written} | named)
        else:
            output.append({"type": "function_call", "id": fresh_id("fc"), "arguments": call.written} | named)
    return output


def unfinished(answer, status):
    return answer | {"status": status, "output": [], "usage": None}


def _conversation(body):
    conversation = body.get("conversation")
    return conversation["id"] if isinstance(conversation, dict) else conversation


def _item_events(index, item):
    place = {"item_id": item["id"], "output_index": index}
    empty = {"message": {"content": []}, "reasoning": {"summary": []}, "function_call": {"arguments": ""}}
    started = {"status": "in_progress"}
    yield "output_item.added", {"output_index": index, "item": item | empty.get(item["type"], {}) | started}
    if item["type"] == "function_call":
        yield from (("function_call_arguments.delta", place | {"delta": word}) for word in words(item["arguments"]))
        yield "function_call_arguments.done", place | {"name": item["name"], "arguments": item["arguments"]}
    elif item["type"] in empty:
        if item["type"] == "message":
            part, parts, text = item["content"][0], "content_part", "output_text"
            place |= {"content_index": 0, "logprobs": []}
        else:
            part, parts, text = item["summary"][0], "reasoning_summary_part", "reasoning_summary_text"
            place |= {"summary_index": 0}
        yield f"{parts}.added", place | {"part": part | {"text": ""}}
        yield from ((f"{text}.delta", place | {"delta": word}) for word in words(part["text"]))
        yield f"{text}.done", place | {"text": part["text"]}
        yield f"{parts}.done", place | {"part": part}
    yield "output_item.done", {"output_index": index, "item": item}
