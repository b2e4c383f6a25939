"""Models that the price list lacks: newer ones, and a gateway's aliases."""

import asyncio

import pytest
from structlog.testing import capture_logs

from loopstop.engine.billing.families import newest_of_family
from loopstop.engine.billing.prices import published_rate
from loopstop.engine.billing.unlisted import MAX_FAILED_TRIALS, UnlistedPrices
from loopstop.guard.spending.spend import DOLLAR, Usage
from tests.engine.billing.test_prices import GATEWAY
from tests.provider import Reply

BUDGET = {"day": {"dollars": 1}}
TOKENS = {"input_tokens": 100_000, "output_tokens": 10}
COSTS = Reply("Hi.", **TOKENS, headers={"x-litellm-response-cost": "2.5e-01"})
LISTED = ["ace-big-4-5", "ace-big-5", "ace-small-6", "ace-3-big-latest", "ace-oss-20b"]


@pytest.fixture
def ask(http):
    def ask(proxy, model, **fields):
        body = {"model": model, "max_tokens": 10, "messages": [{"role": "user", "content": "Hello."}]} | fields
        return http.post(f"{proxy.url}/v1/chat/completions", json=body)

    return ask


@pytest.mark.parametrize(
    ("name", "newest"),
    [
        ("ace-big-7-1", "ace-big-5"),
        ("eu.maker.ace-big-7-20990101-v1:0", "ace-big-5"),
        ("ace-huge-7", "ace-small-6"),
        ("ace-for-support", None),
        ("ace-oss:70b", None),
        ("other-7", None),
    ],
)
def test_a_family_is_found_by_the_words_of_a_name(name, newest):
    assert newest_of_family(name, LISTED) == newest


def test_a_guess_is_logged_once():
    unlisted = UnlistedPrices()
    with capture_logs() as logs:
        rates = [unlisted.family_rate(GATEWAY, "claude-opus-99", Usage().service) for _ in range(2)]
    assert [line["charged_as"] for line in logs] == [rates[0].model]
    assert rates[0].model.startswith("claude-opus-")


async def test_a_new_model_is_charged_as_its_family_under_the_default_limit(provider, proxy, ask):
    provider.script = [Reply("Hi.", **TOKENS)]
    await ask(proxy, "claude-opus-99")
    [record] = await proxy.recorded(1)
    assert record.estimated and not record.unpriced_tokens
    assert record.spend.money > published_rate("claude-haiku-4-5").cost(Usage(100_000, 10))


async def test_under_a_set_budget_the_error_says_how_to_update_the_list(provider, start_proxy, ask):
    refused = await ask(await start_proxy(policy=BUDGET), "claude-opus-99")
    assert (refused.status_code, provider.asked) == (400, [])
    assert "pip install --upgrade genai-prices" in refused.text


async def test_an_alias_is_charged_what_the_gateway_reports_until_the_budget_is_spent(provider, start_proxy, ask):
    provider.script = [COSTS]
    proxy = await start_proxy(policy=BUDGET)
    assert [(await ask(proxy, "support")).status_code for _ in range(5)] == [200] * 4 + [402]
    assert [(each.spend.money, each.estimated) for each in proxy.records[:4]] == [(DOLLAR // 4, False)] * 4


async def test_requests_that_come_together_wait_for_the_first_cost(provider, start_proxy, ask):
    provider.script = [Reply("Hi.", **TOKENS, delay=0.1, headers={"x-litellm-response-cost": "1"})]
    proxy = await start_proxy(policy=BUDGET)
    answers = await asyncio.gather(*(ask(proxy, "support") for _ in range(4)))
    assert sorted(each.status_code for each in answers) == [200, 402, 402, 402]


async def test_a_stream_is_asked_for_its_cost_and_else_charged_by_the_last_one(provider, start_proxy, ask):
    early = {"x-litellm-response-cost": "0.0001"}
    provider.script = [Reply("Hi.", **TOKENS, usage={"cost": 0.25}), Reply("Hi.", **TOKENS, headers=early)]
    proxy = await start_proxy(policy=BUDGET)
    for _ in range(2):
        assert "Hi." in (await ask(proxy, "support", stream=True)).text
    assert all(each.headers["x-litellm-include-cost-in-streaming-usage"] == "true" for each in provider.asked)
    charged = [(each.spend.money / DOLLAR, each.estimated) for each in await proxy.recorded(2)]
    assert charged == [(0.25, False), (pytest.approx(0.25), True)]


@pytest.mark.parametrize(
    ("alias", "charged_as", "estimated"),
    [
        ("support", "claude-haiku-4-5", True),
        ("gpt-4o-mini", "claude-haiku-4-5", True),
        ("claude-haiku-4-5", "claude-haiku-4-5", False),
        ("configured", "gpt-4o", False),
    ],
)
async def test_a_stream_without_a_cost_is_charged_as_the_model_that_the_gateway_names(
    provider, start_proxy, ask, alias, charged_as, estimated
):
    routed = {"x-litellm-call-id": "1", "x-litellm-model-name": "anthropic/claude-haiku-4-5"}
    provider.script = [Reply("Hi.", **TOKENS, headers=routed)]
    proxy = await start_proxy(policy=BUDGET, prices={"configured": {"same_as": "gpt-4o"}})
    assert "Hi." in (await ask(proxy, alias, stream=True)).text
    [record] = await proxy.recorded(1)
    assert (record.spend.money, record.estimated) == (published_rate(charged_as).cost(Usage(100_000, 10)), estimated)


@pytest.mark.parametrize("cost", ["0", "None", "nan", "1e99"])
async def test_without_a_cost_no_answer_is_passed_on_and_trials_end(provider, start_proxy, ask, stream, cost):
    provider.script = [Reply("Hi.", headers={"x-litellm-response-cost": cost})]
    proxy = await start_proxy(policy=BUDGET)
    for model in ("support", "support", *(f"alias-{letter}" for letter in "abcdefg")):
        assert (await ask(proxy, model, stream=stream)).json()["error"]["code"] == "model_without_price"
    assert len({each.model for each in provider.asked}) == len(provider.asked) == MAX_FAILED_TRIALS
