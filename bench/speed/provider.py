"""A scripted provider in a process of its own. It gives the answer whose number the request carries."""

import asyncio
import multiprocessing
import re
import uuid
from contextlib import contextmanager, suppress
from itertools import accumulate

import uvloop
from aiohttp import WSMsgType, web
from msgspec.json import encode

from bench.speed import wire
from bench.speed.workloads import numbered_answers

PORT = 9100
_NUMBER = re.compile(rb"%s(\d+)" % wire.TAG.encode())


@contextmanager
def providing(runs, dialect="chat", gap=0.0, opinion="WORKING"):
    """`gap` is the time between a stream's events, in seconds."""
    context = multiprocessing.get_context("spawn")
    ready = context.Event()
    process = context.Process(target=_main, args=(runs, dialect, gap, opinion, ready), daemon=True)
    process.start()
    try:
        if not ready.wait(300):
            raise SystemExit("the scripted provider did not start")
        yield
    finally:
        process.kill()
        process.join()


def _main(*arguments):
    uvloop.run(_serve(*arguments))


async def _serve(runs, dialect, gap, opinion, ready):
    dialect = "responses" if dialect == "websocket" else dialect
    sizes = {id(run): [0, *accumulate(len(encode(message)) for message in run.messages)] for run in runs}
    answers = {
        number: wire.answer(dialect, run.messages[at], sizes[id(run)][at] // 4)
        for number, (run, at) in numbered_answers(runs).items()
    }
    opinion = wire.answer(dialect, {"role": "assistant", "content": opinion}, 1000)

    async def converse(request):
        socket = web.WebSocketResponse(compress=False, max_msg_size=0, decode_text=False)
        await socket.prepare(request)
        async for message in socket:
            own_id = f'"resp_{uuid.uuid4().hex}'.encode()
            for event in answers[int(_NUMBER.search(message.data)[1])][1]:
                await socket.send_frame(
                    event.partition(b"data: ")[2].strip().replace(b'"resp_', own_id), WSMsgType.TEXT
                )
        return socket

    async def reply(request):
        if "upgrade" in request.headers:
            return await converse(request)
        body = await request.content.read()
        whole, events = opinion if "x-loopstop-aside" in request.headers else answers[int(_NUMBER.search(body)[1])]
        if b'"stream":true' not in body and ":stream" not in request.path:
            return web.Response(body=whole, content_type="application/json")
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        with suppress(ConnectionError):
            await response.prepare(request)
            for event in events:
                await response.write(event)
                if gap:
                    await asyncio.sleep(gap)
        return response

    runner = web.ServerRunner(web.Server(reply, access_log=None))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", PORT, backlog=4096).start()
    ready.set()
    await asyncio.Event().wait()
