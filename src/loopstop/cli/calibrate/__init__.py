"""`loopstop calibrate`. `budget` does the work."""

from functools import partial
from typing import Any

import click

from loopstop.cli.options import PATH, config_option, db_option, key_option
from loopstop.config.schema import LIMITS


def _share(_context: click.Context, _parameter: click.Parameter, text: str) -> float:
    try:
        share = float(text.strip().removesuffix("%")) / (100 if text.strip().endswith("%") else 1)
    except ValueError:
        share = 0.0
    if not 1e-6 <= share < 1:
        raise click.BadParameter("expected a percentage, such as 5%, or a fraction, such as 0.05")
    return share


_share_option = partial(click.option, metavar="SHARE", callback=_share, show_default=True)


@click.command("calibrate")
@click.argument("paths", nargs=-1, type=PATH)
@_share_option("--risk", default="1%", help="The largest share of healthy runs that the limits may stop.")
@_share_option("--confidence", default="95%", help="The statistical confidence with which --risk must hold.")
@click.option(
    "--limit",
    "wanted",
    type=click.Choice(list(LIMITS), case_sensitive=False),
    multiple=True,
    help="Work out only this limit. You can repeat the option. Fewer limits need fewer runs.",
)
@key_option("Use only the stored runs of this key, and print the limits for it.")
@config_option
@db_option
def command(**options: Any) -> None:
    """Work out per-run limits that few of your healthy runs would reach, and print them as TOML.

    It uses the runs in the database, or the saved sessions in PATHS (any that `loopstop replay` can read). If there are
    too few runs to guarantee --risk, the limits are marked as provisional.
    """
    from loopstop.cli.calibrate.budget import print_budget

    print_budget(**options)
