"""Times the MCP relay: its start, and what it adds to a healthy call over each transport.

    python -m bench.mcp_relay

The server answers at once, so the difference between a direct call and a relayed one is the relay's own. The two take
turns, so that a change in the machine's load meets both.
"""

import asyncio
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import cache
from http.client import HTTPConnection
from pathlib import Path
from subprocess import DEVNULL, PIPE

import psutil

LOOPSTOP = (sys.executable, "-m", "loopstop")
SERVER = (sys.executable, __file__)
CALLS = {200: 3000, 20_000: 3000, 200_000: 500, 2_000_000: 100}  # by the size of the result, in bytes
STARTS = 15


def call(id, size, stream=False):
    params = {"name": "read", "arguments": {"size": size, "stream": stream}, "_meta": {"progressToken": id}}
    return json.dumps({"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params}).encode()


@cache
def result_of(size):
    line = 'def greet(name):\n    return f"Hello, {name}."\n'
    return json.dumps({"content": [{"type": "text", "text": (line * size)[:size]}], "isError": False}).encode()


def answer(request):
    return b'{"jsonrpc":"2.0","id":%d,"result":%b}' % (request["id"], result_of(request["params"]["arguments"]["size"]))


def serve_stdio():
    for line in sys.stdin.buffer:
        sys.stdout.buffer.write(answer(json.loads(line)) + b"\n")
        sys.stdout.buffer.flush()


async def serve_http():
    from aiohttp import web

    async def handle(incoming):
        request = await incoming.json()
        if not request["params"]["arguments"]["stream"]:
            return web.Response(body=answer(request), content_type="application/json")
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(incoming)
        await response.write(b"event: message\r\ndata: %b\r\n\r\n" % answer(request))
        return response

    runner = web.ServerRunner(web.Server(handle, access_log=None))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    print(runner.addresses[0][1], flush=True)
    await asyncio.Future()


def over_stdio(process):
    def ask(body):
        process.stdin.write(body + b"\n")
        process.stdin.flush()
        return process.stdout.readline()

    return ask


def over_http(port, path):
    connection = HTTPConnection("127.0.0.1", port)

    def ask(body):
        connection.request("POST", path, body, {"content-type": "application/json", "authorization": "Bearer a"})
        return connection.getresponse().read()

    return ask


def compare(name, direct, relayed, relay, stream=False):
    for size, calls in CALLS.items():
        times, cpu = ([], []), sum(psutil.Process(relay.pid).cpu_times()[:2])
        for id in range(calls):
            body, answers = call(id, size, stream), []
            for ask, taken in zip((direct, relayed), times, strict=True):
                start = time.perf_counter()
                answers.append(ask(body))
                taken.append((time.perf_counter() - start) * 1000)
            assert answers[0] == answers[1]
        cpu = (sum(psutil.Process(relay.pid).cpu_times()[:2]) - cpu) * 1000 / calls
        without, through = map(statistics.median, times)
        print(f"{name:12} {size:>10,} B  direct {without:6.2f}  added {through - without:6.2f}  CPU {cpu:6.2f} ms")


def time_start(name, command):
    """Until the first answer. The server is `cat`, which sends the line back."""
    times = []
    for _ in range(STARTS):
        start = time.perf_counter()
        with subprocess.Popen([*command, "--", "cat"], stdin=PIPE, stdout=PIPE) as process:
            assert over_stdio(process)(b"{}") == b"{}\n"
            times.append(time.perf_counter() - start)
    print(f"start {name}: {statistics.median(times):.2f} s at the median, {max(times):.2f} s at most")


def main():
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        os.environ["XDG_DATA_HOME"] = os.environ["XDG_CONFIG_HOME"] = folder

        def run(*command):
            process = stack.enter_context(subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL))
            stack.callback(process.terminate)
            return process

        time_start("alone", (*LOOPSTOP, "mcp"))
        time_start("with --config", (*LOOPSTOP, "mcp", "--config", Path(__file__).parents[1] / "config/loopstop.toml"))
        relay = run(*LOOPSTOP, "mcp", "--", *SERVER, "stdio")
        compare("stdio", over_stdio(run(*SERVER, "stdio")), over_stdio(relay), relay)

        port = int(run(*SERVER, "http").stdout.readline())
        config = Path(folder, "loopstop.toml")
        config.write_text(f'[embedder]\nbackend = "off"\n[mcp.bench]\nurl = "http://127.0.0.1:{port}/"\n')
        proxy = run(*LOOPSTOP, "serve", "--port", "0", "--config", config)
        proxy_port = int(re.search(rb":(\d+),", proxy.stdout.readline())[1])
        for name, stream in (("HTTP, JSON", False), ("HTTP, stream", True)):
            compare(name, over_http(port, "/"), over_http(proxy_port, "/mcp/bench"), proxy, stream)
        print(f"load: {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


if __name__ == "__main__":
    {"stdio": serve_stdio, "http": lambda: asyncio.run(serve_http()), "": main}["".join(sys.argv[1:])]()
