"""An agent on the official SDK's WebSocket. It sends only new items, and has nothing stored."""

import contextlib
import json

import openai
import pytest

from tests.provider.agent import TOOLS

DECLARED = [{"type": "function", "name": name, "parameters": {"type": "object"}} for name in TOOLS]
LAST = ("response.completed", "response.incomplete", "response.failed", "error")


class SocketAgent:
    def __init__(self, connection, options):
        self.connection = connection
        self.options = {"model": "gpt-4o-mini", "tools": DECLARED, "store": False} | options
        self.new = []  # the items of the next turn
        self.sent, self.received = [], []

    def say(self, text):
        self.new.append({"role": "user", "content": text})

    async def send(self, **more):
        self.sent.append(json.dumps({"type": "response.create", "input": self.new} | self.options | more).encode())
        await self.connection.send_raw(self.sent[-1].decode())

    async def hear(self):
        """The event that ends an answer. The calls in it are run."""
        while True:
            self.received.append((await self.connection.recv_bytes()).decode())
            if (event := self.connection.parse_event(self.received[-1])).type in LAST:
                break
        if event.type != "error":
            self.options["previous_response_id"] = event.response.id
            self.new = [_result(item) for item in event.response.output if item.type == "function_call"]
        return event

    async def step(self, **more):
        await self.send(**more)
        return await self.hear()

    async def run(self, task="Find the quarterly report.", limit=40):
        """Returns the text of the last answer."""
        self.say(task)
        for _ in range(limit):
            event = await self.step()
            assert event.type != "error", event
            if not self.new:
                break
        return event.response.output_text


def _result(call):
    output = TOOLS[call.name](json.loads(call.arguments))
    return {"type": "function_call_output", "call_id": call.call_id, "output": output}


@pytest.fixture
async def connect():
    """`await connect(proxy)`. Further keywords go into every `response.create`."""
    async with contextlib.AsyncExitStack() as stack:

        async def connect(proxy, *, key="sk-test", headers=None, path="/v1", **options):
            client = await stack.enter_async_context(openai.AsyncOpenAI(base_url=proxy.url + path, api_key=key))
            connecting = client.responses.connect(extra_headers=headers or {}, max_retries=0)
            return SocketAgent(await stack.enter_async_context(connecting), options)

        yield connect
