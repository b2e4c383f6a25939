"""The figures of docs/detection.md: python -m bench.detection.report RUNS.jsonl.gz... [--questions FILE]

Opinions come from `opinions.csv`, where a model has answered each question, seeing nothing else. A question that has
no answer there counts as STUCK, the worst case for harm, and is written to --questions.
"""

import argparse
import json
from pathlib import Path

from bench.detection.corpus import Scorer, embedding, read_labels, read_runs, replayed, row
from loopstop.guard.policy import Policy
from loopstop.guard.progress.assessments import Opinion

ABLATED = ("loop", "attempts", "useless", "neighbours", "drift")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--questions", type=Path)
    options = parser.parse_args()
    runs, embed, labels, unanswered = read_runs(options.files), embedding(), read_labels(), []

    def labelled(run: str, step: int, question: str) -> Opinion:
        if (run, step) not in labels:
            unanswered.append({"id": run, "step": step, "question": question})
        return labels.get((run, step), Opinion.STUCK)

    def always(opinion: Opinion, policy: Policy = Policy()) -> dict[str, float]:  # noqa: B008
        return Scorer(runs).of_replays(replayed(runs, embed, lambda *_: opinion, policy))

    replays = replayed(runs, embed, labelled)
    print("| | harm | saved | caught | asked | noticed |")
    for source in sorted({run.source for run in runs}):
        print(row(source, Scorer(runs, lambda run, source=source: run.source == source).of_replays(replays)))
    print(row(f"mean, with {len(unanswered)} questions unanswered", Scorer(runs).of_replays(replays)))
    print(row("no opinions", always(Opinion.FAILED)))
    print(row("every opinion STUCK", always(Opinion.STUCK)))
    print(row("a subscription, whose model never declares", always(Opinion.NOT_ASKED, Policy().for_subscription())))
    for signal in ABLATED:
        print(row(f"the same, without `{signal}`", always(Opinion.STUCK, Policy(signals_off=frozenset({signal})))))
    if options.questions:
        options.questions.write_text("".join(f"{json.dumps(each)}\n" for each in unanswered), encoding="utf-8")


if __name__ == "__main__":
    main()
