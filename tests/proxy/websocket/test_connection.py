"""A WebSocket's handshake, its limits, and each way in which it ends."""

import asyncio
import json

import aiohttp
import pytest
from websockets import ConnectionClosed, InvalidStatus

from loopstop.proxy.websocket import connection
from loopstop.store import opened_store
from tests.provider import Reply, stubborn
from tests.provider.websocket import TIME_LIMIT

WORDS = "one two three four five six seven eight nine ten"


async def close_code(agent):
    with pytest.raises(ConnectionClosed) as closed:
        await agent.connection.recv()
    return closed.value.rcvd.code


async def assert_settled(proxy, turns):
    assert [record.spend.rounds for record in await proxy.recorded(turns)] == [1] * turns
    async with opened_store(proxy.db) as store:
        assert await store.read("SELECT * FROM reservations") == []


async def test_the_handshakes_headers_pass_both_ways_on_a_socket_that_has_served_http(provider, proxy):
    headers = {"authorization": "Bearer sk-test", "openai-beta": "responses_websockets=2026-02-06"}
    answered = []

    async def note(request, send):
        answered.append(await send(request))
        return answered[-1]

    async with aiohttp.ClientSession(proxy.url, headers=headers, middlewares=[note]) as client:
        await (await client.get("/v1/models")).read()
        async with client.ws_connect("/v1/responses?api-version=1", origin=proxy.url) as socket:
            await socket.send_json({"type": "response.create", "model": "gpt-4o-mini", "input": "Hello."})
            assert (await socket.receive_json())["type"] == "response.created"

    assert answered[-1].headers["x-reasoning-included"] == "true"
    assert headers.items() <= provider.asked[-1].headers.items() and "origin" not in provider.asked[-1].headers
    assert provider.asked[-1].path == "/v1/responses?api-version=1"


async def test_another_site_is_refused(provider, proxy, connect):
    with pytest.raises(InvalidStatus, match="403"):
        await connect(proxy, headers={"origin": "https://example.com"})
    assert not provider.sockets


async def test_a_websocket_on_any_other_path_gets_426(provider, proxy):
    async with aiohttp.ClientSession(proxy.url) as client:
        with pytest.raises(aiohttp.WSServerHandshakeError, match="426"):
            await client.ws_connect("/v1/realtime")
    assert not provider.sockets


@pytest.mark.parametrize(("status", "passed"), [(401, 401), (426, 426), (503, 503), (200, 502), (307, 502)])
async def test_a_handshake_that_fails_has_its_cause_but_codex_gets_426(provider, proxy, connect, status, passed):
    provider.handshake_status = status
    for headers, expected in (({}, passed), ({"originator": "codex_exec"}, 426)):
        with pytest.raises(InvalidStatus) as refused:
            await connect(proxy, headers=headers)
        assert refused.value.response.status_code == expected
        assert (b"No WebSocket." if status == passed else b"refused a WebSocket") in refused.value.response.body
    assert not provider.asked, "a redirect was followed"


@pytest.mark.parametrize(("fault", "code"), [("reset", 1011), ("end", 1000)])
@pytest.mark.parametrize("after", [0, 6])
async def test_a_provider_that_breaks_off_ends_the_connection(provider, proxy, connect, fault, code, after):
    provider.script = [Reply(WORDS, fault=fault, after=after)]
    agent = await connect(proxy)

    assert (await agent.step(input="Count.")).status == 502
    assert await close_code(agent) == code
    assert (await proxy.recorded(1))[0].spend.tokens or not after


async def test_a_providers_error_passes_and_the_turn_can_be_tried_again(provider, proxy, connect):
    provider.script = [Reply("Hello."), Reply("Slow down.", status=429), Reply("Paris.")]
    agent = await connect(proxy)
    await agent.run()
    await agent.step(input="The capital of France?")

    assert agent.received[-1] == provider.sockets[0].sent[-1]
    assert await agent.run("The capital of France?") == "Paris."
    assert provider.asked[-1].step == 1


async def test_an_error_in_the_middle_passes_and_the_next_turn_gets_a_new_socket(provider, proxy, connect):
    provider.script = [Reply("Hello."), Reply(WORDS, fault="error", after=6), Reply("Paris.")]
    agent = await connect(proxy)
    await agent.run()

    assert (await agent.step(input="Count.")).error.message == "the model failed"
    assert await agent.run("The capital of France?") == "Paris."
    assert (provider.asked[-1].step, len(provider.sockets)) == (1, 2)


async def test_a_response_that_the_provider_has_lost_is_sent_anew(provider, proxy, connect):
    agent = await connect(proxy)
    await agent.run()
    provider.sockets[0].latest.clear()

    assert await agent.run("Again.") == "Hello."
    assert provider.asked[-1].step == 1 and len(provider.rejections) == 1
    provider.rejections.clear()


async def test_the_time_limit_reaches_the_client_and_is_no_rejection_of_a_notice(provider, proxy, connect):
    provider.script = lambda asked: TIME_LIMIT if asked.notices else stubborn()(asked)
    agent = await connect(proxy)
    agent.say("Find the quarterly report.")
    while (event := await agent.step()).type != "error":
        pass

    assert (event.status, event.error.code) == (400, "websocket_connection_limit_reached")
    assert await close_code(agent) == 1000
    assert len(provider.asked) == len(agent.sent)


async def test_a_provider_that_closes_between_turns_has_the_last_word(provider, proxy, connect):
    agent = await connect(proxy)
    await agent.run()
    await provider.sockets[0].response.send_str(TIME_LIMIT.raw[0].decode())
    await provider.sockets[0].response.close(code=1001)

    assert await agent.connection.recv_bytes() == TIME_LIMIT.raw[0]
    assert await close_code(agent) == 1001


async def test_a_client_that_leaves_cancels_its_answer_and_what_it_had_queued(provider, proxy, connect):
    provider.script = [Reply(WORDS, fault="stall", after=6)]
    agent = await connect(proxy)
    for _ in range(2):
        await agent.send(input="Count.")
    await agent.connection.recv()
    await agent.connection.close()

    await assert_settled(proxy, 1)
    async with asyncio.timeout(5):
        while not provider.asked[0].left:
            await asyncio.sleep(0.01)
    assert [record.failure for record in proxy.records] == ["client_left"] and len(provider.asked) == 1


async def test_a_drain_finishes_what_it_can_and_closes_each_connection(provider, start_proxy, connect):
    provider.script = [Reply(WORDS, gap=0.005), Reply(WORDS, fault="stall", after=6)]
    proxy = await start_proxy(drain="1s")
    short, endless, idle = [await connect(proxy) for _ in range(3)]
    for agent in (short, endless):
        await agent.send(input="Count.")
        await agent.connection.recv()
    await proxy.stop()

    assert (await short.hear()).response.output_text == WORDS
    assert (await endless.hear()).status == 503
    assert [await close_code(agent) for agent in (short, endless, idle)] == [1012] * 3
    await assert_settled(proxy, 2)


async def test_an_interrupt_passes_and_an_unknown_event_does_not(provider, proxy, connect):
    agent = await connect(proxy)
    interrupt = json.dumps({"type": "response.interrupt", "response_id": "resp_1"})
    for message in (interrupt, '{"type": "response.append", "input": []}', "no JSON", '{"type": 1}'):
        await agent.connection.send_raw(message)

    assert [(await agent.hear()).status for _ in range(3)] == [400] * 3
    assert await agent.run() == "Hello."
    assert provider.sockets[0].received == [interrupt.encode(), *agent.sent]


async def test_an_ending_of_ours_cannot_be_continued_on_another_connection(provider, start_proxy, connect):
    proxy = await start_proxy(policy={"run": {"rounds": 2}})
    agent = await connect(proxy)
    provider.script = stubborn(closing=None)
    assert "[loopstop]" in await agent.run()

    event = await (await connect(proxy)).step(
        input="Go on.", previous_response_id=agent.options["previous_response_id"]
    )
    assert event.error.code == "previous_response_not_found"


async def test_lanes_and_queued_turns_are_bounded(provider, proxy, connect, monkeypatch):
    monkeypatch.setattr(connection, "MAX_LANES", 1)
    monkeypatch.setattr(connection, "MAX_WAITING", 2)
    provider.script = [Reply(delay=30)]
    agent = await connect(proxy, input="Hello.")
    for lane in "abaa":
        await agent.send(stream_id=lane)

    assert [(event.stream_id, event.status) for event in [await agent.hear(), await agent.hear()]] == [
        ("b", 400),
        ("a", 429),
    ]
