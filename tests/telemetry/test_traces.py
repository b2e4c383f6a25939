"""Spans, as an OTLP receiver gets them. A proxy that is stopped has sent all of its own."""

import asyncio
import json
import sys
from pathlib import Path

import anthropic
import openai
import pytest

from loopstop.guard.spending.spend import DOLLAR
from loopstop.proxy.routing.keys import new_key
from loopstop.telemetry import otlp
from tests.collector import collecting, serving_grpc
from tests.commands import loopstop
from tests.processes import until
from tests.provider import DIALECTS, Call, Reply, diligent, stubborn
from tests.proxy.websocket.conftest import connect  # noqa: F401
from tests.telemetry.test_privacy import KEY, SAID
from tests.telemetry.test_privacy import script as marked

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACED = {"traceparent": f"00-{TRACE}-{PARENT}-01"}
HELLO = {"model": "gpt-4o-mini", "messages": [{"role": "user", "content": "Hello."}]}
AGENT = ("--", sys.executable, Path(__file__).parents[1] / "cli" / "small_agent.py", "sk-a")


@pytest.fixture
async def collector(monkeypatch):
    async with collecting() as collector:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield collector


@pytest.fixture
def say_hello(collector, start_proxy, http):
    """Through a proxy of its own, which is then stopped."""

    async def say(headers=None, **settings):
        proxy = await start_proxy(**settings)
        reply = await http.post(f"{proxy.url}/v1/chat/completions", json=HELLO, headers=headers)
        await proxy.stop()
        return reply

    return say


def kinds(collector):
    return [call["loopstop.call.kind"] for call in collector.calls]


def check_against_bill(collector, proxy):
    assert len(collector.turns) == len(proxy.records)
    for turn, record in zip(collector.turns, proxy.records, strict=True):
        calls = collector.calls_of(turn)
        assert turn["loopstop.turn"] == str(record.turn)
        assert sum(call.tokens for call in calls) == record.spend.tokens == turn["loopstop.tokens"]
        dollars = sum(call.attributes.get("loopstop.call.dollars", 0) for call in calls)
        assert dollars == pytest.approx(record.spend.money / DOLLAR)
        assert all(turn.start <= call.start <= call.end <= turn.end for call in calls)
    assert sum(span.tokens for span in collector.spans) == sum(record.spend.tokens for record in proxy.records)


@pytest.mark.parametrize("dialect", [*DIALECTS, "gemini", "bedrock", "vertex"])
async def test_a_looping_runs_spans_add_up_to_its_bill(collector, provider, proxy, make_agent, dialect, stream):
    provider.script = stubborn()
    await make_agent(proxy, dialect, stream=stream, headers=TRACED).run()
    await proxy.stop()

    check_against_bill(collector, proxy)
    assert {(turn.trace, turn.parent) for turn in collector.turns} == {(TRACE, PARENT)}
    assert kinds(collector).count("opinion") == len(provider.opinions) > 0
    assert len(collector.calls) == len(provider.asked) + len(provider.opinions)
    assert "fold" in kinds(collector)
    assert collector.turns[-1]["loopstop.action"] == "finish"
    assert not any(span.has_failed for span in collector.spans)
    operation = "generate_content" if dialect == "gemini" else "chat"
    assert {call["gen_ai.operation.name"] for call in collector.calls} == {operation}


@pytest.mark.parametrize(
    ("dialect", "maker", "ending"), [("chat", "openai", "stop"), ("messages", "anthropic", "end_turn")]
)
async def test_a_call_follows_the_conventions(collector, provider, proxy, make_agent, dialect, maker, ending, stream):
    provider.script = [Reply("Hello.", input_tokens=100, cached_tokens=60, output_tokens=7)]
    heard = await make_agent(proxy, dialect, stream=stream, headers={"x-loopstop-session": "night"}).run()
    await proxy.stop()

    [turn], [call] = collector.turns, collector.calls
    assert (turn.parent, turn.resource["service.name"], call.name) == ("", "loopstop", "chat gpt-4o-mini")
    assert ("gen_ai.response.time_to_first_chunk" in call.attributes) == stream
    expected = {
        "gen_ai.provider.name": maker,
        "gen_ai.conversation.id": "night",
        "gen_ai.request.model": "gpt-4o-mini",
        "gen_ai.request.stream": stream,
        "gen_ai.response.id": heard.final.id,
        "gen_ai.response.model": heard.final.model,
        "gen_ai.response.finish_reasons": [ending],
        "gen_ai.usage.input_tokens": 100,
        "gen_ai.usage.cache_read.input_tokens": 60,
        "gen_ai.usage.output_tokens": 7,
        "server.address": "127.0.0.1",
    }
    assert {name: call[name] for name in expected} == expected


async def test_the_provider_gets_the_clients_own_traceparent_or_none(provider, say_hello):
    await say_hello(TRACED)
    await say_hello()
    assert [asked.headers.get("traceparent") for asked in provider.asked] == [TRACED["traceparent"], None]


async def test_rescues_and_judges_are_children_with_their_own_models(collector, provider, start_proxy, make_agent):
    stuck, rescuer = stubborn(), [Reply(calls=[Call("read", {"page": 1})])]
    provider.script = lambda asked: {"gpt-4o": rescuer[0], "gpt-4.1": Reply("USEFUL")}.get(asked.model) or stuck(asked)
    proxy = await start_proxy(policy={"rescue": {"model": "gpt-4o"}, "judge": {"model": "gpt-4.1"}})
    await make_agent(proxy).run()
    await proxy.stop()

    check_against_bill(collector, proxy)
    made = {(call["loopstop.call.kind"], call["gen_ai.request.model"]) for call in collector.calls}
    assert made >= {("round", "gpt-4o-mini"), ("rescue", "gpt-4o"), ("judge", "gpt-4.1")}


async def test_a_turn_on_a_websocket_is_under_its_messages_parent_or_else_the_handshakes(
    collector,
    provider,
    proxy,
    connect,  # noqa: F811
):
    provider.script, other = stubborn(), "1" * 32
    agent = await connect(proxy, headers=TRACED)
    agent.say("Look for it.")
    await agent.step(client_metadata={"ws_request_header_traceparent": f"00-{other}-{PARENT}-01"})
    await agent.run()
    await proxy.stop()

    check_against_bill(collector, proxy)
    assert [turn.trace for turn in collector.turns] == [other] + [TRACE] * (len(proxy.records) - 1)
    assert "opinion" in kinds(collector)


async def test_embeddings_have_a_span_and_a_listing_has_none(collector, proxy, make_agent):
    client = make_agent(proxy, headers=TRACED).client
    await client.embeddings.create(model="text-embedding-3-small", input="Hello.", encoding_format="float")
    await client.models.list()
    await proxy.stop()

    check_against_bill(collector, proxy)
    [call] = collector.calls
    assert (call.name, call.trace) == ("embeddings text-embedding-3-small", TRACE)
    assert call.tokens > 0


async def test_a_background_response_counts_once_however_often_it_is_fetched(collector, provider, proxy, make_agent):
    provider.script = [Reply("Done.", input_tokens=10, output_tokens=20)]
    responses = make_agent(proxy).client.responses
    begun = await responses.create(model="gpt-4o-mini", input="Take your time.", background=True)
    for _ in range(3):
        await responses.retrieve(begun.id)
    await proxy.stop()

    assert [call.tokens for call in collector.calls] == [0, 30]
    assert collector.calls[1].name == "chat gpt-4o-mini"


async def test_a_request_that_is_refused_has_a_span_without_children(collector, start_proxy, make_agent):
    proxy = await start_proxy(policy={"day": {"tokens": 1}})
    client = make_agent(proxy, headers=TRACED).client
    with pytest.raises(openai.APIStatusError):
        await client.chat.completions.create(**HELLO)
    with pytest.raises(openai.APIStatusError):
        await client.embeddings.create(model="text-embedding-3-small", input="Hello, again.")
    with pytest.raises(openai.AuthenticationError):
        await make_agent(proxy, headers=TRACED, key=new_key()).run()
    await proxy.stop()

    assert not collector.calls
    assert {turn.trace for turn in collector.turns} == {TRACE}
    assert collector.turns[0]["loopstop.action"] == "stop"
    endings = [(turn["loopstop.status"], turn.attributes.get("error.type")) for turn in collector.turns]
    assert endings == [(402, "402"), (402, "budget_exceeded"), (401, "invalid_api_key")]


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (Reply("Whisper: slow down.", status=429), "429"),
        (Reply("Whisper two three four.", fault="reset", after=3, gap=0.01), "upstream_broke_off"),
        (Reply("Whisper two three four.", fault="error", after=3, gap=0.01), "upstream_broke_off"),
    ],
)
async def test_a_providers_failure_fails_both_spans_without_its_words(
    collector, provider, proxy, make_agent, dialect, reply, error
):
    provider.script = [reply]
    with pytest.raises((openai.APIError, anthropic.APIError)):
        await make_agent(proxy, dialect, stream=True).run()
    await proxy.stop()

    check_against_bill(collector, proxy)
    assert [(span.has_failed, span["error.type"]) for span in collector.spans] == [(True, error)] * 2
    assert b"Whisper" not in collector.received


async def test_a_stream_that_is_cut_is_charged_in_its_span_and_is_no_error(
    collector, provider, proxy, make_agent, dialect
):
    provider.script = [Reply("I will look again. " * 2000, gap=0.0001), Reply("Done.")]
    await make_agent(proxy, dialect, stream=True).run()
    await proxy.stop()

    check_against_bill(collector, proxy)
    cut = collector.calls[0]
    assert cut["loopstop.call.estimated"] and 0 < cut["gen_ai.usage.output_tokens"] < 9000
    assert not any(span.has_failed for span in collector.spans)


async def test_what_is_charged_when_a_client_leaves_is_in_its_spans(collector, provider, proxy, make_agent):
    provider.script = [Reply(delay=60)]
    asking = asyncio.create_task(make_agent(proxy).run())
    await until(lambda: provider.asked)
    asking.cancel()
    await proxy.recorded(1)
    await proxy.stop()

    check_against_bill(collector, proxy)
    [call] = collector.calls
    assert call.tokens and call["loopstop.call.estimated"]
    assert (call["error.type"], collector.turns[0]["error.type"]) == ("cancelled", "client_left")


async def test_spans_hold_no_text_and_no_key(collector, provider, start_proxy, make_agent, dialect):
    provider.script = marked
    tools = {"search": lambda _: SAID["result"], "fetch": lambda _: f"Error 503: {SAID['error']}"}
    proxy = await start_proxy(excerpts=True, policy={"tools": {"*": {"backoff": "0s"}}})
    await make_agent(proxy, dialect, tools=tools, key=KEY).run(SAID["task"])
    await proxy.stop()

    assert collector.turns[-1]["loopstop.reason"] and proxy.records[-1].finding
    secrets = {KEY, *SAID.values(), *(record.finding for record in proxy.records if record.finding)}
    assert not [secret for secret in secrets if secret.encode() in collector.received]


async def test_odd_names_and_a_broken_traceparent_lose_no_span(collector, provider, proxy, http):
    body = json.dumps(HELLO | {"model": "\ud800" + "m" * 5000, "user": "\udc00"})
    provider.script = [Reply("Hello.", input_tokens=10**11)]
    await http.post(f"{proxy.url}/v1/chat/completions", content=body, headers={"traceparent": "00-nonsense"})
    await proxy.stop()

    check_against_bill(collector, proxy)
    assert len(collector.calls[0].name) < 300
    assert collector.turns[0].parent == ""


async def test_the_standard_variables_choose_the_address_the_headers_and_the_service(collector, say_hello, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", f"{collector.url}/own")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "authorization=Bearer%20abc, team=a")
    monkeypatch.setenv("OTEL_SERVICE_NAME", "guard")
    await say_hello()

    assert (collector.paths, collector.headers[0]["authorization"]) == (["/own"], "Bearer abc")
    assert collector.turns[0].resource["service.name"] == "guard"


async def test_spans_also_go_over_grpc(collector, say_hello, monkeypatch):
    with serving_grpc(collector) as url:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", url)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "team=a")
        await say_hello()
    assert (len(collector.spans), collector.paths, collector.headers[0]["team"]) == (2, [], "a")


@pytest.mark.parametrize(
    "variable", ["SDK_DISABLED=true", "TRACES_EXPORTER=none", "TRACES_SAMPLER=always_off", "BSP_MAX_QUEUE_SIZE=-1"]
)
async def test_a_variable_that_rules_out_spans_leaves_requests_alone(collector, say_hello, monkeypatch, variable):
    monkeypatch.setenv(*f"OTEL_{variable}".split("="))
    assert (await say_hello()).status_code == 200
    assert not collector.paths


async def test_a_trace_that_the_client_does_not_sample_gets_no_spans(collector, say_hello):
    await say_hello({"traceparent": f"00-{TRACE}-{PARENT}-00"})
    assert not collector.paths


async def test_a_collector_that_hangs_holds_up_neither_requests_nor_the_exit(collector, serve, http, monkeypatch):
    collector.hangs = True
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "1")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "3600")
    served = await serve()
    for _ in range(3):
        assert (await http.post(f"{served.url}/v1/chat/completions", json=HELLO)).status_code == 200
        await until(lambda: collector.paths)
    served.process.terminate()
    async with asyncio.timeout(25):  # the SDK's own shutdown takes 30 seconds
        assert await served.process.wait() == 0


async def test_a_collector_that_refuses_every_batch_is_logged_once(collector, serve, http, tmp_path, monkeypatch):
    collector.status = 401
    monkeypatch.setenv("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "1")
    served = await serve()
    for _ in range(5):
        await http.post(f"{served.url}/v1/chat/completions", json=HELLO, headers=TRACED | {"tracestate": "?"})
    await until(lambda: len(collector.paths) == 10)

    lines = [json.loads(line) for line in (tmp_path / "serve-0.log").read_text().splitlines()]
    about_the_header, about_the_collector = [line["event"] for line in lines if "library" in line]
    assert "w3c" in about_the_header and "401" in about_the_collector


def test_naming_the_exporter_asks_for_traces_without_an_endpoint(monkeypatch):
    assert not otlp.is_wanted()
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "console, otlp")
    assert otlp.is_wanted()


async def test_workers_send_their_spans_when_they_exit(collector, serve, http, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "3600000")
    served = await serve("", "--workers", "2")
    for _ in range(6):
        await http.post(f"{served.url}/v1/chat/completions", json=HELLO, headers={"connection": "close"})
    served.process.terminate()
    await served.process.wait()
    assert len(collector.turns) == 6


async def test_run_sends_its_spans_when_the_command_ends(collector, provider):
    provider.script = diligent()
    ran = await loopstop("run", *AGENT, OPENAI_BASE_URL=provider.url, OTEL_BSP_SCHEDULE_DELAY="3600000")
    assert ran.status == 0
    assert len(collector.turns) == len(provider.asked) > 0


async def test_without_an_endpoint_the_sdk_is_not_imported(provider):
    ran = await loopstop("run", *AGENT, OPENAI_BASE_URL=provider.url, PYTHONPROFILEIMPORTTIME="1")
    assert "loopstop.telemetry.otlp" in ran.err
    assert "opentelemetry" not in ran.err


async def test_without_the_extra_that_is_said_once(collector, provider, serve, tmp_path, monkeypatch):
    (tmp_path / "opentelemetry.py").touch()  # it hides the installed package
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    await serve("", "--workers", "2")
    ran = await loopstop("run", *AGENT, OPENAI_BASE_URL=provider.url)

    assert ran.status == 0
    for said in (ran.err, (tmp_path / "serve-0.log").read_text()):
        assert said.count("no traces") == said.count("the otel extra is missing") == 1


@pytest.mark.parametrize(("name", "value"), [("PROTOCOL", "http/json"), ("HEADERS", "Authorization: Bearer hush=")])
async def test_a_variable_that_cannot_work_is_named(collector, name, value):
    ran = await loopstop("run", "--", "true", **{f"OTEL_EXPORTER_OTLP_{name}": value})
    assert f"OTEL_EXPORTER_OTLP_{name}" in ran.err
    assert "hush" not in ran.err
