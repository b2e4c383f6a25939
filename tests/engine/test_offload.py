"""The work on a large request is done in threads. Here every request counts as large."""

import asyncio
import threading

import pytest

from loopstop.engine import offload, turn
from loopstop.engine.relay import rounds
from loopstop.guard import evidence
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
