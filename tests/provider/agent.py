"""A plain tool-calling agent on the official SDKs and their stream helpers."""

import json
import random
import string
from dataclasses import dataclass

import anthropic
import httpx2
import openai

from tests.provider.clouds import MODELS
from tests.provider.script import Call

DIALECTS = ("chat", "responses", "messages")
_FIELDS = {"type": "object", "properties": {"query": {"type": "string"}, "page": {"type": "integer"}}}
_SCHEMAS = {"final_answer": {"type": "object", "properties": {"answer": {"type": "string"}}, "required": ["answer"]}}
# Building one for each client would take longer than most tests.
_TLS = httpx2.create_ssl_context()


def read(arguments):
    """A different page of made-up words for each call."""
    letters = random.Random(json.dumps(arguments))
    return " ".join("".join(letters.choices(string.ascii_lowercase, k=7)) for _ in range(40))


TOOLS = {"search": lambda arguments: "No results found.", "read": read}


@dataclass
class Heard:
    """One answer, as the SDK gave it."""

    text: str
    calls: list[Call]
    final: object  # the SDK's own completion, response or message
    headers: httpx2.Headers

    @property
    def action(self):
        return self.headers.get("x-loopstop-action")


class Agent:
    """`tools` maps each name to a function from arguments to text. `options` go into every request.

    On Responses, `state` says how the history is kept: "echo" sends it all, "chain" sends
    `previous_response_id`, "reference" sends messages by id, and "conversation" names one. On Messages,
    "thread" has the provider hold it.
    """

    def __init__(
        self, origin, dialect="chat", *, stream=False, tools=TOOLS, key="sk-test", headers=None, state="echo", **options
    ):
        self.dialect, self.stream, self.tools, self.state = dialect, stream, tools, state
        self.options = {"model": "gpt-4o-mini"} | options
        self.history = []  # what the next request will carry
        self.thread = None
        self.heard = []
        self.sent = []  # the body of each request
        self.replies = []  # and its HTTP response
        hooks = {"response": [self._note]}
        http = self.http = httpx2.AsyncClient(verify=_TLS, trust_env=False, event_hooks=hooks)
        settings = {"api_key": key, "default_headers": headers, "max_retries": 0, "timeout": 20, "http_client": http}
        if dialect == "gemini":
            self.client = _gemini_client(origin, key, headers, http)
        elif dialect == "messages":
            self.client = anthropic.AsyncAnthropic(base_url=origin, **settings)
        elif dialect == "bedrock":
            self.client = anthropic.AsyncAnthropicBedrock(base_url=origin, aws_region="us-east-1", **settings)
        elif dialect == "vertex":
            place = {"project_id": "team", "region": "us-east5", "access_token": settings.pop("api_key")}
            self.client = anthropic.AsyncAnthropicVertex(base_url=f"{origin}/v1", **place, **settings)
        else:
            self.client = openai.AsyncOpenAI(base_url=f"{origin}/v1", **settings)
        if dialect in MODELS:
            self.dialect, self.options = "messages", {"model": MODELS[dialect]} | options
        if self.dialect == "messages":
            self.options = {"max_tokens": 8192} | self.options
        if state == "conversation":
            self.options["conversation"] = f"conv_{id(self)}"

    async def run(self, task="Find the quarterly report.", limit=40):
        """Work on the task until an answer has no call, or for `limit` answers. Returns the last."""
        self.say(task)
        for _ in range(limit):
            heard = await self.step()
            if not heard.calls:
                break
        return heard

    def say(self, text):
        """On Messages, the text shares a turn with the results before it."""
        if self.dialect == "messages" and self.history and isinstance(self.history[-1]["content"], list):
            last = self.history[-1]
            if last["role"] == "user":
                self.history[-1] = last | {"content": [*last["content"], {"type": "text", "text": text}]}
                return
        content = {"parts": [{"text": text}]} if self.dialect == "gemini" else {"content": text}
        self.history.append({"role": "user"} | content)

    async def step(self):
        """Ask once, and run the calls."""
        final, text, calls = await getattr(self, f"_ask_{self.dialect}")()
        self.heard.append(Heard(text, calls, final, self.replies[-1].headers))
        self._add_results([(call.id, self.tools[call.name](call.arguments)) for call in calls])
        return self.heard[-1]

    async def close(self):
        await self.http.aclose()

    async def _note(self, response):
        self.sent.append(response.request.content)
        self.replies.append(response)

    def _declared(self, declare):
        return {"tools": [declare(name, _SCHEMAS.get(name, _FIELDS)) for name in self.tools]} if self.tools else {}

    async def _ask_chat(self):
        tools = self._declared(
            lambda name, schema: {"type": "function", "function": {"name": name, "parameters": schema}}
        )
        request = {"messages": self.history} | tools | self.options
        if self.stream:
            async with self.client.chat.completions.stream(**request) as stream:
                final = await stream.get_final_completion()
        else:
            final = await self.client.chat.completions.create(**request)
        message = final.choices[0].message
        echo = {"role": "assistant", "content": message.content}
        if reasoning := getattr(message, "reasoning_content", None):
            echo["reasoning_content"] = reasoning
        calls = []
        for call in message.tool_calls or []:
            function = {"name": call.function.name, "arguments": call.function.arguments}
            echo.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
            calls.append(_call(call.id, **function))
        self.history.append(echo)
        return final, message.content or "", calls

    async def _ask_responses(self):
        tools = self._declared(
            lambda name, schema: {"type": "function", "name": name, "parameters": schema, "strict": False}
        )
        request = {"input": self.history} | tools | self.options
        if self.stream:
            async with self.client.responses.stream(**request) as stream:
                final = await stream.get_final_response()
        else:
            final = await self.client.responses.create(**request)
        if self.state in ("chain", "conversation"):
            self.history = []
            self.options |= {"previous_response_id": final.id} if self.state == "chain" else {}
        else:
            for item in final.output:
                by_id = self.state == "reference" and item.type in ("message", "reasoning")
                self.history.append({"type": "item_reference", "id": item.id} if by_id else _plain(item))
        calls = [
            _call(item.call_id, item.name, item.arguments) for item in final.output if item.type == "function_call"
        ]
        return final, final.output_text, calls

    async def _ask_messages(self):
        tools = self._declared(lambda name, schema: {"name": name, "input_schema": schema})
        request = {"messages": self.history} | tools | self.options
        if self.state == "thread":
            final = await self._ask_thread(request)
        elif self.stream:
            async with self.client.messages.stream(**request) as stream:
                final = await stream.get_final_message()
        else:
            final = await self.client.messages.create(**request)
        said = {"role": "assistant", "content": [_plain(block) for block in final.content]}
        self.history = [] if self.state == "thread" else [*self.history, said]
        calls = [Call(block.name, block.input, block.id) for block in final.content if block.type == "tool_use"]
        return final, "".join(block.text for block in final.content if block.type == "text"), calls

    async def _ask_thread(self, request):
        messages = request.pop("messages")
        self.thread = self.thread or self.client.beta.messages.thread(**request)
        if not self.stream:
            return await self.thread.send(*messages)
        async with self.thread.stream(*messages) as stream:
            return await stream.get_final_message()

    async def _ask_gemini(self):
        config = dict(self.options, automatic_function_calling={"disable": True})
        if self.tools and "cached_content" not in config:
            functions = [{"name": name, "parameters": _SCHEMAS.get(name, _FIELDS)} for name in self.tools]
            config["tools"] = [{"function_declarations": functions}]
        request = {"model": config.pop("model"), "contents": self.history, "config": config}
        if self.stream:
            chunks = [chunk async for chunk in await self.client.models.generate_content_stream(**request)]
        else:
            chunks = [await self.client.models.generate_content(**request)]
        assert chunks[-1].candidates[0].finish_reason, "the stream broke off"
        contents = [chunk.candidates[0].content for chunk in chunks]
        self.history += [content.model_dump(exclude_none=True) for content in contents]  # as the SDK's chats keep it
        parts = [part for content in contents for part in content.parts if not part.thought]
        calls = [Call(call.name, call.args, call.name) for part in parts if (call := part.function_call)]
        return chunks[-1], "".join(part.text or "" for part in parts), calls

    def _add_results(self, results):
        if self.dialect == "gemini":
            parts = [{"function_response": {"name": name, "response": {"output": text}}} for name, text in results]
            self.history += [{"role": "user", "parts": parts}] * bool(parts)
        elif self.dialect == "chat":
            self.history += [{"role": "tool", "tool_call_id": id_, "content": text} for id_, text in results]
        elif self.dialect == "responses":
            self.history += [{"type": "function_call_output", "call_id": id_, "output": text} for id_, text in results]
        elif results:
            blocks = [{"type": "tool_result", "tool_use_id": id_, "content": text} for id_, text in results]
            self.history.append({"role": "user", "content": blocks})


def _gemini_client(origin, key, headers, http):
    """On Vertex AI if the key is an access token."""
    from google import genai  # slow to import, and few tests need it
    from google.oauth2.credentials import Credentials

    options = {"base_url": origin, "headers": headers, "httpx_async_client": http}
    options |= {name: {"verify": _TLS, "ssl": _TLS} for name in ("client_args", "async_client_args")}
    if key.startswith("ya29."):
        place = {"project": "team", "location": "us-east5", "credentials": Credentials(key)}
        return genai.Client(vertexai=True, http_options=options, **place).aio
    return genai.Client(api_key=key, vertexai=False, http_options=options).aio


def _plain(model):
    return model.model_dump(mode="json", exclude_none=True, warnings=False)


def _call(id_, name, arguments):
    try:
        return Call(name, json.loads(arguments), id_)
    except ValueError:
        return Call(name, arguments, id_)
