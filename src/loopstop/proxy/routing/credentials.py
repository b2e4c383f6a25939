"""Which key goes upstream. A key never reaches a provider that it was not meant for."""

import time
from collections.abc import Container, Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from urllib.parse import parse_qs

from loopstop.config import Config, ConfigError, Upstream
from loopstop.config.providers import (
    ANTHROPIC,
    AZURE,
    BEDROCK,
    GOOGLE,
    OPENAI,
    VERTEX,
    issuer_of,
    likely_issuer_of,
    provider_at,
)
from loopstop.dashboard.token import read_admin_token
from loopstop.dialects.metered.paths import model_in
from loopstop.engine.billing.prices import deployment_in
from loopstop.engine.caller import Caller
from loopstop.engine.errors import DeniedError
from loopstop.proxy.routing.keys import ISSUED_PREFIX
from loopstop.proxy.routing.subscriptions import CHATGPT

_CLOUDS = {BEDROCK.id, VERTEX.id}


def refuse_own_secrets(config: Config, keys: list[str], query: str) -> None:
    token = admin_token_of(config)
    if token and (token in keys or token in query):
        raise DeniedError(401, "invalid_api_key", "This is Loopstop's admin token, which is for the dashboard only.")
    if f"={ISSUED_PREFIX}" in query:
        raise DeniedError(401, "invalid_api_key", "A key that Loopstop issued goes in a header, not in the query.")


def refuse_foreign_key_in(query: str, upstream: Upstream) -> None:
    """Google takes a key in the query too."""
    for key in parse_qs(query).get("key", ()):
        if not _may_have(upstream, key, chosen=True):
            raise _wrong_provider(upstream, [key])


def admin_token_of(config: Config) -> str:
    """Read once a second at most. Any process may create or replace it. Empty while there is no valid token."""
    return _admin_token(config.dashboard.token_file, int(time.monotonic()))


@lru_cache(maxsize=1)
def _admin_token(file: Path, second: int) -> str:
    try:
        return read_admin_token(file)
    except ConfigError:
        return ""


def provider_key(upstream: Upstream, path: str, anthropic: bool, sent: Container[str] = ()) -> Mapping[str, str]:
    """The header with the key that the proxy holds. `sent` has the client's headers. Raises `DeniedError`."""
    if upstream.key is None:
        if upstream.assumed:
            message = f"Loopstop holds no key for {upstream.host}. Set key_env under [upstreams.{upstream.name}]."
            raise DeniedError(403, "no_provider_key", message)
        return {}
    if not _may_have(upstream, upstream.key, chosen=True):
        message = f"The key that Loopstop holds for [upstreams.{upstream.name}] is not meant for {upstream.host}."
        raise DeniedError(403, "wrong_provider", message)
    if upstream.key_header:
        header = upstream.key_header
    elif anthropic:  # its clients use either header, depending on their version of the API
        header = "x-api-key" if "x-api-key" in sent else "authorization"
    elif issuer_of(upstream.key) is VERTEX:  # an access token
        header = "authorization"
    elif "x-goog-api-key" in sent or (issuer_of(upstream.key) is GOOGLE and model_in(path)):
        header = "x-goog-api-key"
    else:
        header = "api-key" if upstream.provider == AZURE or deployment_in(path) else "authorization"
    return {header: f"Bearer {upstream.key}" if header == "authorization" else upstream.key}


def client_keys(
    config: Config, caller: Caller, upstream: Upstream, keys: dict[str, str], headers: Mapping[str, str]
) -> Mapping[str, str] | None:
    """The client's credentials that may go upstream, or None for all.

    An SDK can send a second key that it found in the environment; that one is dropped.
    """
    chosen = not upstream.assumed or caller.upstream is not None
    # If OpenAI-style and Anthropic-style requests go to different hosts, neither gets the other's keys.
    origins = {OPENAI.id: config.upstream.origin, ANTHROPIC.id: config.anthropic_upstream.origin}
    # The same holds for a cloud's token, where one of the two is that cloud.
    defaults = (config.upstream, config.anthropic_upstream)
    origins |= {each.provider: each.origin for each in defaults if each.provider in _CLOUDS - {upstream.provider}}
    elsewhere = [name for name, origin in origins.items() if caller.upstream is None and origin != upstream.origin]
    kept = {
        header: headers[header]
        for header, key in keys.items()
        if _may_have(upstream, key, chosen) and not ((issuer := issuer_of(key)) and issuer.id in elsewhere)
    }
    if len(kept) == len(keys):
        return None
    if kept:
        return kept
    raise _wrong_provider(upstream, keys.values())


def _wrong_provider(upstream: Upstream, keys: Iterable[str]) -> DeniedError:
    issuer = next(filter(None, map(issuer_of, keys)), None)
    problem = f"Loopstop did not send this key to {upstream.host}: it looks like another provider's."
    advice = f"To say where it belongs, start Loopstop with --upstream {issuer.url if issuer else 'URL'}"
    return DeniedError(401, "wrong_provider", f"{problem} {advice}")


def _may_have(upstream: Upstream, key: str, chosen: bool) -> bool:
    """A default provider gets only its own keys. A chosen one gets all but other providers', and a gateway any."""
    provider = provider_at(upstream.host)
    if upstream is CHATGPT:
        return issuer_of(key) is None
    if chosen:
        return provider is None or (issuer_of(key) or provider).id == provider.id
    issuer = likely_issuer_of(key)
    return bool(issuer and provider and issuer.id == provider.id)
