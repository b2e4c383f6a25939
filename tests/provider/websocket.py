"""The stand-in's Responses over WebSocket.

With `store: false` a response lives only on its connection, until the next one in its lane. A turn that fails evicts
the response that it continued.
"""

import asyncio
import json
from collections import defaultdict

from aiohttp import web

from tests.provider.script import Asked, Reply

HEADER_IN_MESSAGE = "ws_request_header_"
_LIMIT = {"type": "error", "error": {"code": "websocket_connection_limit_reached", "message": "60 minutes are over."}}
TIME_LIMIT = Reply(status=400, raw=[json.dumps(_LIMIT).encode()], fault="end")


class Socket:
    def __init__(self, request, headers):
        self.headers = headers  # of the handshake
        self.received = []  # each message
        self.sent = []
        self.response = web.WebSocketResponse(max_msg_size=0, decode_text=False)
        self.latest = {}  # by lane: a response's id, and the items up to its end
        self._request, self._lanes = request, defaultdict(asyncio.Lock)

    async def serve(self, converse):
        """`converse` answers one `Asked`, through `send`."""
        await self.response.prepare(self._request)
        turns = []
        try:
            async for message in self.response:
                self.received.append(message.data)
                if json.loads(message.data)["type"] == "response.create":
                    turns.append(asyncio.create_task(self._turn(converse, message.data)))
        finally:
            for turn in turns:
                turn.cancel()
        return self.response

    async def _turn(self, converse, body):
        fields = json.loads(body)
        moved = {
            name.removeprefix(HEADER_IN_MESSAGE).replace("_", "-"): value
            for name, value in fields.get("client_metadata", {}).items()
            if name.startswith(HEADER_IN_MESSAGE)
        }
        asked = Asked("GET", self._request.raw_path, self.headers | moved, body, fields, "responses", socket=self)
        async with self._lanes[fields.get("stream_id")]:
            asked.held = dict(self.latest.values())
            self.latest.pop(fields.get("stream_id"), None)
            try:
                await converse(asked)
            except (asyncio.CancelledError, ConnectionError):
                asked.left = True

    async def send(self, asked, reply, chunks, before_last):
        """`chunks` are server-sent events, or the body of an error."""
        events = [json.loads(chunk.rpartition(b"\ndata: ")[2]) for chunk in chunks]
        if reply.status != 200:
            code = "previous_response_not_found" if "previous_response_not_found" in reply.text else None
            events[0]["status"], events[0]["error"]["code"] = reply.status, events[0]["error"]["code"] or code
        if windows := _windows(reply.headers):
            events.insert(0, {"type": "codex.rate_limits", "rate_limits": windows})
        if model := reply.headers.get("openai-model"):
            events.insert(0, {"type": "response.metadata", "headers": {"openai-model": model}})
        lane = {"stream_id": asked.json["stream_id"]} if "stream_id" in asked.json else {}
        for number, event in enumerate(events, 1):
            if number == len(events) and before_last:
                before_last()
            self.sent.append(json.dumps(event | lane))
            await self.response.send_str(self.sent[-1])
            await asyncio.sleep(reply.gap if number < len(events) else 0)
        if reply.fault == "stall":
            await asyncio.Event().wait()
        if reply.fault == "reset":
            await asyncio.sleep(0.05)  # a reset discards what the other side has not read yet
            self._request.transport.abort()
        if reply.fault == "end":
            await self.response.close()


def _windows(headers):
    """What ChatGPT says in headers over HTTP."""
    windows = defaultdict(dict)
    for name, value in headers.items():
        if name.startswith(("x-codex-primary-", "x-codex-secondary-")):
            _, _, which, field = name.split("-", 3)
            windows[which][field.replace("-", "_")] = json.loads(value)
    return windows
