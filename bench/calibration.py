"""Checks that calibrated limits keep their promise as often as they claim, over random splits of successful runs.

    python -m bench.calibration RUNS.jsonl.gz...

The runs stand for a population. Each split calibrates on some of them, and counts the runs that the guard's
own budget rule would then stop: among the others, and among all. The promise is about the second figure.
The first adds the noise of a small test set.
"""

import argparse
import random
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from statistics import mean

from loopstop.analysis import calibration
from loopstop.analysis.recording import Recording
from loopstop.analysis.samples import transcript_sample
from loopstop.analysis.tolerance import Guarantee
from loopstop.analysis.transcripts import Transcript
from loopstop.guard.policy import Limits, Scope
from loopstop.guard.spending.budgets import Account, allow
from loopstop.guard.spending.spend import Spend
from tests.replaying import read_transcripts

MEASURES = ("rounds", "tool_calls", "tokens")


def is_stopped(recording: Recording, limits: Limits) -> bool:
    """By the budget rule itself, and not by what calibration takes a run to need."""
    spent, last = Spend(), None
    for turn in recording.turns:
        if last and turn.starts_run_after(last):
            spent = Spend()
        estimate = turn.estimate(has_tools=recording.has_tools, has_work=spent.rounds > 0)
        allowance = allow([Account(Scope.RUN, limits, spent)], estimate)
        too_much = turn.usage.output > allowance.output.amount or len(turn.answer.calls) > allowance.tool_calls.amount
        if allowance.verdict or too_much:
            return True
        spent, last = spent + turn.spend, turn
    return False


def check(recordings: Sequence[Recording], size: int, splits: int, guarantee: Guarantee) -> None:
    samples = [transcript_sample(Transcript("", recording)).sample for recording in recordings]
    everyone = range(len(samples))

    @cache
    def stopped_by(measure: str, limit: int) -> frozenset[int]:
        # Only to save time: a run that spends under a quarter of a limit is nowhere near it.
        near = (index for index in everyone if 4 * getattr(samples[index].spent, measure) >= limit)
        return frozenset(index for index in near if is_stopped(recordings[index], Limits(**{measure: limit})))

    chance = random.Random(0)
    rates: dict[str, list[tuple[float, float]]] = {"calibrated": [], "percentile": []}
    for _ in range(splits):
        chosen = set(chance.sample(everyone, size))
        known = [samples[index] for index in chosen]
        budgets = calibration.guaranteed(known, MEASURES, guarantee), calibration.by_percentile(known, MEASURES)
        for rule, budget in zip(rates, budgets, strict=True):
            if budget is None:
                raise SystemExit(
                    f"{size} runs are too few: {calibration.runs_needed(known, MEASURES, guarantee)} are needed"
                )
            stopped = frozenset().union(*(stopped_by(measure, limit) for measure, limit in budget.items()))
            rates[rule].append((len(stopped) / len(samples), len(stopped - chosen) / (len(samples) - size)))
    for rule, pairs in rates.items():
        of_all, of_others = zip(*pairs, strict=True)
        kept = (mean(rate <= guarantee.risk for rate in each) for each in (of_all, of_others))
        print(f"{size:>6}  {rule:<12}", *(f"{share:>16.1%}" for share in kept), f"{mean(of_others):>18.2%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "runs", nargs="+", type=Path, help='transcripts, of which those with "outcome": "success" count'
    )
    parser.add_argument("--splits", type=int, default=1000)
    parser.add_argument("--size", type=int, action="append", help="runs to calibrate on; may be repeated")
    parser.add_argument("--risk", type=float, default=Guarantee().risk)
    parser.add_argument("--confidence", type=float, default=Guarantee().confidence)
    args = parser.parse_args()
    guarantee = Guarantee(args.risk, args.confidence)
    found = (each for path in args.runs for each in read_transcripts(path))
    recordings = [each.recording for each in found if isinstance(each, Transcript) and each.outcome == "success"]
    print(f"{len(recordings):,} successful runs, {args.splits:,} splits; the claim: kept in {guarantee.confidence:.0%}")
    print(f"{'size':>6}  {'rule':<12}{'kept, all runs':>17}{'kept, the others':>17}{'others stopped':>19}")
    for size in args.size or sorted({guarantee.samples_needed(len(MEASURES)), len(recordings) // 2}):
        check(recordings, size, args.splits, guarantee)


if __name__ == "__main__":
    main()
