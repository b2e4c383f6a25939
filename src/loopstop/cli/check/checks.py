"""Checks that the proxy would start, and that it can reach what it needs."""

import asyncio
from contextlib import closing
from http import HTTPStatus
from typing import Any, Literal

import aiohttp
import click
from msgspec import Struct
from yarl import URL

from loopstop.cli.check.ineffective import ineffective_settings
from loopstop.config import Config, Options, Upstream, load
from loopstop.config.network import proxy_for, ssl_context
from loopstop.config.providers import ANTHROPIC
from loopstop.config.spelling import policy_as_toml
from loopstop.config.tables import dotted
from loopstop.config.values import suggestion
from loopstop.embeddings.embedder import Embedder
from loopstop.engine.errors import DeniedError
from loopstop.proxy.http.upstream import ERRORS, cause_of
from loopstop.proxy.routing.credentials import provider_key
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
        *(CheckResult("warning", dotted(place), text) for place, text in ineffective_settings(settings, issued)),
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
    with closing(Embedder(config.embedder)) as embedder:
        if embedder.status == "off":
            return CheckResult("ok", "model", "embeddings are off, so the guard only counts repeats")
        if embedder.load(download=not offline):
            return CheckResult("ok", "model", f"{config.embedder.model} is ready")
        return CheckResult("warning", "model", f"{config.embedder.model} is missing: {embedder.problem}")
