"""Requests that are unusual, and must work all the same."""

import json
import re

import pytest
import zstandard

from tests.provider import Call, Reply, stubborn

PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}


def request_of(dialect, content):
    history = {"input" if dialect == "responses" else "messages": [{"role": "user", "content": content}]}
    return json.dumps({"model": "gpt-4o-mini", "max_tokens": 100} | history).encode()


async def test_a_zstd_body_is_guarded_and_passes_as_it_was_sent(provider, start_proxy, make_agent, http, dialect):
    provider.script = stubborn()
    agent = make_agent(provider, dialect)
    await agent.run(limit=12)
    proxy = await start_proxy()
    headers = {"content-encoding": "zstd"}

    first = zstandard.compress(agent.sent[0])
    await http.post(proxy.url + PATHS[dialect], content=first, headers=headers)
    assert provider.asked[-1].body == first
    looping = await http.post(proxy.url + PATHS[dialect], content=zstandard.compress(agent.sent[-1]), headers=headers)
    assert "[loopstop]" in looping.text


async def test_messages_is_also_served_without_a_version(provider, proxy, http):
    response = await http.post(proxy.url + "/messages", content=request_of("messages", "Hi."))
    assert response.json()["content"][0]["text"] == "Hello."
    assert (await proxy.recorded(1))[0].dialect == "messages"


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b'{"messages": 3, "input": 3}', b'{"messages": [], "input": [3]}'])
async def test_what_is_no_request_gets_the_providers_own_error(provider, proxy, http, dialect, body):
    response = await http.post(proxy.url + PATHS[dialect], content=body)
    assert provider.asked[0].body == body
    assert (response.status_code, response.content) == (400, provider.asked[0].sent)
    provider.rejections.clear()


async def test_absurd_nesting_is_refused(provider, proxy, http, dialect):
    body = request_of(dialect, "here").replace(b'"here"', b"[" * 100_000 + b"]" * 100_000)
    response = await http.post(proxy.url + PATHS[dialect], content=body)
    assert response.status_code == 400 and "nested too deeply" in response.json()["error"]["message"]
    assert not provider.asked


@pytest.mark.parametrize("opening", [b"", b"\xef\xbb\xbf"], ids=["plain", "BOM"])
async def test_half_an_emoji_is_read_and_passes_unchanged(provider, proxy, http, dialect, opening):
    body = opening + request_of(dialect, "truncated \ud83d")
    response = await http.post(proxy.url + PATHS[dialect], content=body)
    assert response.headers["x-loopstop-action"] == "pass"
    assert provider.asked[0].body == body


async def test_a_loop_of_broken_arguments_is_ended(provider, proxy, make_agent, stream):
    provider.script = stubborn(arguments='{"query": "the rep')
    for dialect in ("chat", "responses"):
        assert "[loopstop]" in (await make_agent(proxy, dialect, stream=stream).run()).text


async def test_every_choice_gets_the_ending(provider, proxy, make_agent, stream):
    provider.script = stubborn()
    last = await make_agent(proxy, "chat", stream=stream, n=3).run()
    assert ["[loopstop]" in choice.message.content for choice in last.final.choices] == [True] * 3


@pytest.mark.parametrize(("changing", "ending"), [(True, "Done."), (False, "[loopstop]")])
async def test_an_opinion_is_shown_whether_screenshots_change(provider, proxy, make_agent, dialect, changing, ending):
    def opinion(asked):
        return Reply("WORKING" if len(set(re.findall(r"\[image \w+\]", asked.history[0].text))) > 1 else "STUCK")

    def look(_):
        data = "iVBORw0KGgo" + "ABCDEFGHIJKLMNOP"[len(provider.asked) * changing] * 20_001
        url = f"data:image/png;base64,{data}"
        return [
            {
                "chat": {"type": "image_url", "image_url": {"url": url}},
                "responses": {"type": "input_image", "image_url": url},
                "messages": {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}},
            }[dialect]
        ]

    provider.opinion = opinion
    provider.script = lambda asked: Reply(calls=[Call("look")]) if asked.step < 12 else Reply("Done.")
    assert ending in (await make_agent(proxy, dialect, tools={"look": look}).run()).text


async def test_moving_cache_marks_lose_no_notice(provider, proxy, make_agent, stream):
    provider.script = stubborn(thinking="Once more.")
    agent = make_agent(proxy, "messages", stream=stream)
    agent.say("Find the report.")
    while (await agent.step()).calls:
        results = [message["content"][0] for message in agent.history[2::2]]
        for result in results:
            result["content"] = "No results found."
        marked = {"type": "text", "text": "No results found.", "cache_control": {"type": "ephemeral"}}
        results[-1]["content"] = [marked]
    assert "I found nothing." in agent.heard[-1].text
    assert len({record.run for record in await proxy.recorded(len(agent.heard))}) == 1
