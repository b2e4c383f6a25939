"""A failing tool is contained: attempts, backoff, timeouts and the breaker."""

import asyncio
import itertools
import re
import time

from loopstop.store import opened_store
from loopstop.telemetry.stalls import claim_stalls
from tests.provider import Call, Reply, diligent, stubborn

DOWN = "Error: 503 Service Unavailable"


class Service:
    """A tool that is down until it is told otherwise."""

    def __init__(self):
        self.up = False
        self.reached = []

    def __call__(self, arguments):
        self.reached.append(time.monotonic())
        return f"Found {arguments}" if self.up else DOWN


def varying():
    """A model that tries a new query each time, and gives up once it is refused."""
    queries = itertools.count()

    def script(asked):
        if re.search("was discarded|times in all", asked.history[-1].text) or "search" not in asked.tools:
            return Reply("The service is down.")
        return Reply(calls=[Call("search", {"query": f"order {next(queries)}"})])

    return script


async def test_a_503_retried_as_fast_as_possible_reaches_the_tool_four_times(provider, start_proxy, make_agent, stream):
    provider.script, service = stubborn(), Service()
    proxy = await start_proxy(policy={"tools": {"search": {"backoff": "0.1s"}}})
    last = await make_agent(proxy, stream=stream, tools={"search": service}).run()
    assert "[loopstop]" in last.text
    assert len(service.reached) == 4
    assert service.reached[3] - service.reached[2] >= 0.19


async def test_an_exempt_tool_is_never_refused(provider, start_proxy, make_agent):
    provider.script, service = stubborn(), Service()
    agent = make_agent(await start_proxy(policy={"tools": {"sea*": {"exempt": True}}}), tools={"search": service})
    await agent.run(limit=12)
    assert {heard.action for heard in agent.heard} == {"pass"}


async def test_the_model_is_told_of_a_result_that_came_too_late(provider, start_proxy, make_agent):
    provider.script = diligent(2)
    agent = make_agent(await start_proxy(policy={"tools": {"read": {"timeout": "0.05s"}}}))
    await agent.run(limit=1)
    await asyncio.sleep(0.1)
    assert (await agent.step()).headers["x-loopstop-reason"] == "timeout"
    assert "read" in provider.asked[-1].notices[0]


async def test_a_sessions_breaker_spares_other_sessions(provider, start_proxy, make_agent):
    provider.script, service = varying(), Service()
    proxy = await start_proxy(policy={"tools": {"search": {"backoff": "0s", "breaker": {"outages": 2}}}})
    for reached in (2, 4):
        assert (await make_agent(proxy, tools={"search": service}).run()).action == "refusal"
        assert len(service.reached) == reached


async def test_fifty_runs_on_two_replicas_send_one_probe(provider, start_proxy, make_agent, db):
    provider.script, service = varying(), Service()
    breaker = {"outages": 2, "cooldown": "2s", "scope": "key"}
    proxies = [
        await start_proxy(db=db, policy={"tools": {"search": {"backoff": "0s", "breaker": breaker}}}) for _ in "ab"
    ]

    async def fifty():
        agents = [make_agent(proxies[n % 2], tools={"search": service}) for n in range(50)]
        heard = await asyncio.gather(*(agent.run(f"Task {n}", limit=1) for n, agent in enumerate(agents)))
        return [agent for agent, answer in zip(agents, heard, strict=True) if answer.calls]

    assert (await make_agent(proxies[0], tools={"search": service}).run()).action == "refusal"
    await asyncio.sleep(2)
    [prober] = await fifty()
    await prober.step()  # the probe failed
    assert len(service.reached) == 3

    service.up = True
    await asyncio.sleep(2)
    [prober] = await fifty()
    await prober.step()
    assert len(await fifty()) == 50


async def test_a_timeout_under_an_argument_pattern_makes_a_run_stall(provider, start_proxy, make_agent):
    provider.script = [Reply(calls=[Call("search", {"query": "slow report"})])]
    proxy = await start_proxy(policy={"tools": {"search(slow *)": {"timeout": "1s"}}})
    await make_agent(proxy).run(limit=1)
    async with opened_store(proxy.db) as store:
        assert len(await claim_stalls(store, time.time() + 2)) == 1
