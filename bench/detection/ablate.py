"""What each rule is worth: python -m bench.detection.ablate RUNS.jsonl.gz... [--scripts] [--only PATTERN] [--quick]

It takes out one rule, weight, kind of step or list of words at a time, and prints what changes, with fair opinions and
with none. Runs are scored by folder. A case is right if it is ended in time or, if healthy, neither refused nor ended.
Without opinions, any end is in time. Recordings have no streams or resent requests, so they cannot judge those signals.

`--scripts` adds the scripted runs of `tests/guard`. A rule that changes nothing may still protect work that no
recording shows, so try to script that work before you delete the rule.
"""

import argparse
import gc
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from bench.detection.ablations import Ablation, ablations, applied, clear_caches, watching
from bench.detection.corpus import Run, Scorer, embedding, read_labels, read_runs, replayed
from loopstop.analysis.recording import recording_of
from loopstop.analysis.replay import EmbedFunction
from loopstop.analysis.transcripts import Transcript
from loopstop.guard.progress.assessments import Opinion
from tests.replaying import Replay

MODES = ("fair", "silent")
FIGURES = ("harm", "asked", "saved", "caught")
NAMES_SHOWN = 4

Results = Mapping[Run, dict[str, Replay]]  # by mode


class Experiment:
    def __init__(self, folders: Mapping[str, Sequence[Run]], embed: EmbedFunction | None) -> None:
        self._embed, self._labels = embed, read_labels()
        self.cases = [run for runs in folders.values() for run in runs if run.is_case]
        corpora = {name: [run for run in runs if not run.is_case] for name, runs in folders.items()}
        self._corpora = {name: (runs, Scorer(runs)) for name, runs in corpora.items() if runs}
        self.baseline = self.played([run for runs in folders.values() for run in runs])

    def played(self, runs: Sequence[Run]) -> Results:
        return {run: self._in_both_modes(run) for run in runs}

    def _in_both_modes(self, run: Run) -> dict[str, Replay]:
        def fair(name: str, step: int, _: str) -> Opinion:
            if run.is_case:
                return Opinion.WORKING if run.stop_by is None else Opinion.STUCK
            return self._labels.get((name, step), Opinion.STUCK)

        [first] = replayed([run], self._embed, fair)
        [silent] = [first] if first.asked is None else replayed([run], self._embed, lambda *_: Opinion.FAILED)
        return {"fair": replace(first, answers=()), "silent": replace(silent, answers=())}

    def runs_decided_by(self, rules: Sequence[Ablation], runs: Sequence[Run]) -> Mapping[Ablation, list[Run]]:
        """Taking a rule out can change only these runs."""
        decided, decisive = defaultdict(list), set()
        with watching(rules, decisive):
            for run in runs:
                clear_caches()
                decisive.clear()
                self._in_both_modes(run)
                for rule in decisive:
                    decided[rule].append(run)
        return decided

    def figures(self, results: Results) -> Iterator[str]:
        for mode in MODES:
            right = sum(is_right(case, results[case][mode], mode) for case in self.cases)
            yield f"{mode}: {right} of {len(self.cases)} cases right"
            for name, scores in self._scores(results, mode).items():
                yield f"{mode}, {name}: " + ", ".join(f"{figure} {value:.1%}" for figure, value in scores.items())

    def changes(self, results: Results) -> Iterator[str]:
        """`results` are those of the runs that were played again."""
        for mode in MODES:
            for word, cases in (
                ("wrong", self.turned(results, mode, False)),
                ("right", self.turned(results, mode, True)),
            ):
                if cases:
                    yield f"{mode}: {len(cases)} now {word} ({', '.join(case.id for case in cases[:NAMES_SHOWN])})"
            before = self._scores(self.baseline, mode)
            for name, scores in self._scores({**self.baseline, **results}, mode).items():
                points = {figure: round(100 * (value - before[name][figure]), 2) for figure, value in scores.items()}
                if moved := [f"{figure} {change:+}" for figure, change in points.items() if change]:
                    yield f"{mode}, {name}: {', '.join(moved)}"

    def turned(self, results: Results, mode: str, right: bool) -> list[Run]:
        """The cases that have become right, or wrong."""
        return [
            case
            for case in self.cases
            if case in results
            and is_right(case, results[case][mode], mode) is right
            and is_right(case, self.baseline[case][mode], mode) is not right
        ]

    def _scores(self, results: Results, mode: str) -> dict[str, dict[str, float]]:
        scores = {}
        for name, (runs, scorer) in self._corpora.items():
            figures = scorer.of_replays([results[run][mode] for run in runs])
            scores[name] = {figure: figures[figure] for figure in FIGURES if not np.isnan(figures[figure])}
        return scores


def is_right(case: Run, replay: Replay, mode: str) -> bool:
    if case.stop_by is None:
        return replay.refusal is None and replay.stop is None
    return replay.stop is not None and (mode == "silent" or replay.stop <= case.stop_by)


def effect_of(ablation: Ablation, experiment: Experiment, runs: Sequence[Run], *, is_quick: bool) -> str:
    results: dict[Run, dict[str, Replay]] = {}
    try:
        with applied(ablation.module, ablation.tree, ablation.edits):
            for run in sorted(runs, key=lambda run: (not run.is_case, len(run.costs))):  # short cases first
                results |= (latest := experiment.played([run]))
                if is_quick and run.is_case and any(experiment.turned(latest, mode, False) for mode in MODES):
                    break
    except Exception as error:
        return f"the guard cannot run without it ({type(error).__name__})"
    return f"{len(results)} played; {'; '.join(experiment.changes(results)) or 'no change'}"


def scripted_runs() -> list[Run]:
    from tests.guard.healthy import HEALTHY
    from tests.guard.loops import LOOPS

    runs = []
    for name, script in (LOOPS | HEALTHY).items():
        transcript = Transcript(name, recording_of(script.messages, has_tools=script.has_tools))
        runs.append(Run(name, "scripts", "", transcript, np.zeros(0), is_case=True, stop_by=script.stop_by))
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--scripts", action="store_true", help="add the scripted runs of tests/guard as cases")
    parser.add_argument("--only", default="", help="a regular expression for the names of the ablations")
    parser.add_argument(
        "--quick",
        action="store_true",
        help="leave out the runs that raised no suspicion, and end an ablation at the first case that it makes wrong",
    )
    options = parser.parse_args()
    if not (options.files or options.scripts):
        parser.error("give files of runs or cases, or --scripts")
    folders = defaultdict(list, scripts=scripted_runs() if options.scripts else [])
    for path in options.files:
        folders[path.resolve().parent.name] += read_runs([path])
    gc.freeze()
    experiment = Experiment(folders, embedding())
    print(*experiment.figures(experiment.baseline), sep="\n", flush=True)
    runs = [
        run
        for run, modes in experiment.baseline.items()
        if run.is_case or not options.quick or (modes["fair"].notice, modes["fair"].asked) != (None, None)
    ]
    chosen = [ablation for ablation in ablations() if re.search(options.only, ablation.name)]
    rules = [ablation for ablation in chosen if ablation.is_rule]
    decided = experiment.runs_decided_by(rules, runs) if rules else {}
    for ablation in chosen:
        affected = decided[ablation] if ablation.is_rule else runs
        print(f"{ablation.name}\n    {effect_of(ablation, experiment, affected, is_quick=options.quick)}", flush=True)


if __name__ == "__main__":
    main()
