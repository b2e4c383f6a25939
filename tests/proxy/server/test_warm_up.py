import asyncio
import threading

from loopstop.proxy.server import warm_up


async def test_a_request_waits_for_the_price_list_and_a_probe_does_not(start_proxy, http, monkeypatch):
    loaded = threading.Event()
    monkeypatch.setattr(warm_up, "published_providers", lambda: loaded.wait(20))
    proxy = await start_proxy(policy={"run": {"dollars": "0.000001"}})
    body = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hello"}]}
    first = asyncio.create_task(http.post(f"{proxy.url}/v1/chat/completions", json=body))
    assert (await http.get(f"{proxy.url}/healthz")).json()["store"] == "ok"
    assert not (await asyncio.wait([first], timeout=0.1))[0]
    loaded.set()
    await first
    (record,) = await proxy.recorded(1)
    assert record.reason == "dollars"
