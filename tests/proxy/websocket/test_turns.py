"""Each `response.create` gets what a request gets over HTTP."""

import json
import time

import pytest

from loopstop.dialects.responses.websocket import history_after
from loopstop.guard.records import Action
from loopstop.proxy.http import response
from loopstop.proxy.routing.keys import new_key, sha256_of
from loopstop.proxy.websocket import connection
from loopstop.store import issued_keys, opened_store
from loopstop.store.issued_keys import IssuedKey
from tests.provider import Call, Reply, diligent, stubborn
from tests.provider.agent import read
from tests.provider.script import declaring

LONG = " ".join(read({"page": page}) for page in range(100))  # about 8,000 tokens
SEARCH = Reply(calls=[Call("search", {"query": "the missing report"})], thinking="Once more.")
CHATGPT = {"key": "a-token", "headers": {"chatgpt-account-id": "account"}}
LITE = "x-openai-internal-codex-responses-lite"
IN_LITE = {"ws_request_header_" + LITE.replace("-", "_"): "true"}


@pytest.mark.parametrize("options", [{}, {"store": True}, {"stream_id": "a"}], ids=["unstored", "stored", "in a lane"])
async def test_a_healthy_run_passes_byte_for_byte_and_is_charged_what_it_reports(provider, proxy, connect, options):
    provider.script = diligent(thinking="So.")
    agent = await connect(proxy, path="/s/night/v1", **options)
    await agent.step(generate=False)

    assert await agent.run() == "All pages are read."
    [socket] = provider.sockets
    assert (socket.received, socket.sent) == (agent.sent, agent.received)
    warm_up, *turns = proxy.records
    assert [(turn.step, turn.run, turn.action) for turn in turns] == [(n, turns[0].run, Action.PASS) for n in range(5)]
    assert (warm_up.spend.rounds, warm_up.session) == (0, turns[0].session)
    reported = [sum(asked.usage.values()) for asked in provider.warm_ups + provider.asked]
    assert [record.spend.tokens for record in proxy.records] == reported


@pytest.mark.parametrize("store", [False, True])
async def test_a_loop_is_ended_and_a_new_message_goes_on(provider, proxy, connect, store):
    provider.script = stubborn(thinking="Once more.")
    agent = await connect(proxy, store=store, stream_id="a", client_metadata=IN_LITE)

    assert "[loopstop]" in await agent.run()
    assert any(record.refusals and record.folded_steps for record in proxy.records)
    assert {json.loads(event)["stream_id"] for event in agent.received} == {"a"}
    assert all(not asked.socket and LITE in asked.headers for asked in provider.opinions) and provider.opinions

    provider.script = [Reply("Paris.")]
    assert await agent.run("Never mind. What is the capital of France?") == "Paris."
    assert provider.asked[-1].has_read("quarterly report")


async def test_an_ending_of_ours_carries_the_headers(provider, start_proxy, connect):
    provider.script = stubborn()
    proxy = await start_proxy(policy={"stop_message": "Sorry.", "user": {"day": {"rounds": 0}}})
    agent = await connect(proxy, path="/s/night/v1", stream_id="a")

    assert await agent.run() == "Sorry.\n\nI found nothing."
    assert agent.connection.parse_event(agent.received[-1]).response.headers == {
        "x-loopstop-action": "finish",
        "x-loopstop-reason": "loop",
        "x-loopstop-session": "night",
        "x-loopstop-run": str(proxy.records[0].run),
    }
    refused = await (await connect(proxy, user="ann")).step(input="Hello.")
    assert (refused.status, refused.headers["x-loopstop-reason"]) == (402, "rounds")
    assert refused.headers["x-loopstop-run"] == str(proxy.records[-1].run)


async def test_a_warm_up_that_reports_no_tokens_costs_none(provider, proxy, connect):
    provider.warm_up = Reply(usage={"input_tokens": 0, "output_tokens": 0, "total_tokens": 0})
    await (await connect(proxy)).step(generate=False, input=LONG)

    assert [record.spend.tokens for record in proxy.records] == [0]


async def test_after_a_notice_only_new_items_go_upstream(provider, proxy, connect):
    provider.script, provider.opinion = [*[SEARCH] * 12, Reply("Done.")], lambda asked: Reply("WORKING")

    assert await (await connect(proxy)).run() == "Done."
    assert provider.asked[-1].notices and provider.asked[-1].step == 12
    assert max(len(asked.json["input"]) for asked in provider.asked) == 2


async def test_a_subscription_declares_its_batch(provider, proxy, connect):
    provider.script = declaring(lambda asked: SEARCH if asked.step < 20 else Reply("Done."))

    assert await (await connect(proxy, **CHATGPT)).run() == "Done."
    assert not provider.opinions


async def test_the_judge_is_asked_over_http(provider, start_proxy, connect):
    provider.script = lambda asked: diligent()(asked) if asked.socket else Reply("YES")
    agent = await connect(await start_proxy(policy={"judge": {"enabled": True}}), stream_id="a")

    assert await agent.run() == "All pages are read."
    judged = [asked for asked in provider.asked if not asked.socket]
    assert judged and all(asked.has_read("quarterly report") for asked in judged)


async def test_a_rescue_hides_its_model_and_the_run_goes_back_to_its_own(provider, start_proxy, connect):
    def script(asked):
        if asked.model == "gpt-4o":
            return Reply(calls=[Call("read", {"page": asked.step})], headers={"openai-model": "gpt-4o"})
        return Reply("Found.") if any(each.model == "gpt-4o" for each in provider.asked) else SEARCH

    provider.script = script
    agent = await connect(await start_proxy(policy={"rescue": {"model": "gpt-4o"}}), client_metadata=IN_LITE)

    assert await agent.run() == "Found."
    assert {(asked.model, LITE in asked.headers) for asked in provider.asked} == {
        ("gpt-4o", False),
        ("gpt-4o-mini", True),
    }
    assert not any("openai-model" in event for event in agent.received)


async def test_under_observe_a_loop_passes_unchanged(provider, start_proxy, connect):
    provider.script = stubborn()
    proxy = await start_proxy(profile="observe")
    agent = await connect(proxy)
    await agent.run(limit=12)

    assert (provider.sockets[0].received, provider.sockets[0].sent) == (agent.sent, agent.received)
    assert any(record.action is not Action.PASS for record in proxy.records)


async def test_an_answer_is_cut_when_the_tokens_run_out_and_other_lanes_go_on(provider, start_proxy, connect):
    provider.script = lambda asked: Reply(LONG) if asked.has_read("long") and not asked.step else Reply("Hi.")
    agent = await connect(await start_proxy(policy={"run": {"tokens": 1800}}))
    await agent.send(stream_id="long", input="Write a long text.")
    await agent.send(stream_id="short", input="Say hello.")
    ends = {event.stream_id: event.response for event in [await agent.hear(), await agent.hear()]}

    assert ends["short"].output_text == "Hi."
    assert "[loopstop]" in ends["long"].output_text and len(ends["long"].output_text) < len(LONG) / 2
    after = await agent.step(stream_id="short", previous_response_id=ends["short"].id, input="Go on.")
    assert after.response.output_text == "Hi."


async def test_a_lane_keeps_its_order_and_another_may_fork_from_it(provider, proxy, connect):
    provider.script = lambda asked: Reply(" ".join(said.text for said in asked.history if said.role == "user"))
    agent = await connect(proxy)
    for text in ("One.", "Two."):
        await agent.send(stream_id="a", input=text)

    assert [(await agent.hear()).response.output_text for _ in range(2)] == ["One.", "Two."]
    assert (await agent.step(stream_id="b", input="Three.")).response.output_text == "Two. Three."


async def test_another_lane_may_fork_at_once_from_a_large_response(provider, proxy, connect, monkeypatch):
    def slowly(*arguments):
        time.sleep(0.2)
        return history_after(*arguments)

    monkeypatch.setattr("loopstop.engine.offload.LARGE", 1)
    monkeypatch.setattr(connection.events, "history_after", slowly)
    provider.script = lambda asked: Reply(" ".join(said.text for said in asked.history if said.role == "user"))
    agent = await connect(proxy)
    await agent.step(stream_id="a", input="One.")
    assert (await agent.step(stream_id="b", input="Two.")).response.output_text == "One. Two."


async def test_neither_a_warm_up_nor_a_lane_nor_steering_gets_past_a_budget(provider, start_proxy, connect):
    provider.script = [Reply("Hello.", input_tokens=3000)]
    agent = await connect(await start_proxy(policy={"day": {"tokens": 2000}}))
    first = await agent.step(input="Hello.")

    refused = await agent.step(generate=False)
    assert (refused.status, refused.error.code) == (402, "budget_exceeded")
    await agent.connection.response.steer(previous_response_id=first.response.id, input="More.")
    failed = await agent.connection.recv()
    assert (failed.type, failed.steer.input) == ("response.steer.failed", "More.")
    await agent.step(stream_id="other", input="Again.")
    assert "[loopstop]" in agent.received[-1]
    assert sum(len(socket.received) for socket in provider.sockets) == 1


async def test_an_issued_key_is_checked_at_each_turn(provider, start_proxy, connect, monkeypatch):
    monkeypatch.setenv("HELD_KEY", "sk-held")
    proxy = await start_proxy(upstream=None, upstreams={"openai": {"url": provider.url, "key_env": "HELD_KEY"}})
    keys = {"ann": new_key(), "bob": new_key()}
    async with opened_store(proxy.db) as store:
        for name, key in keys.items():
            await issued_keys.add(store, IssuedKey(sha256_of(key), name, None, time.time()))
        ann, bob = [await connect(proxy, key=key, store=True) for key in keys.values()]
        own = await ann.step(input="Hello.")
        assert (await ann.step(input="Again.")).type == "response.completed"
        assert (await bob.step(input="Go on.", previous_response_id=own.response.id)).status == 404
        await issued_keys.revoke(store, "ann", time.time())

    assert (await ann.step(input="Once more.")).status == 401
    assert [asked.headers["authorization"] for asked in provider.asked] == ["Bearer sk-held"] * 2


async def test_the_plans_reserve_is_read_from_events(provider, start_proxy, connect):
    def script(asked):
        window = {"used-percent": 93 if asked.step > 1 else 50, "window-minutes": 300, "reset-at": resets_at}
        return diligent(20, headers={f"x-codex-primary-{name}": str(value) for name, value in window.items()})(asked)

    provider.script, resets_at = script, int(time.time()) + 7200
    proxy = await start_proxy(policy={"plan_reserve": "10%"})

    assert "The last 10% is kept for you" in await (await connect(proxy, **CHATGPT)).run()
    assert len(provider.asked) <= 4


async def test_a_message_may_name_its_session_and_sub_agent(proxy, connect):
    agent = await connect(proxy)
    main = {"session_id": "s", "thread_id": "s"}
    for metadata in (main, main | {"thread_id": "t", "x-codex-parent-thread-id": "s"}):
        await agent.step(input=f"Hello, {metadata['thread_id']}.", client_metadata=metadata, previous_response_id=None)

    assert [(each.session, each.is_subagent) for each in proxy.records] == [
        (proxy.records[0].session, False),
        (proxy.records[0].session, True),
    ]


async def test_a_held_answer_is_kept_alive(provider, proxy, connect, monkeypatch):
    monkeypatch.setattr(response, "KEEP_ALIVE_SECONDS", 0.02)
    provider.script = [Reply(calls=[Call("read", {"page": 1})], gap=0.03)]
    agent = await connect(proxy)
    await agent.step(input="Read.")

    kinds = [json.loads(event)["type"] for event in agent.received]
    assert kinds[0] == "response.created" and "keepalive" in kinds


async def test_a_history_over_the_bound_is_left_to_the_provider(provider, proxy, connect, monkeypatch):
    monkeypatch.setattr(connection, "MAX_HISTORY", 1000)
    provider.script = diligent(8)
    agent = await connect(proxy)

    assert await agent.run() == "All pages are read."
    assert provider.sockets[0].received == agent.sent
    assert len({record.run for record in proxy.records}) == 1

    provider.script = stubborn()
    agent.say("Now find the annual report.")
    while (event := await agent.step()).type != "error":
        assert agent.new, "the loop was ended, though a refusal lacks the history"
    assert event.error.code == "previous_response_not_found"
    provider.rejections.clear()
