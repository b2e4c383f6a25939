"""Tasks solved and tokens used through the proxy: by SmolLM2-360M, which loops by itself, and by SmolLM3-3B when it is
given a history that has fallen into a loop. docs/rescue.md has the method.

python -m bench.rescue

The first run builds llama.cpp, which needs cmake and a C++ compiler, and fetches 7 GB of weights.
"""

import asyncio
import logging
import os
import sys
import time

from bench.rescue.models import STRONG, WEAK, Models, parser_for, serving
from bench.rescue.report import tables
from bench.rescue.runs import Run, run_all
from bench.rescue.tasks import KINDS, TUNING_KINDS, TUNING_SEED, Task, generate
from loopstop.telemetry.log import configure_logging


async def measure(models: Models, tasks: list[Task]) -> list[Run]:
    runs, done = [], 0
    async for of_task in run_all(models, tasks):
        runs, done = runs + of_task, done + 1
        solved = "".join("+" if run.attempt.is_solved else "-" for run in of_task)  # in the order of the table's rows
        print(f"{done} of {len(tasks)}: {solved} {type(of_task[0].task).__name__}", file=sys.stderr)
    return runs


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--tasks", type=int, default=6, help="of each kind")
    parser.add_argument("--seed", type=int, default=3, help=f"the wordings were chosen on seed {TUNING_SEED}")
    parser.add_argument("--tuning", action="store_true", help="leave out the kind of task that is set aside")
    options = parser.parse_args()
    configure_logging(logging.ERROR)
    tasks = generate(TUNING_KINDS if options.tuning else KINDS, options.tasks, options.seed)
    with serving([WEAK, STRONG], options) as models:
        started, cpu_before = time.monotonic(), _cpu_seconds()
        print(*tables(asyncio.run(measure(models, tasks))), sep="\n")
    minutes, cpu_minutes = (time.monotonic() - started) / 60, (_cpu_seconds() - cpu_before) / 60
    print(f"\nIt took {minutes:.0f} minutes, and {cpu_minutes:.0f} of CPU time.")


def _cpu_seconds() -> float:
    """Of this process, and of its children that have ended."""
    return sum(os.times()[:4])


if __name__ == "__main__":
    main()
