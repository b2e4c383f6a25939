"""/mcp/NAME on a real socket, in front of a scripted server."""

import asyncio
import base64
import contextlib
import gzip
import json
import sqlite3
from dataclasses import dataclass

import httpx
import pytest
from aiohttp import web

from loopstop.mcp.breakers import SYNC_EVERY
from loopstop.mcp.messages import MAX_MESSAGE
from loopstop.proxy.routing.keys import new_key, sha256_of
from loopstop.store import issued_keys, opened_store
from tests import admin
from tests.mcp.wire import (
    STATELESS,
    call,
    error_text,
    line,
    listing,
    notification,
    outage,
    request,
    response,
    result,
)
from tests.processes import until

SESSION = {"mcp-session-id": "s1"}
HANG, RESET = object(), object()


@dataclass
class Seen:
    method: str
    path: str
    headers: dict
    body: bytes
    left: bool = False

    @property
    def json(self):
        return json.loads(self.body)


class Server:
    """Gives its `replies` in turn, and then results. A notification or a response gets 202.

    A reply is a status, a response, HANG, a function of the request's id, or a tuple: the parts of a stream.
    """

    def __init__(self):
        self.url, self.replies, self.seen = "", [], []

    async def handle(self, incoming):
        headers = {name.lower(): value for name, value in incoming.headers.items()}
        self.seen.append(seen := Seen(incoming.method, incoming.raw_path, headers, await incoming.read()))
        message = seen.json if seen.body.startswith(b"{") else {"id": None, "method": ""}
        if not message.keys() >= {"id", "method"}:
            return web.Response(status=202)
        try:
            return await self._reply(incoming, self.replies.pop(0) if self.replies else result, message["id"])
        except asyncio.CancelledError:
            seen.left = True
            raise

    async def _reply(self, incoming, reply, id):
        if reply is HANG:
            await asyncio.Future()
        if isinstance(reply, web.Response):
            return reply
        if not isinstance(reply, tuple):
            return web.Response(status=reply) if isinstance(reply, int) else web.json_response(reply(id))
        stream = web.StreamResponse(headers={"content-type": "text/event-stream", "x-served-by": "library"})
        await stream.prepare(incoming)
        for part in reply:
            if part is HANG:
                await asyncio.Future()
            if part is RESET:
                await asyncio.sleep(0.05)
                incoming.transport.abort()
            else:
                await stream.write(part if isinstance(part, bytes) else event(part(id) if callable(part) else part))
        return stream


def event(message, id=None):
    return (b"id: %b\r\n" % id if id else b"") + b"data: %b\r\n\r\n" % line(message).strip()


def messages_in(reply):
    if "event-stream" not in reply.headers["content-type"]:
        return [reply.json()]
    return [json.loads(data) for each in reply.text.splitlines() if each[:5] == "data:" and (data := each[5:].strip())]


@pytest.fixture
async def server():
    server, app = Server(), web.Application()
    app.router.add_route("*", "/{path:.*}", server.handle)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.05)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    server.url = f"http://127.0.0.1:{runner.addresses[0][1]}/tools?team=a"
    server.stop = runner.cleanup
    yield server
    await runner.cleanup()


async def test_all_that_is_healthy_passes_byte_for_byte(server, relay_to, http):
    relayed = await relay_to(server.url)
    sent = b'{ "id":1, "method":"tools/call", "params":{"name":"a", "arguments":{"price":1.10}} }'
    whole = b'{"result" : {"content":[]},\n"id":1}'
    parts = (
        b": hello\r\n\r\nid: 1\r\ndata:\r\n\r\nevent: message\r\nda",
        b'ta: {"id":1,\r\ndata: "result":{}}\r\n\r\n',
    )
    server.replies = [web.Response(body=whole, headers={"content-type": "application/json", **SESSION}), parts]

    first, second = [await http.post(relayed.url, content=sent, headers={"mcp-param-a": "b"}) for _ in range(2)]

    assert (first.content, first.headers["mcp-session-id"]) == (whole, "s1")
    assert (second.content, second.headers["x-served-by"]) == (b"".join(parts), "library")
    seen = server.seen[0]
    assert (seen.body, seen.path) == (sent, "/tools?team=a")
    assert (seen.headers["authorization"], seen.headers["mcp-param-a"]) == ("Bearer sk-test", "b")


@pytest.mark.parametrize(
    ("method", "body", "status"),
    [
        ("POST", line(request(1, "vendor/unknown")), 404),
        ("POST", line(request(1, "resources/read")), 503),
        ("POST", line(call(1)), 401),
        ("POST", b"not JSON", 400),
        ("POST", line(notification("initialized")), 202),
        ("GET", b"", 405),
        ("DELETE", b"", 200),
    ],
)
async def test_what_is_no_call_or_no_outage_gets_the_servers_own_reply(server, relay_to, http, method, body, status):
    relayed = await relay_to(server.url, idempotent=True)
    server.replies = [web.Response(status=status, text="Ours.", headers={"www-authenticate": "Bearer"})]
    reply = await http.request(method, relayed.url, content=body)
    assert [(seen.method, seen.body) for seen in server.seen] == [(method, body)]
    assert reply.status_code == status
    assert status == 202 or (reply.text, reply.headers["www-authenticate"]) == ("Ours.", "Bearer")


@pytest.mark.parametrize("reply", [HANG, (notification("message"), HANG)], ids=["whole", "stream"])
@pytest.mark.parametrize("meta", [STATELESS, None], ids=["stateless", "session"])
async def test_a_timeout_cancels_as_the_calls_version_asks(server, relay_to, http, reply, meta):
    relayed = await relay_to(server.url, timeout="200ms")
    server.replies = [reply]
    answer = messages_in(await http.post(relayed.url, json=call(7, meta=meta), headers={} if meta else SESSION))[-1]
    await until(lambda: server.seen[0].left)
    await relayed.stop()

    assert answer["id"] == 7 and "timed out" in error_text(answer)
    told = [(seen.json["params"]["requestId"], seen.headers["mcp-session-id"]) for seen in server.seen[1:]]
    assert told == ([] if meta else [(7, "s1")])


@pytest.mark.parametrize("failure", [503, 429, outage, (outage,), (RESET,), ()])
@pytest.mark.parametrize("success", [result, (result,)], ids=["whole", "stream"])
async def test_each_kind_of_outage_is_retried(server, relay_to, http, failure, success):
    relayed = await relay_to(server.url, idempotent=True)
    server.replies = [failure, success]
    reply = await http.post(relayed.url, content=gzip.compress(line(call(7))), headers={"content-encoding": "gzip"})
    assert (reply.status_code, messages_in(reply)) == (200, [result(7)])
    assert [seen.json["id"] == 7 for seen in server.seen] == [True, False]


async def test_the_last_tries_status_reaches_the_client_with_its_own_id(server, relay_to, http):
    relayed = await relay_to(server.url, idempotent=True)
    server.replies = [503, 502, (outage,), 401]
    assert (await http.post(relayed.url, json=call(1))).status_code == 502
    [answer] = messages_in(await http.post(relayed.url, json=call(2)))  # its stream had begun
    assert answer["id"] == 2 and "HTTP 401" in error_text(answer)


async def test_a_server_that_asks_for_a_long_wait_is_not_retried(server, relay_to, http):
    relayed = await relay_to(server.url, idempotent=True)
    server.replies = [web.Response(status=429, headers={"retry-after": "3600"})]
    reply = await http.post(relayed.url, json=call(1))
    assert (reply.status_code, reply.headers["retry-after"], len(server.seen)) == (429, "3600", 1)


@pytest.mark.parametrize("hint", ["readOnlyHint", None])
async def test_the_relays_own_request_for_the_list_has_its_own_headers_and_is_not_shown(server, relay_to, http, hint):
    relayed = await relay_to(server.url)
    server.replies = [503, (b"id: 1\ndata:\n\n", lambda id: listing(id, search=hint))]
    headers = {"mcp-method": "tools/call", "mcp-name": "search", "mcp-param-a": "b"}
    reply = await http.post(relayed.url, json=call(1, meta=STATELESS), headers=headers)

    assert reply.json() == result(1) if hint else reply.status_code == 503
    named = [{name: value for name, value in seen.headers.items() if name in headers} for seen in server.seen]
    assert named == [headers, {"mcp-method": "tools/list"}, *[headers] * bool(hint)]


@pytest.mark.parametrize("reply", [HANG, (HANG,), (b"id: 1\nretry: 10\ndata:\n\n", HANG)])
async def test_when_the_server_dies_a_call_gets_an_error_result(server, relay_to, http, reply):
    relayed = await relay_to(server.url)
    server.replies = [reply]
    asking = asyncio.create_task(http.post(relayed.url, json=call(1), headers=SESSION))
    await until(lambda: server.seen)
    await server.stop()
    assert "may still have taken effect" in error_text(messages_in(await asking)[-1])
    other = await http.post(relayed.url, json=request(2, "ping"))
    assert (other.status_code, other.json()["id"]) == (502, 2)


async def test_each_credential_has_its_own_breaker_whatever_the_session(server, relay_to, http):
    relayed = await relay_to(server.url, attempts=1, breaker={"outages": 1})
    server.replies = [outage]
    await http.post(relayed.url, json=call(1))
    refused = await http.post(relayed.url, json=call(2), headers=SESSION)
    assert "circuit breaker is open" in error_text(refused.json())
    for headers in ({"authorization": "Bearer other"}, {"x-library-token": "a"}, {"x-loopstop-key": "b"}):
        assert (await http.post(relayed.url, json=call(3), headers=headers)).json() == result(3)


async def counted(http, origin, event, times, enforced="true"):
    series = f'{{enforced="{enforced}",event="{event}"}} {times}.0'
    async with asyncio.timeout(10):
        while series not in (await http.get(f"{origin}/metrics")).text:
            await asyncio.sleep(0.05)


async def test_replicas_share_a_breaker_and_its_probe(server, relay_to, http, db):
    breaker = {"outages": 2, "cooldown": "1s"}
    one, other = [await relay_to(server.url, db=db, attempts=1, breaker=breaker) for _ in range(2)]

    async def is_refused(relayed):
        await asyncio.sleep(2.5 * SYNC_EVERY)
        return "circuit breaker is open" in (await http.post(relayed.url, json=call(1))).text

    server.replies = [outage, outage, HANG]
    await asyncio.gather(*(http.post(each.url, json=call(1)) for each in (one, other)))
    assert await asyncio.gather(is_refused(one), is_refused(other)) == [True, True]
    await counted(http, one.origin, "breaker_opened", 1)
    await asyncio.sleep(0.75)
    probe = asyncio.create_task(http.post(one.url, json=call(1, meta=STATELESS)))
    assert await is_refused(other)
    probe.cancel()
    await until(lambda: server.seen[-1].left)
    assert [await is_refused(other), await is_refused(one)] == [False, False]


async def test_while_the_store_is_locked_calls_pass_and_a_breaker_still_opens(server, relay_to, http):
    relayed = await relay_to(server.url, attempts=1, breaker={"outages": 2})
    with contextlib.closing(sqlite3.connect(relayed.db)) as other:
        other.execute("BEGIN EXCLUSIVE")
        server.replies = [outage, outage]
        answers = [(await http.post(relayed.url, json=call(1), timeout=1.5)).json() for _ in range(3)]
    assert answers[:2] == [outage(1)] * 2 and "circuit breaker is open" in error_text(answers[2])
    await counted(http, relayed.origin, "refusal", 1)


async def test_clients_without_sessions_may_use_the_same_id_at_once(server, relay_to, http):
    relayed = await relay_to(server.url, timeout="500ms")
    server.replies = [HANG]
    hanging = asyncio.create_task(http.post(relayed.url, json=call(1, meta=STATELESS)))
    await until(lambda: server.seen)
    assert (await http.post(relayed.url, json=call(1, meta=STATELESS))).json() == result(1)
    assert "timed out" in error_text((await hanging).json())
    assert server.seen[0].body == server.seen[1].body


async def test_a_question_on_one_calls_stream_stops_only_that_calls_clock(server, relay_to, http):
    relayed = await relay_to(server.url, timeout="300ms")
    server.replies = [HANG, (request(1, "elicitation/create"), HANG)]
    hanging = asyncio.create_task(http.post(relayed.url, json=call(1), headers=SESSION))
    await until(lambda: server.seen)
    asking = asyncio.create_task(http.post(relayed.url, json=call(2), headers=SESSION))
    assert "timed out" in error_text((await hanging).json())
    await asyncio.sleep(0.3)
    assert not asking.done()
    await http.post(relayed.url, json=response(1, action="decline"), headers=SESSION)
    assert "timed out" in error_text(messages_in(await asking)[-1])


async def test_a_client_that_leaves_closes_the_servers_stream(server, relay_to, http):
    relayed = await relay_to(server.url)
    server.replies = [(HANG,)]
    async with http.stream("POST", relayed.url, json=call(1, meta=STATELESS)):
        pass
    await until(lambda: server.seen[0].left)


@pytest.mark.parametrize("away", [0, 0.5])
async def test_a_client_that_resumes_its_stream_still_gets_its_timeout(server, relay_to, http, away):
    relayed = await relay_to(server.url, timeout="400ms")
    server.replies = [(event(notification("message"), b"e1"), HANG), (HANG,)]
    async with http.stream("POST", relayed.url, json=call(1), headers=SESSION) as reply:
        await anext(reply.aiter_bytes())
    await asyncio.sleep(away)
    resumed = await http.get(relayed.url, headers=SESSION | {"last-event-id": "e1"})
    assert "timed out" in error_text(messages_in(resumed)[-1])


async def test_a_batch_is_answered_whole_when_one_of_its_calls_is_retried(server, relay_to, http):
    relayed = await relay_to(server.url, idempotent=True)
    server.replies = [lambda _: [outage(1), response(2)]]
    reply = await http.post(relayed.url, json=[call(1), request(2, "ping")], headers=SESSION)
    assert messages_in(reply) == [[response(2)], result(1)]


async def test_a_shutdown_answers_calls_and_ends_streams(server, relay_to, http):
    relayed = await relay_to(server.url)
    server.replies = [HANG, (HANG,)]
    calling = asyncio.create_task(http.post(relayed.url, json=call(1)))
    await until(lambda: server.seen)
    async with http.stream("GET", relayed.url) as listening:
        await relayed.stop()
        assert await listening.aread() == b""
    assert "shutting down" in error_text((await calling).json())


async def test_a_shutdown_waits_for_a_call_but_not_for_a_stream_of_notifications(server, relay_to, http):
    relayed = await relay_to(server.url, timeout="200ms", tables={"drain": "1h"})
    server.replies = [HANG, (HANG,)]
    calling = asyncio.create_task(http.post(relayed.url, json=call(1, meta=STATELESS)))
    await until(lambda: server.seen)
    async with http.stream("POST", relayed.url, json=request(2, "subscriptions/listen")):
        await relayed.stop()
    assert "timed out" in error_text((await calling).json())


async def test_under_observe_a_slow_call_passes_and_is_counted(server, relay_to, http):
    relayed = await relay_to(server.url, profile="observe", timeout="50ms", idempotent=True)
    server.replies = [503, HANG]
    assert (await http.post(relayed.url, json=call(1))).status_code == 503
    with pytest.raises(httpx.ReadTimeout):
        await http.post(relayed.url, json=call(2), timeout=0.3)
    await counted(http, relayed.origin, "timeout", 1, enforced="false")
    assert len(server.seen) == 2


async def test_only_the_configured_url_is_reached(server, relay_to, http, provider):
    relayed = await relay_to(server.url)
    for path, status in (("other", 404), ("library/more", 404), ("library/%2e%2e/x", 404), ("library?a=b", 400)):
        assert (await http.post(f"{relayed.origin}/mcp/{path}", json=call(1))).status_code == status
    server.replies = [web.Response(status=307, headers={"location": f"{provider.url}/mcp/?key=secret"})]
    reply = await http.post(f"{relayed.url}/", json=request(1, "initialize"), follow_redirects=True)

    assert reply.status_code == 502 and f"redirects to {provider.url}/mcp/. " in reply.json()["error"]["message"]
    assert (len(server.seen), provider.asked) == (1, [])


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "https://other.example"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "other.example:8787"}, 403),
        ({"host": "localhost:8787", "origin": "http://localhost:8787"}, 200),
        ({"host": "Proxy.internal"}, 200),
    ],
)
async def test_a_request_from_another_site_is_refused(server, relay_to, http, headers, status):
    relayed = await relay_to(server.url, tables={"dashboard": {"hosts": ["proxy.internal"]}})
    assert (await http.post(relayed.url, json=call(1), headers=headers)).status_code == status
    assert ["origin" in seen.headers for seen in server.seen] == [False] * (status == 200)


async def issue(relayed, name):
    key = new_key()
    async with opened_store(relayed.db) as store:
        await issued_keys.add(store, issued_keys.IssuedKey(sha256_of(key), name, None, 0))
    return key


async def test_an_issued_key_and_the_admin_token_never_reach_the_server(server, relay_to, http):
    relayed = await relay_to(server.url)
    for secret in (await issue(relayed, "ci"), admin.token()):
        basic = base64.b64encode(f"me:{secret}".encode()).decode()
        for authorization in (f"Bearer {secret}", f"Basic {basic}"):
            headers = {"authorization": authorization, "x-any": secret, "x-loopstop-key": secret, "x-api-key": "theirs"}
            assert (await http.post(relayed.url, json=call(1), headers=headers)).json() == result(1)
            assert server.seen[-1].headers.keys() & headers.keys() == {"x-api-key"}


async def test_a_proxy_that_refuses_unknown_keys_wants_one_in_its_own_header_and_uses_its_policy(
    server, relay_to, http
):
    keys = {"ci": {"policy": {"tools": {"search": {"timeout": "100ms"}}}}}
    relayed = await relay_to(server.url, tables={"unknown_keys": "refuse", "keys": keys})
    key = await issue(relayed, "ci")
    for headers in ({}, {"authorization": f"Bearer {key}"}, {"x-loopstop-key": new_key()}, {"x-loopstop-key": "a"}):
        assert (await http.post(relayed.url, json=call(1), headers=headers)).status_code == 401
    assert not server.seen
    server.replies = [HANG]
    assert "timed out" in error_text(
        (await http.post(relayed.url, json=call(1), headers={"x-loopstop-key": key})).json()
    )


async def test_a_message_over_the_limit_is_refused_in_either_direction(server, relay_to, http):
    relayed = await relay_to(server.url, idempotent=True)
    large = b"x" * (MAX_MESSAGE + 1)
    assert (await http.post(relayed.url, content=large)).status_code == 413
    server.replies = [web.Response(body=large), (b"data: ", large)]
    for _ in range(2):
        assert "limit of 64 MB" in error_text(messages_in(await http.post(relayed.url, json=call(1)))[-1])
    assert len(server.seen) == 2


async def test_workers_serve_it_too(server, serve, http):
    served = await serve(f'[mcp.library]\nurl = "{server.url}"', "--workers", "2")
    assert (await http.post(f"{served.url}/mcp/library", json=call(1))).json() == result(1)
    await counted(http, served.url, "call", 1)


@pytest.mark.parametrize(
    "announced", [b"event: endpoint\ndata: /v1/files\n\n", b"data:/v1/files\r\nevent:endpoint\r\n"]
)
async def test_a_server_on_the_older_transport_cannot_send_its_client_to_another_path(
    server, relay_to, http, announced
):
    relayed = await relay_to(server.url)
    server.replies = [(b": hello\n\n", announced)]

    reply = await http.get(relayed.url)

    assert "/v1/files" not in reply.text
    assert "event: error\ndata: The MCP server uses the older HTTP+SSE transport" in reply.text


async def test_an_mcp_client_that_strays_from_its_path_does_not_reach_the_model(server, relay_to, http):
    model = server.url.partition("/tools")[0]
    relayed = await relay_to("http://127.0.0.1:1/mcp", upstream=f"{model}/v1")
    hello = {"json": request(1, "initialize")}
    strays = [
        ("GET", "/.well-known/oauth-protected-resource/mcp/library", {}),
        ("GET", "/.well-known/oauth-authorization-server", {}),
        ("GET", "/mcp/library/.well-known/openid-configuration", {}),
        ("GET", "/authorize?client_id=a", {}),
        ("POST", "/register", {"json": {"client_name": "agent"}}),
        ("POST", "/token", {"data": {"refresh_token": "secret"}}),
        ("GET", "/sse", {}),
        ("GET", "/mcp", {}),
        ("GET", "/v1/mcp/library", {}),
        ("GET", "/s/mine/mcp/library", {}),
        ("DELETE", "/elsewhere", {"headers": SESSION}),
        ("POST", "/messages/?session_id=a", hello),
        ("POST", "/v1", hello),
        ("POST", "/message?sessionId=a", {"json": [call(1)]}),
    ]

    for method, path, options in strays:
        assert (await http.request(method, relayed.origin + path, **options)).status_code == 404, path
    assert not server.seen

    await http.post(f"{relayed.origin}/a2a/agent", json=request(1, "message/send"))
    assert len(server.seen) == 1


async def test_a_servers_cookie_goes_back_only_to_that_server(server, relay_to, http):
    relayed = await relay_to(server.url, upstream=server.url.partition("/tools")[0])
    server.replies = [web.json_response(response(1), headers={"set-cookie": "login=secret; path=/; HttpOnly"})]

    await http.post(relayed.url, json=request(1, "initialize"))
    await http.post(relayed.url, json=call(2))
    await http.get(f"{relayed.origin}/v1/models")

    assert [seen.headers.get("cookie") for seen in server.seen] == [None, "login=secret", None]


@pytest.mark.parametrize("is_stream", [True, False])
async def test_an_answer_whose_id_became_a_string_is_the_only_answer(server, relay_to, http, is_stream):
    relayed = await relay_to(server.url, breaker={"outages": 1})
    server.replies = [(result("1"),) if is_stream else web.json_response(result("1"))]

    answers = [messages_in(await http.post(relayed.url, json=call(id))) for id in (1, 2)]

    assert answers == [[result("1")], [result(2)]]


async def test_an_answer_under_a_wrong_id_is_no_outage(server, relay_to, http):
    relayed = await relay_to(server.url, breaker={"outages": 1})
    server.replies = [(result("other"),)]

    first, second = [messages_in(await http.post(relayed.url, json=call(id)))[-1] for id in (1, 2)]

    assert ("not under the id" in error_text(first), second) == (True, result(2))
