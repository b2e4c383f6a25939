"""Several issued keys at once, on every metered path, with forks, disconnects and restarts. The model is scripted."""

import asyncio
import json
import random
import re
from collections import Counter

import pytest

from loopstop.proxy.routing.keys import new_key, sha256_of
from loopstop.store import issued_keys, open_store
from loopstop.store.issued_keys import IssuedKey
from tests.provider import DIALECTS, Call, Reply
from tests.provider.agent import read

NAMES = ("ann", "bo", "cy")
TASKS = ("Read on.", "Repeat it.")
OTHER_PATHS = [f"/v1/{path}" for path in ("embeddings", "completions", "responses/compact", "images/generations")]
OTHER_PATHS += ["/v1/audio/transcriptions", "/v1beta/models/m:embedContent"]
TOKEN_PRICE = 10_000  # in the store's unit, at a dollar for a million


def model(asked):
    """It reads on or repeats itself, as its task says, and leaves the closing words to the proxy."""
    usage = {"input_tokens": 100 + len(asked.body) % 97, "output_tokens": 9}
    if asked.is_for_opinion:
        return Reply("STUCK", **usage)
    if "x-stall" in asked.headers:
        return Reply("One two three four.", fault="stall", after=3, **usage)
    repeats = any("Repeat" in said.text for said in asked.history)
    return Reply(calls=[Call("read", {"page": 0 if repeats else asked.step})], **usage)


def billed_for(asked):
    """The tokens that the provider bills for a request."""
    if asked.dialect:
        return model(asked).input_tokens + 9
    report = json.loads(asked.sent)
    usage = report.get("usage") or report["usageMetadata"]
    return usage.get("total_tokens") or sum(usage.values())


class Tenant:
    def __init__(self, name, chance, http, make_agent):
        self.name, self.key, self.received = name, new_key(), []
        self._chance, self._http, self._make_agent = chance, http, make_agent
        self._headers = {"x-tenant": name, "x-loopstop-session": "the-same-for-all"}
        self._agents, self.unfetched = [], []

    async def act(self, proxy):
        actions = [self._begin, self._other, self._disconnect, self._background]
        await self._chance.choice(actions + [self._go_on, self._go_on, self._fork] * bool(self._agents))(proxy)

    async def call(self, proxy, method, path, **body):
        headers = self._headers | {"authorization": f"Bearer {self.key}"}
        reply = await self._http.request(method, proxy.url + path, json=body or None, headers=headers)
        self.received.append(reply.text)
        return reply

    def _agent(self, proxy, dialect, state):
        tools = {"read": lambda arguments: f"PRIVATE-{self.name} {read(arguments)}"}
        options = {"stream": self._chance.random() < 0.5, "key": self.key, "headers": self._headers, "model": "m"}
        return self._make_agent(proxy, dialect, state=state, tools=tools, **options)

    async def _begin(self, proxy):
        dialect = self._chance.choice(DIALECTS)
        agent = self._agent(
            proxy, dialect, self._chance.choice(["echo", "chain"]) if dialect == "responses" else "echo"
        )
        agent.say(f"{self._chance.choice(TASKS)} Ticket {self._chance.randrange(20)}.")
        await self._steps(agent)

    async def _go_on(self, proxy):
        await self._steps(self._copy(proxy, self._agents.pop(self._chance.randrange(len(self._agents)))))

    async def _fork(self, proxy):
        await self._steps(self._copy(proxy, self._chance.choice(self._agents)))

    def _copy(self, proxy, earlier):
        agent = self._agent(proxy, earlier.dialect, earlier.state)
        agent.history, agent.options = earlier.history.copy(), earlier.options.copy()
        return agent

    async def _steps(self, agent):
        for _ in range(3):
            self.received.append((heard := await agent.step()).text)
            if not heard.calls:
                return
        self._agents.append(agent)

    async def _other(self, proxy):
        path = self._chance.choice(OTHER_PATHS)
        (await self.call(proxy, "POST", path, model="m", input=f"PRIVATE-{self.name}")).raise_for_status()

    async def _background(self, proxy):
        queued = await self.call(
            proxy, "POST", "/v1/responses", model="m", input=read(self._chance.random()), background=True
        )
        self.unfetched.append(queued.json()["id"])

    async def _disconnect(self, proxy):
        headers = self._headers | {"authorization": f"Bearer {self.key}", "x-stall": "1"}
        body = {"model": "m", "messages": [{"role": "user", "content": "Count."}], "stream": True}
        async with self._http.stream("POST", f"{proxy.url}/v1/chat/completions", json=body, headers=headers) as reply:
            await anext(reply.aiter_bytes())


@pytest.mark.parametrize("seed", range(3))
async def test_each_key_pays_what_the_provider_billed_and_gets_no_others_text(
    provider, start_proxy, make_agent, http, db, seed
):
    provider.script = provider.opinion = model
    tenants = [Tenant(name, random.Random(f"{seed} {name}"), http, make_agent) for name in NAMES]
    store, records = await open_store(db), []
    for tenant in tenants:
        await issued_keys.add(store, IssuedKey(sha256_of(tenant.key), tenant.name, None, 0.0))
    settings = {"prices": {"m": {"input": 1, "output": 1}}, "policy": {"run": {"rounds": 8}, "day": {"dollars": 5}}}

    async def work(tenant, proxy):
        for _ in range(10):
            await tenant.act(proxy)

    for _ in range(3):
        proxy = await start_proxy(db=db, **settings)
        for owner in tenants:
            for response in owner.unfetched:
                for tenant in (*tenants, owner):
                    reply = await tenant.call(proxy, "GET", f"/v1/responses/{response}")
                    assert reply.status_code == (200 if tenant is owner else 404)
            owner.unfetched.clear()
        if len(records) < 2:
            await asyncio.gather(*(work(tenant, proxy) for tenant in tenants))
        await proxy.stop()
        records.append(proxy.records)

    billed, estimated = Counter(), Counter()
    for asked in (*provider.asked, *provider.opinions):
        if asked.method == "POST" and "x-stall" not in asked.headers:
            billed[asked.headers["x-tenant"]] += billed_for(asked)
    for record in (record for some in records for record in some if record.estimated):
        assert record.failure == "client_left"
        estimated[record.key_name] += record.spend.tokens
    charged = await store.read("SELECT key_name, SUM(tokens), SUM(money) FROM key_days GROUP BY key_name")
    assert {name: tokens - estimated[name] for name, tokens, _ in charged} == billed
    assert all(money == tokens * TOKEN_PRICE for _, tokens, money in charged)
    assert await store.read("SELECT * FROM reservations") == []
    await store.close()
    quoted = {(tenant.name, name) for tenant in tenants for name in re.findall(r"PRIVATE-(\w+)", str(tenant.received))}
    assert quoted
    assert all(reader == owner for reader, owner in quoted)
