"""One Chat Completions provider for all the models."""

import asyncio
import json
import uuid

from aiohttp import web

from bench.rescue.models import STRONG, Models
from bench.rescue.prompts import message_of, next_call

RESCUER = "rescuer"  # the strong model under a second name, so that it can also take over its own runs
REJECTS_NOTICES = "x-rejects-notices"  # a request header
CHARACTERS_PER_TOKEN = 4


def provider(models: Models) -> web.Application:
    async def complete(request: web.Request) -> web.Response:
        asked = await request.json()
        text = json.dumps(asked["messages"])
        if REJECTS_NOTICES in request.headers and "[Loopstop notice]" in text:
            return web.json_response({"error": {"message": "This provider takes no notices."}}, status=400)
        if "x-loopstop-aside" in request.headers:
            # The opinion is scripted, since no task here calls for a loop.
            return _response(asked, {"role": "assistant", "content": "STUCK"}, len(text) // CHARACTERS_PER_TOKEN, 1)
        model = STRONG if asked["model"] == RESCUER else asked["model"]
        call, completion = await asyncio.to_thread(next_call, models, model, asked["messages"], asked["tools"])
        return _response(asked, message_of(call, asked["tools"]), completion.prompt_tokens, completion.output_tokens)

    app = web.Application()
    app.router.add_post("/v1/chat/completions", complete)
    return app


def _response(asked: dict, message: dict, prompt_tokens: int, output_tokens: int) -> web.Response:
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": output_tokens}
    return web.json_response({"id": uuid.uuid4().hex, "model": asked["model"], "choices": [choice], "usage": usage})
