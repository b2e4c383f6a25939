"""Tasks solved and tokens used by SmolLM2-360M, with no guard, with stops only, with notices, and with a rescue by
SmolLM2-1.7B. It installs llama.cpp with micromamba, fetches both models, and needs 14 GB of memory.

python -m bench.rescue [--tasks 36] [--seed 1]
"""

import argparse
import asyncio
import json
import logging
import math
import os
import random
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean

from aiohttp import ClientSession, ClientTimeout, web
from aiohttp.test_utils import TestServer

from bench.rescue.provider import Provider
from bench.rescue.tasks import ANSWER_TOOL, Task, generate
from loopstop.config import Options
from loopstop.guard.lineage.matching import session_id
from loopstop.guard.records import ENDINGS, Record
from loopstop.proxy.server import serving
from loopstop.telemetry.log import configure_logging
from tests.clients.llama import llama_server

WEAK, STRONG = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
MAX_STEPS = 15  # the agent's own limit
Z = 1.96  # for 95%

# Neither model gives a usable opinion, and `strict` needs none. Under "stop only" the provider rejects notices.
GUARDED = {"profile": "strict", "contract": "when_needed"}
CONDITIONS = {
    "no guard": {"profile": "observe"},
    "stop only": GUARDED,
    "notices": GUARDED,
    "notices and rescue": GUARDED | {"rescue": {"model": STRONG}},
}


@dataclass(frozen=True)
class Outcome:
    solved: bool
    tokens: int
    strong_tokens: int
    noticed: bool
    rescued: bool
    stopped: bool


async def solve(client: ClientSession, url: str, task: Task) -> bool:
    """An answer counts only if it is the agent's own, and not the partial answer of a stop."""
    messages: list[dict] = [{"role": "user", "content": task.question}]
    for _ in range(MAX_STEPS):
        body = {"model": WEAK, "messages": messages, "tools": task.tools}
        async with client.post(f"{url}/v1/chat/completions", json=body, raise_for_status=True) as answer:
            message = (await answer.json())["choices"][0]["message"]
        call = message["tool_calls"][0]
        tool, [argument] = call["function"]["name"], json.loads(call["function"]["arguments"]).values()
        if tool == ANSWER_TOOL:
            return task.value in argument and "[loopstop]" not in argument
        messages += [message, {"role": "tool", "tool_call_id": call["id"], "content": task.result(tool, argument)}]
    return False


async def measure(client: ClientSession, upstream: str, policy: dict, tasks: Sequence[Task]) -> list[Outcome]:
    """All tasks run at once, each in a session of its own, since llama.cpp is quicker on batches."""
    records = list[Record]()
    with tempfile.TemporaryDirectory() as folder:
        overrides = {"policy": policy, "dashboard": {"token_file": f"{folder}/token"}, "upstream_timeout": "1h"}
        options = Options(upstream=upstream, port=0, db=f"{folder}/store.db", overrides=overrides)
        async with serving.running(options, records.append) as proxy:
            solving = (solve(client, f"{proxy.url}/s/{number}", task) for number, task in enumerate(tasks))
            results = await asyncio.gather(*solving)
    return [
        outcome_of(solved, [record for record in records if record.session == session_id(record.key, str(number))])
        for number, solved in enumerate(results)
    ]


def outcome_of(solved: bool, records: Sequence[Record]) -> Outcome:
    acted = [record for record in records if record.enforced]
    strong_tokens = sum(record.rescue.tokens for record in records if record.rescue)
    return Outcome(
        solved,
        sum(record.spend.tokens for record in records),
        strong_tokens,
        noticed=any(record.notices for record in acted),
        rescued=strong_tokens > 0,
        stopped=any(record.action in ENDINGS for record in acted),
    )


def wilson(successes: int, count: int) -> tuple[float, float]:
    middle = (successes + Z**2 / 2) / (count + Z**2)
    half = Z * math.sqrt(successes * (count - successes) / count + Z**2 / 4) / (count + Z**2)
    return max(middle - half, 0.0), middle + half


def bootstrap(values: Sequence[int]) -> tuple[float, float]:
    chance = random.Random(0)
    means = sorted(mean(chance.choices(values, k=len(values))) for _ in range(2000))
    return means[50], means[-51]


def row(condition: str, outcomes: Sequence[Outcome]) -> str:
    solved, tokens = sum(each.solved for each in outcomes), [each.tokens for each in outcomes]
    cells = [
        condition,
        "{} ({:.0%} to {:.0%})".format(solved, *wilson(solved, len(outcomes))),
        "{:,.0f} ({:,.0f} to {:,.0f})".format(mean(tokens), *bootstrap(tokens)),
        f"{mean(each.strong_tokens for each in outcomes):,.0f}",
        *(str(sum(getattr(each, name) for each in outcomes)) for name in ("noticed", "rescued", "stopped")),
    ]
    return f"| {' | '.join(cells)} |"


async def main(servers: dict[str, str], tasks: Sequence[Task]) -> None:
    print(f"| | Solved of {len(tasks)} | Tokens a task | Of those, 1.7B | Got a notice | Rescued | Stopped |")
    print("|---" * 7 + "|")
    async with ClientSession(timeout=ClientTimeout()) as client:
        provider, app = Provider(servers, client), web.Application()
        app.router.add_post("/v1/chat/completions", provider.complete)
        async with TestServer(app) as server:
            for condition, policy in CONDITIONS.items():
                provider.takes_notices = condition != "stop only"
                print(row(condition, await measure(client, str(server.make_url("/v1")), policy, tasks)), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", type=int, default=36)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    args, started = parser.parse_args(), time.monotonic()
    os.environ["LOOPSTOP_CLIENTS"] = "llama-cpp"
    configure_logging(logging.ERROR)
    with (
        llama_server(WEAK, quantized=True, threads=args.threads, slots=args.tasks) as weak,
        llama_server(STRONG, quantized=True, threads=args.threads, slots=args.tasks) as strong,
    ):
        asyncio.run(main({WEAK: weak, STRONG: strong}, generate(args.tasks, args.seed)))
    print(f"\nThe intervals are at 95%. It took {(time.monotonic() - started) / 60:.0f} minutes.")
