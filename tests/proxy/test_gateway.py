"""What passes through untouched, and what is refused at the door."""

import asyncio
import gzip
import socket
import ssl
from urllib.parse import urlsplit

import psutil
import pytest
import trustme
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from loopstop.config import Options
from loopstop.engine.bill import Bill
from loopstop.proxy.http import response
from loopstop.proxy.server.serving import running
from tests.provider import Call, Reply

QUESTION = {"model": "gpt-4o-mini", "messages": [{"role": "user", "content": "Hello?"}]}


async def test_another_path_passes_with_its_query_and_escapes(provider, proxy, http):
    reply = await http.get(f"{proxy.url}/v1/a%2Fb/models?z=1&a=%20")
    assert (provider.asked[0].method, provider.asked[0].path) == ("GET", "/v1/a%2Fb/models?z=1&a=%20")
    assert reply.content == provider.asked[0].sent
    assert int(reply.headers["content-length"]) == len(reply.content)


async def test_an_upload_may_be_larger_than_a_conversation(provider, proxy, http):
    body = b"x" * (70 * 2**20)
    reply = await http.post(f"{proxy.url}/v1/files", content=body)
    assert (reply.status_code, len(provider.asked[0].body)) == (404, len(body))


async def test_no_cookie_crosses_from_one_client_to_another(provider, start_proxy, http):
    provider.script = [Reply("Hi.", headers={"set-cookie": "tenant=first; Path=/"})]
    proxy = await start_proxy(upstream=provider.url.replace("127.0.0.1", "localhost"))
    first = await http.post(f"{proxy.url}/v1/chat/completions", json=QUESTION)
    http.cookies.clear()
    await http.post(f"{proxy.url}/v1/chat/completions", json=QUESTION)
    assert first.headers["set-cookie"] == "tenant=first; Path=/"
    assert "cookie" not in provider.asked[1].headers


async def test_headers_go_on_as_they_came(provider, proxy, http):
    del http.headers["user-agent"], http.headers["accept"]
    await http.post(f"{proxy.url}/v1/chat/completions", json=QUESTION, headers={"openai-project": "p1"})
    own = {"host", "content-length", "accept-encoding", "via"}
    assert set(provider.asked[0].headers) == {"authorization", "content-type", "openai-project"} | own


async def test_an_answer_that_is_compressed_unasked_is_still_read(provider, proxy, http):
    body = b'{"choices": [{"message": {"content": "Hi."}}], "usage": {"prompt_tokens": 5, "completion_tokens": 2}}'
    provider.script = [Reply(raw=[gzip.compress(body)], headers={"content-encoding": "gzip"})]
    assert (await http.post(f"{proxy.url}/v1/chat/completions", json=QUESTION)).content == body
    assert proxy.records[0].spend.tokens == 7


@pytest.mark.parametrize("compressed", [False, True])
async def test_a_body_over_the_limit_is_refused(provider, proxy, http, compressed):
    body, headers = b" " * (64 * 2**20 + 1), {"content-encoding": "gzip"} if compressed else {}
    content = gzip.compress(body, 1) if compressed else body
    reply = await http.post(f"{proxy.url}/v1/chat/completions", content=content, headers=headers)
    assert (reply.status_code, provider.asked) == (413, [])
    assert "64 MB" in reply.json()["error"]["message"]


async def test_two_keys_in_one_request_are_refused(provider, proxy, http):
    keys = [("authorization", "Bearer sk-one"), ("authorization", "Bearer sk-two")]
    reply = await http.post(f"{proxy.url}/v1/chat/completions", json=QUESTION, headers=keys)
    assert (reply.status_code, provider.asked) == (400, [])


async def test_a_proxy_pointed_at_itself_says_so(http, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    off = {"embedder": {"backend": "off"}}
    options = Options(upstream=f"http://127.0.0.1:{port}/v1", port=port, db=str(tmp_path / "db"), overrides=off)
    async with running(options) as proxy:
        reply = await http.post(f"{proxy.url}/v1/chat/completions", json=QUESTION)
    assert (reply.status_code, reply.headers["x-should-retry"]) == (508, "false")
    assert "itself" in reply.json()["error"]["message"]


async def test_one_proxy_may_stand_behind_another(provider, start_proxy, make_agent, tmp_path):
    inner = await start_proxy(db=str(tmp_path / "inner.db"))
    last = await make_agent(await start_proxy(upstream=f"{inner.url}/v1")).run()
    assert (last.text, last.headers.get_list("x-loopstop-action")) == ("Hello.", ["pass"])


async def test_a_held_call_is_covered_by_keep_alives(provider, proxy, make_agent, http, monkeypatch, dialect):
    monkeypatch.setattr(response, "KEEP_ALIVE_SECONDS", 0.05)
    provider.script = [Reply(calls=[Call("read", {"query": "a long and slow one"})], gap=0.04)]
    heard, raw = await asyncio.gather(
        make_agent(proxy, dialect, stream=True).run(limit=1),
        http.post(f"{proxy.url}/v1/chat/completions", json=QUESTION | {"stream": True}),
    )
    assert heard.calls[0].arguments == {"query": "a long and slow one"}
    assert b": keep-alive\n\n" in raw.content


async def test_the_keep_alive_on_responses_is_an_event(provider, proxy, http, monkeypatch):
    monkeypatch.setattr(response, "KEEP_ALIVE_SECONDS", 0.05)
    provider.script = [Reply(calls=[Call("read", {"query": "a long and slow one"})], gap=0.04)]
    raw = await http.post(f"{proxy.url}/v1/responses", json={"model": "m", "input": "Hello?", "stream": True})
    assert raw.content.startswith(b"event: response.created\n")
    assert b'data: {"type":"keepalive"}\n\n' in raw.content


async def test_no_keep_alive_begins_a_stream_once_its_error_has_the_form_of_a_response(start_proxy, http, monkeypatch):
    settle = Bill.settle

    async def slowly(*arguments, **options):
        await asyncio.sleep(1)
        await settle(*arguments, **options)

    async def break_off(reader, writer):
        await reader.readuntil(b"true}")
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ncontent-length: 99\r\n\r\ndata: {")
        await asyncio.sleep(0.05)
        writer.close()

    monkeypatch.setattr(response, "KEEP_ALIVE_SECONDS", 0.7)
    monkeypatch.setattr(Bill, "settle", slowly)
    async with await asyncio.start_server(break_off, "127.0.0.1") as upstream:
        proxy = await start_proxy(upstream=f"http://127.0.0.1:{upstream.sockets[0].getsockname()[1]}/v1")
        raw = await http.post(f"{proxy.url}/v1/chat/completions", json=QUESTION | {"stream": True})
    assert raw.status_code == 502
    assert "broke off" in raw.json()["error"]["message"]


async def test_upstream_connections_have_tcp_keep_alive(provider, proxy, make_agent):
    await make_agent(proxy).run()
    port = urlsplit(provider.url).port
    ours = next(each for each in psutil.Process().net_connections() if each.raddr and each.raddr.port == port)
    with socket.fromfd(ours.fd, socket.AF_INET, socket.SOCK_STREAM) as connection:
        assert connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)


async def test_connections_are_reused_over_tls_and_its_certificate_is_checked(start_proxy, http, tmp_path, monkeypatch):
    authority, context, ports = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), []
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")

    async def answer(request):
        ports.append(request.transport.get_extra_info("peername")[1])
        return web.json_response({"host": request.host, "size": len(await request.content.read())})

    server = RawTestServer(answer)
    await server.start_server(ssl=context)
    host = f"127.0.0.1:{server.port}"
    upstream = f"https://{host}/v1"
    wary = await start_proxy(upstream=upstream)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    trusting = await start_proxy(upstream=upstream)
    body = QUESTION | {"padding": "x" * 2**22}
    refused, *replies = [await http.post(f"{p.url}/v1/chat/completions", json=body) for p in (wary, trusting, trusting)]
    await server.close()
    assert (refused.status_code, "certificate" in refused.text) == (502, True)
    for reply in replies:
        assert reply.json() == {"host": host, "size": len(reply.request.content)}
    assert ports[0] == ports[1]


async def test_a_forward_proxy_in_the_environment_is_used(provider, start_proxy, make_agent, monkeypatch):
    monkeypatch.setenv("http_proxy", provider.url.removesuffix("/v1"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    proxy = await start_proxy(upstream="http://models.invalid/v1")
    assert (await make_agent(proxy).run()).text == "Hello."
    assert provider.asked[0].headers["host"] == "models.invalid"
