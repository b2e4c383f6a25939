"""Reads the file and the command line into a `Config`."""

import math
import os
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from urllib.parse import urlsplit

from loopstop import defaults
from loopstop.config import schema
from loopstop.config.owners import Owners
from loopstop.config.policies import layered
from loopstop.config.settings import (
    DEFAULT_MODEL,
    Config,
    ConfigError,
    DashboardSettings,
    EmbedderSettings,
    KeySettings,
    Options,
    Price,
    Upstream,
)
from loopstop.config.tables import SettingError, SettingPath, Table, checked, dotted, merged, specificity
from loopstop.config.upstreams import default_upstreams, named_upstreams, upstream_named, with_provider_keys
from loopstop.guard.policy import Policy
from loopstop.guard.tool_patterns import split_pattern

MAX_FILE = 16 * 2**20  # bytes; a hundred thousand keys fit
MAX_LINE_LENGTH = 10_000  # characters; the parser's memory grows with the square of a dotted name's length
_FLAGS = ("upstream", "anthropic_upstream", "host", "port", "db")
_COPIED = ("host", "port", "excerpts", "folders", "webhook", "notify", "on_alert", "upstream_timeout", "drain")


def load(options: Options, *, provider_keys: bool = False) -> Config:
    """Raises `ConfigError`. `provider_keys` also reads the upstreams' keys, which only a relay needs."""
    settings: Table = {}
    if options.config:
        with _errors_from(options.config):
            settings = _with_paths(checked(schema.FILE, _parsed(options.config)), options.config.absolute().parent)
    if options.cache_bytes:
        settings.setdefault("cache", options.cache_bytes)
    settings = merged(settings, _command_line(options))
    with _errors_from(options.config or "the command line"):
        config = _config(settings)
        return with_provider_keys(config) if provider_keys else config


@contextmanager
def _errors_from(source: object) -> Iterator[None]:
    try:
        yield
    except SettingError as error:
        raise ConfigError(f"{source}: {error}") from None


def _parsed(file: Path) -> Table:
    try:
        with file.open(encoding="utf-8-sig") as stream:
            source = stream.read(MAX_FILE + 1)
        if len(source) > MAX_FILE:
            raise ConfigError(f"{file}: is larger than {MAX_FILE >> 20} MB")
        for number, line in enumerate(source.split("\n"), 1):
            if len(line) > MAX_LINE_LENGTH:
                raise ConfigError(f"{file}: line {number} is longer than {MAX_LINE_LENGTH:,} characters")
        return tomllib.loads(source, parse_float=Decimal)
    except OSError as error:
        raise ConfigError(f"{file}: cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{file}: is not UTF-8 text; save it with that encoding") from None
    except tomllib.TOMLDecodeError as error:
        advice = 'text and durations need straight quotes, as in time = "30m", and true and false are in lower case'
        raise ConfigError(f"{file}: is not valid TOML: {error}; {advice}") from None
    except (RecursionError, ValueError, ArithmeticError):
        raise ConfigError(f"{file}: has a value that is nested too deeply or a number that is too long") from None


def _command_line(options: Options) -> Table:
    flags: Table = {name: value for name in _FLAGS if (value := getattr(options, name)) is not None}
    if options.profile is not None:
        flags["policy"] = {"profile": options.profile}
    with _errors_from("the command line"):
        overrides = checked(schema.FILE, options.overrides)
    try:
        return _with_paths(merged(overrides, checked(schema.FILE, flags)), Path())
    except SettingError as error:
        raise ConfigError(f"--{error.place[-1].replace('_', '-')}: {error.problem}") from None


def _with_paths(settings: Table, folder: Path) -> Table:
    """Make the paths in `settings` absolute, starting from `folder`."""

    def absolute(path: str) -> Path:
        return (folder / os.path.expanduser(path)).absolute()  # noqa: PTH111 (Path's raises for an unknown user)

    if "db" in settings and "://" not in settings["db"]:
        settings["db"] = str(absolute(settings["db"]))
    for table in (settings.get("dashboard", {}), *settings.get("upstreams", {}).values()):
        for name in table.keys() & {"token_file", "key_file"}:
            table[name] = absolute(table[name])
    return settings


def _config(settings: Table) -> Config:
    upstreams = named_upstreams(settings.get("upstreams", {}))
    upstream, anthropic_upstream = default_upstreams(settings, upstreams)
    policy = _policy(upstreams, ("policy",), settings.get("policy", {}))
    keys = _keys(settings, upstreams)
    key_names = {key.sha256: name for name, key in keys.items() if key.sha256}
    holds_keys = any(each.holds_key for each in upstreams.values())
    copied = {name: settings[name] for name in _COPIED if name in settings}
    if "cache" in settings:
        copied["cache_bytes"] = settings["cache"]
    if "retention" in settings:
        copied["retention"] = settings["retention"] or math.inf
    dashboard = {"token_file": defaults.data_folder() / "admin-token"} | settings.get("dashboard", {})
    return Config(
        db=settings.get("db") or defaults.db(),
        policy=policy,
        keys=keys,
        keys_by_sha256=_by_sha256(keys),
        owners=Owners(settings.get("teams", {}), settings.get("users", {}), key_names),
        unknown_keys=settings.get("unknown_keys", "refuse" if holds_keys else "forward"),
        upstreams=upstreams,
        upstream=upstream,
        anthropic_upstream=anthropic_upstream,
        mcp={name: _mcp_url(name, entry) for name, entry in settings.get("mcp", {}).items()},
        prices=_prices(settings.get("prices", {})),
        embedder=_embedder(settings.get("embedder", {})),
        dashboard=DashboardSettings(**dashboard),
        **copied,
    )


def _policy(upstreams: dict[str, Upstream], place: SettingPath, *layers: Table) -> Policy:
    policy = layered(*layers)
    if (name := policy.opinion.upstream) is not None:
        upstream = upstream_named(name, upstreams, setting := (*place, "opinion", "upstream"))
        if upstream.assumed and not upstream.holds_key:
            raise SettingError(
                setting, f"the proxy has no API key for that upstream; set key_env under [upstreams.{name}]"
            )
    for pattern, _ in policy.tools:
        if "(" in pattern and split_pattern(pattern).argument is None:
            raise SettingError((*place, "tools", pattern), 'expected ")" at its end, as in "bash(kubectl wait *)"')
    return policy


def _keys(settings: Table, upstreams: dict[str, Upstream]) -> dict[str, KeySettings]:
    keys = {}
    for name, entry in settings.get("keys", {}).items():
        if "upstream" in entry:
            upstream_named(entry["upstream"], upstreams, ("keys", name, "upstream"))
        policy = _policy(upstreams, ("keys", name, "policy"), settings.get("policy", {}), entry.get("policy", {}))
        keys[name] = KeySettings(name, entry.get("sha256"), policy, entry.get("upstream"))
    return keys


def _by_sha256(keys: dict[str, KeySettings]) -> dict[str, KeySettings]:
    known: dict[str, KeySettings] = {}
    for key in keys.values():
        if key.sha256 and (first := known.setdefault(key.sha256, key)) is not key:
            problem = f"is the same as that of {dotted(('keys', first.name))}; each key can have only one entry"
            raise SettingError(("keys", key.name, "sha256"), problem)
    return known


def _mcp_url(name: str, entry: Table) -> str:
    if "url" not in entry:
        raise SettingError(("mcp", name), 'needs a URL, such as url = "http://127.0.0.1:3000/mcp"')
    if "@" in urlsplit(url := str(entry["url"])).netloc:
        raise SettingError(
            ("mcp", name, "url"), "cannot hold a user or a password; let the agent send its credentials in a header"
        )
    return url


def _prices(entries: Table) -> tuple[tuple[str, Price], ...]:
    prices = []
    for model in sorted(entries, key=specificity, reverse=True):
        entry = entries[model]
        if entry.keys() == {"multipliers"}:
            entry = entry | {"same_as": ""}
        given = entry.keys() - {"multipliers"}
        if not (given == {"same_as"} if "same_as" in given else given >= {"input", "output"}):
            problem = (
                "needs input and output, in dollars per million tokens, or else same_as with the name of a priced model"
            )
            raise SettingError(("prices", model), problem)
        prices.append((model.lower(), Price(**entry)))
    return tuple(prices)


def _embedder(entry: Table) -> EmbedderSettings:
    # A container image names the model that it was built with in the environment.
    model = entry.get("model") or os.environ.get("LOOPSTOP_EMBEDDER") or DEFAULT_MODEL
    usual = {DEFAULT_MODEL: "onnx", "off": "off"}.get(model, "sentence-transformers")
    return EmbedderSettings(DEFAULT_MODEL if model == "off" else model, entry.get("backend", usual))
