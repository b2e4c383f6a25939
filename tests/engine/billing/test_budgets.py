"""Budgets hold in the ways in which gateways have let them slip."""

import asyncio
import itertools
import time
from collections import Counter

import openai
import pytest

from loopstop.guard.spending.spend import DOLLAR
from loopstop.store import accounts, open_store
from tests.processes import until
from tests.provider import Call, Reply, diligent, stubborn

QUESTION = {"model": "gpt-4o-mini", "max_tokens": 400, "messages": [{"role": "user", "content": "Write a poem."}]}


async def key_spend(db):
    store = await open_store(db)
    [spend] = await store.read("SELECT SUM(rounds), SUM(tokens), SUM(money) FROM key_days")
    await store.close()
    return tuple(spend)


def endless():
    pages = itertools.count()
    return lambda asked: (
        Reply(calls=[Call("read", {"page": next(pages)})]) if "read" in asked.tools else Reply("So far.")
    )


@pytest.mark.parametrize("output", [400, 150], ids=["full_answers", "short_answers"])
async def test_a_hundred_requests_on_two_processes_keep_to_one_budget(provider, serve, http, db, output):
    provider.script = [Reply("A poem.", output_tokens=output, delay=0.1)]
    proxies = await asyncio.gather(*(serve("[policy.day]\ntokens = 10_000", "--db", db) for _ in range(2)))
    posts = (http.post(f"{proxies[n % 2].url}/v1/chat/completions", json=QUESTION) for n in range(100))
    replies = await asyncio.gather(*posts)
    used = sum(len(asked.body) // 4 + min(output, asked.max_output) for asked in provider.asked)
    assert 8_500 <= used <= 10_200
    assert (await key_spend(db))[1] == used
    assert Counter(reply.status_code for reply in replies) == {200: len(provider.asked), 402: 100 - len(provider.asked)}


async def test_an_exhausted_key_sets_off_no_retry(provider, start_proxy):
    proxy = await start_proxy(policy={"month": {"rounds": 1}})
    async with openai.AsyncOpenAI(base_url=f"{proxy.url}/v1", api_key="sk-test", max_retries=5) as client:
        await client.chat.completions.create(**QUESTION)
        with pytest.raises(openai.APIStatusError, match="monthly budget") as raised:
            await client.chat.completions.create(**QUESTION)
    assert (raised.value.status_code, raised.value.response.headers["x-should-retry"]) == (402, "false")
    assert len(proxy.records) == 2


async def test_cached_tokens_are_priced_exactly(provider, start_proxy, make_agent, dialect, stream):
    provider.script = [Reply("Hi.", input_tokens=1001, cached_tokens=700, output_tokens=33)]
    proxy = await start_proxy(prices={"scripted": {"input": 3, "output": 15, "cache_read": 0.3}})
    await make_agent(proxy, dialect, stream=stream, model="scripted").run()
    assert await key_spend(proxy.db) == (1, 1034, (301 * 30 + 700 * 3 + 33 * 150) * DOLLAR // 10**7)


async def test_a_client_that_leaves_is_charged_and_the_upstream_cancelled(provider, proxy, http):
    provider.script = [Reply("word " * 2000, gap=0.005)]
    async with http.stream("POST", f"{proxy.url}/v1/chat/completions", json=QUESTION | {"stream": True}) as reply:
        async for number, _ in aenumerate(reply.aiter_lines()):
            if number == 100:
                break
    [record] = await proxy.recorded(1)
    await until(lambda: provider.asked[0].left)
    assert (record.failure, record.estimated) == ("client_left", True)
    assert 50 <= record.spend.tokens == (await key_spend(proxy.db))[1] < 400


async def aenumerate(items):
    number = 0
    async for item in items:
        yield (number := number + 1), item


async def test_refused_and_closing_answers_are_charged(provider, start_proxy, make_agent):
    script = stubborn()

    def counted(asked):
        reply = script(asked)
        reply.input_tokens, reply.output_tokens = 90, 10
        return reply

    provider.script, provider.opinion = counted, lambda _: Reply("STUCK", input_tokens=6, output_tokens=1)
    proxy = await start_proxy()
    agent = make_agent(proxy)
    await agent.run()
    assert len(provider.asked) > len(agent.heard)
    assert (await key_spend(proxy.db))[:2] == (len(provider.asked), 100 * len(provider.asked) + 7)


@pytest.mark.parametrize(
    ("limit", "amount"), [("rounds", 5), ("tool_calls", 4), ("tokens", 6000), ("dollars", 0.001)], ids=str
)
async def test_a_run_finishes_inside_its_budget(provider, start_proxy, make_agent, stream, limit, amount):
    provider.script = endless()
    proxy = await start_proxy(policy={"run": {limit: amount}})
    last = await make_agent(proxy, stream=stream).run()
    assert (last.action, last.headers["x-loopstop-reason"]) == ("finish", limit)
    assert last.text.startswith("[loopstop]")
    assert last.text.endswith("So far.")
    spent = proxy.records[-1].run_spend
    assert 0.6 * amount <= (spent.money / DOLLAR if limit == "dollars" else getattr(spent, limit)) <= amount


async def test_a_persons_next_task_has_a_run_budget_of_its_own(provider, start_proxy, make_agent):
    provider.script = endless()
    agent = make_agent(await start_proxy(policy={"run": {"rounds": 3}}))
    await agent.run()
    await agent.run("Now the other report.")
    assert [heard.action for heard in agent.heard] == ["pass", "pass", "finish"] * 2


async def test_embeddings_count_against_the_key(provider, start_proxy, http):
    proxy = await start_proxy(policy={"day": {"tokens": 300}})
    body = {"model": "text-embedding-3-small", "input": "word " * 100}
    statuses = [(await http.post(f"{proxy.url}/v1/embeddings", json=body)).status_code for _ in range(3)]
    assert statuses == [200, 200, 402]
    _, tokens, money = await key_spend(proxy.db)
    assert tokens == 2 * (len(provider.asked[0].body) // 4)
    assert money > 0


async def test_a_model_without_a_price_is_refused_only_under_an_operators_dollar_budget(
    provider, start_proxy, make_agent
):
    assert (await make_agent(await start_proxy(), model="homegrown").run()).action == "pass"
    with pytest.raises(openai.BadRequestError, match=r"prices\..*homegrown"):
        await make_agent(await start_proxy(policy={"day": {"dollars": 5}}), model="homegrown").run()


@pytest.mark.parametrize("tell", [False, True])
async def test_the_model_hears_of_its_budget_only_if_the_policy_says_so(provider, start_proxy, make_agent, tell):
    provider.script = diligent(18)
    await make_agent(await start_proxy(policy={"run": {"rounds": 20}, "tell_budget": tell})).run()
    assert [("4 rounds left" in notice) for notice in provider.asked[-1].notices] == [True] * tell


async def test_a_reservation_left_by_a_crash_expires(provider, start_proxy, http):
    proxy = await start_proxy(policy={"day": {"tokens": 2000}})
    await http.post(f"{proxy.url}/v1/chat/completions", json=QUESTION)
    store, expiry = await open_store(proxy.db), time.time() + 0.5
    sql = "INSERT INTO reservations (turn, key, session, run, tokens, money, expires_at) VALUES (?, ?, ?, ?, ?, ?, ?)"
    row = (1, proxy.records[0].key, "", 0, 1900, 0, expiry)
    await store.write(lambda tx: tx.fetch(sql, *row))
    await store.close()
    assert (await http.post(f"{proxy.url}/v1/chat/completions", json=QUESTION)).status_code == 200
    assert time.time() > expiry


async def test_a_long_request_keeps_its_reservation(provider, start_proxy, http, monkeypatch):
    monkeypatch.setattr(accounts, "LEASE", 1.5)
    provider.script = [Reply("A poem.", output_tokens=400, delay=2.5)]
    proxy = await start_proxy(policy={"day": {"tokens": 440}})
    replies = await asyncio.gather(*(http.post(f"{proxy.url}/v1/chat/completions", json=QUESTION) for _ in range(2)))
    assert sorted(reply.status_code for reply in replies) == [200, 402]


async def test_the_judge_ends_a_useless_streak_and_is_charged(provider, start_proxy, make_agent, dialect):
    working = endless()
    provider.script = lambda asked: Reply("USELESS") if "USEFUL or" in asked.history[-1].text else working(asked)
    proxy = await start_proxy(policy={"judge": {"model": "gpt-4o"}})
    agent = make_agent(proxy, dialect, stream=True)
    last = await agent.run()
    judged = [asked for asked in provider.asked if asked.json["model"] == "gpt-4o"]
    assert (last.headers["x-loopstop-reason"], len(judged), len(agent.heard)) == ("useless", 5, 6)
    assert not any(b"USEFUL or" in asked.body for asked in provider.asked if asked not in judged)
    assert proxy.records[-1].run_spend.tokens > sum(len(asked.body) // 4 for asked in provider.asked)


async def test_a_late_judge_holds_nothing_up(provider, start_proxy, make_agent):
    working = diligent(2)
    provider.script = lambda asked: (
        Reply("USELESS", delay=60) if "USEFUL or" in asked.history[-1].text else working(asked)
    )
    last = await make_agent(await start_proxy(policy={"judge": {"timeout": "0.1s"}})).run()
    assert (last.text, last.action) == ("All pages are read.", "pass")


async def test_anothers_reservation_cuts_no_stream(provider, start_proxy, make_agent):
    story = " ".join(f"{number * 7919 % 10007:x}" for number in range(5000))
    provider.script = [Reply("Short.", delay=2), Reply(story)]
    proxy = await start_proxy(policy={"day": {"tokens": 69_000}})
    large = asyncio.create_task(make_agent(proxy, max_tokens=64_000).run())
    await until(lambda: provider.asked)
    assert (await make_agent(proxy, stream=True).run()).text == story
    await large


async def test_one_bad_request_does_not_turn_off_usage_for_the_others(provider, proxy, http):
    rejection = Reply("Unknown parameter: stream_options.foo", status=400)
    provider.script = [rejection, rejection, Reply("Hi.", output_tokens=300)]
    for _ in range(2):
        await http.post(f"{proxy.url}/v1/chat/completions", json=QUESTION | {"stream": True})
    assert not proxy.records[-1].estimated
    assert proxy.records[-1].spend.tokens > 300


async def test_an_upload_is_not_weighed_by_its_size(provider, start_proxy, http):
    proxy = await start_proxy(policy={"day": {"tokens": 1000}})
    del http.headers["content-type"]
    await http.post(f"{proxy.url}/v1/audio/transcriptions", data={"model": "whisper-1"}, files={"file": bytes(10**6)})
    assert len(provider.asked) == 1


async def test_an_escaped_path_is_metered_like_a_plain_one(proxy, http):
    await http.post(f"{proxy.url}/v1/chat/%63ompletions", json=QUESTION)
    assert [record.dialect for record in proxy.records] == ["chat"]
