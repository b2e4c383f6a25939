"""Agents that play runs against a proxy, one request a step, and note what they see."""

import asyncio
import itertools
import time
import uuid
from collections import defaultdict
from contextlib import asynccontextmanager

import aiohttp

from bench.speed import wire
from bench.speed.workloads import numbered_answers


class Agents:
    def __init__(self, http, target, runs, dialect, stream):
        self._http, self._target, self._dialect, self._stream = http, target, dialect, stream
        self._steps = defaultdict(list)
        for number, (run, at) in numbered_answers(runs).items():
            self._steps[id(run)].append((number, at))
        self._runs = itertools.cycle(runs)
        self.reset()

    def reset(self):
        self.requests = self.bytes = self.touched = 0
        self.first_bytes = []  # seconds from each request to the start of its answer
        self.longest_pause = 0.0  # inside an answer

    def requests_of(self, run):
        """Each time it is played, a run has an opening of its own."""
        history, done = wire.entries(self._dialect, {"role": "system", "content": f"Run {uuid.uuid4()}"}), 0
        for number, at in self._steps[id(run)]:
            history += (entry for message in run.messages[done:at] for entry in wire.entries(self._dialect, message))
            done = at
            yield wire.request(self._dialect, history, run.tools, number, self._stream)

    async def ask(self, body):
        """True unless the run was ended."""
        url, sent = f"http://127.0.0.1:{self._target.port}{wire.path(self._dialect, self._stream)}", time.perf_counter()
        async with self._http.post(url, data=body) as response:
            await response.content.readany()
            self.first_bytes.append((last := time.perf_counter()) - sent)
            while await response.content.readany():
                self.longest_pause = max(self.longest_pause, -last + (last := time.perf_counter()))
        action = response.headers.get("x-loopstop-action", "pass")
        self.requests, self.bytes = self.requests + 1, self.bytes + len(body)
        self.touched += action != "pass"
        return action not in ("finish", "stop")

    async def play(self, runs=None, seconds=float("inf"), every=0.0):
        """Play this many runs, or for this long, with a request at most `every` so many seconds."""
        until = time.monotonic() + seconds
        for run in itertools.islice(self._runs, runs):
            for body in self.requests_of(run):
                if (began := time.monotonic()) > until:
                    return
                if not await self.ask(body):
                    break
                if every:
                    await asyncio.sleep(began + every - time.monotonic())

    async def cpu_of(self, count, **how):
        """Seconds of the proxy's CPU while `count` agents play at once."""
        self.reset()
        before = self._target.cpu()
        await asyncio.gather(*(self.play(**how) for _ in range(count)))
        return self._target.cpu() - before


@asynccontextmanager
async def agents_of(target, runs, dialect="chat", stream=True):
    headers = {"authorization": "Bearer sk-bench", "content-type": "application/json", **dict(target.headers)}
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=600)
    async with aiohttp.ClientSession(
        connector=connector, headers=headers, timeout=timeout, raise_for_status=True
    ) as http:
        yield Agents(http, target, runs, dialect, stream)
