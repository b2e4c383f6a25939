"""Checks that the proxy would start, and that it can reach what it needs."""

import asyncio
from collections.abc import Iterator
from fnmatch import fnmatchcase
from http import HTTPStatus
from typing import Any, Literal

import aiohttp
import click
from msgspec import Struct
from yarl import URL

from loopstop.config import Config, Options, Upstream, load
from loopstop.config.network import proxy_for, ssl_context
from loopstop.config.providers import ANTHROPIC
from loopstop.config.spelling import policy_as_toml
from loopstop.config.tables import SettingPath, dotted, quoted
from loopstop.config.values import suggestion
from loopstop.dialects.adapting.availability import may_serve, needs_responses
from loopstop.embeddings.embedder import Embedder
from loopstop.engine.billing.prices import is_provider, published_rate, rate_of, target_of
from loopstop.engine.errors import DeniedError
from loopstop.guard.policy import Policy
from loopstop.proxy.http.upstream import ERRORS, cause_of
from loopstop.proxy.routing.credentials import provider_key
from loopstop.proxy.routing.keys import sha256_of
from loopstop.proxy.routing.routes import destination_at
from loopstop.store import StoreError, issued_keys, opened_store
from loopstop.store.engines.engine import printable_name
from loopstop.store.issued_keys import IssuedKey

UPSTREAM_TIMEOUT = 5.0  # seconds
_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red"}


class CheckResult(Struct, frozen=True):
    grade: Literal["ok", "warning", "failed"]
    subject: str
    text: str


def run_checks(key: str | None, offline: bool, **flags: Any) -> None:
    settings = load(Options(**flags), provider_keys=True)
    stored, issued = asyncio.run(_store(settings))
    policy = _policy_text(settings, key, issued or [])
    results = [
        CheckResult("ok", "configuration", str(flags["config"] or "no file; the defaults apply")),
        *_ineffective_settings(settings, issued),
        stored,
        *([] if offline else asyncio.run(_upstreams(settings))),
        _model(settings, offline),
    ]
    click.echo(f"{policy}\n")
    for result in results:
        grade = click.style(f"{result.grade:8}", fg=_COLOURS[result.grade])
        click.echo(f"{grade} {result.subject:14} {result.text}")
    if any(result.grade == "failed" for result in results):
        raise SystemExit(1)


def _policy_text(config: Config, key: str | None, issued: list[IssuedKey]) -> str:
    if key is None:
        return policy_as_toml(config.policy)
    names = {*config.keys, *(each.name for each in issued)}
    if key in names:
        return policy_as_toml(config.policy_of("", key), ("keys", key, "policy"))
    # The error does not quote the option, since the user may have given the secret key instead of its name.
    advice = suggestion(key, names) if names else "none is configured or issued"
    raise click.ClickException(f"--key: no key has that name; {advice}")


def _ineffective_settings(config: Config, issued: list[IssuedKey] | None) -> Iterator[CheckResult]:
    """Settings that are valid, but would do nothing."""
    in_use = {key.name for key in issued or () if key.revoked_at is None}
    for team in config.owners.teams.values() if issued is not None else ():
        for pattern in team.keys.entries:
            if pattern != "*" and not any(
                name == pattern or fnmatchcase(name, pattern) for name in (*config.keys, *in_use)
            ):
                yield _warning(("teams", team.name, "keys"), f"no configured or issued key is named {quoted(pattern)}")
    for name, key in config.keys.items():
        if issued is not None and key.sha256 is None and name not in in_use:
            yield _warning(
                ("keys", name), "applies to no key: add its sha256, or create it with `loopstop keys create`"
            )
        if key.sha256 == sha256_of(""):
            yield _warning(("keys", name), "has the hash of an empty key; compute its sha256 again from the real key")
    for name, upstream in config.upstreams.items():
        if upstream.provider and not is_provider(upstream.provider):
            yield _warning(("upstreams", name), f'no prices are known for "{upstream.provider}"')
    yield from _unused_keys(config, issued or [])
    yield from _unpriced_rescues(config)
    yield from _impossible_rescues(config)
    for model, price in config.prices:
        if price.same_as and published_rate(price.same_as.lower()) is None:
            yield _warning(("prices", model), f'no price is known for "{price.same_as}"')


def _unused_keys(config: Config, issued: list[IssuedKey]) -> Iterator[CheckResult]:
    """A provider's key goes to its own upstream alone, so with `--upstream` it may go nowhere."""
    named = {key.upstream for key in config.keys.values()} | {key.upstream for key in issued}
    named |= {policy.opinion.upstream for policy in config.policies}
    defaults = (config.upstream, config.anthropic_upstream, config.gemini_upstream)
    for name, upstream in config.upstreams.items():
        if upstream.holds_key and name not in named and upstream not in defaults:
            text = f"has a key, but requests go to {config.upstream.host} without it; to use it there, set url here"
            yield _warning(("upstreams", name), text)


def _policies(config: Config) -> Iterator[tuple[SettingPath, Policy, list[Upstream]]]:
    """Each policy with its place in the file, and the upstreams to which its requests can go."""
    own = [(("keys", name, "policy"), key.policy, key.upstream) for name, key in config.keys.items()]
    for place, policy, chosen in [(("policy",), config.policy, None), *own]:
        yield place, policy, [config.upstreams[chosen]] if chosen else [config.upstream, config.anthropic_upstream]


def _unpriced_rescues(config: Config) -> Iterator[CheckResult]:
    reported = set()
    for place, policy, upstreams in _policies(config):
        for _, model in policy.rescue.model:
            is_priced = any(rate_of(config, target_of(upstream), model) for upstream in upstreams)
            if not is_priced and (model, policy.needs_price) not in reported:
                reported.add((model, policy.needs_price))
                effect = "no rescue will begin" if policy.needs_price else "its steps count as $0"
                text = f'no price is known for "{model}", so {effect}; add it under [prices]'
                yield _warning((*place, "rescue"), text)


def _impossible_rescues(config: Config) -> Iterator[CheckResult]:
    reported = set()
    for place, policy, upstreams in _policies(config):
        for own, model in policy.rescue.model:
            if (text := _why_impossible(own, model, upstreams)) and text not in reported:
                reported.add(text)
                yield _warning((*place, "rescue"), text)


def _why_impossible(own: str, model: str, upstreams: list[Upstream]) -> str | None:
    """`own` is the pattern for the run's model."""
    runs = "runs" if own == "*" else f'runs of "{own}"'
    used = [upstream for upstream in upstreams if may_serve(upstream.provider, own)]
    lacking = [upstream for upstream in used if not may_serve(upstream.provider, model)]
    # Few people use both of the default providers, so one that has the model is enough.
    if lacking and (lacking == used or not lacking[0].assumed):
        return f'"{model}" cannot rescue {runs} at {lacking[0].host}, which does not serve it; name one of its models'
    if needs_responses(model) and not needs_responses(own):
        return f'"{model}" cannot rescue {runs} on Chat Completions; use the Responses API, or name another model'
    return None


def _warning(setting: SettingPath, text: str) -> CheckResult:
    return CheckResult("warning", dotted(setting), text)


async def _store(config: Config) -> tuple[CheckResult, list[IssuedKey] | None]:
    try:
        async with opened_store(config.db) as store:
            await store.write(lambda transaction: transaction.fetch("DELETE FROM issued_keys WHERE 1 = 0"))
            keys = await issued_keys.every(store)
        return CheckResult("ok", "store", f"{printable_name(config.db)} can be written"), keys
    except StoreError as error:
        return CheckResult("failed", "store", str(error)), None


async def _upstreams(config: Config) -> list[CheckResult]:
    named = (upstream for upstream in config.upstreams.values() if not upstream.assumed or upstream.holds_key)
    by_keys = (config.upstreams[key.upstream] for key in config.keys.values() if key.upstream)
    in_use = dict.fromkeys((config.upstream, config.anthropic_upstream, *named, *by_keys))
    connector, timeout = aiohttp.TCPConnector(ssl=ssl_context()), aiohttp.ClientTimeout(UPSTREAM_TIMEOUT)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as client:
        return await asyncio.gather(*(_upstream(client, config, upstream) for upstream in in_use))


async def _upstream(client: aiohttp.ClientSession, config: Config, upstream: Upstream) -> CheckResult:
    anthropic = upstream.provider == ANTHROPIC.id or upstream is config.anthropic_upstream is not config.upstream
    headers = {"anthropic-version": "2023-06-01"} if anthropic else {}
    try:
        if upstream.key:
            headers |= provider_key(upstream, "/models", anthropic)
        url = URL(destination_at(upstream, "/v1/models", anthropic=anthropic).url, encoded=True)
        async with client.get(url, headers=headers, proxy=proxy_for(url), allow_redirects=False) as answer:
            status = answer.status
    except DeniedError as error:
        return CheckResult("failed", "upstream", error.message)
    except ERRORS as error:
        # Few people use both of the default providers.
        grade: Literal["warning", "failed"] = "warning" if upstream.assumed and not upstream.key else "failed"
        return CheckResult(grade, "upstream", f"{upstream.url} cannot be reached: {cause_of(error)}")
    if upstream.key and status == HTTPStatus.UNAUTHORIZED:
        return CheckResult("failed", "upstream", f"{upstream.url} refuses the key from key_env or key_file")
    if status >= 500 or 300 <= status < 400:
        return CheckResult("warning", "upstream", f"{upstream.url} answers with status {status}")
    return CheckResult("ok", "upstream", f"{upstream.url} is reachable")


def _model(config: Config, offline: bool) -> CheckResult:
    embedder = Embedder(config.embedder)
    try:
        if embedder.status == "off":
            return CheckResult("ok", "model", "embeddings are off, so the guard only counts repeats")
        if embedder.load(download=not offline):
            return CheckResult("ok", "model", f"{config.embedder.model} is ready")
        return CheckResult("warning", "model", f"{config.embedder.model} is missing: {embedder.problem}")
    finally:
        embedder.close()
