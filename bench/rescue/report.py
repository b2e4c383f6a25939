"""The runs as Markdown tables, with intervals at 95%."""

import math
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

from bench.rescue.runs import Run

Z = 1.96
RESAMPLES = 2000


def tables(runs: Sequence[Run]) -> Iterator[str]:
    groups = defaultdict[str, list[Run]](list)
    for run in runs:
        groups[f"{run.situation.name}, {run.condition}"].append(run)
    count, kinds = len(runs) // len(groups), list(dict.fromkeys(type(run.task) for run in runs))

    counted = ("Got past the obvious call", "Rescued", "Rescued and solved", "Stopped")
    yield from _heading(f"Solved of {count}", "Tokens per task", *counted)
    for name, group in groups.items():
        solved, tokens = sum(run.attempt.is_solved for run in group), [run.tokens for run in group]
        yield _row(
            name,
            "{} ({:.0%} to {:.0%})".format(solved, *wilson(solved, count)),
            "{:,.0f} ({:,.0f} to {:,.0f})".format(fmean(tokens), *bootstrap(tokens)),
            sum(run.attempt.has_left_loop for run in group),
            sum(run.was_rescued for run in group),
            sum(run.was_rescued and run.attempt.is_solved for run in group),
            sum(run.was_stopped for run in group),
        )
    yield f"\nSolved, of {count // len(kinds)} of each kind:\n"
    yield from _heading(*(kind.__name__ for kind in kinds))
    for name, group in groups.items():
        yield _row(name, *(sum(run.attempt.is_solved for run in group if type(run.task) is kind) for kind in kinds))


def wilson(successes: int, count: int) -> tuple[float, float]:
    middle = (successes + Z**2 / 2) / (count + Z**2)
    half = Z * math.sqrt(successes * (count - successes) / count + Z**2 / 4) / (count + Z**2)
    return max(middle - half, 0.0), middle + half


def bootstrap(values: Sequence[int]) -> tuple[float, float]:
    chance = random.Random(0)
    means = sorted(fmean(chance.choices(values, k=len(values))) for _ in range(RESAMPLES))
    return means[RESAMPLES // 40], means[-1 - RESAMPLES // 40]


def _heading(*columns: str) -> list[str]:
    return [_row("", *columns), "|---" * (len(columns) + 1) + "|"]


def _row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"
