"""The request for a second opinion. The model that gives it is scripted."""

import asyncio
import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from loopstop.cli import main
from tests.provider import Call, Provider, Reply, diligent, stubborn

PRIVATE = {"provider": {"zdr": True}, "user": "u-7"}


def pressing(times):
    return lambda asked: Reply(calls=[Call("search", {"page": 1})]) if asked.step < times else Reply("Done.")


def opinions(proxy):
    return [record.opinion for record in proxy.records if record.opinion]


async def test_a_healthy_run_costs_no_opinion(provider, proxy, make_agent, dialect):
    provider.script = diligent(20)
    assert (await make_agent(proxy, dialect).run()).action == "pass"
    assert provider.opinions == []


async def test_working_lets_repetition_go_on(provider, proxy, make_agent, dialect, stream):
    provider.script, provider.opinion = pressing(12), lambda _: Reply("WORKING", thinking="It was asked to.")
    agent = make_agent(proxy, dialect, stream=stream)
    assert (await agent.run()).text == "Done."
    assert len(provider.asked) == 13
    assert opinions(proxy) == ["working"] * 3


async def test_it_is_a_small_request_of_its_own_with_the_privacy_fields_and_headers(
    provider, proxy, make_agent, dialect, stream
):
    provider.script = stubborn()
    headers = {"x-region": "eu", "idempotency-key": "k"}
    options = {"extra_body": PRIVATE | {"temperature": 2}, "extra_query": {"api-version": "9"}}
    last = await make_agent(proxy, dialect, stream=stream, headers=headers, **options).run("Find the zebrafinch.")

    [asked], own = provider.opinions, provider.asked[0]
    assert last.action == "finish"
    assert (asked.path, asked.headers["x-region"]) == (own.path, "eu")
    assert all(asked.headers.get(name) == own.headers.get(name) for name in ("authorization", "x-api-key"))
    assert "idempotency-key" not in asked.headers
    assert {name: asked.json[name] for name in PRIVATE} == PRIVATE
    assert not asked.json.keys() & {"tools", "stream", "temperature"}
    assert asked.json.get("store", dialect == "responses") is False
    [question] = asked.history
    assert "zebrafinch" in question.text and "No results found." in question.text


@pytest.mark.parametrize("state", ["chain", "conversation"])
async def test_it_stays_out_of_a_history_that_the_provider_holds(provider, proxy, make_agent, state):
    provider.script = stubborn()
    assert (await make_agent(proxy, "responses", state=state).run("Find the zebrafinch.")).action == "finish"
    [question] = provider.opinions[0].history
    assert "zebrafinch" in question.text and question.text.count("No results found.") >= 3


async def test_it_is_charged_without_a_round_and_its_text_is_not_stored(provider, proxy, make_agent):
    provider.script = stubborn(input_tokens=90, output_tokens=10)
    provider.opinion = lambda _: Reply("WORKING", input_tokens=6, output_tokens=1)
    await make_agent(proxy).run("Find the zebrafinch.", limit=4)
    spend = (await proxy.recorded(4))[-1].spend
    assert (spend.rounds, spend.tokens) == (1, 107)
    await proxy.stop()
    assert all(b"zebrafinch" not in file.read_bytes() for file in Path(proxy.db).parent.glob("loopstop.db*"))


async def test_none_is_sought_without_room_in_the_budget(provider, start_proxy, make_agent):
    provider.script = stubborn(input_tokens=90, output_tokens=10)
    proxy = await start_proxy(policy={"day": {"tokens": 2000}})
    await make_agent(proxy).run(limit=5)
    assert (opinions(proxy), provider.opinions) == (["not_asked"], [])


async def test_a_reasoning_model_is_asked_to_think_little(provider, proxy, make_agent):
    provider.script = stubborn()
    await make_agent(proxy, model="gpt-5", reasoning_effort="high").run()
    assert (provider.opinions[0].json["reasoning_effort"], provider.opinions[0].json["max_completion_tokens"]) == (
        "low",
        2048,
    )


@pytest.mark.parametrize(("dialect", "field"), [("chat", "max_tokens"), ("responses", "store")])
async def test_a_rejected_field_is_left_out_but_no_privacy_field(provider, proxy, make_agent, dialect, field):
    provider.script = stubborn()
    provider.opinion = lambda asked: Reply(f"unknown: {field}", status=400) if field in asked.json else Reply("STUCK")
    assert (await make_agent(proxy, dialect, extra_body=PRIVATE).run()).action == "finish"
    assert [asked.json["provider"] for asked in provider.opinions] == [PRIVATE["provider"]] * 2


@pytest.mark.parametrize("reply", [Reply("busy", status=503), Reply("Maybe."), Reply("STUCK", delay=5)])
async def test_without_an_answer_the_run_goes_on_and_health_is_degraded(provider, start_proxy, make_agent, http, reply):
    provider.script, provider.opinion = pressing(12), lambda _: reply
    proxy = await start_proxy(policy={"opinion": {"timeout": "0.1s"}})
    agent = make_agent(proxy)
    assert (await agent.run()).text == "Done."
    assert {reply.status_code for reply in agent.replies} == {200}
    assert (await http.get(f"{proxy.url}/healthz")).json()["status"] == "degraded"
    assert 'loopstop_opinions_total{outcome="failed"} 3' in (await http.get(f"{proxy.url}/metrics")).text

    provider.opinion = lambda _: Reply("WORKING")
    await make_agent(proxy).run()
    assert (await http.get(f"{proxy.url}/healthz")).json()["status"] == "ok"


async def test_a_stream_is_kept_alive_while_it_is_awaited(provider, proxy, make_agent, http, monkeypatch):
    monkeypatch.setattr("loopstop.proxy.http.response.KEEP_ALIVE_SECONDS", 0.02)
    provider.script, answered = stubborn(), asyncio.Event()

    async def late(_):
        await answered.wait()
        return Reply("WORKING")

    provider.opinion, agent = late, make_agent(proxy)
    await agent.run(limit=3)
    body = json.loads(agent.sent[0]) | {"messages": agent.history, "stream": True}
    async with http.stream("POST", f"{proxy.url}/v1/chat/completions", json=body) as response:
        chunks = response.aiter_bytes()
        assert (await anext(chunks)).startswith(b": keep-alive")
        answered.set()
        assert b"tool_calls" in b"".join([chunk async for chunk in chunks])


@pytest.mark.parametrize(
    "sign_in",
    [
        {"key": "sk-ant-oat01-abc"},
        {"headers": {"anthropic-beta": "oauth-2025-04-20"}},
        {"headers": {"chatgpt-account-id": "a"}},
    ],
)
async def test_nothing_of_our_own_is_sent_with_a_subscription(provider, start_proxy, make_agent, sign_in):
    provider.script = stubborn()
    last = await make_agent(await start_proxy(policy={"judge": {}}), "messages", **sign_in).run(limit=80)
    assert last.action == "finish"
    assert not [asked for asked in (*provider.asked, *provider.opinions) if "x-loopstop-aside" in asked.headers]


async def test_another_upstream_gets_its_own_key_and_nothing_of_the_clients(
    provider, start_proxy, make_agent, dialect, monkeypatch
):
    monkeypatch.setenv("CHEAP_KEY", "sk-cheap")
    provider.script = stubborn()
    async with Provider() as cheap:
        cheap.opinion = lambda asked: Reply("STUCK", status=200 if asked.dialect == "chat" else 404)
        proxy = await start_proxy(
            unknown_keys="forward",
            upstreams={"cheap": {"url": cheap.url, "key_env": "CHEAP_KEY"}},
            policy={"opinion": {"upstream": "cheap", "model": "tiny"}},
        )
        agent = make_agent(proxy, dialect, headers={"chatgpt-account-id": "a"}, extra_body=PRIVATE)
        assert (await agent.run(limit=8)).action == "finish"
    assert (provider.opinions, cheap.opinions[-1].json["model"]) == ([], "tiny")
    for asked in cheap.opinions:
        assert "sk-cheap" in str(asked.headers) and "sk-test" not in str(asked.headers)
        assert "chatgpt-account-id" not in asked.headers and "user" not in asked.json


async def test_an_issued_key_is_replaced_as_in_any_request(provider, start_proxy, make_agent, monkeypatch):
    monkeypatch.setenv("HELD_KEY", "sk-held")
    provider.script = stubborn()
    proxy = await start_proxy(upstream="own", upstreams={"own": {"url": provider.url, "key_env": "HELD_KEY"}})
    created = await asyncio.to_thread(CliRunner().invoke, main, ["keys", "create", "ci", "--db", proxy.db])
    assert (await make_agent(proxy, key=created.stdout.strip()).run()).action == "finish"
    assert provider.opinions[0].headers["authorization"] == "Bearer sk-held"


async def test_replicas_share_what_an_opinion_said(provider, start_proxy, make_agent):
    provider.script, provider.opinion = pressing(12), lambda _: Reply("WORKING")
    agents = [make_agent(await start_proxy()) for _ in range(2)]
    agents[0].say("Press it twelve times.")
    agents[1].history = agents[0].history
    for step in range(13):
        await agents[step % 2].step()
    assert len(provider.opinions) == 3


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ({"store": False, "metadata": {"region": "eu"}}, {"store": False, "metadata": {"region": "eu"}}),
        ({"store": True, "metadata": {"topic": "a"}}, {"store": False}),
        ({"enable_thinking": True, "thinking_budget": 9000}, {"enable_thinking": False}),
        ({"thinking": {"type": "disabled"}}, {"thinking": {"type": "disabled"}}),
        ({"service_tier": "flex", "a_new_way_to_attach_files": ["notes"]}, {}),
        ({"service_tier": "default", "no-log": True}, {"service_tier": "default", "no-log": True}),
    ],
)
async def test_settings_for_storing_and_thinking(provider, proxy, make_agent, own, expected):
    provider.script = stubborn()
    await make_agent(proxy, extra_body=own).run()
    assert {name: value for name, value in provider.opinions[0].json.items() if name in own} == expected


async def test_both_tries_keep_the_fields_that_codexs_lite_header_demands(provider, proxy, make_agent):
    provider.script = stubborn()
    provider.opinion = lambda asked: Reply("STUCK", status=400 if "effort" in asked.json["reasoning"] else 200)
    own = {"parallel_tool_calls": False, "reasoning": {"effort": "high", "context": "all_turns", "summary": "auto"}}
    assert (await make_agent(proxy, "responses", extra_body=own).run()).action == "finish"
    assert [(asked.json["parallel_tool_calls"], asked.json["reasoning"]) for asked in provider.opinions] == [
        (False, {"effort": "low", "context": "all_turns"}),
        (False, {"context": "all_turns"}),
    ]


@pytest.mark.parametrize("replica_for", [lambda step: step % 2, lambda step: min(step, 1)], ids=["in turn", "moved"])
async def test_a_process_that_lacks_the_task_or_the_steps_asks_nothing_and_the_loop_ends(
    provider, start_proxy, http, replica_for
):
    provider.script, replicas = stubborn(), [await start_proxy() for _ in range(2)]
    fixed = {"model": "gpt-4o", "tools": [{"type": "function", "name": "search", "parameters": {"type": "object"}}]}
    new = {"input": "Find the zebrafinch."}
    for step in range(80):
        url = f"{replicas[replica_for(step)].url}/v1/responses"
        response = await http.post(url, json=fixed | new, headers={"authorization": "Bearer sk-test"})
        if (item := response.json()["output"][-1])["type"] != "function_call":
            break
        result = {"type": "function_call_output", "call_id": item["call_id"], "output": "42"}
        new = {"previous_response_id": response.json()["id"], "input": [result]}
    assert (response.headers["x-loopstop-reason"], response.headers["x-loopstop-action"]) == ("loop", "finish")
    assert provider.opinions == []


async def test_an_error_that_quotes_the_request_lifts_neither_the_limit_nor_the_ban_on_storing(
    provider, proxy, make_agent
):
    provider.script, provider.opinion = stubborn(), lambda asked: Reply(asked.body.decode(), status=400)
    await make_agent(proxy, "responses", model="gpt-5").run(limit=4)
    assert [(asked.json["store"], asked.max_output) for asked in provider.opinions] == [(False, 2048)] * 2
