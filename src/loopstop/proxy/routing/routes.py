"""Where a request goes, and with which key. A key never reaches a provider that it was not meant for."""

import re
import time
from collections.abc import Container, Mapping
from functools import lru_cache
from pathlib import Path
from urllib.parse import quote, unquote

from msgspec import Struct
from msgspec.structs import replace

from loopstop.config import Config, Upstream
from loopstop.config.providers import ANTHROPIC, AZURE, OPENAI, issuer_of, likely_issuer_of, provider_at
from loopstop.dialects.metered.paths import PathKind, endpoint_of
from loopstop.proxy.routing.keys import ISSUED_PREFIX, Caller, DeniedError, keys_in
from loopstop.proxy.routing.subscriptions import CHATGPT, CHATGPT_ACCOUNT

_ANTHROPIC_PATH = re.compile(r"(/v1)?/messages(/|$)")
_VERSION = r"/v\d+[a-z0-9]*"
_ENDS_IN_VERSION = re.compile(rf"{_VERSION}$")
_STARTS_WITH_VERSION = re.compile(rf"{_VERSION}/")
_DOT_SEGMENT = re.compile(r"[/\\]\.\.?([/\\;]|$)")
_PLAIN_PATH = re.compile(r"[\w./:@-]+", re.ASCII)
_AZURE_ROOT = "/openai/"
_DEPLOYMENT = re.compile(r"[^?]*/openai/deployments/([^/?]+)/")


class Destination(Struct, frozen=True):
    url: str
    host: str
    credentials: Mapping[str, str] | None  # if given, they replace all of the client's `CREDENTIAL_HEADERS`
    provider: str  # as genai-prices names it, if known
    base_url: str = ""

    @property
    def address(self) -> str:
        """The host, with its port if the URL has one."""
        return self.url.split("/", 3)[2]


def destination(
    config: Config, caller: Caller, path: str, query: str, headers: Mapping[str, str], method: str = "POST"
) -> Destination:
    """Raises `DeniedError`. `path` and `query` are as the client sent them."""
    # A server, or the HTTP client, would resolve these after the path has been checked.
    if not path.startswith("/") or "#" in path or _DOT_SEGMENT.search(unquote(path)):
        raise DeniedError(400, "invalid_path", 'A path must start with "/", and cannot hold "#", "/." or "/..".')
    keys = keys_in(headers)
    _refuse_own_secrets(config, [*keys.values()], query)
    anthropic = "anthropic-version" in headers or _ANTHROPIC_PATH.match(path) is not None
    upstream = _upstream_of(config, caller, anthropic)
    is_default = upstream.assumed and upstream.name == OPENAI.id and caller.upstream is None
    if is_default and caller.is_subscription and CHATGPT_ACCOUNT in headers:
        upstream = CHATGPT
    if caller.issued:
        _require_metered(method, path)
        credentials: Mapping[str, str] | None = provider_key(upstream, path, anthropic, keys)
    else:
        credentials = _client_keys(config, caller, upstream, keys, headers)
    url = url_at(upstream, path, query, anthropic)
    return Destination(url, upstream.host, credentials, upstream.provider, upstream.url)


def destination_at(upstream: Upstream) -> Destination:
    """For looking up prices, without a request."""
    return Destination(upstream.url, upstream.host, None, upstream.provider, upstream.url)


def url_at(upstream: Upstream, path: str, query: str, anthropic: bool) -> str:
    return upstream.origin + _joined_path(upstream.path, path, anthropic) + _joined_query(upstream.query, query)


def deployment_in(url: str) -> str | None:
    """On Azure it is the path that chooses the model, whatever the body says."""
    found = _DEPLOYMENT.match(url) if "/deployments/" in url else None
    return found[1] if found else None


def for_model(destination: Destination, model: str) -> Destination:
    """The same upstream and key, for another model."""
    if not (deployment := deployment_in(destination.url)):
        return destination
    url = destination.url.replace(f"/deployments/{deployment}/", f"/deployments/{quote(model, safe='')}/", 1)
    return replace(destination, url=url)


def _upstream_of(config: Config, caller: Caller, anthropic: bool) -> Upstream:
    if caller.upstream is None:
        return config.anthropic_upstream if anthropic else config.upstream
    if caller.upstream not in config.upstreams:
        message = f'This key belongs to the upstream "{caller.upstream}", which is not in the configuration.'
        raise DeniedError(403, "no_upstream", message)
    return config.upstreams[caller.upstream]


def _refuse_own_secrets(config: Config, keys: list[str], query: str) -> None:
    token = cached_admin_token(config.dashboard.token_file, int(time.monotonic()))
    if token and (token in keys or token in query):
        raise DeniedError(401, "invalid_api_key", "This is Loopstop's admin token, which is for the dashboard only.")
    if f"={ISSUED_PREFIX}" in query:
        raise DeniedError(401, "invalid_api_key", "A key that Loopstop issued goes in a header, not in the query.")


@lru_cache(maxsize=1)
def cached_admin_token(file: Path, second: int) -> str:
    """Read once a second at most. Any process may create or replace it."""
    try:
        return file.read_text(encoding="utf-8-sig", errors="replace").strip()
    except OSError:
        return ""


def _require_metered(method: str, path: str) -> None:
    """Files, batches and fine-tuning would spend the provider's key past every budget, and show other keys' data."""
    if not _PLAIN_PATH.fullmatch(path) or endpoint_of(method, path) in (PathKind.UNKNOWN, PathKind.FREE):
        message = "A key that Loopstop issued cannot use this path, since no budget could count what it costs."
        raise DeniedError(403, "unmetered_path", message)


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
    elif "x-goog-api-key" in sent:
        header = "x-goog-api-key"
    else:
        header = "api-key" if upstream.provider == AZURE or deployment_in(path) else "authorization"
    return {header: f"Bearer {upstream.key}" if header == "authorization" else upstream.key}


def _client_keys(
    config: Config, caller: Caller, upstream: Upstream, keys: dict[str, str], headers: Mapping[str, str]
) -> Mapping[str, str] | None:
    """The client's credentials that may go upstream, or None for all.

    An SDK can send a second key that it found in the environment; that one is dropped.
    """
    chosen = not upstream.assumed or caller.upstream is not None
    # If OpenAI-style and Anthropic-style requests go to different hosts, neither gets the other's keys.
    origins = {OPENAI.id: config.upstream.origin, ANTHROPIC.id: config.anthropic_upstream.origin}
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
    issuer = next(filter(None, map(issuer_of, keys.values())), None)
    problem = f"Loopstop did not send this key to {upstream.host}: it looks like another provider's."
    advice = f"To say where it belongs, start Loopstop with --upstream {issuer.url if issuer else 'URL'}"
    raise DeniedError(401, "wrong_provider", f"{problem} {advice}")


def _may_have(upstream: Upstream, key: str, chosen: bool) -> bool:
    """A default provider gets only its own keys. A chosen one gets all but other providers', and a gateway any."""
    provider = provider_at(upstream.host)
    if upstream is CHATGPT:
        return issuer_of(key) is None
    if chosen:
        return provider is None or issuer_of(key) in (None, provider)
    return likely_issuer_of(key) is provider


def _joined_path(base: str, path: str, anthropic: bool) -> str:
    if path.startswith(_AZURE_ROOT):
        return f"{base}/".partition(_AZURE_ROOT)[0].rstrip("/").removesuffix("/v1") + path
    if anthropic and not _ENDS_IN_VERSION.search(base):
        base += "/v1"  # Anthropic's base URLs end before the version, and OpenAI's after it
    if path.startswith(f"{base}/"):
        return path
    if path.startswith("/v1/"):
        return base + path.removeprefix("/v1")
    return (_ENDS_IN_VERSION.sub("", base) if _STARTS_WITH_VERSION.match(path) else base) + path


def _joined_query(base: str, query: str) -> str:
    if base:
        named = {pair.partition("=")[0] for pair in query.split("&")}
        added = [pair for pair in base.split("&") if pair.partition("=")[0] not in named]
        query = "&".join(filter(None, [*added, query]))
    return f"?{query}" if query else ""
