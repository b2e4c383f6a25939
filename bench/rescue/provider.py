"""One Chat Completions provider for both models. Their templates know no tools, so it lists those in the prompt, and
has llama.cpp's grammar hold each answer to one call. Which tool and which argument is the model's own choice.
"""

import json
import uuid

from aiohttp import ClientSession, web

MAX_ARGUMENT = 80  # characters


class Provider:
    def __init__(self, servers: dict[str, str], client: ClientSession) -> None:
        """`servers` has the origin of each model's llama.cpp."""
        self.takes_notices = True
        self._servers, self._client = servers, client
        self._known: dict[str, dict] = {}  # at temperature 0, a prompt has one answer under every condition

    async def complete(self, request: web.Request) -> web.Response:
        asked = await request.json()
        if not self.takes_notices and "[Loopstop notice]" in json.dumps(asked):
            return web.json_response({"error": {"message": "This provider takes no notices."}}, status=400)
        tools = {tool["function"]["name"]: tool["function"] for tool in asked["tools"]}
        body = {"model": asked["model"], "messages": _plain(asked["messages"], tools), "grammar": _grammar(tools)}
        if (key := json.dumps(body)) not in self._known:
            url = f"{self._servers[asked['model']]}/v1/chat/completions"
            async with self._client.post(url, json=body, raise_for_status=True) as answer:
                self._known[key] = await answer.json()
        completion = self._known[key]
        tool, _, argument = completion["choices"][0]["message"]["content"].partition('("')
        arguments = json.dumps({_argument_of(tools[tool]): argument.removesuffix('")')})
        call = {
            "id": f"call_{uuid.uuid4().hex}",
            "type": "function",
            "function": {"name": tool, "arguments": arguments},
        }
        choice = {"index": 0, "message": {"role": "assistant", "tool_calls": [call]}, "finish_reason": "tool_calls"}
        return web.json_response(completion | {"model": asked["model"], "choices": [choice]})


def _argument_of(tool: dict) -> str:
    return tool["parameters"]["required"][0]


def _grammar(tools: dict[str, dict]) -> str:
    return rf"""root ::= ({" | ".join(map(json.dumps, tools))}) "(\"" [^"\n]{{1,{MAX_ARGUMENT}}} "\")" """


def _plain(messages: list[dict], tools: dict[str, dict]) -> list[dict]:
    listed = [f'{name}("{_argument_of(tool)}"): {tool["description"]}' for name, tool in tools.items()]
    rules = "You answer questions with tools. Reply with exactly one call, and you will get its result. The tools:"
    plain = [{"role": "system", "content": "\n".join([rules, *listed])}]
    for message in messages:
        if message["role"] == "assistant":
            call = message["tool_calls"][0]["function"]
            [argument] = json.loads(call["arguments"]).values()
            plain.append({"role": "assistant", "content": f'{call["name"]}("{argument}")'})
        elif plain[-1]["role"] == "user":
            plain[-1]["content"] += f"\n\n{message['content']}"
        else:
            plain.append({"role": "user", "content": "Result: " * (message["role"] == "tool") + message["content"]})
    return plain
