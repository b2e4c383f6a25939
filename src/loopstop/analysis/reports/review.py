"""The stops that an operator is asked to mark right or wrong."""

from msgspec import Struct

from loopstop.analysis.reports.remedies import Remedy, read_remedy
from loopstop.analysis.reports.runs import DEGRADED, PAGE, Run, select_runs
from loopstop.analysis.reports.search import MAX_ID
from loopstop.config import Config
from loopstop.store.base import Store
from loopstop.store.controls import Mark

SAMPLE = 10
MAX_KEPT = 200  # stops marked since the page was opened that keep their place in a queue

# An operator's own stop is no decision of the guard's.
_STOPS = "stopped_at IS NOT NULL AND reason <> 'operator' AND side = 0"
# A pseudo-random order, which is the same each time the page is loaded.
_SHUFFLED = "(id % 1000003) * 7919 % 10007, id"


class Review(Struct, frozen=True, kw_only=True):
    degraded: list[Run]  # the latest unmarked stops made without embeddings
    degraded_total: int
    sample: list[Run]  # of the other unmarked stops; marking one draws the next
    others_total: int
    marked: list[Run]  # the stops that have a review mark, the newest run first
    next_before: str | None  # the `before` of their next page, if there is one
    right: int
    wrong: int
    remedies: dict[str, Remedy]  # by run, for each of these that is marked wrong


async def read_review(
    store: Store,
    now: float,
    config: Config | None = None,
    *,
    mark: Mark | None = None,
    before: int | None = None,
    since: float | None = None,
) -> Review:
    """`mark` and `before` pick among the marked stops. One marked or unmarked after `since` also keeps its place."""
    changed = "1 = 0" if since is None else f"reviewed_at >= {since:f}"
    ((degraded, others, right, wrong, kept_degraded, kept_others),) = await store.read(
        f"""SELECT COUNT(*) FILTER (WHERE review IS NULL AND {DEGRADED}),
            COUNT(*) FILTER (WHERE review IS NULL AND NOT {DEGRADED}),
            COUNT(*) FILTER (WHERE review = 'right'), COUNT(*) FILTER (WHERE review = 'wrong'),
            COUNT(*) FILTER (WHERE review IS NOT NULL AND {changed} AND {DEGRADED}),
            COUNT(*) FILTER (WHERE review IS NOT NULL AND {changed} AND NOT {DEGRADED})
        FROM runs WHERE {_STOPS}"""
    )

    async def stops(condition: str, order: str, limit: int) -> list[Run]:
        return await select_runs(store, config, now, f"WHERE {_STOPS} AND {condition} ORDER BY {order} LIMIT ?", limit)

    queued = f"(review IS NULL OR {changed})"
    with_mark = f"review = '{mark}'" if mark else "review IS NOT NULL"
    without_embeddings = await stops(f"{queued} AND {DEGRADED}", "id DESC", PAGE + min(kept_degraded, MAX_KEPT))
    sample = await stops(f"{queued} AND NOT {DEGRADED}", _SHUFFLED, SAMPLE + min(kept_others, MAX_KEPT))
    marked = await stops(f"({with_mark} OR {changed}) AND id < {before or MAX_ID:d}", "id DESC", PAGE + 1)
    listed = {run.id: run for run in (*without_embeddings, *sample, *marked[:PAGE])}
    remedies = {run.id: await read_remedy(store, config, now, run) for run in listed.values()}
    return Review(
        degraded=without_embeddings,
        degraded_total=degraded,
        sample=sample,
        others_total=others,
        marked=marked[:PAGE],
        next_before=marked[PAGE - 1].id if len(marked) > PAGE else None,
        right=right,
        wrong=wrong,
        remedies={run: remedy for run, remedy in remedies.items() if remedy},
    )
