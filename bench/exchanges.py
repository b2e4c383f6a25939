"""Checks that recorded exchanges pass through the real proxy unchanged, however their bytes are split.

    python bench/exchanges.py EXCHANGES.jsonl.gz

Each line has `id`, `protocol` (chat, responses, messages or gemini), `request` (an object, or null), `status`,
`content_type` and `body`, and for Gemini its `path`. Exits 1 if any exchange differs, apart from the usage that the
proxy asks for and a notice of repetition, or if the overview's tokens and dollars, to the cent, are not those that
the exchanges report themselves.
"""

import argparse
import asyncio
import gzip
import json
import logging
import random
import re
import sys
import tempfile
from collections import Counter
from contextlib import asynccontextmanager, suppress
from decimal import Decimal
from itertools import pairwise

import aiohttp
from aiohttp import web

from loopstop.config import Options
from loopstop.dashboard.token import admin_token
from loopstop.dialects import DIALECTS
from loopstop.dialects.base import Amendments
from loopstop.proxy.server.serving import running
from loopstop.telemetry.log import configure_logging

PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
KEY = "sk-recorded"
NOTICE = "its history repeats a call, so the request got a notice"
PRICE = 100  # dollars for a million tokens of any kind, where the provider reports no cost; high, so that errors show


def load(path):
    with gzip.open(path) as lines:
        return [json.loads(line) for line in lines]


def is_stream(exchange):
    return re.match(r"\s*(data|event)?:", exchange["body"]) is not None


def request_of(exchange):
    """The recorded request, or a small one where none was recorded."""
    history = {"input" if exchange["protocol"] == "responses" else "messages": [{"role": "user", "content": "Hi."}]}
    return exchange["request"] or {"model": "unknown", "stream": is_stream(exchange)} | history


def split(body, chance):
    places = sorted(chance.sample(range(len(body)), min(len(body), chance.choice((1, 5, 40)))))
    return [body[start:end] for start, end in pairwise([0, *places, len(body)]) if start < end]


def assessment(exchange, chunks):
    request = DIALECTS[exchange["protocol"]].read("", json.dumps(request_of(exchange)).encode())
    reader = request.reader(Amendments(), is_stream(exchange))
    passed = b"".join(reader.take() for chunk in chunks if reader.feed(chunk))
    reader.close()
    return passed + reader.release(), reader.answers(), reader.usage, reader.broken, reader.handles


def without_usage_chunks(body):
    def is_usage(event):
        chunk = json.loads(event[5:]) if re.match(rb"data: ?\{", event) else {}
        return chunk.get("usage") and not chunk.get("choices")

    return b"".join(event for event in re.split(rb"(?<=\n\n)|(?<=\n\r\n)", body) if not is_usage(event))


def objects_in(exchange):
    texts = re.findall(r"^data: ?(.*)", exchange["body"], re.MULTILINE) if is_stream(exchange) else [exchange["body"]]
    for text in texts:
        with suppress(ValueError):
            if isinstance(found := json.loads(text, parse_float=Decimal), dict):
                yield found


def own_usage(exchange):
    """The tokens and dollars that an answer reports, read without the product's code. None if it reports no tokens."""
    usage = {}
    for each in objects_in(exchange):
        for holder in (each, each.get("message"), each.get("response"), each.get("x_groq")):
            if isinstance(holder, dict) and isinstance(holder.get("usage"), dict):
                usage |= {name: value for name, value in holder["usage"].items() if value is not None}
        usage |= each.get("usageMetadata", {})
    if exchange["protocol"] == "gemini":
        tokens = usage.get("totalTokenCount", 0)
    elif exchange["protocol"] == "messages":
        names = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens", "output_tokens")
        tokens = sum(part.get(name) or 0 for part in usage.get("iterations") or [usage] for name in names)
    else:
        parts = usage.get("prompt_tokens", usage.get("input_tokens", 0)) + usage.get(
            "completion_tokens", usage.get("output_tokens", 0)
        )
        tokens = max(parts, usage.get("total_tokens", 0))
    has_model = "path" in exchange or request_of(exchange).get("model")
    cost = usage.get("cost", Decimal(tokens * PRICE if has_model else 0) / 10**6)
    cost = usage.get("pydantic_ai_gateway", {}).get("cost_estimate", cost)
    cost = Decimal(usage["cost_in_usd_ticks"]) / 10**10 if "cost_in_usd_ticks" in usage else cost
    cost = cost["total_cost"] if isinstance(cost, dict) else cost
    if usage.get("is_byok"):
        cost += usage.get("cost_details", {}).get("upstream_inference_cost") or 0
    return (tokens, cost) if tokens and exchange["status"] == 200 else None


class Playback:
    """The provider's side: answers with the current exchange, in random pieces."""

    def __init__(self, chance):
        self.exchange = None
        self.got = []
        self._chance = chance

    async def answer(self, request):
        if "x-loopstop-aside" in request.headers:  # nobody recorded an opinion
            return web.Response(status=503)
        self.got.append(await request.read())
        kind = self.exchange["content_type"]
        response = web.StreamResponse(status=self.exchange["status"], headers={"content-type": kind})
        await response.prepare(request)
        for chunk in split(self.exchange["body"].encode(), self._chance):
            await response.write(chunk)
            await asyncio.sleep(0)
        return response


async def faults_of(exchange, http, origin, playback, key):
    request, body = request_of(exchange), exchange["body"].encode()
    sent = json.dumps(request).encode()
    playback.exchange, playback.got = exchange, []
    headers = {"authorization": f"Bearer {key}", "content-type": "application/json"}
    path = exchange.get("path") or PATHS[exchange["protocol"]]
    async with http.post(origin + path, data=sent, headers=headers) as response:
        status, received = response.status, await response.read()

    options = request.get("stream_options") or {}
    may_ask = exchange["protocol"] == "chat" and request.get("stream") and not options.get("include_usage")
    asking = request | {"stream_options": options | {"include_usage": True}}
    faults = []
    if response.headers.get("x-loopstop-action") == "notice":
        faults.append(NOTICE)
    elif not playback.got or any(got != sent and not (may_ask and json.loads(got) == asking) for got in playback.got):
        faults.append("the request changed")
    if (status, received) != (exchange["status"], without_usage_chunks(body) if may_ask else body):
        faults.append("the answer changed")
    return faults


@asynccontextmanager
async def proxy_before(playback, **settings):
    app = web.Application(client_max_size=2**28)
    app.router.add_post("/{path:.*}", playback.answer)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        with tempfile.TemporaryDirectory() as folder:
            overrides = {"embedder": {"backend": "off"}, "dashboard": {"token_file": f"{folder}/token"}} | settings
            upstream = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
            async with running(
                Options(upstream=upstream, port=0, db=f"{folder}/store.db", overrides=overrides)
            ) as proxy:
                yield proxy
    finally:
        await runner.cleanup()


async def check_relaying(exchanges, chance, splits):
    playback, passed, total, is_right = Playback(chance), Counter(), Counter(), True
    async with proxy_before(playback) as proxy, aiohttp.ClientSession() as http:
        for exchange in exchanges:
            faults = await faults_of(exchange, http, proxy.url, playback, f"sk-{exchange['id']}")
            body = exchange["body"].encode()
            whole = assessment(exchange, [body])
            if any(assessment(exchange, split(body, chance)) != whole for _ in range(splits)):
                faults.append("the reading depends on the splits")
            if faults:
                print(f"{exchange['id']}: {'; '.join(faults)}")
            is_right &= faults in ([], [NOTICE])
            total[exchange["protocol"]] += 1
            passed[exchange["protocol"]] += not faults
    for protocol in total:
        print(f"{protocol}: {passed[protocol]} of {total[protocol]} passed")
    return is_right


async def spend_in_overview(exchanges, chance):
    playback, prices = Playback(chance), {"*": {"input": PRICE, "output": PRICE}}
    async with proxy_before(playback, prices=prices) as proxy, aiohttp.ClientSession() as http:
        for exchange in exchanges:
            await faults_of(exchange, http, proxy.url, playback, KEY)
        headers = {"authorization": f"Bearer {admin_token(proxy.config)}"}
        async with http.get(f"{proxy.url}/loopstop/api/overview", headers=headers) as response:
            return (await response.json())["spend"]


async def check_spend(exchanges, chance):
    """An answer that reports no usage is charged by an estimate, and so is left out."""
    reporting = list(filter(own_usage, exchanges))
    usages = list(map(own_usage, reporting))
    own = f"{sum(tokens for tokens, _ in usages):,} tokens and ${sum(cost for _, cost in usages):.2f}"
    spend = await spend_in_overview(reporting, chance)
    shown = f"{spend['tokens']:,} tokens and ${spend['dollars']:.2f}"
    print(f"{len(reporting)} exchanges report {own}; the overview has {shown}")
    return own == shown


async def main(args):
    configure_logging(logging.CRITICAL)
    chance, exchanges = random.Random(args.seed), load(args.exchanges)
    return int(not all([await check_relaying(exchanges, chance, args.splits), await check_spend(exchanges, chance)]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("exchanges")
    parser.add_argument("--splits", type=int, default=20, help="random splits of each answer")
    parser.add_argument("--seed", type=int, default=0)
    sys.exit(asyncio.run(main(parser.parse_args())))
