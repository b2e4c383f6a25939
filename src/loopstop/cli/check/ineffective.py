"""Finds settings that are valid, but would do nothing."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

from loopstop.config import Config, Upstream
from loopstop.config.tables import SettingPath, quoted
from loopstop.dialects.adapting.availability import may_serve, needs_responses
from loopstop.engine.billing.prices import is_provider, published_rate, rate_of, target_of
from loopstop.proxy.routing.keys import sha256_of
from loopstop.store.issued_keys import IssuedKey


def ineffective_settings(config: Config, issued: list[IssuedKey] | None) -> Iterator[tuple[SettingPath, str]]:
    """Each with what is wrong. `issued` is None if the store cannot be read."""
    in_use = {key.name for key in issued or () if key.revoked_at is None}
    names = {*config.keys, *in_use}
    for team in config.owners.teams.values() if issued is not None else ():
        for pattern in team.keys.entries:
            if pattern != "*" and pattern not in names and not any(fnmatchcase(name, pattern) for name in names):
                yield ("teams", team.name, "keys"), f"no configured or issued key is named {quoted(pattern)}"
    for name, key in config.keys.items():
        if issued is not None and key.sha256 is None and name not in in_use:
            yield ("keys", name), "applies to no key: add its sha256, or create it with `loopstop keys create`"
        if key.sha256 == sha256_of(""):
            yield ("keys", name), "has the hash of an empty key; compute its sha256 again from the real key"
    named = {key.upstream for key in config.keys.values()} | {key.upstream for key in issued or ()}
    named |= {policy.opinion.upstream for policy in config.policies}
    for name, upstream in config.upstreams.items():
        if upstream.provider and not is_provider(upstream.provider):
            yield ("upstreams", name), f'no prices are known for "{upstream.provider}"'
        # A provider's key goes to its own upstream alone, so with `--upstream` it may go nowhere.
        if upstream.holds_key and name not in named and upstream not in _defaults(config):
            text = f"has a key, but requests go to {config.upstream.host} without it; to use it there, set url here"
            yield ("upstreams", name), text
    first_places: dict[str, SettingPath] = {}  # keys inherit a rescue, and its problem is told once
    for place, text in _rescue_problems(config):
        if first_places.setdefault(text, place) is place:
            yield place, text
    for model, price in config.prices:
        if price.same_as and published_rate(price.same_as.lower()) is None:
            yield ("prices", model), f'no price is known for "{price.same_as}"'


def _defaults(config: Config) -> list[Upstream]:
    return [config.upstream, config.anthropic_upstream, config.gemini_upstream]


def _rescue_problems(config: Config) -> Iterator[tuple[SettingPath, str]]:
    of_keys = [(("keys", name, "policy"), key.policy, key.upstream) for name, key in config.keys.items()]
    for place, policy, chosen in [(("policy",), config.policy, None), *of_keys]:
        upstreams = [config.upstreams[chosen]] if chosen else _defaults(config)
        for own, model in policy.rescue.model:
            if not any(rate_of(config, target_of(upstream), model) for upstream in upstreams):
                effect = "no rescue will begin" if policy.needs_price else "its steps count as $0"
                yield (*place, "rescue"), f'no price is known for "{model}", so {effect}; add it under [prices]'
            if text := _why_impossible(own, model, upstreams):
                yield (*place, "rescue"), text


def _why_impossible(own: str, model: str, upstreams: list[Upstream]) -> str | None:
    """`own` is the pattern for the run's model."""
    runs = "runs" if own == "*" else f'runs of "{own}"'
    used = [upstream for upstream in upstreams if may_serve(upstream.provider, own)]
    lacking = [upstream for upstream in used if not may_serve(upstream.provider, model)]
    # Few people use all of the default providers, so one that has the model is enough.
    if lacking and (lacking == used or not lacking[0].assumed):
        return f'"{model}" cannot rescue {runs} at {lacking[0].host}, which does not serve it; name one of its models'
    if needs_responses(model) and not needs_responses(own):
        return f'"{model}" cannot rescue {runs} on Chat Completions; use the Responses API, or name another model'
    return None
