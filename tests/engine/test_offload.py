"""The work on a large request is done in threads. Here every request counts as large."""

import asyncio
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from loopstop.engine import offload, turn
from loopstop.engine.billing import unlisted
from loopstop.engine.billing.prices import Target
from loopstop.engine.relay import rounds
from loopstop.guard import evidence
from loopstop.guard.spending.spend import Usage
from loopstop.store import open_store, turns
from tests.provider import Call, Reply, diligent, stubborn


def count_all_as_large(monkeypatch):
    for module in (offload, turn, rounds):
        monkeypatch.setattr(module, "LARGE", 1)


async def test_a_large_loop_meets_the_same_decisions_as_a_small_one(provider, proxy, make_agent, dialect, monkeypatch):
    async def decisions(key):
        provider.script, before = stubborn(), len(proxy.records)
        last = await make_agent(proxy, dialect, stream=True, key=key).run()
        assert "[loopstop]" in last.text
        return [(each.step, each.action, each.refusals, each.opinion) for each in proxy.records[before:]]

    small = await decisions("sk-small")
    count_all_as_large(monkeypatch)
    assert await decisions("sk-large") == small


async def test_others_are_served_while_a_large_step_is_assessed(provider, proxy, make_agent, http, monkeypatch):
    assess_step, assessing, served = evidence.assess_step, threading.Event(), threading.Event()
    waits = []

    def slowly(*arguments):
        assessing.set()
        waits.append(served.wait(10))
        return assess_step(*arguments)

    count_all_as_large(monkeypatch)
    monkeypatch.setattr(evidence, "assess_step", slowly)
    provider.script = diligent(1)
    running = asyncio.create_task(make_agent(proxy, "chat").run())
    await asyncio.to_thread(assessing.wait, 10)
    question = {"model": "gpt-4o-mini", "messages": [{"role": "user", "content": "Hello."}]}
    assert (await http.post(f"{proxy.url}/v1/chat/completions", json=question)).is_success
    served.set()
    await running
    assert waits == [True]


async def test_each_call_of_a_large_step_is_traced_once(provider, proxy, make_agent, monkeypatch):
    count_all_as_large(monkeypatch)
    monkeypatch.setattr(turns, "PLANS_AT_ONCE", 2)
    provider.script = [Reply(calls=[Call("search", {"query": f"page {page}"}) for page in range(5)]), Reply("Done.")]
    await make_agent(proxy, "chat").run()
    store = await open_store(proxy.db)
    assert [times for (times,) in await store.read("SELECT times FROM plan_trace")] == [1] * 5
    await store.close()


async def test_an_interrupted_request_goes_on_only_once_its_thread_has_let_go():
    may_end = threading.Event()
    working = asyncio.create_task(offload.offload(offload.LARGE, may_end.wait, 10))
    for _ in range(2):
        await asyncio.sleep(0.01)
        working.cancel()
    await asyncio.sleep(0.01)
    assert not working.done()
    may_end.set()
    with pytest.raises(asyncio.CancelledError):
        await working


async def test_work_that_fails_after_an_interruption_is_not_logged_as_forgotten(caplog):
    may_end = threading.Event()
    working = asyncio.create_task(offload.offload(offload.LARGE, lambda: may_end.wait(10) / 0))
    await asyncio.sleep(0.01)
    working.cancel()
    await asyncio.sleep(0.01)
    may_end.set()
    await asyncio.wait([working])
    del working
    await asyncio.sleep(0.01)
    gc.collect()
    assert not caplog.records


def test_threads_may_look_up_prices_while_others_are_learned(monkeypatch):
    monkeypatch.setattr(unlisted, "MAX_REMEMBERED", 2)
    prices, at = unlisted.UnlistedPrices(), Target("http://gateway.test", "", "gateway.test", "gateway.test", None)

    def work(seed):
        for number in range(20_000):
            prices.learn(at, f"alias-{(seed + number) % 3}", Usage(1, 1, money=100))
            prices.learned_rate(at, f"alias-{number % 3}")

    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(work, range(4)))
    finally:
        sys.setswitchinterval(usual)
    assert sum(prices.learned_rate(at, f"alias-{number}") is not None for number in range(3)) == 2
