"""Does an agent act on its own judgment? The measures of "Judged Useless, Queried Anyway" (arXiv 2610.06191).

After each result an agent decides whether to finish. These functions relate that decision to what
it had said of the results so far.
"""

from collections import Counter
from collections.abc import Iterable
from math import sqrt

from msgspec import Struct

from loopstop.guard.history.steps import Judgment

POOLED_STEPS = range(3, 7)  # as in the paper
MAX_STREAK = 6  # longer streaks are counted as this long
_Z_95 = 1.96


class History(Struct, frozen=True):
    judgments: str  # one `Judgment` for each result, the first step's first
    finished: bool  # the agent finished right after the last of them


class Chance(Struct, frozen=True):
    """How often agents finished after this many results in a row that they had judged useless."""

    streak: int
    decisions: int
    finished: int


class Delta(Struct, frozen=True):
    """How much likelier finishing is when every result was judged useless than when only the latest ones were."""

    value: float
    low: float  # this and high: the 95% confidence interval
    high: float
    all_useless: int  # this and mixed: the decisions compared
    mixed: int


def finishing_by_streak(histories: Iterable[History]) -> list[Chance]:
    """Streaks are counted as the guard counts them: a useful result ends one, and an unjudged one is skipped."""
    decisions = [0] * (MAX_STREAK + 1)
    finishes = decisions.copy()
    useless, useful = Judgment.USELESS.value, Judgment.USEFUL.value  # looking up an enum costs more than the loop
    for history, runs in Counter(histories).items():
        streak = 0
        for judgment in history.judgments:
            if judgment == useless:
                streak = min(streak + 1, MAX_STREAK)
            elif judgment == useful:
                streak = 0
            decisions[streak] += runs
        if history.finished and history.judgments:
            finishes[streak] += runs
    return [Chance(streak, count, finishes[streak]) for streak, count in enumerate(decisions) if count]


def delta(histories: Iterable[History]) -> Delta | None:
    """The Mantel-Haenszel risk difference over `POOLED_STEPS`, or None if no step has decisions of both kinds.

    Comparing at the same step sets aside an agent that merely finishes once it has gone on long enough.
    The variance is Greenland and Robins's (1985).
    """
    counted = Counter(histories)
    weights = difference = variance = 0.0
    compared_useless = compared_mixed = 0
    for step in POOLED_STEPS:
        (useless, useless_finished), (mixed, mixed_finished) = _decisions_at(step, counted)
        if not useless or not mixed:
            continue
        p, q = useless_finished / useless, mixed_finished / mixed
        weight = useless * mixed / (useless + mixed)
        weights += weight
        difference += weight * (p - q)
        variance += weight**2 * (p * (1 - p) / useless + q * (1 - q) / mixed)
        compared_useless += useless
        compared_mixed += mixed
    if not weights:
        return None
    value, margin = difference / weights, _Z_95 * sqrt(variance) / weights
    return Delta(value, max(value - margin, -1.0), min(value + margin, 1.0), compared_useless, compared_mixed)


def _decisions_at(step: int, histories: Counter[History]) -> tuple[list[int], list[int]]:
    """Decisions and finishes after `step` results: where all were useless, and where an earlier one was useful."""
    useless, mixed = [0, 0], [0, 0]
    for history, runs in histories.items():
        so_far = history.judgments[:step]
        if len(so_far) < step or so_far[-1] != Judgment.USELESS:
            continue
        if Judgment.USEFUL in so_far:
            tally = mixed
        elif Judgment.NONE not in so_far:
            tally = useless
        else:
            continue
        tally[0] += runs
        if history.finished and len(history.judgments) == step:
            tally[1] += runs
    return useless, mixed
