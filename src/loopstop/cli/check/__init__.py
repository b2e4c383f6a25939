"""`loopstop check`. `checks` does the work, and `ineffective` finds its warnings about settings."""

from typing import Any

import click

from loopstop.cli.options import config_option, db_option, key_option, profile_option, upstream_option


@click.command()
@config_option
@db_option
@profile_option
@upstream_option
@key_option("Show the policy of this key.")
@click.option("--offline", is_flag=True, help="Do not contact providers or download the embedding model.")
def command(**options: Any) -> None:
    """Check the configuration, providers, database and embedding model, and print the policy in effect.

    The exit status is 1 if a check failed. It spends no tokens: each provider is only asked for its list of models.
    """
    from loopstop.cli.check.checks import run_checks

    run_checks(**options)
