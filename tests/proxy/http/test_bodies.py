"""Uploads that stall are given up on, and the bodies that the process holds are bounded."""

import asyncio
import gzip
import json
import zlib
from contextlib import closing

import aiohttp
import pytest
import zstandard

from loopstop.engine.cancellation import CancelScope
from loopstop.proxy.http import bodies, protocol
from tests.provider import Reply

CHAT = "/v1/chat/completions"
COMPRESSORS = {"gzip": gzip.compress, "deflate": zlib.compress, "zstd": zstandard.compress}


def question(size):
    return json.dumps({"model": "gpt-4o-mini", "messages": [{"role": "user", "content": "Hi."}]}).encode().ljust(size)


def head(path, length):
    lines = f"POST {path} HTTP/1.1", "Host: localhost", "Authorization: Bearer sk-test", f"Content-Length: {length}"
    return "\r\n".join([*lines, "", ""]).encode()


async def in_chunks(body):
    yield body


@pytest.fixture
async def upload():
    """Sends these bytes on a connection of their own, and leaves it open."""
    writers = []

    async def upload(proxy, data):
        reader, writer = await asyncio.open_connection("127.0.0.1", int(proxy.url.rpartition(":")[2]))
        writers.append(writer)
        writer.write(data)
        return reader, writer

    yield upload
    for writer in writers:
        writer.close()


@pytest.fixture
def small_limits(monkeypatch):
    limits = {"PART": 300, "LARGE": 1000, "MAX_BYTES": 5000, "MAX_TOTAL_LARGE": 10_000, "MAX_TOTAL": 11_000}
    for name, size in limits.items():
        monkeypatch.setattr(bodies, name, size)


@pytest.mark.parametrize("path", [CHAT, "/v1/embeddings", "/v1/files"])
async def test_a_stalled_upload_gets_an_error_and_loses_its_connection(start_proxy, upload, path):
    reader, _ = await upload(await start_proxy(upstream_timeout="0.2s"), head(path, 100) + b"{")
    assert (await asyncio.wait_for(reader.read(), 20)).startswith(b"HTTP/1.1 504")


@pytest.mark.parametrize("data", [head(CHAT, 100)[:-5], head("/loopstop/sign-in", 100) + b"t"], ids=["head", "page"])
async def test_a_request_that_stalls_outside_the_gateway_loses_its_connection(start_proxy, upload, data):
    reader, _ = await upload(await start_proxy(upstream_timeout="0.2s"), data)
    await asyncio.wait_for(reader.read(), 20)


async def test_a_head_cannot_grow_without_end(proxy, upload, monkeypatch):
    monkeypatch.setattr(protocol, "MAX_HEAD", 1000)
    reader, _ = await upload(proxy, b"GET / HTTP/1.1\r\nX-Long: " + b"x" * 1000)
    assert b"400" in await asyncio.wait_for(reader.readline(), 20)


async def test_a_slow_upload_that_keeps_moving_is_served(start_proxy, upload, monkeypatch):
    monkeypatch.setattr(protocol, "GRACE", 0)
    reader, writer = await upload(await start_proxy(upstream_timeout="1s"), head(CHAT, 100))
    for byte in question(100):
        await asyncio.sleep(0.015)
        writer.write(bytes([byte]))
    assert b"200" in await reader.readline()


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize("form", ["sized", "chunked", "gzip", "zstd"])
async def test_large_bodies_are_refused_while_others_fill_their_room(provider, proxy, http, upload, form):
    async def ask(size):
        content = COMPRESSORS.get(form, in_chunks if form == "chunked" else bytes)(question(size))
        headers = {"content-encoding": form} if form in COMPRESSORS else {}
        return await http.post(proxy.url + CHAT, content=content, headers=headers)

    provider.script = lambda _: Reply("Hello.")
    uploads = [await upload(proxy, head(CHAT, 5000) + question(4999)) for _ in range(2)]
    assert (await ask(500)).status_code == 200
    refused = await ask(5000)
    assert (refused.status_code, refused.headers.get("x-should-retry")) == (503, None)

    (reader, finishing), (_, leaving) = uploads
    leaving.close()
    finishing.write(b" ")
    assert b"200" in await reader.readline()
    assert [(await ask(5000)).status_code for _ in range(3)] == [200] * 3


@pytest.mark.usefixtures("small_limits")
async def test_small_bodies_have_a_bound_too_until_their_uploads_time_out(start_proxy, http, upload):
    proxy = await start_proxy(upstream_timeout="2s")
    uploads = [await upload(proxy, head(CHAT, 1000) + question(999)) for _ in range(11)]
    assert (await http.post(proxy.url + CHAT, content=question(500))).status_code == 503
    for reader, _ in uploads:
        assert b"504" in await reader.readline()
    assert (await http.post(proxy.url + CHAT, content=question(500))).status_code == 200


@pytest.mark.usefixtures("small_limits")
async def test_a_websocket_shares_the_room_with_uploads(proxy, http, upload):
    for _ in range(2):
        await upload(proxy, head(CHAT, 5000) + question(4999))
    assert (await http.post(proxy.url + CHAT, content=question(500))).status_code == 200
    async with aiohttp.ClientSession(proxy.url) as client, client.ws_connect("/v1/responses") as socket:
        await socket.send_json({"type": "response.create", "model": "gpt-4o-mini", "input": "Hi. " * 1000})
        assert (await socket.receive_json()).get("status") == 503


@pytest.mark.usefixtures("small_limits")
async def test_a_length_that_is_only_declared_takes_no_room(proxy, http, upload):
    for _ in range(3):
        await upload(proxy, head(CHAT, 5000))
    assert (await http.post(proxy.url + CHAT, content=question(5000))).status_code == 200


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize("encoding", COMPRESSORS)
async def test_a_body_is_decompressed_part_by_part_unless_it_is_damaged(encoding):
    async def read(sent):
        async def receive():
            return {"type": "http.request", "body": sent, "more_body": False}

        with closing(bodies.RequestBody(receive, CancelScope(1))) as body:
            return await body.read({"content-encoding": encoding})

    sent = COMPRESSORS[encoding](question(5000))
    assert await read(sent) == (sent, question(5000))
    assert await read(b"damaged") == (b"damaged", b"damaged")


async def test_a_body_at_the_limit_is_served(provider, proxy, http):
    reply = await http.post(proxy.url + CHAT, content=question(bodies.MAX_BYTES))
    assert (reply.status_code, len(provider.asked[0].body)) == (200, bodies.MAX_BYTES)
