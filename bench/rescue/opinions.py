"""How SmolLM3-3B answers the question behind a second opinion, on as many healthy cases as loops.

python -m bench.rescue.opinions CASES.jsonl.gz...

A case is a run as `bench/detection/corpus.py` reads it, with a `stop_by` that is null if the run is healthy. Each gives
the first question that the guard asks about it. The shortest questions are taken, since the model reads slowly.
"""

import gzip
import json
from collections import Counter
from pathlib import Path

from bench.detection.corpus import read_runs, replayed
from bench.rescue.models import STRONG, parser_for, serving
from loopstop.guard.progress.assessments import Opinion
from loopstop.guard.wording.question import opinion_in

# The model's own default, without the date.
SYSTEM = (
    "## Metadata\n\nReasoning Mode: /no_think\n\n## Custom Instructions\n\n"
    "You are a helpful AI assistant named SmolLM, trained by Hugging Face.\n\n"
)


def first_questions(paths: list[Path]) -> dict[str, str]:
    """By the case's id."""
    questions = dict[str, str]()

    def keep(case: str, _: int, question: str) -> Opinion:
        questions.setdefault(case, question)
        return Opinion.STUCK

    replayed(read_runs(paths), None, keep)
    return questions


def truths_in(paths: list[Path]) -> dict[str, Opinion]:
    cases = [json.loads(line) for path in paths for line in gzip.decompress(path.read_bytes()).splitlines()]
    return {case["id"]: Opinion.WORKING if case["stop_by"] is None else Opinion.STUCK for case in cases}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--cases", type=int, default=10, help="of each sort")
    options = parser.parse_args()
    questions, truths = first_questions(options.files), truths_in(options.files)
    shortest = sorted(questions, key=lambda case: len(questions[case]))
    with serving([STRONG], options) as models:
        for truth in (Opinion.WORKING, Opinion.STUCK):
            said = Counter[str]()
            for case in [case for case in shortest if truths[case] is truth][: options.cases]:
                messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": questions[case]}]
                completion = models.complete(STRONG, messages)
                said[opinion_in(completion.text).value] += 1
                print(f"{case} ({completion.prompt_tokens} tokens): {completion.text!r}", flush=True)
            print(f"Where the truth is {truth.value}, it said: {dict(said)}\n")


if __name__ == "__main__":
    main()
