"""A request is charged for the service that it got, and none is let past a dollar budget at a price that is too low."""

from decimal import Decimal

import pytest

from loopstop.guard.spending.spend import dollars_of
from tests.provider import Reply, diligent, stubborn

PATHS = {"chat": "chat/completions", "responses": "responses", "messages": "messages"}
BUDGET = {"day": {"dollars": 100}}
OWN = {"input": 10, "output": 0, "cache_write": 12}
TOKENS = {"input_tokens": 100_000, "output_tokens": 1}


@pytest.fixture
def ask(http):
    async def ask(proxy, dialect, model, **fields):
        history = {"input" if dialect == "responses" else "messages": [{"role": "user", "content": "Hello."}]}
        body = {"model": model, "max_tokens": 10} | history | fields
        return await http.post(f"{proxy.url}/v1/{PATHS[dialect]}", json=body)

    return ask


async def charged(proxy):
    [record] = await proxy.recorded(1)
    return dollars_of(record.spend.money), record.estimated


def listed(price_of_input, price_of_output):
    return Decimal(price_of_input) / 10 + Decimal(price_of_output) / 10**6


@pytest.mark.parametrize("dialect", ["chat", "responses"])
@pytest.mark.parametrize(
    ("asked", "served", "dollars", "estimated"),
    [
        ("priority", "default", listed("1.25", 10), False),
        ("auto", "priority", listed("2.5", 20), False),
        ("flex", "flex", listed("0.625", 5), False),
        ("flex", "default", listed("1.25", 10), False),
        ("priority", None, listed("2.5", 20), False),
        ("priority", "auto", listed("2.5", 20), False),
        ("flex", "unheard-of", listed("1.25", 10), True),
    ],
)
async def test_the_tier_that_served_is_charged(
    provider, start_proxy, ask, dialect, stream, asked, served, dollars, estimated
):
    provider.script = [Reply("Hi.", **TOKENS, fields={"service_tier": served})]
    proxy = await start_proxy(policy=BUDGET)
    await ask(proxy, dialect, "gpt-5", service_tier=asked, stream=stream)
    assert await charged(proxy) == (dollars, estimated)


@pytest.mark.parametrize(
    ("asked", "served", "dollars"),
    [
        ({"inference_geo": "us"}, {}, listed("4.4", 22)),
        ({}, {"inference_geo": "us"}, listed("4.4", 22)),
        ({}, {"inference_geo": "not_available", "service_tier": "standard"}, listed(4, 20)),
        ({"speed": "fast"}, {"speed": "standard"}, listed(4, 20)),
        ({"speed": "fast", "inference_geo": "us"}, {"service_tier": "standard"}, listed("8.8", 44)),
    ],
)
async def test_anthropics_speed_and_region_are_charged(provider, start_proxy, ask, stream, asked, served, dollars):
    provider.script = [Reply("Hi.", **TOKENS, usage=served)]
    proxy = await start_proxy(policy=BUDGET)
    await ask(proxy, "messages", "claude-opus-5-5", stream=stream, **asked)
    assert await charged(proxy) == (dollars, False)


@pytest.mark.parametrize(
    ("ttl", "reported", "price"),
    [("12h", None, 16), ("30m", None, 10), ("12h", {"ttl_12h_tokens": 0}, 10), (None, {"ttl_12h_tokens": 50_000}, 13)],
)
async def test_the_12_hour_cache_costs_twice_the_input(provider, start_proxy, ask, stream, ttl, reported, price):
    details = {"cache_write_tokens": 100_000, "cache_write_tokens_details": reported}
    provider.script = [Reply("Hi.", **TOKENS, usage={"input_tokens_details": details})]
    proxy = await start_proxy(policy=BUDGET)
    await ask(proxy, "responses", "gpt-6.2-astra", stream=stream, prompt_cache_options={"ttl": ttl})
    assert await charged(proxy) == (listed(price, 40), False)


@pytest.mark.parametrize(
    ("model", "fields", "advice"),
    [
        ("gpt-5", {"service_tier": "ultrafast"}, '[prices."gpt-5"], set multipliers.ultrafast to'),
        ("claude-sonnet-4-5", {"speed": "fast"}, "set multipliers.fast to"),
        ("claude-opus-5-5", {"inference_geo": "eu"}, "set multipliers.eu to"),
        ("own-1", {"service_tier": "priority"}, '[prices."own-*"], set multipliers.priority to'),
        ("own-1", {"prompt_cache_options": {"ttl": "12h"}}, "cache_write_12h"),
    ],
)
async def test_a_premium_without_a_price_is_refused(provider, start_proxy, ask, dialect, model, fields, advice):
    reply = await ask(await start_proxy(policy=BUDGET, prices={"own-*": OWN}), dialect, model, **fields)
    assert reply.status_code == 400 and advice in reply.json()["error"]["message"]
    assert not provider.asked


@pytest.mark.parametrize("settings", [{}, {"profile": "observe", "policy": BUDGET}], ids=["no_budget", "observed"])
async def test_where_it_is_not_refused_it_is_an_estimate_at_the_standard_price(provider, start_proxy, ask, settings):
    provider.script = [Reply("Hi.", **TOKENS)]
    proxy = await start_proxy(**settings)
    await ask(proxy, "responses", "gpt-5", service_tier="ultrafast")
    assert await charged(proxy) == (listed("1.25", 10), True)


@pytest.mark.parametrize(
    ("entry", "dollars"),
    [
        ({"multipliers": {"fast": 6}}, listed("7.5", 60)),
        ({"multipliers": {"fast": 2}, "same_as": "gpt-4o"}, listed(5, 20)),
        ({"multipliers": {"fast": 1.5}} | OWN, listed(15, 0)),
        ({"input": 0, "output": 0}, 0),
    ],
)
async def test_a_premium_can_be_given_a_price(provider, start_proxy, ask, entry, dollars):
    provider.script = [Reply("Hi.", **TOKENS, fields={"service_tier": "priority"})]
    proxy = await start_proxy(policy=BUDGET, prices={"gpt-5": entry})
    await ask(proxy, "responses", "gpt-5", service_tier="fast")
    assert await charged(proxy) == (dollars, False)


async def test_a_request_must_fit_its_budget_at_the_premium(provider, start_proxy, ask):
    proxy = await start_proxy(policy={"day": {"dollars": 0.1}})
    long = {"instructions": "word " * 8000}  # $0.08 at the standard price
    assert (await ask(proxy, "responses", "gpt-6.2-astra", service_tier="ultrafast", **long)).status_code == 402
    assert (await ask(proxy, "responses", "gpt-6.2-astra", **long)).status_code == 200


@pytest.mark.parametrize(
    ("fields", "times"), [({"service_tier": "fast"}, 2), ({"inference_geo": "us"}, "1.1"), ({"speed": "fast"}, 1)]
)
async def test_an_opinion_is_priced_by_the_fields_that_it_keeps(
    provider, start_proxy, make_agent, dialect, fields, times
):
    provider.script = stubborn(input_tokens=1, output_tokens=1)
    provider.opinion = lambda _: Reply("STUCK", **TOKENS)
    proxy = await start_proxy(policy=BUDGET, prices={"own": OWN | {"multipliers": {"fast": 2}}})
    agent = make_agent(proxy, dialect, model="own", extra_body=fields)
    await agent.run()
    [asked], records = provider.opinions, await proxy.recorded(len(agent.heard))
    assert (fields.items() <= asked.json.items()) == (times != 1)
    assert dollars_of(records[-1].run_spend.money) == pytest.approx(Decimal(times), abs=Decimal("0.03"))


async def test_the_judge_is_priced_as_the_request_that_it_copies(provider, start_proxy, make_agent):
    working = diligent(1, input_tokens=1)
    provider.script = lambda asked: Reply("USEFUL", **TOKENS) if b"USEFUL or" in asked.body else working(asked)
    proxy = await start_proxy(policy={"judge": {"model": "own"}}, prices={"own": OWN | {"multipliers": {"fast": 2}}})
    await make_agent(proxy, service_tier="fast").run()
    assert round(dollars_of((await proxy.recorded(2))[-1].run_spend.money), 2) == 2
