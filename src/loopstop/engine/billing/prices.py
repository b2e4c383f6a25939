"""What a model's tokens cost: the configured price, or else the one that genai-prices publishes.

The library is asked only which prices apply. Its own sums cost a hundred times more than these, and its own
look-ups are cached without bound by names that clients choose.
"""

import re
import time
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime
from decimal import Decimal
from fnmatch import fnmatchcase
from functools import cache, lru_cache
from math import ceil
from typing import TYPE_CHECKING, Any, TypeAlias

from msgspec import Struct
from msgspec.structs import asdict, replace

from loopstop.config import Config, Price, Upstream
from loopstop.config.tables import dotted
from loopstop.engine.billing.families import brand_of, newest_of_family
from loopstop.guard.spending.spend import UNSPECIFIED, Service, Usage, money_of

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, ModelPrice, Provider

MILLION = 10**6
MAX_NAME_LENGTH = 256  # characters; no model has a longer one
MAX_PARTS = 5  # of a name, between slashes; each costs a search of several lists
PRICE_PERIOD = 900  # seconds; published prices change with the date, and with the time of day on a quarter hour
HOW_TO_UPDATE = "run `uv tool upgrade loopstop` or `pip install --upgrade genai-prices`, and restart Loopstop"

# They list models whose names they do not claim, such as "text-embedding-3-small".
_MAKERS = ("anthropic", "mistral", "openai", "voyageai")
# A name in a cloud's own spelling has that cloud's price behind a gateway too.
_CLOUD_NAMES = {"aws": re.compile(r"(^|\.)(anthropic|amazon)\.\w"), "google": re.compile(r"^claude.*@")}
# The list lacks some regions of some models. All cost the same, and `global` less.
_BEDROCK_REGIONAL = re.compile(r"(?!global)[a-z-]+\.(anthropic\..+)")
_PUBLISHED_AS = {
    "input": ("input_mtok",),
    # Usage does not tell an image's tokens from those of text, and an image model writes little else.
    "output": ("output_image_mtok", "output_mtok"),
    "cache_read": ("cache_read_mtok",),
    "cache_write": ("cache_write_mtok",),
    "cache_write_hour": ("cache_write_1h_mtok",),
    "reasoning": ("output_reasoning_mtok",),
    "input_audio": ("input_audio_mtok",),
    "input_image": ("input_image_mtok",),
    "input_video": ("input_video_mtok",),
    "output_audio": ("output_audio_mtok",),
    "cache_read_audio": ("cache_audio_read_mtok",),
    "cache_read_image": ("cache_image_read_mtok",),
}
# The premiums that genai-prices leaves out: Anthropic's for inference in the US, and OpenAI's for its 12-hour cache.
_MULTIPLIERS = {"us": Decimal("1.1")}
_CACHE_12H_MULTIPLIER = 2  # of the price of input
# Service tiers, speeds and regions that cost no more than the standard price. Any other name is a premium.
_PLAIN_TIERS = ("auto", "default", "standard", "standard_only", "on_demand", "flex", "batch", "scale", "provisioned")
_NO_PREMIUM = frozenset(("", *_PLAIN_TIERS, "global", "not_available"))
_FAST_TIERS = ("fast", "priority")  # one tier: OpenAI can report it under the name that was not asked for

# Each price holds for all the tokens of a request with more input than its number. The highest comes first.
Tiers: TypeAlias = tuple[tuple[int, Price], ...]


class Target(Struct, frozen=True):
    """An upstream, as far as prices and quirks depend on it."""

    base_url: str
    provider: str = ""  # as genai-prices names it, if known
    host: str = ""
    address: str = ""  # the host, with its port if the URL has one
    deployment: str | None = None  # on Azure it chooses the model, whatever the body says


def deployment_in(url: str) -> str | None:
    """Azure names it in the path."""
    found = re.match(r"[^?]*/openai/deployments/([^/?]+)/", url)
    return found[1] if found else None


def target_of(upstream: Upstream) -> Target:
    """For looking up prices, without a request."""
    return Target(upstream.url, upstream.provider, upstream.host, deployment=deployment_in(upstream.url))


class PriceList(Struct, frozen=True):
    """All that is known of one model's prices."""

    standard: Tiers
    variants: Mapping[str, Tiers] = {}  # by the name of a service tier or a speed, as in "speed fast"
    multipliers: Mapping[str, Decimal] = {}  # configured


class Rate(Struct, frozen=True):
    model: str  # the entry that matched, which may be a near name
    tiers: Tiers
    prices: PriceList
    fee: int = 0  # money for each request
    service: Service = UNSPECIFIED  # that `tiers` are for
    missing: str = ""  # the setting that would price a premium of that service, which `tiers` leave out
    entry: str = ""  # under [prices], if one applies
    estimated: bool = False  # the model has no price of its own

    def for_service(self, service: Service) -> "Rate":
        prices, missing = self.prices, ""
        tiers, factor = prices.standard, Decimal(1)
        for field, name in (("service_tier", service.tier), ("speed", service.speed), ("region", service.region)):
            if name in prices.multipliers:
                factor *= prices.multipliers[name]
            elif variant := prices.variants.get(f"{field} {name}"):
                tiers = variant
            elif name in _MULTIPLIERS:
                factor *= _MULTIPLIERS[name]
            elif name not in _NO_PREMIUM:
                missing = dotted(("multipliers", name[:MAX_NAME_LENGTH]))
        if factor != 1:
            tiers = tuple((start, multiplied(price, factor)) for start, price in tiers)
        price = tiers[0][1]
        if service.caches_12h and price.cache_write_12h is None:
            missing = "cache_write_12h"
        # A model that is free stays so.
        return replace(self, tiers=tiers, service=service, missing=missing if price.input or price.output else "")

    def as_served(self, usage: Usage) -> "Rate":
        """What the answer reports counts. Where it does not say, the request is taken to have got what it asked for."""
        asked, served = self.service, usage.service
        if asked is served is UNSPECIFIED and not usage.cache_write_12h:
            return self
        is_as_asked = served.tier in ("", "auto") or (served.tier in _FAST_TIERS and asked.tier in _FAST_TIERS)
        caches_12h = asked.caches_12h if usage.cache_write_12h is None else usage.cache_write_12h > 0
        tier = asked.tier if is_as_asked else served.tier
        return self.for_service(Service(tier, served.speed or asked.speed, served.region or asked.region, caches_12h))

    def price_at(self, prompt: int) -> Price:
        for start, price in self.tiers:
            if prompt > start:
                return price
        return self.tiers[-1][1]

    def cost(self, usage: Usage) -> int:
        """Money, rounded up."""
        price = self.price_at(usage.input)
        total = (
            max(usage.input - usage.cache_read - usage.cache_write, 0) * price.input
            + (usage.cache_read and usage.cache_read * _or(price.cache_read, price.input))
            + (usage.cache_write and self._cost_of_writes(usage, price))
            + max(usage.output - usage.reasoning, 0) * price.output
            + (usage.reasoning and usage.reasoning * _or(price.reasoning, price.output))
            + (sum(tokens * _surcharge(price, name) for name, tokens in usage.media) if usage.media else 0)
        )
        return -(-total // MILLION) + (self.fee if usage.tokens else 0)

    def _cost_of_writes(self, usage: Usage, price: Price) -> int:
        usual = _or(price.cache_write, price.input)
        long = _or(usage.cache_write_12h, usage.cache_write - usage.cache_write_hour if self.service.caches_12h else 0)
        return (
            max(usage.cache_write - usage.cache_write_hour - long, 0) * usual
            + usage.cache_write_hour * _or(price.cache_write_hour, usual)
            + long * _or(price.cache_write_12h, usual)
        )


def _surcharge(price: Price, name: str) -> int:
    """What a price such as `input_audio` adds to that of text."""
    text = _or(getattr(price, name.rpartition("_")[0]), price.input)
    return _or(getattr(price, name, None), text) - text


def flat_rate(model: str, price: Price) -> Rate:
    tiers = ((0, price),)
    return Rate(model, tiers, PriceList(tiers, multipliers=price.multipliers))


def cost_of(usage: Usage, rate: Rate, look_up: Callable[[str, Service], Rate | None]) -> tuple[int, bool]:
    """The money, and whether that is an estimate. Another model's part is charged at `rate` if it has no price."""
    money, estimated = 0, rate.estimated or bool(rate.missing)
    for model, part in usage.other_models:
        other = look_up(model, Service(region=rate.service.region))
        money += (other or rate).cost(part)
        estimated |= other is None or other.estimated
        usage = usage.without(part)
    return money + rate.cost(usage), estimated


def rate_of(config: Config, at: Target, model: str, service: Service = UNSPECIFIED) -> Rate | None:
    """None for a model without a price. `service` is what the request asks for."""
    for written in filter(None, (at.deployment, model)):
        if rate := _standard_rate(config, at, written[:MAX_NAME_LENGTH].lower()):
            return rate if service == UNSPECIFIED else rate.for_service(service)
    return None


def _standard_rate(config: Config, at: Target, name: str) -> Rate | None:
    for pattern, price in config.prices:
        if name == pattern or fnmatchcase(name, pattern):
            if price.same_as is None:
                return replace(flat_rate(pattern, price), entry=pattern)
            rate = published_rate(price.same_as.lower() or name, at.provider, at.base_url)
            return rate and replace(rate, prices=replace(rate.prices, multipliers=price.multipliers), entry=pattern)
    return published_rate(name, at.provider, at.base_url)


def what_to_configure(model: str, rate: Rate | None) -> str:
    """The error for a request that a dollar budget could not count."""
    name = model or "*"
    if rate is None:
        what, settings = f'the model "{name}"', "input and output in $ per million tokens"
    elif rate.missing == "cache_write_12h":
        what, settings = f'the 12-hour cache of "{name}"', "input, output and cache_write_12h in $ per million tokens"
    else:
        what = f'the service tier, speed or region that this request asks of "{name}"'
        settings = f"{rate.missing} to the multiple of the standard price that it costs"
    return (
        f"Loopstop has no price for {what}, so it cannot enforce this key's dollar budget. Give it one in the "
        f'configuration: under [prices."{(rate and rate.entry) or name}"], set {settings}. If it is new, '
        f"you can instead {HOW_TO_UPDATE}."
    )


@cache
def published_providers() -> "list[Provider]":
    """The first call imports the price list, which takes a fifth of a second. The proxy makes it in a thread."""
    from genai_prices.data_snapshot import get_snapshot

    return get_snapshot().providers


def published_rate(model: str, provider: str = "", base_url: str = "") -> Rate | None:
    return _published_rate(model, provider, base_url, int(time.time()) // PRICE_PERIOD)


def family_rate(name: str, at: Target) -> Rate | None:
    """For a model that is not listed: the price of the newest listed one of its family."""
    newest, provider = _newest_of_family(name, at.provider, at.base_url)
    rate = published_rate(newest, provider) if newest else None
    return rate and replace(rate, estimated=True)


@lru_cache(maxsize=1024)
def _newest_of_family(name: str, provider_id: str, base_url: str) -> tuple[str, str]:
    """Its name and its provider, or two empty strings."""
    if _published_model(name, provider_id, base_url) is None:
        for provider, rest in _lists_for(name, provider_id, base_url):
            is_claimed = provider.model_match and provider.model_match.is_match(rest)
            listed = (model.id.lower() for model in provider.models)
            related = (each for each in listed if is_claimed or brand_of(each) == brand_of(rest))
            if newest := newest_of_family(rest, (each for each in related if published_rate(each, provider.id))):
                return newest, provider.id
    return "", ""


def provider_at(provider_id: str, base_url: str) -> "Provider | None":
    """None for an upstream that has no list of its own, such as a gateway."""
    at_url = (provider for provider in published_providers() if re.match(provider.api_pattern, base_url))
    return _provider_named(provider_id) if provider_id else next(at_url, None)


def is_provider(name: str) -> bool:
    return _provider_named(name) is not None


def _provider_named(name: str) -> "Provider | None":
    from genai_prices.data_snapshot import find_provider_by_id

    return find_provider_by_id(published_providers(), name)


@lru_cache(maxsize=1024)
def _published_rate(name: str, provider: str, base_url: str, period: int) -> Rate | None:
    model = _published_model(name, provider, base_url)
    if model is None:
        return None
    now = datetime.fromtimestamp(period * PRICE_PERIOD, UTC)
    prices = model.get_prices(now)
    tiers = _tiers_of(prices)
    # Many entries say $0 where the price is not known, or is not by the token.
    if not any(price.input or price.output for _, price in tiers):
        return None
    fee = vars(prices).get("requests_kcount")
    conditions = {condition for variant in model.price_variants or () for condition in variant.when.items()}
    variants = {f"{field} {value}": _tiers_of(model.get_prices(now, {field: value})) for field, value in conditions}
    in_force = {name: variant for name, variant in variants.items() if variant != tiers}
    return Rate(model.id, tiers, PriceList(tiers, in_force), money_of(fee / 1000) if isinstance(fee, Decimal) else 0)


def _published_model(name: str, provider_id: str, base_url: str) -> "ModelInfo | None":
    for provider, rest in _lists_for(name, provider_id, base_url):
        if model := provider.find_model(rest, all_providers=published_providers()):
            return model
    return None


def _lists_for(name: str, provider_id: str, base_url: str) -> "Iterator[tuple[Provider, str]]":
    """Where to look, and for what: in the upstream's own list first, and then by the name, such as "openai/gpt-4o"."""
    providers = published_providers()
    makers = [provider for provider in providers if provider.id in _MAKERS]
    upstream = provider_at(provider_id, base_url)
    name = "/".join(name.split("/")[-MAX_PARTS:])
    named = next((_provider_named(cloud) for cloud, spelling in _CLOUD_NAMES.items() if spelling.search(name)), None)
    while name:
        claiming = (provider for provider in providers if provider.model_match and provider.model_match.is_match(name))
        for provider in filter(None, (upstream, named, *claiming, *makers)):
            yield provider, name
        if (regional := _BEDROCK_REGIONAL.fullmatch(name)) and (aws := _provider_named("aws")):
            yield aws, regional[1]
        prefix, _, name = name.partition("/")
        named = _provider_named(prefix)


def _tiers_of(prices: "ModelPrice") -> Tiers:
    from genai_prices.types import TieredPrices

    starts = {tier.start for price in vars(prices).values() if isinstance(price, TieredPrices) for tier in price.tiers}
    return tuple((start, _price_above(start, prices)) for start in sorted(starts | {0}, reverse=True))


def _price_above(start: int, prices: "ModelPrice") -> Price:
    from genai_prices.types import TieredPrices

    figures: dict[str, Any] = {}
    for field, names in _PUBLISHED_AS.items():
        price = next((vars(prices)[name] for name in names if vars(prices).get(name) is not None), None)
        if isinstance(price, TieredPrices):
            price = next((tier.price for tier in reversed(price.tiers) if tier.start <= start), price.base)
        if price is not None:
            figures[field] = money_of(price)
    return Price(**figures, cache_write_12h=_CACHE_12H_MULTIPLIER * figures.get("input", 0))


def multiplied(price: Price, factor: Decimal) -> Price:
    figures: dict[str, Any] = {name: ceil(each * factor) for name, each in asdict(price).items() if type(each) is int}
    return Price(**figures)


def _or(price: int | None, otherwise: int) -> int:
    return otherwise if price is None else price


def token_prices(rate: Rate | None, prompt: int) -> tuple[float, float]:
    """The money for one token of input and of output, at the tier that this prompt falls in."""
    if rate is None:
        return 0.0, 0.0
    price = rate.price_at(prompt)
    return price.input / MILLION + rate.fee / max(prompt, 1), price.output / MILLION


def cache_saving(rate: Rate | None) -> float:
    """The share of the input price that a token saves if it is read from the provider's cache."""
    price = rate.price_at(0) if rate else Price()
    return 1 - _or(price.cache_read, price.input) / price.input if price.input else 0.0
