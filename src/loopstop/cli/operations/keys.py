"""`loopstop keys`: create, list and revoke the keys that the proxy issues."""

import re
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from functools import partial

import click
from msgspec.structs import asdict

from loopstop.analysis.reports import sentences
from loopstop.analysis.reports.key_names import as_issued, not_issued, read_key_names
from loopstop.analysis.reports.keys import KeySpend, Spender, TeamSpend, read_keys
from loopstop.analysis.wording import count
from loopstop.cli.opening import Source, pass_source
from loopstop.cli.operations.terminal import table, write_json
from loopstop.config import Config
from loopstop.config.tables import dotted
from loopstop.config.values import suggestion
from loopstop.proxy.routing.keys import new_key, sha256_of
from loopstop.store import Store, issued_keys
from loopstop.store.issued_keys import IssuedKey

_FIGURES = ("Today", "Tokens today", "This month", "Tokens this month")


class ListedKey(KeySpend, frozen=True, kw_only=True):
    name: str
    upstream: str | None


@click.group()
def command() -> None:
    """Create, list and revoke API keys for the proxy. Use the same --config or --db as for `loopstop serve`."""


@command.command()
@click.argument("name")
@click.option("--upstream", metavar="NAME", help="Send this key's requests to this entry under [upstreams].")
@partial(pass_source, may_create=True)
async def create(source: Source, name: str, upstream: str | None) -> None:
    """Create a key and print it. It cannot be shown again.

    Its settings are those under [keys.NAME] in the configuration.
    """
    settings = source.settings
    if not re.fullmatch(r"\w[\w.@-]{0,63}", name):
        raise click.ClickException(
            "a key's name can have up to 64 letters, digits and . _ @ -, and cannot start with . @ or -"
        )
    if upstream is not None and upstream not in settings.upstreams:
        advice = suggestion(upstream, settings.upstreams)
        raise click.ClickException(f"--upstream: there is no such entry under [upstreams]; {advice}")
    if name not in settings.keys and (entry := {each.lower(): each for each in settings.keys}.get(name.lower())):
        problem = f'the configuration spells this name "{entry}"; use that, so that its policy applies'
        raise click.ClickException(problem)
    key = new_key()
    if not await issued_keys.add(source.store, IssuedKey(sha256_of(key), name, upstream, time.time())):
        raise click.ClickException(f'a key named "{name}" is in use; revoke it first, or choose another name')
    click.echo(key)
    click.echo(f'Issued the key "{name}". Only its hash is kept, so it cannot be shown again.', err=True)
    if source.config and name not in settings.keys:
        click.echo(f"It has the global policy until the configuration has [{dotted(('keys', name))}].", err=True)
    if source.config and settings.unknown_keys == "forward":
        click.echo(
            'The proxy still forwards requests with other keys. To refuse them, set unknown_keys = "refuse".', err=True
        )


@command.command("list")
@click.option("--json", "as_json", is_flag=True, help="Write JSON instead of a table.")
@partial(pass_source, may_create=True)
async def list_keys(source: Source, as_json: bool) -> None:
    """List the keys and teams, with their budgets and spend.

    It lists created keys and those in the configuration, with their spend today and this month (UTC).
    """
    keys, teams = await _listed(source.store, source.settings)
    if as_json:
        write_json(keys)
    else:
        click.echo("\n\n".join(_lines(keys, teams)))


@command.command()
@click.argument("name")
@pass_source
async def revoke(source: Source, name: str) -> None:
    """Revoke a key. Its next request is refused."""
    if not await issued_keys.revoke(source.store, name, time.time()):
        names = [key.name for key in await issued_keys.every(source.store) if key.revoked_at is None]
        advice = suggestion(name, names) if names else "this store has none"
        raise click.ClickException(f"no active issued key has that name; {advice}")
    click.echo(f'Revoked the key "{name}".')


async def _listed(store: Store, config: Config) -> tuple[list[ListedKey], list[TeamSpend]]:
    now, names = datetime.now(UTC), await read_key_names(store, config)
    # A budget belongs to a name, so the latest key of each stands for the earlier ones.
    latest = {key.name: key for key in await issued_keys.every(store)}
    upstreams = {key.sha256: key.upstream for key in latest.values()}
    named = {sha256: not_issued(config, sha256, "") for sha256 in config.keys_by_sha256}
    named |= {key.sha256: as_issued(config, key.sha256, name, key.revoked_at) for name, key in latest.items()}
    keys, teams = await read_keys(store, config, names, now.timestamp(), now.date(), named.values())
    listed = [
        ListedKey(
            name=key.key, upstream=config.upstream_of(key.sha256, key.key) or upstreams.get(key.sha256), **asdict(key)
        )
        for key in keys
        if key.sha256 in named
    ]
    return sorted(listed, key=lambda key: key.name), teams


def _lines(keys: Sequence[ListedKey], teams: Sequence[TeamSpend]) -> Iterator[str]:
    if keys:
        rows = [(key.name, key.status, key.upstream or "default", *_figures(key)) for key in keys]
        yield table(("Key", "Status", "Upstream", *_FIGURES, "Budgets"), rows, _FIGURES)
    else:
        yield "There are no keys yet. Issue one with `loopstop keys create NAME`."
    if teams:
        rows_of_teams = [(team.team, ", ".join(team.keys), *_figures(team)) for team in teams]
        yield table(("Team", "Keys", *_FIGURES, "Budgets"), rows_of_teams, _FIGURES)


def _figures(spender: Spender) -> Sequence[str]:
    spend = (text for each in (spender.today, spender.month) for text in (sentences.cost(each), count(each.tokens)))
    return *spend, ". ".join(filter(None, ("; ".join(map(str, spender.budgets)), spender.state)))
