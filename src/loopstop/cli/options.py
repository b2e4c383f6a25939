"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from loopstop.defaults import default_config
from loopstop.guard.policy import PROFILES

PATH = click.Path(exists=True, path_type=Path)


config_option = click.option(
    "--config",
    type=click.Path(dir_okay=False, path_type=Path),
    default=default_config,
    metavar="FILE",
    help="The configuration file, in TOML.  [default: $LOOPSTOP_CONFIG, or ~/.config/loopstop/loopstop.toml]",
)
db_option = click.option(
    "--db", metavar="PATH_OR_URL", help="The database of runs (the store): an SQLite file or a postgresql:// URL."
)
profile_option = click.option(
    "--profile",
    type=click.Choice(list(PROFILES), case_sensitive=False),
    help="How strict the guard is. steer only warns about loops; observe only records.  [default: balanced]",
)
upstream_option = click.option(
    "--upstream",
    metavar="URL",
    help="The provider's base URL, such as https://api.openai.com/v1. All requests go there.",
)


def key_option(purpose: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return click.option("--key", metavar="NAME", help=f"{purpose} Give its name, as `loopstop keys list` shows it.")
