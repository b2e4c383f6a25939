"""The templates and what they can call. Every value is escaped, and none is ever marked safe."""

from collections.abc import Mapping
from datetime import UTC, datetime
from functools import cache
from typing import Any
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from litestar import Request

from loopstop.analysis import wording
from loopstop.analysis.reports import sentences
from loopstop.analysis.reports.overview import MAX_KEYS
from loopstop.analysis.reports.timeline import CONTEXT, WINDOW
from loopstop.analysis.reports.timeline.rows import rows_of
from loopstop.config.urls import ROOT
from loopstop.dashboard import charts
from loopstop.dashboard.parameters import MAX_STEP
from loopstop.guard.history.excerpts import MAX_CALLS
from loopstop.guard.spending.budgets import NEARLY_SPENT
from loopstop.guard.wording import plural

AnyRequest = Request[Any, Any, Any]

LONG_RUN = 25  # steps above a stop, from which the page opens at the stop and not at its top


def render(template: str, values: Mapping[str, object]) -> str:
    return _environment().get_template(f"{template}.html").render(values)


def here(request: AnyRequest) -> str:
    """The path and query of this page."""
    query = request.scope["query_string"].decode("latin-1")
    return f"{request.scope['path']}?{query}" if query else request.scope["path"]


def link(path: str = "", **query: object) -> str:
    given = urlencode({name: value for name, value in query.items() if value})
    return f"{ROOT}{path}?{given}" if given else ROOT + path


def _ago(moment: datetime) -> str:
    return wording.ago(moment, datetime.now(UTC))


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.globals.update(link=link, charts=charts, rows_of=rows_of, sentences=sentences, LONG_RUN=LONG_RUN)
    environment.globals.update(REASONS=wording.REASONS, WINDOW=WINDOW, CONTEXT=CONTEXT, MAX_KEYS=MAX_KEYS)
    environment.globals.update(MAX_CALLS=MAX_CALLS, MAX_STEP=MAX_STEP, NEARLY_SPENT=NEARLY_SPENT)
    formats = (wording.amount, wording.count, wording.dollars, wording.duration, plural)
    environment.filters.update({each.__name__: each for each in formats}, ago=_ago)
    return environment
