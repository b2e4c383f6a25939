"""`loopstop check`. `checks` does the work."""

from pathlib import Path

import click

from loopstop.cli.options import config_option, db_option, key_option, profile_option, upstream_option
from loopstop.config import Options


@click.command()
@config_option
@db_option
@profile_option
@upstream_option
@key_option("Show the policy of this key.")
@click.option("--offline", is_flag=True, help="Do not contact providers or download the embedding model.")
def command(
    config: Path | None, db: str | None, profile: str | None, upstream: str | None, key: str | None, offline: bool
) -> None:
    """Check the configuration, providers, database and embedding model, and print the policy in effect.

    The exit status is 1 if a check failed. It spends no tokens: each provider is only asked for its list of models.
    """
    from loopstop.cli.check.checks import run_checks

    run_checks(Options(config=config, db=db, profile=profile, upstream=upstream), key, offline)
