"""Outside conversations too, nothing is free, and a spent cap or an operator's stop holds."""

import asyncio
import base64
import json
import os

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from loopstop.guard.spending.spend import DOLLAR
from loopstop.proxy.routing.keys import new_key, sha256_of
from loopstop.store import issued_keys, open_store
from loopstop.store.issued_keys import IssuedKey
from tests.admin import ask, token, visitor
from tests.provider.script import event

GEMINI = "/v1beta/models/m"
PRICES = {"m": {"input": 1, "output": 10, "cache_read": 0.1}}
DOLLAR_A_DAY = {"day": {"dollars": 1}}
COSTLY = [
    f"{GEMINI}:generateContent",
    *(f"/v1/{path}" for path in ("embeddings", "completions", "decisions", "responses/compact", "images/generations")),
    *(f"/v1/{path}" for path in ("audio/speech", "batches", "messages/batches", "videos", "never/seen")),
]
FREE = [
    ("GET", "/v1/models"),
    ("GET", "/v1/batches/b"),
    ("DELETE", "/v1/files/f"),
    ("POST", "/v1/batches/b/cancel"),
    ("POST", "/v1beta/batches/b:cancel"),
    ("POST", "/v1/messages/count_tokens"),
    ("POST", f"{GEMINI}:countTokens"),
]


class Upstream:
    """Gives `answer` on any path: JSON, or a list of pieces of which the last waits for `finish`."""

    def __init__(self):
        self.answer, self.content_type, self.delay, self.asked = {}, "text/event-stream", 0, []
        self.finish = asyncio.Event()
        self.finish.set()

    async def handle(self, request):
        self.asked.append(request)
        async for _ in request.content.iter_any():
            pass
        await asyncio.sleep(self.delay)
        if isinstance(self.answer, dict):
            return web.json_response(self.answer)
        response = web.StreamResponse(headers={"content-type": self.content_type})
        await response.prepare(request)
        await response.write(b"".join(self.answer[:-1]))
        await self.finish.wait()
        await response.write_eof(self.answer[-1])
        return response


@pytest.fixture
async def upstream():
    upstream = Upstream()
    async with RawTestServer(upstream.handle) as server:
        upstream.url = f"http://127.0.0.1:{server.port}/v1"
        yield upstream


@pytest.fixture
def start(start_proxy, upstream):
    return lambda policy=DOLLAR_A_DAY, **tables: start_proxy(
        upstream=upstream.url, prices=PRICES, policy=policy, **tables
    )


def charged(proxy):
    """Tokens and dollars."""
    spends = [record.spend for record in proxy.records]
    return sum(spend.tokens for spend in spends), sum(spend.money for spend in spends) / DOLLAR


def upload(http, url, size=1000, **fields):
    headers = {"content-type": "multipart/form-data; boundary=edge"}
    return http.post(url, data=fields, files={"file": os.urandom(size)}, headers=headers)


async def spend(proxy, upstream, http, dollars, **options):
    upstream.answer = {"usage": {"prompt_tokens": int(dollars * 10**6)}}
    assert (await http.post(f"{proxy.url}/v1/embeddings", json={"model": "m"}, **options)).status_code == 200
    upstream.answer = {}
    upstream.asked.clear()


async def assert_only_free_paths_pass(proxy, upstream, http, why):
    replies = [await http.post(proxy.url + path, json={"model": "m", "input": "x " * 4000}) for path in COSTLY]
    for reply in [*replies, await upload(http, f"{proxy.url}/v1/files"), await http.put(f"{proxy.url}/v1/thing")]:
        assert (reply.status_code, why in reply.text) == (402, True), reply.url
    assert not upstream.asked
    for method, path in FREE:
        assert (await http.request(method, proxy.url + path)).status_code == 200, path


@pytest.mark.parametrize("dollars", [1.5, 0.999], ids=["passed", "nearly_reached"])
async def test_a_spent_cap_refuses_all_but_reads_and_cancels(start, upstream, http, dollars):
    proxy = await start()
    await spend(proxy, upstream, http, dollars)
    await assert_only_free_paths_pass(proxy, upstream, http, "daily budget")


async def test_a_stopped_session_spends_nothing_until_it_is_resumed(start, upstream, http):
    proxy = await start({})
    http.headers["x-loopstop-session"] = "nightly"
    await spend(proxy, upstream, http, 0.01)
    await ask(proxy, f"/sessions/{proxy.records[0].session}/stop", "POST")
    await assert_only_free_paths_pass(proxy, upstream, http, "An operator stopped")
    await spend(proxy, upstream, http, 0.01, headers={"x-loopstop-session": "another"})
    await ask(proxy, f"/sessions/{proxy.records[0].session}/resume", "POST")
    await spend(proxy, upstream, http, 0.01)


async def test_under_observe_a_spent_cap_refuses_nothing(start, upstream, http):
    proxy = await start(profile="observe")
    await spend(proxy, upstream, http, 2)
    assert {(await http.post(proxy.url + path, json={})).status_code for path in COSTLY} == {200}


async def test_opencode_finds_no_status_to_retry_in_a_refusal(start, upstream, http):
    proxy = await start({"day": {"dollars": 500}})
    await spend(proxy, upstream, http, 501)
    headers = {"user-agent": "opencode/1.0"}
    reply = await http.post(f"{proxy.url}{GEMINI}:generateContent", json={}, headers=headers)
    assert reply.status_code == 402
    assert "500" not in reply.json()["error"]["message"]


async def test_a_key_in_the_query_keeps_its_cap(start, upstream, http):
    proxy = await start({}, keys={"ci": {"sha256": sha256_of("AIza-ci"), "policy": DOLLAR_A_DAY}})
    del http.headers["authorization"]
    await spend(proxy, upstream, http, 2, headers={"x-goog-api-key": "AIza-ci"})
    assert (await http.post(f"{proxy.url}{GEMINI}:generateContent?key=AIza-ci", json={})).status_code == 402


def gemini(output):
    counts = {"promptTokenCount": 900, "toolUsePromptTokenCount": 100, "cachedContentTokenCount": 500}
    return {"usageMetadata": counts | {"thoughtsTokenCount": 60, "candidatesTokenCount": output}}


RESPONSES_USAGE = {"input_tokens": 1000, "input_tokens_details": {"cached_tokens": 500}, "output_tokens": 100}
MESSAGES_USAGE = {"input_tokens": 500, "cache_read_input_tokens": 500, "output_tokens": 100}
INTERACTION_USAGE = {"total_input_tokens": 1000, "total_cached_tokens": 500, "total_output_tokens": 100}
MESSAGES_EVENTS = [
    event({"type": "message_start", "message": {"usage": MESSAGES_USAGE | {"output_tokens": 1}}}),
    event({"type": "message_delta", "usage": {"input_tokens": 0, "output_tokens": 100}}),
    event({"type": "message_stop"}),
]


@pytest.mark.parametrize(
    ("path", "answer"),
    [
        (f"{GEMINI}:embedContent", gemini(40)),
        ("/v1internal:streamGenerateContent?alt=sse", [event({"response": gemini(n)}, named=False) for n in (1, 40)]),
        ("/v1beta/interactions", {"usage": INTERACTION_USAGE}),
        ("/v1/decisions", {"usage": RESPONSES_USAGE}),
        ("/v1/never/seen", {"id": "new", "usage": RESPONSES_USAGE}),
        ("/v1/responses", [event({"type": "response.completed", "response": {"usage": RESPONSES_USAGE}})]),
        ("/v1/messages", {"content": [], "usage": MESSAGES_USAGE}),
        ("/v1/messages", MESSAGES_EVENTS),
        ("/v1/publishers/anthropic/models/m:streamRawPredict", MESSAGES_EVENTS),
    ],
)
async def test_usage_is_charged_in_whatever_shape_it_comes(start, upstream, http, path, answer):
    proxy, upstream.answer = await start(), answer
    reply = await http.post(proxy.url + path, json={"model": "m", "messages": 7, "input": 7})
    assert reply.content == (json.dumps(answer).encode() if isinstance(answer, dict) else b"".join(answer))
    assert (proxy.records[0].dialect, proxy.records[0].estimated) == ("other", False)
    assert charged(proxy) == (1100, 0.00155)


async def test_an_answer_that_is_no_event_stream_passes_as_it_comes(start, upstream, http):
    proxy, first, last = await start(), b"\0\1", b"\2\3"
    upstream.answer, upstream.content_type = [first, last], "audio/pcm"
    upstream.finish.clear()
    async with http.stream("POST", f"{proxy.url}/v1/audio/speech", json={"model": "m"}) as reply:
        chunks = reply.aiter_bytes()
        assert await anext(chunks) == first
        upstream.finish.set()
        assert b"".join([chunk async for chunk in chunks]) == last
    assert charged(proxy)[0] == 0


async def test_a_background_response_that_could_not_be_read_is_charged_its_limit(start, upstream, http):
    proxy, upstream.answer = await start(), {"id": "resp_1", "status": "queued", "output": []}
    await http.post(f"{proxy.url}/v1/responses", json={"model": "m", "input": 7, "max_output_tokens": 1000})
    assert 1000 < charged(proxy)[0] < 1050


async def test_updating_something_stored_does_not_charge_its_usage_again(start, upstream, http):
    proxy, upstream.answer = await start(), {"id": "chatcmpl-1", "model": "m", "usage": RESPONSES_USAGE}
    await http.post(f"{proxy.url}/v1/chat/completions/chatcmpl-1", json={"metadata": {}})
    assert charged(proxy) == (0, 0)


@pytest.mark.parametrize(
    ("path", "fields", "answer", "tokens"),
    [
        ("audio/transcriptions", {}, {"usage": {"type": "tokens", "input_tokens": 70, "output_tokens": 7}}, 77),
        ("audio/transcriptions", {}, {"usage": {"type": "duration", "seconds": 60}}, 2400),
        ("audio/translations", {}, {"text": "Ten seconds."}, 401),
        ("images/edits", {"n": "2"}, {"usage": {"input_tokens": 70, "output_tokens": 7}}, 77),
        ("images/edits", {"n": "2", "quality": "low"}, {"data": []}, 1024 + 2 * 408),
    ],
)
async def test_audio_and_images_are_charged_or_refused(start, upstream, http, path, fields, answer, tokens):
    proxy, upstream.answer = await start(), answer
    for unpriced in ({}, {"model": "unheard-of"}):
        refused = await upload(http, f"{proxy.url}/v1/{path}", **fields, **unpriced)
        assert refused.json()["error"]["code"] == "model_without_price"
    await upload(http, f"{proxy.url}/v1/{path}", 160_000, model="m", **fields)
    assert (len(upstream.asked), charged(proxy)[0]) == (1, tokens)
    assert charged(proxy)[1] > 0


@pytest.mark.parametrize(
    ("path", "fields", "output"),
    [
        ("/v1/completions", {"max_tokens": 2000, "n": 2, "best_of": 5, "prompt": ["a", "b"]}, 20_000),
        ("/v1/images/generations", {"n": 3}, 3 * 6240),
        ("/v1beta/interactions", {"generation_config": {"max_output_tokens": 20_000}}, 20_000),
    ],
)
async def test_requests_at_once_reserve_for_all_that_they_ask(start, upstream, http, path, fields, output):
    proxy = await start()
    upstream.answer, upstream.delay = {"usage": {"input_tokens": 10, "output_tokens": output}}, 0.1
    replies = await asyncio.gather(*(http.post(proxy.url + path, json={"model": "m"} | fields) for _ in range(60)))
    assert {reply.status_code for reply in replies} == {200, 402}
    assert 0.8 <= charged(proxy)[1] <= 1.1


@pytest.mark.parametrize("many", [128, 10**11])
async def test_one_request_for_many_answers_cannot_pass_the_cap(start, upstream, http, many):
    proxy = await start()
    reply = await http.post(f"{proxy.url}/v1/completions", json={"model": "m", "n": many, "max_tokens": 8 * many})
    assert (reply.status_code, upstream.asked) == (402, [])
    await spend(proxy, upstream, http, 0.01)


@pytest.mark.parametrize(
    ("path", "part"),
    [
        ("/v1/responses/compact", '{"type": "input_image", "image_url": "data:image/png;base64,%s"}'),
        (f"{GEMINI}:generateContent", '{"inlineData": {"data": "%s"}}'),
    ],
)
async def test_base64_is_not_counted_as_text(start, http, path, part):
    proxy, body = await start(), '{"model": "m", "input": [%s]}'
    image = base64.b64encode(os.urandom(4_500_000)).decode()
    assert (await http.post(proxy.url + path, content=body % (part % image))).status_code == 200
    assert (await http.post(proxy.url + path, content=body % json.dumps("word " * 1_200_000))).status_code == 402


async def test_an_abandoned_upload_leaves_no_reservation(start, upstream):
    proxy = await start()
    _, writer = await asyncio.open_connection("127.0.0.1", int(proxy.url.rpartition(":")[2]))
    writer.write(b"POST /v1/files HTTP/1.1\r\nhost: x\r\ncontent-length: 999\r\n\r\nThe start.")
    async with asyncio.timeout(5):
        while not upstream.asked:
            await asyncio.sleep(0.01)
    writer.close()
    await proxy.recorded(1)
    store = await open_store(proxy.db)
    assert not await store.read("SELECT 1 FROM reservations")
    await store.close()


async def test_the_dashboard_counts_what_passed_unmetered_or_unguarded(start, upstream, http, db):
    proxy = await start(db=db)
    await spend(proxy, upstream, http, 0.01)
    await http.get(f"{proxy.url}/v1/files")
    await http.post(f"{proxy.url}/v1/batches", json={})
    await upload(http, f"{proxy.url}/v1/files")
    upstream.answer = gemini(40)
    await http.post(f"{proxy.url}{GEMINI}:generateContent", json={})
    overview = await ask(proxy, "/overview")
    assert (overview["unmetered"], overview["unguarded"]) == (2, 1)
    async with visitor(proxy, headers={"authorization": f"Bearer {token()}"}) as operator:
        page = (await operator.get("/")).text
    assert "2 requests passed unmetered" in page and "1 request passed unguarded" in page


async def test_an_issued_key_counts_tokens_and_lists_models_past_its_cap(start, upstream, http):
    proxy, key = await start(), new_key()
    store = await open_store(proxy.db)
    await issued_keys.add(store, IssuedKey(sha256_of(key), "ci", None, 0.0))
    await store.close()
    http.headers["authorization"] = f"Bearer {key}"
    await spend(proxy, upstream, http, 2)
    for path in ("/v1/messages/count_tokens?beta=true", "/v1/responses/input_tokens", f"{GEMINI}:countTokens"):
        assert (await http.post(proxy.url + path, json={"model": "unheard-of"})).status_code == 200
    for path in ("/v1/models", "/v1/models/m", "/openai/v1/models"):
        assert (await http.get(proxy.url + path)).status_code == 200
    for path in ("/v1/files", "/v1/files/models", f"{GEMINI}/operations", "/v1/responses/r/input_items"):
        assert (await http.get(proxy.url + path)).status_code == 403
    assert (await http.delete(f"{proxy.url}/v1/models/m")).status_code == 403
    assert (await http.post(f"{proxy.url}/v1/batches/b/cancel")).status_code == 403
    assert len(upstream.asked) == 6
