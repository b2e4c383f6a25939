"""The loaded configuration, as the rest of the proxy sees it."""

from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from loopstop import defaults
from loopstop.config.owners import Owners
from loopstop.config.providers import GOOGLE, provider_at
from loopstop.guard.policy import Policy

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"


class ConfigError(Exception):
    """A mistake in the configuration. The message says where it is, and what to do."""


class Options(Struct, frozen=True):
    """What the command line says. It wins over the file."""

    config: Path | None = None
    upstream: str | None = None
    anthropic_upstream: str | None = None
    host: str | None = None
    port: int | None = None
    db: str | None = None
    profile: str | None = None
    overrides: Mapping[str, Any] = {}  # shaped like the file
    cache_bytes: int | None = None  # only where the file does not say


class Upstream(Struct, frozen=True):
    name: str
    origin: str  # scheme, host and port
    host: str
    path: str  # without a slash at the end
    query: str = ""
    provider: str = ""  # as genai-prices names it, if known
    assumed: bool = False  # a default URL, so only keys that look like this provider's go there
    key_env: str | None = None
    key_file: Path | None = None
    key_header: str | None = None
    key: str | None = None  # the provider's key, which only a `ConfigSource` reads
    aws_credentials: str | None = None  # where to find those that requests are signed with, in place of a key...
    signs_with: Any = None  # ...and what a `ConfigSource` has found there
    aws_region: str = ""

    @property
    def url(self) -> str:
        """Without the query, which may hold a secret."""
        return self.origin + self.path

    @property
    def holds_key(self) -> bool:
        return bool(self.key_env or self.key_file or self.aws_credentials)

    def __repr__(self) -> str:
        return f"Upstream({self.name!r}, {self.url!r})"


class KeySettings(Struct, frozen=True):
    name: str
    sha256: str | None  # None: it applies to the issued key of this name
    policy: Policy
    upstream: str | None = None


class Price(Struct, frozen=True):
    """Money per million tokens. A missing price falls back to the broader kind, as `reasoning` does to `output`."""

    input: int = 0
    output: int = 0
    cache_read: int | None = None
    cache_write: int | None = None
    cache_write_hour: int | None = None
    cache_write_12h: int | None = None
    reasoning: int | None = None
    input_audio: int | None = None
    input_image: int | None = None
    input_video: int | None = None
    output_audio: int | None = None
    cache_read_audio: int | None = None
    cache_read_image: int | None = None
    same_as: str | None = None  # a model with a published price, instead of the figures; empty for the model itself
    multipliers: Mapping[str, Decimal] = {}  # by the name of a service tier, a speed or a region


class EmbedderSettings(Struct, frozen=True):
    model: str = DEFAULT_MODEL
    backend: Literal["onnx", "sentence-transformers", "off"] = "onnx"


class DashboardSettings(Struct, frozen=True):
    token_file: Path
    hosts: tuple[str, ...] = ()  # names allowed in the Host header, besides the loopback ones
    url: str | None = None  # where people reach the proxy, for links


class Config(Struct, frozen=True, kw_only=True):
    host: str = defaults.HOST
    port: int = defaults.PORT
    db: str
    policy: Policy
    keys: Mapping[str, KeySettings]  # by name
    keys_by_sha256: Mapping[str, KeySettings]
    owners: Owners
    unknown_keys: Literal["forward", "refuse"]
    upstreams: Mapping[str, Upstream]  # by name
    upstream: Upstream  # for OpenAI-style requests of a key without one of its own
    anthropic_upstream: Upstream  # the same for Anthropic-style requests
    mcp: Mapping[str, str] = {}  # the URL of each MCP server, by name
    prices: tuple[tuple[str, Price], ...] = ()  # (model or pattern in lower case, price), the most specific first
    embedder: EmbedderSettings
    dashboard: DashboardSettings
    excerpts: bool = False
    retention: float = 30 * 86400.0  # seconds; infinite to keep everything
    folders: bool = False
    webhook: str | None = None
    notify: bool = False
    on_alert: tuple[str, ...] = ()  # a program's full path, and its arguments
    cache_bytes: int = 32 * 2**20
    upstream_timeout: float = 600.0  # seconds of silence
    drain: float = 30.0  # seconds

    @property
    def gemini_upstream(self) -> Upstream:
        """For Gemini-style requests: `upstream`, unless that is known to be another provider's."""
        return self.upstream if provider_at(self.upstream.host) in (None, GOOGLE) else self.upstreams[GOOGLE.id]

    @property
    def policies(self) -> tuple[Policy, ...]:
        """The default one, and each configured key's."""
        return self.policy, *(key.policy for key in self.keys.values())

    def policy_of(self, sha256: str, name: str = "") -> Policy:
        settings = self._key_of(sha256, name)
        return settings.policy if settings else self.policy

    def upstream_of(self, sha256: str, name: str = "") -> str | None:
        settings = self._key_of(sha256, name)
        return settings.upstream if settings else None

    def _key_of(self, sha256: str, name: str) -> KeySettings | None:
        return self.keys_by_sha256.get(sha256) or self.keys.get(name)
