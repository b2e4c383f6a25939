"""No budget ends work that it could pay for, or keeps a request waiting for ever."""

import asyncio
import time

import pytest

from loopstop.guard.spending.spend import DOLLAR
from loopstop.store import open_store
from tests.admin import receiving
from tests.processes import until
from tests.provider import Call, Reply, diligent
from tests.provider.agent import read

PRICES = {"scripted": {"input": 4, "output": 16, "cache_read": 0.4}}


def question(text="Write a poem.", **fields):
    return {"model": "gpt-4o-mini", "max_tokens": 100, "messages": [{"role": "user", "content": text}]} | fields


@pytest.mark.parametrize("prompt", [30_000, 100_000])
async def test_a_run_with_a_cached_prompt_gets_to_use_its_money(provider, start_proxy, make_agent, dialect, prompt):
    def script(asked):
        is_cached = asked.step > 0 and "read" in asked.tools
        usage = {"input_tokens": prompt + 100 * asked.step, "cached_tokens": prompt * is_cached, "output_tokens": 50}
        if asked.notices:
            return Reply("So far.", **usage)
        return Reply(calls=[Call("read", {"page": asked.step})], **usage)

    provider.script = script
    proxy = await start_proxy(policy={"run": {"dollars": 1}}, prices=PRICES)
    last = await make_agent(proxy, dialect, model="scripted").run(limit=100)
    assert (last.action, last.headers["x-loopstop-reason"]) == ("finish", "dollars")
    assert 0.85 <= proxy.records[-1].run_spend.money / DOLLAR <= 1


async def test_waiting_requests_are_served_in_order(provider, start_proxy, http, db):
    provider.script = [Reply("A poem.", delay=0.1)]
    proxies = [await start_proxy(db=db, policy={"day": {"tokens": 50_000}}) for _ in range(2)]
    busy = True

    async def keep_busy(pause):
        await asyncio.sleep(pause)
        while busy:
            (await http.post(f"{proxies[0].url}/v1/chat/completions", json=question())).raise_for_status()

    others = asyncio.gather(*map(keep_busy, (0, 0.03, 0.06)))
    await until(lambda: len(provider.asked) >= 3)
    before = len(provider.asked)
    large = await http.post(f"{proxies[1].url}/v1/chat/completions", json=question("Large.", max_tokens=64_000))
    busy = False
    await others
    assert large.status_code == 200
    assert next(at for at, asked in enumerate(provider.asked) if b"Large." in asked.body) <= before + 9


async def test_time_asleep_inside_a_request_is_not_spent(provider, proxy, make_agent, monkeypatch):
    clock, script = time.time, diligent(3)

    def sleeping(asked):
        monkeypatch.setattr(time, "time", lambda: clock() + 8 * 3600)
        return script(asked)

    provider.script = sleeping
    assert (await make_agent(proxy).run()).text == "All pages are read."


async def test_one_pause_does_not_end_a_run_that_has_time_left(provider, start_proxy, make_agent):
    provider.script = diligent(4)
    proxy = await start_proxy(policy={"run": {"time": "12m"}})
    agent = make_agent(proxy)
    await agent.run(limit=1)
    store = await open_store(proxy.db)
    await store.write(lambda tx: tx.fetch("UPDATE runs SET last_at = last_at - 601"))
    await store.close()
    assert [(await agent.step()).action for _ in range(4)] == ["pass"] * 4


@pytest.mark.parametrize(
    ("answer", "ends"), [("It is {}.", False), ("```sh\ncat {}\n```", True), ('{{"open": "{}"}}', True)]
)
async def test_the_default_rounds_bound_an_agent_and_not_a_chat(provider, proxy, http, answer, ends):
    provider.script = lambda asked: Reply(answer.format(read(len(provider.asked))[:23]))
    history, actions = [], set()
    for number in range(505):
        history = [*history[-6:], {"role": "user", "content": read(-number)[:160]}]
        reply = await http.post(f"{proxy.url}/v1/chat/completions", json=question(messages=history))
        actions.add(reply.headers["x-loopstop-action"])
        history += [reply.json()["choices"][0]["message"]] if reply.is_success else []
    assert ("stop" in actions) is ends


async def test_a_request_that_is_too_large_raises_no_alert_and_the_real_end_does(provider, start_proxy, http):
    provider.script = [Reply("A poem.", input_tokens=100, output_tokens=100)]
    async with receiving() as receiver:
        proxy = await start_proxy(webhook=receiver.url, policy={"day": {"tokens": 1000}})
        url = f"{proxy.url}/v1/chat/completions"
        assert (await http.post(url, json=question("word " * 2000))).status_code == 402
        assert 'alerts_total{kind="key_budget"} 0' in (await http.get(f"{proxy.url}/metrics")).text
        while (await http.post(url, json=question())).is_success:
            pass
        kinds = [message["loopstop"]["kind"] for message in await receiver.received(2)]
        assert kinds == ["budget_warning", "key_budget"]


@pytest.mark.parametrize("scope", ["day", "month"])
async def test_a_refusal_says_when_the_cap_resets(start_proxy, http, scope):
    proxy = await start_proxy(policy={scope: {"tokens": 1}})
    message = (await http.post(f"{proxy.url}/v1/chat/completions", json=question())).json()["error"]["message"]
    days = (time.strftime("%Y-%m-%d", time.gmtime(time.time() + 86_400 * ahead)) for ahead in range(1, 33))
    assert f"It resets on {next(day for day in days if scope == 'day' or day.endswith('-01'))} at 00:00 UTC." in message
