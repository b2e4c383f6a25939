"""Gemini through Google's SDK. The model is scripted, and the provider checks signatures and the order of parts."""

import json

import pytest
from google.genai.errors import APIError

from loopstop.engine.relay import rounds
from loopstop.guard.progress.assessments import ConfirmedBy
from loopstop.proxy.http import response
from loopstop.proxy.routing.keys import new_key, sha256_of
from loopstop.store import issued_keys, opened_store
from loopstop.store.issued_keys import IssuedKey
from tests.behaviour.test_cuts import FIRST, OVERLONG, closed
from tests.behaviour.test_folding import FOUND, copying, results_in
from tests.provider import Call, Reply, diligent, own_reasoning_only, require, stubborn
from tests.provider.agent import TOOLS
from tests.provider.script import declaring

MODEL, STRONG = "gemini-3-flash-preview", "gemini-3-pro-preview"
HELLO = {"contents": [{"role": "user", "parts": [{"text": "Hello."}]}]}


@pytest.fixture
def make_agent(make_agent):
    return lambda server, **options: make_agent(server, "gemini", **{"model": MODEL, "key": "AIza-1"} | options)


def steps_by_run(proxy):
    runs = {}
    for record in proxy.records:
        runs.setdefault(record.run, []).append(record.step)
    return list(runs.values())


async def test_a_healthy_run_is_untouched_and_charged_what_it_reports(provider, proxy, make_agent, stream):
    provider.script, agent = diligent(thinking="On."), make_agent(proxy, stream=stream)

    assert (await agent.run()).text == "All pages are read."

    assert [asked.body for asked in provider.asked] == agent.sent
    assert steps_by_run(proxy) == [[0, 1, 2, 3, 4]]
    assert [record.spend.tokens for record in proxy.records] == [sum(each.usage.values()) for each in provider.asked]
    assert all(record.spend.money and record.model == MODEL for record in proxy.records)


@pytest.mark.parametrize("key", ["AIza-1", "ya29.1"], ids=["Google", "Vertex"])
async def test_a_loop_is_ended_and_the_conversation_goes_on(provider, proxy, make_agent, stream, key):
    provider.script, agent = stubborn(thinking="Again."), make_agent(proxy, stream=stream, key=key)

    last = await agent.run()

    assert "[loopstop]" in last.text and "I found nothing." in last.text
    assert provider.asked[-1].notices and not provider.asked[-1].tools
    [opinion] = provider.opinions
    assert opinion.path == provider.asked[0].path.replace("streamGenerate", "generate")
    assert ("/locations/us-east5/publishers/google/" in opinion.path) == key.startswith("ya29.")
    assert opinion.json["generationConfig"]["thinkingConfig"] == {"thinkingLevel": "low"}
    provider.script = [Reply("Paris.")]
    assert (await agent.run("What is the capital of France?")).text == "Paris."


async def test_a_run_ends_through_the_agents_own_tool_whose_call_can_be_sent_back(provider, proxy, make_agent, stream):
    provider.script = stubborn(closing=None)
    agent = make_agent(proxy, stream=stream, tools=TOOLS | {"final_answer": lambda _: "Noted."})
    agent.say("Find the report.")
    while (last := await agent.step()).action != "stop":
        pass

    assert [call.name for call in last.calls] == ["final_answer"] and "[loopstop]" in last.calls[0].arguments["answer"]
    provider.script = [Reply("Paris.")]
    assert (await agent.run("What is the capital of France?")).text == "Paris."


async def test_an_ending_meets_googles_form_of_a_schema(provider, proxy, make_agent):
    fields = {"summary": {"type": "STRING"}, "page": {"type": "INTEGER", "nullable": True}}
    schema = {"type": "OBJECT", "properties": fields, "required": list(fields)}
    provider.script = stubborn(closing=None)
    agent = make_agent(proxy, response_mime_type="application/json", response_schema=schema)

    values = json.loads((await agent.run()).text)

    assert "[loopstop]" in values["summary"] and values["page"] is None


async def test_a_folded_loop_stays_folded(provider, proxy, make_agent, stream):
    provider.script = copying
    assert (await make_agent(proxy, stream=stream).run()).text == FOUND
    assert results_in(provider.asked[-1]).count("No results found.") == 1


async def test_declarations_tell_a_batch_from_a_loop(provider, start_proxy, make_agent):
    proxy = await start_proxy(policy={"opinion": {"declaration": True}})
    provider.opinion, looping = lambda _: Reply(status=503), stubborn()
    provider.script = declaring(lambda asked: looping(asked) if asked.step < 20 else Reply("All done."))
    assert (await make_agent(proxy).run()).text == "All done."
    provider.script = looping
    assert "[loopstop]" in (await make_agent(proxy).run()).text
    assert proxy.records[-1].confirmed_by is ConfirmedBy.MISSED_OFFERS


async def test_a_notice_that_is_rejected_beside_a_result_goes_inside_it(provider, proxy, make_agent):
    provider.script = stubborn()
    provider.rule = lambda asked: require(len(asked.json["contents"][-1]["parts"]) == 1, "only results")
    assert "[loopstop]" in (await make_agent(proxy).run()).text
    assert "[Loopstop notice]" in results_in(provider.asked[-1])[-1]
    provider.rejections.clear()


async def test_the_proxys_finish_tool_joins_the_agents_own(provider, start_proxy, make_agent, stream):
    provider.script = [FIRST, Reply(calls=[Call("finish", {"answer": "On page 1."})])]
    assert (await make_agent(await start_proxy(profile="strict"), stream=stream).run()).text == "On page 1."
    assert len(provider.asked[-1].json["tools"]) == 1 and "finish" in provider.asked[-1].tools


@pytest.mark.parametrize("is_strict", [False, True])
async def test_a_rescue_changes_the_model_in_the_path(provider, start_proxy, make_agent, stream, is_strict):
    """The run's own model signs nothing at first, and a strict provider takes no signature of another model."""

    def team(asked):
        provider.gemini.signs = asked.model == STRONG or is_strict
        if any(len(text) > 200 for text in results_in(asked)):
            return Reply(FOUND) if asked.model != STRONG else Reply(calls=[Call("read", {"page": asked.step})])
        return Reply(calls=[Call("read", {"page": 0})]) if asked.model == STRONG else stubborn()(asked)

    provider.script, provider.rule = team, own_reasoning_only if is_strict else provider.rule
    proxy = await start_proxy(policy={"rescue": {"model": STRONG}})
    agent = make_agent(proxy, stream=stream, model="gemini-2.5-flash", thinking_config={"thinking_budget": 0})

    assert (await agent.run()).text == FOUND

    rescued = [asked for asked in provider.asked if asked.model == STRONG]
    assert rescued and not any(b"hinking" in asked.body for asked in rescued)
    assert len(steps_by_run(proxy)) == 1 and bool(provider.rejections) == is_strict
    provider.rejections.clear()


@pytest.mark.parametrize("where", ["text", "thinking"])
async def test_a_stream_is_cut_when_the_tokens_run_out(provider, start_proxy, make_agent, where):
    provider.script = [FIRST, OVERLONG[where], Reply("Paris.")]
    proxy = await start_proxy(policy={"run": {"tokens": 1800}})
    agent = make_agent(proxy, stream=True)

    assert "[loopstop]" in (await agent.run()).text

    await closed(provider.asked[1])
    assert 1800 <= (await proxy.recorded(2))[1].run_spend.tokens < 2600


async def test_the_sdk_reads_keep_alives_and_then_an_error(provider, proxy, make_agent, monkeypatch):
    monkeypatch.setattr(response, "KEEP_ALIVE_SECONDS", 0.01)
    provider.script = [Reply("Looking.", [Call("read")] * 3, gap=0.03), Reply("One two.", fault="reset", after=1)]
    agent = make_agent(proxy, stream=True)
    with pytest.raises(APIError, match="broke off"):
        await agent.run()
    assert len(agent.heard[0].calls) == 3


async def test_a_stream_goes_on_after_google_has_run_code(provider, proxy, make_agent, monkeypatch):
    def event(part, tokens):
        candidate = {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}
        usage = {"promptTokenCount": 10, "candidatesTokenCount": tokens}
        return b"data: %b\r\n\r\n" % json.dumps({"candidates": [candidate], "usageMetadata": usage}).encode()

    monkeypatch.setattr(rounds, "LINGER", 0.001)
    events = [event({"executableCode": {"code": "print(6 * 7)"}}, 5), event({"text": "It is 42."}, 30)]
    provider.script = [Reply(raw=events, gap=0.05)]

    assert (await make_agent(proxy, stream=True).run()).text == "It is 42."
    assert (await proxy.recorded(1))[0].spend.tokens == 40


async def test_tools_in_a_cache_are_guarded_like_declared_ones(provider, start_proxy, make_agent):
    provider.gemini.caches["cachedContents/1"] = list(TOOLS)
    proxy = await start_proxy(policy={"run": {"tool_calls": 10}})

    for script, words in [(copying, FOUND), (stubborn(), "[loopstop]"), (diligent(20), "[loopstop]")]:
        provider.script = script
        assert words in (await make_agent(proxy, cached_content="cachedContents/1").run()).text


async def test_a_stream_that_is_a_json_array_gets_its_ending_in_one(provider, start_proxy, http):
    proxy = await start_proxy(policy={"run": {"rounds": 1}})
    called = {"role": "model", "parts": [{"functionCall": {"name": "read"}}]}
    answer = json.dumps([{"candidates": [{"content": called, "finishReason": "STOP"}]}]).encode()
    provider.script, url = [Reply(raw=[answer])], f"{proxy.url}/v1/models/gemini-2.0-flash:streamGenerateContent"
    assert (await http.post(url, json=HELLO)).content == answer

    result = {"role": "user", "parts": [{"functionResponse": {"name": "read", "response": {}}}]}
    [chunk] = (await http.post(url, json={"contents": [*HELLO["contents"], called, result]})).json()
    assert "[loopstop]" in chunk["candidates"][0]["content"]["parts"][0]["text"]


@pytest.mark.parametrize("signs", [True, False], ids=["signed", "unsigned"])
async def test_strangers_with_the_same_history_and_answers_stay_apart(provider, proxy, make_agent, signs):
    provider.script, provider.gemini.signs = diligent(3), signs
    agents = [make_agent(proxy) for _ in range(8)]
    for agent in agents:
        agent.say("Read the manual.")
    for _ in range(4):
        for agent in agents:
            await agent.step()

    assert steps_by_run(proxy) == [[0, 1, 2, 3]] * 8
    assert {record.action for record in proxy.records} == {"pass"}
    if signs:
        assert all(len({heard.headers["x-loopstop-session"] for heard in agent.heard}) == 1 for agent in agents)


@pytest.mark.parametrize("habit", ["invents ids", "drops signatures"])
async def test_a_loop_is_followed_under_a_prompt_with_a_clock(provider, proxy, make_agent, habit):
    provider.script, agent = stubborn(), make_agent(proxy, model="gemini-2.5-flash")
    agent.say("Find the report.")
    for step in range(8):
        agent.options["system_instruction"] = f"It is 9:0{step}."
        if not (await agent.step()).calls:
            break
        [call], [result] = (content["parts"] for content in agent.history[-2:])
        if habit == "invents ids":
            call["function_call"]["id"] = result["function_response"]["id"] = f"a-clients-own-id-{step}"
        else:
            del call["thought_signature"]

    assert "[loopstop]" in agent.heard[-1].text


async def test_an_issued_key_and_an_opinion_elsewhere_use_the_held_key(provider, start_proxy, make_agent, monkeypatch):
    monkeypatch.setenv("HELD", "AIza-held")
    upstreams, key = {"google": {"url": provider.url, "key_env": "HELD"}}, new_key()
    opinion = {"upstream": "google", "model": STRONG}
    proxy = await start_proxy(upstream=None, upstreams=upstreams, policy={"opinion": opinion})
    async with opened_store(proxy.db) as store:
        await issued_keys.add(store, IssuedKey(sha256_of(key), "ci", None, 0.0))
    provider.script = stubborn()

    assert "[loopstop]" in (await make_agent(proxy, key=key).run()).text

    assert [asked.model for asked in provider.opinions] == [STRONG]
    assert {asked.headers["x-goog-api-key"] for asked in provider.asked + provider.opinions} == {"AIza-held"}


async def test_the_first_interaction_is_charged_and_logged_as_unguarded(logged, proxy, http):
    await http.post(f"{proxy.url}/v1beta/interactions", json={"model": MODEL, "input": "Hello."})
    assert proxy.records[0].spend.tokens == 16
    assert '"event":"unguarded","method":"POST","path":"/v1beta/interactions"' in logged.getvalue()
