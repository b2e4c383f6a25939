"""`loopstop spend`."""

import csv
import io
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from operator import attrgetter

import click

from loopstop.analysis.reports.key_names import read_key_names
from loopstop.analysis.reports.spend import Breakdown, Cost, Dimension, dimensions_of, period_of, read_spend
from loopstop.analysis.wording import count, dollars, printable
from loopstop.cli.opening import Source, pass_source
from loopstop.cli.operations.terminal import json_option, paragraph, table, write_json

ROWS = 100  # of a table; CSV and JSON have them all

_FIGURES = ("requests", "tokens", "dollars", "notional_dollars", "estimated_dollars", "unpriced_tokens")
_FORMULA = ("=", "+", "-", "@")


@click.command("spend")
@pass_source
@click.option(
    "--by",
    multiple=True,
    default=["key"],
    metavar="NAMES",
    help=f"What to group by: any of {','.join(Dimension)}.  [default: key]",
)
@click.option("--since", default="", metavar="YYYY-MM-DD", help="The first day.  [default: the first of the month]")
@click.option("--until", default="", metavar="YYYY-MM-DD", help="The last day.  [default: today]")
@click.option("--csv", "as_csv", is_flag=True, help="Write CSV, for a spreadsheet.")
@json_option
async def command(source: Source, by: Sequence[str], since: str, until: str, as_csv: bool, as_json: bool) -> None:
    """Show who, which model and which day cost most.

    Days are in UTC, and both dates are included. Of the dollars, notional ones are covered by a subscription, and
    estimated ones are for answers whose tokens the provider did not report. Unpriced tokens add no dollars.
    """
    if as_csv and as_json:
        raise click.UsageError("choose either --csv or --json")
    try:
        dimensions, period = dimensions_of(",".join(by)), period_of(since, until, datetime.now(UTC).date())
    except ValueError as error:
        raise click.UsageError(f"--{error}") from None
    names, limit = await read_key_names(source.store, source.config), None if as_csv or as_json else ROWS
    found = await read_spend(source.store, source.settings, names, period, dimensions, limit)
    if as_json:
        write_json(found)
    elif as_csv:
        click.echo(_csv(found), nl=False)
    else:
        click.echo("\n".join(_lines(found)))


def _lines(found: Breakdown) -> Iterator[str]:
    dates = f"from {found.since} to {found.until} (UTC)"
    if not found.rows:
        yield paragraph(f"Nothing was spent {dates}.")
        return
    figures = ("Requests", "Tokens", "Dollars")
    headings = [*(each.capitalize() for each in found.by), *figures, "Of which" if found.total.caveats else ""]
    rows = [[*(each.label(row) for each in found.by), *_figures(row)] for row in found.rows]
    yield paragraph(f"Spend {dates}", bold=True)
    yield table(headings, [*rows, ["Total", *[""] * (len(found.by) - 1), *_figures(found.total)]], figures)
    if found.rows_total > len(rows):
        yield paragraph(f"These are the costliest {len(rows)} of {found.rows_total:,}. --csv has them all.", dim=True)


def _figures(row: Cost) -> Sequence[str]:
    return f"{row.requests:,}", count(row.tokens), dollars(row.dollars), row.caveats


def _csv(found: Breakdown) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*found.by, *_FIGURES])
    columns = [map(_text, map(attrgetter(each), found.rows)) for each in found.by]
    columns += [map(_decimal if "dollars" in each else str, map(attrgetter(each), found.rows)) for each in _FIGURES]
    writer.writerows(zip(*columns, strict=True))
    return text.getvalue()


def _text(name: str) -> str:
    """No spreadsheet takes it for a formula. In some countries a semicolon ends a cell too."""
    return ";".join(
        [f"'{cell}" if cell.lstrip(' "').startswith(_FORMULA) else cell for cell in printable(name).split(";")]
    )


def _decimal(amount: float) -> str:
    """As exact as the store, and never with an exponent."""
    return f"{amount:.10f}".rstrip("0").rstrip(".") if amount else "0"
