"""Where a request goes: its upstream and its URL."""

import re
from collections.abc import Container, Mapping
from urllib.parse import quote, unquote, urlsplit

from msgspec import Struct
from msgspec.structs import replace

from loopstop.config import Config, Upstream
from loopstop.config.providers import BEDROCK, GOOGLE, OPENAI
from loopstop.dialects import dialect_at
from loopstop.dialects.metered.paths import PathKind, path_kind_of
from loopstop.engine.billing.prices import Target, deployment_in
from loopstop.engine.caller import Caller
from loopstop.engine.errors import DeniedError
from loopstop.proxy.routing import clouds, google
from loopstop.proxy.routing.credentials import client_keys, provider_key, refuse_foreign_key_in, refuse_own_secrets
from loopstop.proxy.routing.keys import keys_in
from loopstop.proxy.routing.subscriptions import CHATGPT, CHATGPT_ACCOUNT

_ANTHROPIC_PATH = re.compile(r"(/v1)?/messages(/|$)")
_VERSION = r"/v\d+[a-z0-9]*"
_ENDS_IN_VERSION = re.compile(rf"{_VERSION}$")
_STARTS_WITH_VERSION = re.compile(rf"{_VERSION}/")
_DOT_SEGMENT = re.compile(r"[/\\]\.\.?([/\\;]|$)")
_PLAIN_PATH = re.compile(r"[\w./:@-]+", re.ASCII)
_AZURE_ROOT = "/openai/"


class Destination(Struct, frozen=True):
    url: str
    credentials: Mapping[str, str] | None  # if given, they replace all of the client's `CREDENTIAL_HEADERS`
    target: Target
    signer: Upstream | None = None  # whose AWS credentials sign the request


def destination(
    config: Config, caller: Caller, path: str, query: str, headers: Mapping[str, str], method: str = "POST"
) -> Destination:
    """Raises `DeniedError`. `path` and `query` are as the client sent them."""
    # A server, or the HTTP client, would resolve these after the path has been checked.
    if not path.startswith("/") or "#" in path or _DOT_SEGMENT.search(unquote(path)):
        raise DeniedError(400, "invalid_path", 'A path must start with "/", and cannot hold "#", "/." or "/..".')
    keys = keys_in(headers)
    refuse_own_secrets(config, [*keys.values()], query)
    anthropic = "anthropic-version" in headers or _ANTHROPIC_PATH.match(path) is not None
    if cloud := clouds.cloud_of(unquote(path)):
        upstream = clouds.upstream_for(cloud, config, caller, _upstream_of(config, caller, True), path)
        anthropic = False  # the clouds have their own paths, and take a key as a bearer token
    elif not anthropic and google.is_gemini_style(path, keys):
        upstream = google.upstream_for(config, _upstream_of(config, caller, False) if caller.upstream else None, path)
    else:
        upstream = _upstream_of(config, caller, anthropic)
    is_default = upstream.assumed and upstream.name == OPENAI.id and caller.upstream is None
    if is_default and caller.is_subscription and CHATGPT_ACCOUNT in headers:
        upstream = CHATGPT
    refuse_foreign_key_in(query, upstream)
    if caller.issued:
        _require_metered(method, path)
        return with_own_key(upstream, path, query, keys, anthropic=anthropic)
    credentials = client_keys(config, caller, upstream, keys, headers)
    return destination_at(upstream, path, query, credentials, anthropic=anthropic)


def with_own_key(upstream: Upstream, path: str, query: str, sent: Container[str], *, anthropic: bool) -> Destination:
    """With the key or the AWS credentials that the proxy holds. `sent` has the client's headers."""
    to = destination_at(upstream, path, query, provider_key(upstream, path, anthropic, sent), anthropic=anthropic)
    if not upstream.aws_credentials:
        return to
    if not clouds.MODEL_PATH.fullmatch(path):
        message = f"Loopstop signs only requests to Bedrock's /model/… paths for [upstreams.{upstream.name}]."
        raise DeniedError(403, "unsigned_path", message)
    return replace(to, signer=upstream)


def destination_at(
    upstream: Upstream,
    path: str,
    query: str = "",
    credentials: Mapping[str, str] | None = None,
    *,
    anthropic: bool = False,
) -> Destination:
    url = upstream.origin + _joined_path(upstream.path, path, anthropic) + _joined_query(upstream.query, query)
    target = Target(upstream.url, upstream.provider, upstream.host, url.split("/", 3)[2], deployment_in(url))
    return Destination(url, credentials, target)


def for_model(destination: Destination, model: str | None, *, is_aside: bool = False) -> Destination:
    """The same upstream and key, for another model or for an aside."""
    parts = urlsplit(destination.url)
    if (dialect := dialect_at(unquote(parts.path))) and dialect.plain_action:
        path = dialect.path_for(parts.path, model, is_aside=is_aside)
        return replace(destination, url=parts._replace(path=path).geturl())
    if not (model and (deployment := destination.target.deployment)):
        return destination
    url = destination.url.replace(f"/deployments/{deployment}/", f"/deployments/{quote(model, safe='')}/", 1)
    return replace(destination, url=url, target=replace(destination.target, deployment=deployment_in(url)))


def _upstream_of(config: Config, caller: Caller, anthropic: bool) -> Upstream:
    if caller.upstream is None:
        return config.anthropic_upstream if anthropic else config.upstream
    if caller.upstream not in config.upstreams:
        message = f'This request is for the upstream "{caller.upstream}", which is not in the configuration.'
        raise DeniedError(403, "no_upstream", message)
    return config.upstreams[caller.upstream]


def _require_metered(method: str, path: str) -> None:
    """Files, batches and fine-tuning would spend the provider's key past every budget, and show other keys' data."""
    is_plain = _PLAIN_PATH.fullmatch(path.replace("%40", "@")) or clouds.MODEL_PATH.fullmatch(path)
    if not is_plain or path_kind_of(method, unquote(path)) in (PathKind.UNKNOWN, PathKind.FREE):
        message = "A key that Loopstop issued cannot use this path, since no budget could count what it costs."
        raise DeniedError(403, "unmetered_path", message)


def _joined_path(base: str, path: str, anthropic: bool) -> str:
    if path.startswith(_AZURE_ROOT):
        return f"{base}/".partition(_AZURE_ROOT)[0].rstrip("/").removesuffix("/v1") + path
    if base == GOOGLE.path and google.GEMINI_PATH.match(path):  # its own API is beside the OpenAI-style one
        return path
    if clouds.cloud_of(path) is BEDROCK:  # its own paths have no version, unlike those of its OpenAI-style API
        base = base.removesuffix("/v1").removesuffix("/openai")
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
