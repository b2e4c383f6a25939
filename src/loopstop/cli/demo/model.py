"""A scripted model behind the Chat Completions API. It is no language model: it follows a script."""

import contextlib
import json
import re
import uuid
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any

from aiohttp import web

from loopstop.guard.spending.spend import BYTES_PER_TOKEN
from loopstop.guard.wording.notices import FINISH_ARGUMENT, FINISH_TOOL

NAME, STRONGER = "scripted-demo-model", "scripted-stronger-model"
LOOPING_TASK = "Find the invoice for order 8841, and tell me its total."
HEALTHY_TASK = "Add up the payments in the March ledger."

Json = dict[str, Any]
Script = Callable[[Json], Json]  # from a request to the assistant's message


@contextlib.asynccontextmanager
async def scripted_model(script: Script) -> AsyncIterator[str]:
    """Serves on a free loopback port, and yields the base URL."""
    app = web.Application()
    app.router.add_post("/v1/chat/completions", partial(_complete, script))
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    finally:
        await runner.cleanup()


async def _complete(script: Script, request: web.Request) -> web.Response:
    asked = await request.json()
    is_opinion = request.headers.get("x-loopstop-aside") == "opinion"  # only a run that loops is asked about
    message = {"role": "assistant", "content": "STUCK"} if is_opinion else script(asked)
    prompt, completion = (len(json.dumps(part)) // BYTES_PER_TOKEN for part in (asked, message))
    finish_reason = "tool_calls" if "tool_calls" in message else "stop"
    choice = {"index": 0, "message": message, "finish_reason": finish_reason}
    usage = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
    head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "object": "chat.completion", "created": 0, "model": asked["model"]}
    return web.json_response(head | {"choices": [choice], "usage": usage})


def demo_script(asked: Json) -> Json:
    results = [message["content"] for message in asked["messages"] if message["role"] == "tool"]
    tools = [tool["function"]["name"] for tool in asked["tools"]]
    if asked["model"] == STRONGER:
        return calling("search_mail", query="order 8841")
    return _add_up(results) if asked["messages"][0]["content"] == HEALTHY_TASK else _never_give_up(results, tools)


def _never_give_up(results: list[str], tools: list[str]) -> Json:
    """Ignores notices, and searches for as long as it has the tool, unless it is shown the total."""
    if not results:
        return calling("get_order", order=8841)
    if total := re.search(r"\$[\d.]+\d", results[-1]):
        return {"role": "assistant", "content": f"The invoice for order 8841 comes to {total[0]}."}
    if "search_invoices" in tools:
        return calling("search_invoices", query="order 8841")
    answer = "Order 8841 is for two desk lamps and was shipped on 4 March. I found no invoice, so I have no total."
    return calling(FINISH_TOOL, **{FINISH_ARGUMENT: answer})


def _add_up(results: list[str]) -> Json:
    """Calls one tool again and again, with nearly the same arguments, and learns something each time."""
    pages = [json.loads(result) for result in results]
    if not pages or pages[-1]["more"]:
        return calling("read_ledger", month="March", page=len(pages) + 1)
    total = sum(amount for page in pages for amount in page["payments"].values())
    return {"role": "assistant", "content": f"The payments in March add up to ${total:,}."}


def calling(tool: str, **arguments: object) -> Json:
    function = {"name": tool, "arguments": json.dumps(arguments)}
    call = {"id": f"call_{uuid.uuid4().hex[:12]}", "type": "function", "function": function}
    return {"role": "assistant", "content": None, "tool_calls": [call]}
