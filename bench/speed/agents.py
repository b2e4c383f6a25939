"""Agents that play runs against a proxy, one request a step, and note what they see."""

import asyncio
import itertools
import time
import uuid
from collections import defaultdict
from contextlib import asynccontextmanager

import aiohttp
from msgspec.json import decode

from bench.speed import wire
from bench.speed.workloads import numbered_answers

_PREVIOUS = b'"previous_response_id":"PREVIOUS",'


class Agents:
    def __init__(self, http, target, runs, dialect, stream):
        self._http, self._target, self._dialect, self._stream = http, target, dialect, stream
        self._steps = defaultdict(list)
        for number, (run, at) in numbered_answers(runs).items():
            self._steps[id(run)].append((number, at))
        self._runs = itertools.cycle(runs)
        self.headers_of_run = dict
        self.reset()

    def reset(self):
        self.requests = self.bytes = self.touched = 0
        self.first_bytes = []  # seconds from each request to the start of its answer

    def requests_of(self, run, last=0):
        """All, or so many of the last. Each time it is played, a run has an opening of its own."""
        history, done = wire.entries(self._dialect, {"role": "system", "content": f"Run {uuid.uuid4()}"}), 0
        for number, at in self._steps[id(run)][-last:]:
            history += (entry for message in run.messages[done:at] for entry in wire.entries(self._dialect, message))
            done = at
            yield self._request(history, run.tools, number)

    def _request(self, history, tools, number):
        return wire.request(self._dialect, history, tools, number, self._stream)

    async def ask(self, body, headers=None):
        """True unless the run was ended."""
        url, sent = f"http://127.0.0.1:{self._target.port}{wire.path(self._dialect, self._stream)}", time.perf_counter()
        async with self._http.post(url, data=body, headers=headers) as response:
            await response.content.readany()
            self.first_bytes.append(time.perf_counter() - sent)
            while await response.content.readany():
                pass
        return self._count(body, response.headers.get("x-loopstop-action", "pass"))

    def _count(self, body, action):
        self.requests, self.bytes = self.requests + 1, self.bytes + len(body)
        self.touched += action != "pass"
        return action not in ("finish", "stop")

    async def play(self, runs=None, seconds=float("inf"), every=0.0, only=None):
        """Play this many runs, or for this long, with a request at most `every` so many seconds. Or `only` these."""
        until = time.monotonic() + seconds
        for run in itertools.islice(only or self._runs, runs):
            headers = self.headers_of_run()
            for body in self.requests_of(run):
                if (began := time.monotonic()) > until:
                    return
                if not await self.ask(body, headers):
                    break
                if every:
                    await asyncio.sleep(began + every - time.monotonic())

    async def cpu_of(self, count, **how):
        """Seconds of the proxy's CPU while `count` agents play at once."""
        self.reset()
        before = self._target.cpu()
        await asyncio.gather(*(self.play(**how) for _ in range(count)))
        return self._target.cpu() - before


class SocketAgents(Agents):
    """Each run has a WebSocket, on which a turn brings only its new items. No header says what the guard did."""

    def __init__(self, http, target, runs):
        super().__init__(http, target, runs, "responses", stream=True)
        self._sockets = {}  # by task: the socket, and its latest response

    def _request(self, history, tools, number):
        start = self._unanswered(history)
        body = super()._request(history[start:], tools, number)
        history[:] = [None]  # the provider holds all that
        return b'{"type":"response.create",%b%b' % (_PREVIOUS if start else b"", body[1:])

    @staticmethod
    def _unanswered(history):
        if history[0]:
            return 0
        is_answer = (item.get("role") == "assistant" or item.get("type") == "function_call" for item in history[1:])
        return 1 + sum(itertools.takewhile(bool, is_answer))

    async def ask(self, body, headers=None):
        socket, previous = self._sockets.get(asyncio.current_task(), (None, ""))
        if _PREVIOUS not in body[:100]:
            if socket:
                await socket.close()
            url = f"http://127.0.0.1:{self._target.port}{wire.path(self._dialect, self._stream)}"
            socket = await self._http.ws_connect(url, headers=headers, max_msg_size=0, decode_text=False)
        await socket.send_frame(body.replace(b"PREVIOUS", previous.encode(), 1), aiohttp.WSMsgType.TEXT)
        while b'"response.completed"' not in (event := (await socket.receive()).data):
            if b'"type":"error"' in event:
                raise SystemExit(event)
        self._sockets[asyncio.current_task()] = socket, decode(event)["response"]["id"]
        return self._count(body, "stop" if b"[loopstop]" in event else "pass")


@asynccontextmanager
async def agents_of(target, runs, dialect="chat", stream=True):
    headers = {"authorization": "Bearer sk-bench", "content-type": "application/json", **dict(target.headers)}
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=600)
    async with aiohttp.ClientSession(
        connector=connector, headers=headers, timeout=timeout, raise_for_status=True
    ) as http:
        yield (
            SocketAgents(http, target, runs) if dialect == "websocket" else Agents(http, target, runs, dialect, stream)
        )
