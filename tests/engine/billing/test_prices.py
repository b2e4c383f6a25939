import random
from datetime import UTC, datetime

import genai_prices
import pytest
from genai_prices.data_snapshot import get_snapshot
from msgspec.structs import replace

from loopstop.config.providers import PROVIDERS
from loopstop.engine.billing import prices
from loopstop.engine.billing.prices import Target, deployment_in, published_rate, rate_of
from loopstop.guard.spending.spend import DOLLAR, Service, Usage, money_of

GATEWAY = Target("http://127.0.0.1:1/v1", host="127.0.0.1")
MILLION_IN = Usage(input=1_000_000)


def test_every_published_price_comes_out_as_the_library_works_it_out(monkeypatch):
    chance, compared = random.Random(1), 0
    now = datetime(2027, 1, 4, 12, 7, tzinfo=UTC)
    monkeypatch.setattr(prices.time, "time", now.timestamp)
    for provider in get_snapshot().providers:
        for model in provider.models:
            rate = published_rate(model.id.lower(), provider.id)
            found = provider.find_model(model.id)
            if rate is None or found is not model or vars(model.get_prices(now)).get("output_image_mtok"):
                continue
            total = chance.choice([5000, 200_000, 200_001, 272_001, 900_000])
            usage = Usage(total, 700, total // 2, 1000, 300, 200)
            counts = genai_prices.Usage(
                input_tokens=total, output_tokens=700, cache_read_tokens=total // 2, cache_write_tokens=1000,
                cache_write_1h_tokens=300, output_reasoning_tokens=200,
            )  # fmt: skip
            expected = model.calc_price(counts, provider, genai_request_timestamp=now).total_price
            assert rate.cost(usage) == pytest.approx(money_of(expected), abs=1, rel=0), (provider.id, model.id)
            compared += 1
    assert compared > 2000


@pytest.mark.parametrize(
    ("name", "matched"),
    [
        ("gpt-4o-mini", "gpt-4o-mini"),
        ("GPT-4o-2024-08-06", "gpt-4o"),
        ("openai/gpt-4o", "gpt-4o"),
        ("text-embedding-3-small", "text-embedding-3-small"),
        ("team/azure/gpt-4o", "gpt-4o"),
        ("anthropic/claude-sonnet-4-5", "claude-sonnet-4-5"),
        ("claude-sonnet-4-5-madeup", "claude-sonnet-4-5"),
    ],
)
def test_behind_a_gateway_a_model_is_priced_by_its_name(configure, name, matched):
    assert rate_of(configure(), GATEWAY, name).model == matched


def test_the_upstreams_own_price_comes_first():
    by_url = published_rate("openai/gpt-oss-120b", base_url="https://api.groq.com/openai/v1")
    assert by_url == published_rate("openai/gpt-oss-120b", "groq") != published_rate("gpt-oss-120b", "cerebras")
    assert all(prices.is_provider(provider.id) for provider in PROVIDERS)


@pytest.mark.parametrize("name", ["", "/", "my-own-model", "x/" * 10_000, "\ud83d"])
def test_an_unknown_model_has_no_price(configure, name):
    assert rate_of(configure(), GATEWAY, name) is None


def test_a_published_zero_is_no_price_but_a_configured_one_is(configure):
    (openrouter,) = (provider for provider in get_snapshot().providers if provider.id == "openrouter")
    free = next(model.id for model in openrouter.models if model.id.endswith(":free"))
    assert published_rate(free, "openrouter") is None
    assert rate_of(configure('prices."*" = { input = 0, output = 0 }'), GATEWAY, free).cost(MILLION_IN) == 0


def test_configured_prices_win_and_are_exact(configure):
    config = configure("""
        [prices]
        "gpt-*" = { input = 1, output = 1 }
        "GPT-4o" = { input = 0.1, output = 0.3, cache_read = 0.0001, cache_write = 0.2 }
        deployment.same_as = "gpt-4o-mini"
    """)
    assert rate_of(config, GATEWAY, "gpt-5").cost(MILLION_IN) == DOLLAR
    assert rate_of(config, GATEWAY, "deployment").tiers == published_rate("gpt-4o-mini").tiers
    usage = Usage(input=10, output=4, cache_read=3, cache_write=2, cache_write_hour=1, reasoning=1)
    assert rate_of(config, GATEWAY, "gpt-4o").cost(usage) == 5 * 1000 + 3 * 1 + 2 * 2000 + 4 * 3000


def test_a_faster_service_tier_costs_more(configure):
    def cost(model, tier):
        return rate_of(configure(), GATEWAY, model, Service(tier)).cost(MILLION_IN)

    assert cost("gpt-5", "flex") < cost("gpt-5", "auto") == cost("gpt-5", "") < cost("gpt-5", "priority")


def test_on_azure_the_deployment_in_the_path_is_priced_before_the_model_in_the_body(configure):
    def model(deployment, named):
        url = f"https://team.openai.azure.com/openai/deployments/{deployment}/chat/completions"
        return rate_of(
            configure('prices.bot.same_as = "gpt-4o"'), replace(GATEWAY, deployment=deployment_in(url)), named
        ).model

    assert (model("bot", "gpt-4o-mini"), model("gpt-4o", ""), model("other", "gpt-4o")) == ("gpt-4o",) * 3


def test_more_cached_tokens_than_input_are_still_charged():
    assert published_rate("claude-sonnet-4-5").cost(Usage(input=10, cache_read=1000)) > 0


def test_names_that_clients_make_up_are_not_kept_for_ever(configure):
    config = configure()
    for number in range(1100):
        rate_of(config, GATEWAY, f"made-up-{number}")
    assert prices._published_rate.cache_info().currsize <= 1024
    assert not any("made-up" in str(key) for key in get_snapshot()._provider_misses)
