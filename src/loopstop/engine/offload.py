"""Runs the work on a large request in a thread, so that the event loop goes on serving other streams."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar, TypeVarTuple

from loopstop.guard.history.steps import Answer

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

LARGE = 4 * 2**20  # bytes, which take up to some tens of milliseconds; a thread adds about one to a request
MESSAGE_SIZE, CALL_SIZE = 1024, 8192  # bytes that take as long as one message, and as one new call
ARGUMENT_COST = 4  # arguments are parsed several times, and may be many small values

_threads = ThreadPoolExecutor(4)  # of its own, since small requests wait for the event loop's


async def offload(size: int, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """`size` is that of the input. The work must not touch the event loop, or another request's state."""
    if size < LARGE:
        return work(*arguments)
    done = asyncio.get_running_loop().run_in_executor(_threads, work, *arguments)
    try:
        return await asyncio.shield(done)
    finally:
        while not done.done():  # a request that is interrupted must not go on while the thread has its state
            with suppress(asyncio.CancelledError):
                await asyncio.wait([done])
        done.exception()  # after an interruption nobody else takes it, and the event loop would log it


def size_of(answer: Answer) -> int:
    """The bytes of a request that take as long as this answer."""
    size = len(answer.text) + len(answer.reasoning)
    for call in answer.calls:
        size += CALL_SIZE + ARGUMENT_COST * len(call.arguments)
    return size
