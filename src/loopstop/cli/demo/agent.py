"""An ordinary agent loop on Chat Completions. It knows nothing of Loopstop but a base URL."""

import json
from collections.abc import AsyncIterator, Callable
from typing import Any

from aiohttp import ClientSession
from msgspec import Struct

from loopstop.cli.demo.model import NAME

MAX_STEPS = 50

_LEDGER = (
    {"Alder Books": 120, "Birch Cafe": 85},
    {"Cedar Dental": 410, "Elm Florist": 64},
    {"Fir Garage": 275, "Hazel Inn": 530},
    {"Juniper Labs": 990, "Larch Music": 48},
    {"Maple News": 36, "Oak Pharmacy": 212},
    {"Pine Realty": 1450, "Rowan Shoes": 99},
    {"Spruce Taxi": 57, "Willow Yoga": 140},
)
_TOOLS: dict[str, Callable[..., str]] = {
    "get_order": lambda order: f"Order {order}: two desk lamps, shipped on 4 March.",
    "search_invoices": lambda query: "No invoices match.",
    "search_mail": lambda query: "From billing, 5 March: your invoice 2291 for order 8841 comes to $74.00.",
    "read_ledger": lambda month, page: json.dumps({"payments": _LEDGER[page - 1], "more": page < len(_LEDGER)}),
}


class AgentStep(Struct, frozen=True):
    """One answer of the model, and the result if it was a call."""

    said: str
    tokens: int
    result: str | None = None


async def work(base_url: str, key: str, task: str) -> AsyncIterator[AgentStep]:
    messages: list[Any] = [{"role": "user", "content": task}]
    tools = [{"type": "function", "function": {"name": name}} for name in _TOOLS]
    async with ClientSession(headers={"authorization": f"Bearer {key}"}, raise_for_status=True) as client:
        for _ in range(MAX_STEPS):
            asked = {"model": NAME, "messages": messages, "tools": tools}
            async with client.post(f"{base_url}/chat/completions", json=asked) as response:
                completion = await response.json()
            message, tokens = completion["choices"][0]["message"], completion["usage"]["total_tokens"]
            if not message.get("tool_calls"):
                yield AgentStep(message["content"], tokens)
                return
            [call] = message["tool_calls"]
            tool, arguments = call["function"]["name"], call["function"]["arguments"]
            result = _TOOLS[tool](**json.loads(arguments))
            messages += [message, {"role": "tool", "tool_call_id": call["id"], "content": result}]
            yield AgentStep(f"{tool} {arguments}", tokens, result)
