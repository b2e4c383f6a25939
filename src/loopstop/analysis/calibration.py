"""Run budgets, and a length for the useless streak, from the runs that an agent has made."""

import re
from collections.abc import Iterable, Sequence
from enum import IntEnum, auto
from math import ceil, inf

from msgspec import Struct
from msgspec.structs import astuple

from loopstop.analysis.limit_values import rounded_up
from loopstop.analysis.tolerance import Guarantee
from loopstop.guard.history.steps import Judgment
from loopstop.guard.spending.spend import Spend

# The usual rule of thumb is a percentile plus a margin. It is shown for comparison.
PERCENTILE = 95
MARGIN = 0.2
PROVISIONAL_FACTOR = 2  # times the largest demand, since a few runs say little about the long ones to come
# With fewer recoveries than this, there is too little evidence to shorten the streak.
ENOUGH_RECOVERIES = 30

_STREAK = re.compile(f"({Judgment.USELESS}+)({re.escape(Judgment.USEFUL)}?)")

RunLimits = dict[str, int]  # by the fields of `Spend`


class RunHealth(IntEnum):
    """A sample that is made of several runs takes the highest of their values."""

    HEALTHY = auto()
    CUT_SHORT = auto()  # stopped while it seemed healthy, so it may have needed any amount
    UNHEALTHY = auto()


class Sample(Struct, frozen=True):
    health: RunHealth
    spent: Spend
    # The smallest budget that would not have stopped it. That is more than it spent: the guard ends a run while
    # a closing answer still fits.
    demand: Spend
    judgments: tuple[str, ...] = ()  # of each run in it
    unknown: frozenset[str] = frozenset()  # the measures that were not recorded, or only in part

    def share_within(self, budget: RunLimits) -> float:
        """How much of it would have happened under this budget, if it spent evenly."""
        return min([1.0] + [limit / demand for name, limit in budget.items() if (demand := getattr(self.demand, name))])


class Cost(Struct, frozen=True):
    """What a budget would have done to the samples."""

    healthy_stopped: int
    unhealthy_stopped: int
    tokens: int
    money: int


class Streak(Struct, frozen=True):
    length: int
    recoveries: int
    longest: int  # the most useless results in a row that a tool has recovered from


def largest(spends: Iterable[Spend]) -> Spend:
    """The largest value of each measure."""
    return Spend(*map(max, zip(*map(astuple, spends), strict=True)))


def healthy(samples: Iterable[Sample]) -> list[Sample]:
    return [sample for sample in samples if sample.health is not RunHealth.UNHEALTHY]


def guaranteed(samples: Iterable[Sample], measures: Sequence[str], guarantee: Guarantee) -> RunLimits | None:
    """Limits that meet the guarantee together, or None if there are too few healthy runs."""
    demands = [
        [inf if sample.health is RunHealth.CUT_SHORT else getattr(sample.demand, measure) for measure in measures]
        for sample in healthy(samples)
    ]
    limits = guarantee.limits(demands)
    return None if limits is None else dict(zip(measures, map(rounded_up, limits), strict=True))


def provisional(samples: Iterable[Sample], measures: Sequence[str]) -> RunLimits:
    """Limits without a guarantee. At least one sample must be healthy."""
    most = largest(sample.demand for sample in healthy(samples))
    return {name: rounded_up(PROVISIONAL_FACTOR * getattr(most, name)) for name in measures}


def runs_needed(samples: Iterable[Sample], measures: Sequence[str], guarantee: Guarantee) -> int:
    """How many healthy runs `guaranteed` needs in all, if no more are cut short."""
    return guarantee.samples_needed(len(measures) + sum(sample.health is RunHealth.CUT_SHORT for sample in samples))


def by_percentile(samples: Iterable[Sample], measures: Sequence[str]) -> RunLimits:
    spends = [sample.spent for sample in healthy(samples)]
    rank = ceil(len(spends) * PERCENTILE / 100) - 1
    return {name: rounded_up(sorted(getattr(each, name) for each in spends)[rank] * (1 + MARGIN)) for name in measures}


def cost_of(budget: RunLimits, samples: Iterable[Sample]) -> Cost:
    healthy_stopped = unhealthy_stopped = 0
    tokens = money = 0.0
    for sample in samples:
        share = sample.share_within(budget)
        if sample.health is RunHealth.UNHEALTHY:
            unhealthy_stopped += share < 1
        elif budget:
            healthy_stopped += share < 1 or sample.health is RunHealth.CUT_SHORT
        tokens += share * sample.spent.tokens
        money += share * sample.spent.money
    return Cost(healthy_stopped, unhealthy_stopped, round(tokens), round(money))


def useless_streak(samples: Iterable[Sample], current: int, guarantee: Guarantee) -> Streak:
    """One more than the longest streak that tools recover from.

    It goes below `current` only on enough evidence, and only as far as it would have ended no healthy run.
    """
    recoveries, survived = [], 0
    for sample in samples:
        for judgments in sample.judgments:
            for useless, recovered in _STREAK.findall(judgments.replace(Judgment.NONE, "")):
                if recovered:
                    recoveries.append(len(useless))
                if sample.health is not RunHealth.UNHEALTHY:
                    survived = max(survived, len(useless))
    longest = max(recoveries, default=0)
    [usual] = guarantee.limits([[length] for length in recoveries]) or [longest]
    least = current if len(recoveries) < ENOUGH_RECOVERIES else min(current, survived + 1)
    return Streak(max(int(usual) + 1, least), len(recoveries), longest)
