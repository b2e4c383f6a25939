"""What enforcing would have changed for the runs that were only observed."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from loopstop.analysis.reports.key_names import KeyNames
from loopstop.analysis.reports.runs import ASKED, Run, Status, in_period, select_runs, status_conditions
from loopstop.analysis.reports.units import Totals, totals_of
from loopstop.analysis.skipped import Skipped
from loopstop.config import Config
from loopstop.guard.plays import OVERHEAD
from loopstop.guard.policy import POLICY_SCOPES, Scope
from loopstop.store.accounts import DAY, MEASURES
from loopstop.store.base import Store, among

LARGEST = 5

_SUMS = ", ".join(f"SUM(skipped.{column})" for column in MEASURES)


class Tally(Struct, frozen=True):
    runs: int = 0
    finished: int = 0  # of them, those that went on to finish by the agent's own choice
    saving: Totals = Totals()  # the most that enforcing would have saved on them

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.runs + other.runs, self.finished + other.finished, self.saving + other.saving)


class ObservedKey(Struct, frozen=True):
    key: str  # its name, or the start of its SHA-256
    ended: Tally
    asked: Tally
    saving: Totals
    sure_saving: Totals


class Observed(Struct, frozen=True, kw_only=True):
    ended: Tally  # the runs that would have been ended without an opinion
    asked: Tally  # the others on which an opinion would have been asked
    saving: Totals  # the most that enforcing would have saved in all...
    sure_saving: Totals  # ...and the least, which is negative if enforcing might have cost more
    keys: list[ObservedKey]  # the largest saving first
    keys_total: int
    largest: list[Run]  # those that might have saved most


class _Sums:
    """Of one key."""

    def __init__(self) -> None:
        self.tallies: defaultdict[str, Tally] = defaultdict(Tally)  # by the kind of run
        self.skipped = Skipped(Totals())
        self.over_budget: defaultdict[str, Totals] = defaultdict(Totals)  # by scope


async def read_observed(
    store: Store, config: Config, names: KeyNames, now: float, start: float, most_keys: int
) -> Observed:
    """`start` is the midnight at which the period begins."""
    by_key, of_period = defaultdict[str, _Sums](_Sums), f"day_number >= {int(start // DAY)}"
    ended = status_conditions(now)[Status.WOULD_STOP]
    kind_of_run = f"CASE WHEN {ended} THEN 'ended' WHEN {ASKED} THEN 'asked' ELSE '' END"

    for kind, condition in (("ended", ended), ("asked", ASKED)):
        sql = f"""SELECT key, COUNT(*), SUM(finished) FROM runs
            WHERE {condition} AND {in_period(start)} AND side = 0 GROUP BY key"""
        for sha256, *counts in await store.read(sql):
            by_key[names[sha256].label].tallies[kind] += Tally(*counts)
    for sha256, kind, plays, used_up, *columns in await store.read(
        f"""SELECT skipped.key, {kind_of_run}, plays, used_up, {_SUMS} FROM skipped LEFT JOIN runs ON id = run
        WHERE {of_period} GROUP BY 1, 2, 3, 4"""
    ):
        own, spend = by_key[names[sha256].label], totals_of(columns)
        own.tallies[kind] += Tally(saving=spend if plays != OVERHEAD else Totals())
        own.skipped.add(plays, spend)
        own.over_budget[used_up] += spend

    keys = [_observed_key(key, own) for key, own in sorted(by_key.items())]
    keys.sort(key=lambda each: _size(each.saving), reverse=True)
    return Observed(
        ended=sum((each.ended for each in keys), Tally()),
        asked=sum((each.asked for each in keys), Tally()),
        saving=sum((each.saving for each in keys), Totals()),
        sure_saving=_sure(sum((each.sure_saving for each in keys), Totals()), [*by_key.values()], Scope),
        keys=keys[:most_keys],
        keys_total=len(keys),
        largest=await _read_largest(store, config, now, of_period) if keys else [],
    )


def _observed_key(key: str, own: _Sums) -> ObservedKey:
    """A budget that keys share says nothing sure about one of them: a saving on one leaves room for the others."""
    sure = _sure(own.skipped.least, [own], POLICY_SCOPES)
    return ObservedKey(key, own.tallies["ended"], own.tallies["asked"], own.skipped.most, sure)


def _sure(least: Totals, keys: list[_Sums], scopes: Iterable[Scope]) -> Totals:
    """What was spent beyond a budget is surely saved, but not on top of other savings: those leave room under it."""
    beyond = (sum((each.over_budget[scope] + each.skipped.overhead for each in keys), Totals()) for scope in scopes)
    return max([least, *beyond], key=_size)


def _size(spend: Totals) -> tuple[float, int]:
    return spend.dollars, spend.tokens


async def _read_largest(store: Store, config: Config, now: float, of_period: str) -> list[Run]:
    sql = f"""SELECT run FROM skipped WHERE {of_period} AND run <> 0 AND plays <> {OVERHEAD}
        GROUP BY run ORDER BY SUM(money) DESC, SUM(tokens) DESC LIMIT {LARGEST}"""
    ids = [run for (run,) in await store.read(sql)]
    runs = await select_runs(store, config, now, f"WHERE id {among(ids)} AND enforced = 0", *ids) if ids else []
    return sorted(runs, key=lambda run: ids.index(int(run.id)))
