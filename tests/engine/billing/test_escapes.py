"""Ways around a cap, or around an operator's stop."""

import asyncio
import json

import pytest
from click.testing import CliRunner

from loopstop.cli import main
from tests.admin import ask
from tests.provider import Reply, diligent, stubborn

BACKGROUND = {"model": "gpt-4o-mini", "input": "Take your time.", "background": True, "max_output_tokens": 900}


async def test_background_responses_that_nobody_fetches_keep_their_reservations(provider, start_proxy, http, db):
    provider.script = [Reply("Done.", input_tokens=10, output_tokens=20)]
    proxy = await start_proxy(db=db, policy={"day": {"tokens": 2800}})
    url = f"{proxy.url}/v1/responses"
    replies = [await http.post(url, json=BACKGROUND) for _ in range(5)]
    assert [reply.status_code for reply in replies] == [200, 200, 200, 402, 402]

    await http.get(f"{url}/{replies[0].json()['id']}")
    assert (await http.post(url, json=BACKGROUND)).status_code == 200
    assert sum(record.spend.tokens for record in proxy.records) == 30


async def test_a_background_stream_that_is_resumed_is_charged_once(provider, proxy, http):
    provider.script = [Reply("word " * 50, input_tokens=700, output_tokens=300, gap=0.05)]
    async with http.stream("POST", f"{proxy.url}/v1/responses", json=BACKGROUND | {"stream": True}) as reply:
        created = json.loads((await anext(reply.aiter_text())).partition("data:")[2].splitlines()[0])
    await proxy.recorded(1)
    for _ in range(2):
        resumed = await http.get(f"{proxy.url}/v1/responses/{created['response']['id']}?stream=true")
        assert "response.completed" in resumed.text
    assert sum(record.spend.tokens for record in proxy.records) == 1000


async def test_a_key_that_is_issued_again_keeps_its_names_spend(provider, start_proxy, http, db):
    proxy = await start_proxy(db=db, policy={"month": {"rounds": 2}})
    body = {"model": "gpt-4o-mini", "messages": [{"role": "user", "content": "Hello."}]}

    async def keys(*arguments):
        return (await asyncio.to_thread(CliRunner().invoke, main, ["keys", *arguments, "--db", db])).stdout.strip()

    statuses = []
    for name in ("ci", "ci", "ci", "other"):
        headers = {"authorization": f"Bearer {await keys('create', name)}"}
        statuses.append((await http.post(f"{proxy.url}/v1/chat/completions", json=body, headers=headers)).status_code)
        await keys("revoke", name)
    assert statuses == [200, 200, 402, 200]
    assert [key["month"]["rounds"] for key in json.loads(await keys("list", "--json"))] == [2, 1]


@pytest.mark.parametrize("during", ["opinion", "judge"])
async def test_an_operators_stop_reaches_a_request_that_is_already_inside(provider, start_proxy, make_agent, during):
    proxy = await start_proxy(policy={"judge": {"enabled": during == "judge"}})
    working, before = stubborn() if during == "opinion" else diligent(), []

    async def script(asked):
        if "x-loopstop-aside" not in asked.headers:
            return working(asked)
        await ask(proxy, f"/sessions/{proxy.records[0].session}/stop", "POST")
        before.append(len(provider.asked))
        return Reply("STUCK")

    provider.script = provider.opinion = script
    last = await make_agent(proxy).run()
    assert (last.action, last.headers["x-loopstop-reason"]) == ("stop", "operator")
    assert before == [len(provider.asked)]
