"""Builds the upstreams from their settings, and reads the provider keys that they hold."""

import os
import re
from hashlib import sha256
from urllib.parse import urlsplit

from msgspec.structs import replace

from loopstop.config import aws
from loopstop.config.providers import ANTHROPIC, BEDROCK, GOOGLE, OPENAI, bedrock_region, provider_at
from loopstop.config.settings import Config, Upstream
from loopstop.config.tables import SettingError, SettingPath, Table
from loopstop.config.values import suggestion

# `loopstop setup` gives an agent's former base URL such a name under [upstreams]. The agent asks for that upstream by
# starting its paths with the name, so that no other client's requests go there.
AGENT_UPSTREAM = re.compile(r"agent-[0-9a-f]{8}")

_BUILT_IN = {provider.id: provider.url for provider in (OPENAI, ANTHROPIC, GOOGLE)}


def agent_upstream_name(url: str) -> str:
    return f"agent-{sha256(url.encode()).hexdigest()[:8]}"


def named_upstreams(entries: Table) -> dict[str, Upstream]:
    built_in: Table = {name: {} for name in _BUILT_IN}
    return {name: _upstream(name, **entry) for name, entry in (built_in | entries).items()}


def default_upstreams(settings: Table, upstreams: dict[str, Upstream]) -> tuple[Upstream, Upstream]:
    """Where OpenAI-style and Anthropic-style requests go."""

    def chosen(setting: str, otherwise: Upstream) -> Upstream:
        if setting not in settings:
            return otherwise
        if "://" in settings[setting]:
            return _upstream(setting, url=settings[setting])
        return upstream_named(settings[setting], upstreams, (setting,))

    upstream = chosen("upstream", upstreams[OPENAI.id])
    return upstream, chosen("anthropic_upstream", upstream if "upstream" in settings else upstreams[ANTHROPIC.id])


def upstream_named(name: str, upstreams: dict[str, Upstream], place: SettingPath) -> Upstream:
    if name not in upstreams:
        raise SettingError(place, f"there is no such entry under [upstreams]; {suggestion(name, upstreams)}")
    return upstreams[name]


def with_provider_keys(config: Config) -> Config:
    upstreams = {
        name: replace(upstream, key=_key_of(upstream), signs_with=_aws_credentials_of(upstream))
        for name, upstream in config.upstreams.items()
    }
    keyed = {config.upstreams[name]: upstream for name, upstream in upstreams.items()}
    return replace(
        config,
        upstreams=upstreams,
        upstream=keyed.get(config.upstream, config.upstream),
        anthropic_upstream=keyed.get(config.anthropic_upstream, config.anthropic_upstream),
    )


def _upstream(name: str, url: str | None = None, **settings: object) -> Upstream:
    if url is None and name not in _BUILT_IN:
        raise SettingError(("upstreams", name), 'needs a URL, such as url = "https://api.openai.com/v1"')
    if len(held := [each for each in ("key_env", "key_file", "aws_credentials") if each in settings]) > 1:
        raise SettingError(("upstreams", name), f"has both {held[0]} and {held[1]}; remove one")
    parts = urlsplit(url or _BUILT_IN[name])
    host = parts.hostname or ""
    provider = provider_at(host)
    upstream = Upstream(
        name,
        origin=f"{parts.scheme}://{parts.netloc}",
        host=host,
        path=parts.path.rstrip("/") or (provider.path if provider else ""),
        query=parts.query,
        provider=provider.id if provider else "",
        assumed=url is None,
        aws_region=bedrock_region(host),
    )
    upstream = replace(upstream, **settings)
    if upstream.aws_credentials and provider not in (None, BEDROCK):
        raise SettingError(("upstreams", name), f"has aws_credentials, which are not meant for {host}")
    if upstream.aws_credentials and not upstream.aws_region:
        raise SettingError(("upstreams", name), 'needs its region for signing, such as aws_region = "us-east-1"')
    return upstream


def _aws_credentials_of(upstream: Upstream) -> object:
    try:
        return aws.credentials_in(upstream.aws_credentials) if upstream.aws_credentials else None
    except ValueError as error:
        raise SettingError(("upstreams", upstream.name, "aws_credentials"), str(error)) from None


def _key_of(upstream: Upstream) -> str | None:
    if upstream.key_env:
        place = ("upstreams", upstream.name, "key_env")
        key = os.environ.get(upstream.key_env, "").strip()
        # The name may be a key pasted by mistake. Keys are hardly ever in capitals, so only such a name is quoted.
        holder = f"${upstream.key_env}" if upstream.key_env.isupper() else "that environment variable"
    elif upstream.key_file:
        place = ("upstreams", upstream.name, "key_file")
        holder = "that file"
        try:
            key = upstream.key_file.read_text(encoding="utf-8-sig", errors="replace").strip()
        except OSError as error:
            raise SettingError(place, f"cannot be read: {error.strerror}") from None
    else:
        return None
    if not (key and key.isascii() and key.isprintable()):
        fault = "holds more than a key, such as a second line" if key else "is empty or not set"
        raise SettingError(place, f"{holder} {fault}; put the provider's key in it")
    return key
