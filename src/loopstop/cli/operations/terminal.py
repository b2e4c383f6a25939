"""Writing to a terminal or a pipe. Names and excerpts come from agents, so all text is made printable here.

In a pipe no line is wrapped, so that grep finds it whole.
"""

import re
import shutil
import sys
import textwrap
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import click
import msgspec
from rich.cells import cell_len

from loopstop.analysis.wording import printable

if TYPE_CHECKING:  # it imports most of the guard, which not every command needs
    from loopstop.analysis.reports.sentences import Note

NARROWEST = 20  # columns of text that a line keeps, however far it is indented

_GAP = "  "
_CONTROL = re.compile(rb"\xc2[\x80-\x9f]")  # the control characters that JSON does not escape by itself
_COLOURS = {"good": "green", "info": "blue", "warn": "yellow", "bad": "red"}

json_option = click.option(
    "--json", "as_json", is_flag=True, help="Write JSON, in the same format as the dashboard's API."
)


def write_json(value: object) -> None:
    text = msgspec.json.format(msgspec.json.encode(value))
    click.echo(_CONTROL.sub(lambda found: rb"\u%04x" % found[0][-1], text))


def width() -> int:
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize


def paragraph(text: str, indent: int = 0, *, label: str = "", **style: Any) -> str:
    """`label` stands in the indent of its first line, and `style` is as for `click.style`."""
    text, room = printable(text), max(width() - indent, NARROWEST)
    lines = textwrap.wrap(text, room, break_on_hyphens=False) if len(text) > room else [text]
    return label.ljust(indent) + _styled(("\n" + " " * indent).join(lines), **style)


def note(found: "Note") -> str:
    text = f"{found.text} {found.run}." if found.run else found.text
    return paragraph(f"{found.heading} {text}", fg=_COLOURS[found.tone])


def table(
    headings: Sequence[str],
    rows: Iterable[Sequence[str]],
    numbers: Collection[str] = (),
    narrow: Iterable[str] | None = None,
    optional: Collection[str] = (),
) -> str:
    """The last column wraps. If the others do not fit, each row becomes a few lines, which `narrow` may supply.

    An `optional` column is left out if it is empty.
    """
    columns = [each for each in zip(headings, *rows, strict=True) if each[0] not in optional or any(each[1:])]
    headings, *cells = [[printable(cell) for cell in row] for row in zip(*columns, strict=True)]
    widths = [max(map(cell_len, column)) for column in zip(headings, *cells, strict=True)]
    last_starts = sum(widths[:-1]) + len(_GAP) * (len(widths) - 1)
    if last_starts + min(widths[-1], NARROWEST) > width():
        return "\n".join(narrow or (_record(headings, row) for row in cells))

    def line(row: Sequence[str]) -> str:
        padded = [_padded(cell, size, name in numbers) for cell, size, name in zip(row, widths, headings, strict=True)]
        return _GAP.join([*padded[:-1], paragraph(padded[-1].rstrip(), last_starts)[last_starts:]])

    return "\n".join([_styled(line(headings), dim=True), *(line(row).rstrip() for row in cells)])


def _padded(cell: str, size: int, to_the_right: bool) -> str:
    space = " " * (size - cell_len(cell))
    return space + cell if to_the_right else cell + space


def _record(headings: Sequence[str], row: Sequence[str]) -> str:
    facts = " · ".join(f"{name.lower()}: {cell}" for name, cell in zip(headings[1:], row[1:], strict=True) if cell)
    return f"{paragraph(row[0], bold=True)}\n{paragraph(facts, len(_GAP))}"


def _styled(text: str, **style: Any) -> str:
    """`click.echo` takes styles out for a pipe, and under NO_COLOR."""
    return click.style(text, **style) if any(style.values()) else text
