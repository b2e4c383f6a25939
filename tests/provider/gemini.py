"""The stand-in's Gemini. Calls have no ids, and the first one of each answer is signed."""

import base64
import json
import os
import re
from itertools import groupby

from tests.provider.script import Said, check_order, fresh_id, require, words

PATH = re.compile(r"/models/([^/:]+):(generateContent|streamGenerateContent)")
UNSIGNED = "skip_thought_signature_validator"
_FIELDS = "contents systemInstruction tools toolConfig generationConfig safetySettings labels serviceTier cachedContent"


class Gemini:
    def __init__(self):
        self.signs = True  # models that do not think sign nothing
        self.caches = {}  # the names of the functions in each
        self._signers = {}  # the model that made each signature

    def read(self, asked):
        body = asked.json
        require(body.keys() <= set(_FIELDS.split()), f"unknown fields among {list(body)}")
        body["model"] = PATH.search(asked.path)[1]
        turns = list(_turns(body["contents"]))
        require(turns[0][0] == turns[-1][0] == "user", "contents must begin and end with the user")
        calls = []
        for index, (role, parts) in enumerate(turns):
            require(parts and all(parts), f"contents.{index} is empty")
            results = [part["functionResponse"] for part in parts if "functionResponse" in part]
            require([each["name"] for each in results] == calls, f"contents.{index}: results must equal the calls")
            kinds = "".join("r" if "functionResponse" in part else "t" for part in parts)
            require("rt" not in kinds, f"contents.{index}: text after a result")
            calls = [part["functionCall"]["name"] for part in parts if "functionCall" in part]
            require(role == "model" or not calls, f"contents.{index}: a call by the user")
            asked.history += _said(index, role, parts, results)
        check_order([said for said in asked.history if said.role != "user"])
        self._check_signatures(asked, turns)
        functions = [each["name"] for tool in body.get("tools", []) for each in tool.get("functionDeclarations", [])]
        calling = body.get("toolConfig", {}).get("functionCallingConfig", {})
        require(functions or not calling, "a function calling config needs functions")
        require(calling.get("mode") != "NONE" or "allowedFunctionNames" not in calling, "no names go with NONE")
        if "cachedContent" in body:
            require(not body.keys() & {"tools", "toolConfig", "systemInstruction"}, "these belong in the cache")
            functions = self.caches[body["cachedContent"]]
        asked.tools = [] if calling.get("mode") == "NONE" else functions
        asked.max_output = body.get("generationConfig", {}).get("maxOutputTokens")

    def _check_signatures(self, asked, turns):
        """Gemini 3 wants one on each step since the user last wrote."""
        is_current = self.signs and not re.match(r"gemini-[12]", asked.model)
        for role, parts in reversed(turns):
            is_current &= role == "model" or any("functionResponse" in part for part in parts)
            first = next((part for part in parts if "functionCall" in part), None)
            require(not (is_current and first) or "thoughtSignature" in first, "a call is missing its signature")
            for signature in {part.get("thoughtSignature", UNSIGNED) for part in parts} - {UNSIGNED}:
                require(base64.urlsafe_b64decode(signature) in self._signers, "corrupted thought signature")
                asked.reasoners.add(self._signers[base64.urlsafe_b64decode(signature)])

    def answer(self, asked, reply):
        parts = [{"text": reply.thinking, "thought": True}] * bool(reply.thinking)
        parts += [{"text": reply.text}] * bool(reply.text or not reply.calls)
        calls = [{"functionCall": {"name": call.name, "args": json.loads(call.written)}} for call in reply.calls]
        if calls and self.signs:
            self._signers[signature := os.urandom(100)] = asked.model
            calls[0]["thoughtSignature"] = base64.b64encode(signature).decode()
        usage = {"promptTokenCount": reply.input_tokens, "candidatesTokenCount": reply.output_tokens}
        return {
            "candidates": [_candidate(parts + calls) | {"finishReason": "STOP"}],
            "usageMetadata": usage | {"cachedContentTokenCount": reply.cached_tokens},
            "modelVersion": asked.model,
            "responseId": fresh_id("response"),
        }

    def events(self, asked, answer):
        so_far = {"usageMetadata": {"promptTokenCount": answer["usageMetadata"]["promptTokenCount"]}}
        for part in answer["candidates"][0]["content"]["parts"]:
            for piece in [part | {"text": word} for word in words(part["text"])] if "text" in part else [part]:
                yield _event(answer | so_far | {"candidates": [_candidate([piece])]})
        yield _event(answer | {"candidates": [_candidate([{"text": ""}]) | {"finishReason": "STOP"}]})

    def keep(self, asked, answer):
        """Gemini stores nothing."""

    def error(self, message):
        return {"error": {"code": 400, "message": message, "status": "INVALID_ARGUMENT"}}


def _turns(contents):
    """The SDK keeps a streamed answer as one content for each chunk."""
    for role, group in groupby(contents, lambda content: content.get("role", "user")):
        require(role in ("user", "model"), f"unknown role {role}")
        each_parts = [content["parts"] for content in group]
        if role == "model":
            yield role, [part for parts in each_parts for part in parts]
        else:
            yield from ((role, parts) for parts in each_parts)


def _said(index, role, parts, results):
    texts = [part["text"] for part in parts if "text" in part and not part.get("thought")]
    if role == "model":
        calls = [f"{index}.{number}" for number in range(sum("functionCall" in part for part in parts))]
        return [Said("assistant", "".join(texts).strip(), calls)]
    values = ("\n\n".join(map(str, result["response"].values())) for result in results)
    answers = [Said("tool", text, answers=f"{index - 1}.{number}") for number, text in enumerate(values)]
    return answers + [Said("user", text) for text in texts]


def _candidate(parts):
    return {"content": {"parts": parts, "role": "model"}, "index": 0}


def _event(data):
    return f"data: {json.dumps(data)}\r\n\r\n".encode()
