"""Runs each task through the proxy, in each situation and under each condition."""

import asyncio
import contextlib
import hashlib
import tempfile
import uuid
from collections.abc import AsyncIterator
from dataclasses import dataclass

from aiohttp import ClientSession, ClientTimeout
from aiohttp.test_utils import TestServer

from bench.rescue.agent import Attempt, attempt, history
from bench.rescue.models import STRONG, WEAK, Models
from bench.rescue.provider import REJECTS_NOTICES, RESCUER, provider
from bench.rescue.tasks import Task
from loopstop.config import Options
from loopstop.guard.records import ENDINGS, Record
from loopstop.proxy.server import serving

MAX_STEPS = 12  # the agent's own limit
POLICIES = {
    "no guard": {"profile": "observe"},
    "stop only": {"fold": False},  # and the provider rejects notices
    "notices": {"fold": False},
    "folding": {},
    "folding and rescue": {"rescue": {"model": RESCUER}},
}


@dataclass(frozen=True)
class Situation:
    name: str
    model: str
    repeats: int = 0  # of the obvious call, in the history that the model is given
    conditions: tuple[str, ...] = tuple(POLICIES)


SITUATIONS = (
    Situation("3B alone", STRONG, conditions=("no guard",)),
    Situation("360M", WEAK),
    Situation("3B given a loop", STRONG, repeats=4),
)


@dataclass(frozen=True)
class Run:
    task: Task
    situation: Situation
    condition: str
    attempt: Attempt
    tokens: int  # also of discarded answers, opinions and the rescuer
    was_rescued: bool
    was_stopped: bool


async def run_all(models: Models, tasks: list[Task]) -> AsyncIterator[list[Run]]:
    """Yields the runs of one task after another, so that the servers have the start of each prompt cached."""
    records = asyncio.Queue[Record]()
    async with _proxy(models, records) as url, ClientSession(url, timeout=ClientTimeout()) as client:
        for task in tasks:
            yield [
                await _run(client, records, task, situation, condition)
                for situation in SITUATIONS
                for condition in situation.conditions
            ]


@contextlib.asynccontextmanager
async def _proxy(models: Models, records: asyncio.Queue[Record]) -> AsyncIterator[str]:
    """Each condition has a key of its own, with its policy."""
    keys = {
        _key(condition): {"sha256": hashlib.sha256(_key(condition).encode()).hexdigest(), "policy": policy}
        for condition, policy in POLICIES.items()
    }
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "keys": keys,
            "policy": {"tools": {"*": {"backoff": 0}}},
            "embedder": {"backend": "off"},
            "dashboard": {"token_file": f"{folder}/token"},
        }
        async with TestServer(provider(models)) as upstream:
            options = Options(upstream=str(upstream.make_url("/v1")), port=0, db=f"{folder}/db", overrides=settings)
            async with serving.running(options, records.put_nowait) as proxy:
                yield proxy.url


def _key(condition: str) -> str:
    return condition.replace(" ", "-")


async def _run(
    client: ClientSession, records: asyncio.Queue[Record], task: Task, situation: Situation, condition: str
) -> Run:
    path = f"/s/{uuid.uuid4().hex}/v1/chat/completions"
    headers = {"authorization": f"Bearer {_key(condition)}"} | (
        {REJECTS_NOTICES: "1"} if condition == "stop only" else {}
    )

    async def ask(messages: list[dict]) -> dict:
        body = {"model": situation.model, "messages": messages, "tools": task.tools}
        async with client.post(path, json=body, headers=headers, raise_for_status=True) as answer:
            message = (await answer.json())["choices"][0]["message"]
        own.append(await records.get())
        return message

    own = list[Record]()
    result = await attempt(task, history(task, situation.repeats), ask, MAX_STEPS)
    return Run(
        task,
        situation,
        condition,
        result,
        tokens=sum(record.spend.tokens for record in own),
        was_rescued=any(record.rescue and record.rescue.steps for record in own),
        was_stopped=any(record.enforced and record.action in ENDINGS for record in own),
    )
