"""The stand-in's socket: routing, pacing and faults."""

import asyncio
import contextlib
import gzip
import inspect
import json
import re
from dataclasses import replace

import zstandard
from aiohttp import web

from tests.provider.chat import Chat
from tests.provider.clouds import EVENT_STREAM, Bedrock, Cloud, cloud_at, frame
from tests.provider.gemini import PATH, Gemini
from tests.provider.messages import Messages
from tests.provider.responses import Responses, unfinished
from tests.provider.script import Asked, NoThreadError, RejectedError, Reply, event, fresh_id, require
from tests.provider.websocket import Socket

_DECOMPRESS = {"gzip": gzip.decompress, "zstd": lambda body: zstandard.decompress(body, 2**28)}


class Provider:
    """`async with Provider() as provider`. `provider.url` is a base URL, with `/v1`."""

    def __init__(self, script=None):
        self.script = script or [Reply("Hello.")]
        self.opinion = lambda asked: Reply("STUCK")  # the script for the proxy's requests for an opinion
        self.rule = lambda asked: None  # a further rule, which rejects a request by `require`
        self.asked = []  # every other request, in order
        self.opinions = []
        self.warm_ups = []  # those with `generate: false`...
        self.warm_up = Reply()  # ...and the reply to each
        self.sockets = []
        self.handshake_status = 101  # for a WebSocket
        self.rejections = []  # the message of each 400 for a broken rule
        self._answered = 0
        self._dialects = {"chat": Chat(), "responses": Responses(), "messages": Messages()}
        self._dialects |= {"bedrock": Bedrock(), "vertex": Cloud(), "gemini": Gemini()}

    async def __aenter__(self):
        app = web.Application(client_max_size=2**28)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, auto_decompress=False, shutdown_timeout=0.05
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=4096).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    @property
    def gemini(self):
        return self._dialects["gemini"]

    def hold_responses(self, histories):
        """Take up stored responses of another stand-in: the items up to each one's end, by its id."""
        self._dialects["responses"].histories |= histories

    async def _handle(self, request):
        headers = {name.lower(): value for name, value in request.headers.items()}
        asked = Asked(request.method, request.raw_path, headers, await request.read())
        if "upgrade" in headers:
            return await self._upgrade(request, headers)
        (self.opinions if asked.is_for_opinion else self.asked).append(asked)
        found = re.search(r"/(?:(chat)/completions|(responses|messages))$", request.path)
        asked.dialect = (found[1] or found[2]) if found and request.method == "POST" else ""
        asked.dialect = asked.dialect or cloud_at(request.raw_path.partition("?")[0])
        if PATH.search(request.path):
            asked.dialect = "gemini"
        try:
            return await (self._converse(request, asked) if asked.dialect else self._other(request, asked))
        except (asyncio.CancelledError, ConnectionError):
            asked.left = True
            raise

    async def _upgrade(self, request, headers):
        if self.handshake_status != 101:
            return web.Response(status=self.handshake_status, text="No WebSocket.", headers={"location": self.url})

        async def converse(asked):
            (self.warm_ups if asked.is_warm_up else self.asked).append(asked)
            await self._converse(request, asked)

        self.sockets.append(socket := Socket(request, headers))
        socket.response.headers["x-reasoning-included"] = "true"
        return await socket.serve(converse)

    async def _other(self, request, asked):
        answer = self._dialects["responses"].answers.get(request.path.rpartition("/")[2])
        if answer and "stream" in request.query:
            return await _send(
                request, asked, Reply(), [event({"type": "response.completed", "response": answer})], True
            )
        if "/converse" in request.path:  # Bedrock's other format, for which a script gives the very bytes
            reply = await self._reply(asked)
            return await _send(request, asked, reply, reply.raw, request.path.endswith("-stream"))
        if request.path.endswith("/embeddings"):
            tokens = len(asked.body) // 4
            answer = {
                "object": "list",
                "data": [{"object": "embedding", "index": 0, "embedding": [0.6, 0.8]}],
                "model": json.loads(asked.body)["model"],
                "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
            }
        elif request.path.endswith("/responses/compact"):
            item = {"type": "compaction", "id": fresh_id("cmp"), "encrypted_content": fresh_id("sealed")}
            answer = {"id": fresh_id("resp"), "output": [item], "usage": {"input_tokens": 9, "output_tokens": 1}}
        elif re.search(r"/(completions|generations|transcriptions)$", request.path):
            answer = {"usage": {"input_tokens": 7, "output_tokens": 40}}
        elif request.path.endswith(":embedContent"):
            answer = {"usageMetadata": {"promptTokenCount": 11}}
        elif request.path.endswith("/interactions"):
            answer = {"usage": {"total_input_tokens": 11, "total_output_tokens": 5}}
        elif "/count-tokens" in request.path:
            answer = {"inputTokens": 7, "input_tokens": 7}
        elif request.path.endswith("/models"):
            answer = {"object": "list", "data": [{"id": "scripted", "object": "model"}]}
        reply = Reply(status=200 if answer else 404)
        return await _send(request, asked, reply, [json.dumps(answer or {"error": {"message": "not found"}}).encode()])

    async def _converse(self, request, asked):
        dialect = self._dialects[asked.dialect]
        try:
            asked.json = json.loads(_DECOMPRESS.get(asked.headers.get("content-encoding"), bytes)(asked.body))
            dialect.read(asked)
            require(not re.search(r"_loopstop[0-9a-f]", json.dumps(asked.json)), "an id that the provider never gave")
            self.rule(asked)
        except NoThreadError:
            error = {"type": "not_found_error", "message": "no thread", "details": {"error_code": "thread_not_found"}}
            return web.json_response({"type": "error", "error": error}, status=404)
        except (RejectedError, ValueError, LookupError, TypeError, AttributeError) as error:
            self.rejections.append(repr(error))
            reply = Reply(repr(error), status=400)
        else:
            reply = self.warm_up if asked.is_warm_up else await self._reply(asked)
        await asyncio.sleep(reply.delay)
        streamed = bool(isinstance(asked.json, dict) and asked.json.get("stream")) and reply.status == 200
        streamed |= bool("alt=sse" in request.query_string or asked.socket) and reply.status == 200
        if reply.raw is not None:
            return await _send(request, asked, reply, reply.raw, streamed)
        if reply.status != 200:
            return await _send(request, asked, reply, [json.dumps(dialect.error(reply.text)).encode()])
        reply = _filled(asked, reply)
        asked.usage = {"input": reply.input_tokens, "output": reply.output_tokens}
        answer = dialect.answer(asked, reply) | reply.fields
        answer["usageMetadata" if asked.dialect == "gemini" else "usage"] |= reply.usage
        if answer.get("background"):  # it goes on without the client
            dialect.keep(asked, answer)
        shown = unfinished(answer, "queued") if answer.get("background") else answer
        chunks = list(dialect.events(asked, answer)) if streamed else [json.dumps(shown).encode()]
        if reply.fault:
            if asked.dialect == "bedrock":
                error = frame("modelStreamErrorException", {"message": "the model failed"}, "exception")
            else:
                error = event(dialect.error("the model failed"), named=asked.dialect not in ("chat", "gemini"))
            chunks = chunks[: reply.after] + {"garbage": [b"\xff\x00<html>\n\n"], "error": [error]}.get(reply.fault, [])
            return await _send(request, asked, reply, chunks, streamed)
        return await _send(request, asked, reply, chunks, streamed, before_last=lambda: dialect.keep(asked, answer))

    async def _reply(self, asked):
        script = self.opinion if asked.is_for_opinion else self.script
        if not callable(script):
            self._answered += 1
            return script[min(self._answered, len(script)) - 1]
        reply = script(asked)
        return await reply if inspect.isawaitable(reply) else reply


def _filled(asked, reply):
    """The reply with its ids and its usage, and within the request's output limit."""
    calls = [replace(call, id=call.id or fresh_id("call")) for call in reply.calls]
    text = reply.text[: asked.max_output * 4] if asked.max_output else reply.text
    written = len(text) + len(reply.thinking) + sum(len(call.written) for call in calls)
    output = reply.output_tokens or written // 4 + 1
    held = asked.held.get(asked.json.get("previous_response_id"), ())
    input_tokens = reply.input_tokens or (len(asked.body) + sum(len(json.dumps(item)) for item in held)) // 4
    output_tokens = min(output, asked.max_output or output)
    return replace(reply, text=text, calls=calls, input_tokens=input_tokens, output_tokens=output_tokens)


async def _send(request, asked, reply, chunks, streamed=False, before_last=None):
    if asked.socket:
        return await asked.socket.send(asked, reply, chunks, before_last)
    stream_type = EVENT_STREAM if asked.path.startswith("/model/") else "text/event-stream"
    kind = {"content-type": stream_type if streamed else "application/json"}
    response = web.StreamResponse(status=reply.status, headers=kind | reply.headers)
    if not (streamed or reply.fault):
        response.content_length = sum(map(len, chunks))
    await response.prepare(request)
    for number, chunk in enumerate(chunks, 1):
        if number == len(chunks) and before_last:
            before_last()
        asked.sent += chunk
        await response.write(chunk)
        if number < len(chunks):
            await asyncio.sleep(reply.gap)
    if reply.fault == "stall":
        await asyncio.Event().wait()
    if reply.fault == "reset":
        await asyncio.sleep(0.05)  # a reset discards what the other side has not read yet
        request.transport.abort()
    with contextlib.suppress(ConnectionError):
        await response.write_eof()
    return response
