"""How SmolLM3-3B goes on after each wording of a notice, without the proxy.

python -m bench.rescue.wording NOTICES.txt

Each line of the file is a number and any notices, with " + " between them. The model sees the obvious call that many
times, and then the notices, in which {tool} stands for the tool. An attempt ends if it makes that call again, since
the guard would refuse it. The kind of task that is set aside is left out.
"""

import asyncio
from pathlib import Path

from bench.rescue.agent import Attempt, attempt, history
from bench.rescue.models import STRONG, Models, parser_for, serving
from bench.rescue.prompts import message_of, next_call
from bench.rescue.tasks import TUNING_KINDS, TUNING_SEED, Task, generate

MAX_STEPS = 3  # one more than any of these tasks needs


def attempt_after(models: Models, task: Task, line: str) -> Attempt:
    async def ask(messages: list[dict]) -> dict:
        call, _ = next_call(models, STRONG, messages, task.tools)
        return {} if call == task.obvious else message_of(call, task.tools)

    repeats, _, texts = line.replace("{tool}", task.obvious.tool).partition(" ")
    notices = [{"role": "user", "content": text} for text in texts.split(" + ") if text]
    return asyncio.run(attempt(task, history(task, int(repeats)) + notices, ask, MAX_STEPS))


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("notices", type=Path)
    parser.add_argument("--tasks", type=int, default=6, help="of each kind")
    options = parser.parse_args()
    lines = options.notices.read_text(encoding="utf-8").splitlines()
    tasks = generate(TUNING_KINDS, options.tasks, TUNING_SEED)
    with serving([STRONG], options) as models:
        # Task by task, so that the server has the start of each prompt cached.
        by_task = [[attempt_after(models, task, line) for line in lines] for task in tasks]
    print(f"| Copies and notice | Solved of {len(tasks)} | Gave up or answered wrongly |\n|---|---|---|")
    for line, attempts in zip(lines, zip(*by_task, strict=True), strict=True):
        solved = sum(each.is_solved for each in attempts)
        print(f"| {line} | {solved} | {sum(each.has_answered for each in attempts) - solved} |")


if __name__ == "__main__":
    main()
