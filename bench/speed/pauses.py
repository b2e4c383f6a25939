"""How long a large request keeps the proxy from serving others."""

import multiprocessing
import time
from contextlib import contextmanager
from functools import partial
from http.client import HTTPConnection

import psutil

from bench.speed import proxies, wire
from bench.speed.agents import agents_of
from bench.speed.provider import providing
from bench.speed.workloads import answering, calling, ending_in, reading, then_looping, with_tools

MB = 2**20
LOOP_STEPS = 12

# For each: its run, how many of that run's last requests are sent, and whether they are streamed.
CASES = {
    "a result of 58 MB": (partial(reading, 1, 58 * MB), 2, True),
    "a result of 58 MB, with an emoji": (lambda: ending_in("😀", reading(1, 58 * MB), 2), 2, True),
    "a task of 58 MB": (lambda: ending_in(reading(1, 58 * MB).messages[2]["content"], reading(1), 0), 2, True),
    "a history of 58 MB": (partial(reading, 58, MB), 2, True),
    "50,000 messages": (partial(reading, 25_000, 128), 2, True),
    "5,000 calls in a step": (partial(calling, 5000), 2, True),
    "5,000 tools, and a loop": (lambda: with_tools(then_looping(reading(1), LOOP_STEPS), 5000), LOOP_STEPS, True),
    "a call of 20 MB": (partial(calling, 1, 20 * MB), 2, False),
    "a streamed call of 1 MB": (partial(calling, 1, MB), 2, True),
    "an answer of 20 MB": (partial(answering, 20 * MB), 1, False),
    "a loop after 44 MB": (lambda: then_looping(reading(44, MB), LOOP_STEPS), LOOP_STEPS, True),
    "a loop after 2,000 steps": (lambda: then_looping(reading(2000), LOOP_STEPS), LOOP_STEPS, True),
    "a loop with results of 5 MB": (lambda: then_looping(reading(1), LOOP_STEPS, 5 * MB), LOOP_STEPS, True),
}


async def large(_):
    """Each opinion is STUCK, so a loop is folded, rescued and stopped. The last request is then sent again."""
    with proxies.loopstop("--config", "bench/speed/large.toml") as target, _bystander(target) as longest:
        for case, (make, count, stream) in CASES.items():
            run = make()
            for dialect in wire.DIALECTS:
                with providing([run], dialect, opinion="STUCK"):
                    async with agents_of(target, [run], dialect, stream) as agent:
                        bodies, cpu, longest.value = list(agent.requests_of(run, count)), target.cpu(), 0
                        for body in bodies:
                            if not await agent.ask(body):
                                break
                        if dialect != "websocket":
                            await agent.ask(body)
                        yield {
                            "case": case,
                            "dialect": dialect,
                            "longest pause ms": 1000 * longest.value,
                            "ms a request": 1000 * (target.cpu() - cpu) / agent.requests,
                            "steered": f"{agent.touched} of {agent.requests}",
                        }


@contextmanager
def _bystander(target):
    """Gives the longest pause so far, in seconds, of a client in a process of its own."""
    context = multiprocessing.get_context("spawn")
    longest = context.Value("d", -1, lock=False)
    process = context.Process(target=_keep_asking, args=(target.port, target.process.pid, longest), daemon=True)
    process.start()
    try:
        while longest.value < 0:
            time.sleep(0.01)
        yield longest
    finally:
        process.kill()
        process.join()


def _keep_asking(port, pid, longest):
    """A pause counts only as far as the proxy used CPU in it, so a busy machine adds little."""
    connection, proxy, before = HTTPConnection("127.0.0.1", port), psutil.Process(pid), None
    while True:
        connection.request("GET", "/healthz")
        connection.getresponse().read()
        now = time.monotonic(), sum(proxy.cpu_times()[:2])
        if before:
            longest.value = max(longest.value, min(now[0] - before[0], now[1] - before[1]))
        before = now
        time.sleep(0.005)
