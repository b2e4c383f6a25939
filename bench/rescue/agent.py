"""An agent that works on one task until it answers or reaches its own limit."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from bench.rescue.prompts import call_in, message_of, result_of
from bench.rescue.tasks import ANSWER_TOOL, Call, Task


@dataclass(frozen=True)
class Attempt:
    is_solved: bool
    has_left_loop: bool  # a call of its own got another result than the obvious call gets
    has_answered: bool  # rightly or not


def history(task: Task, repeats: int) -> list[dict]:
    messages = [{"role": "user", "content": task.question}]
    for _ in range(repeats):
        message = message_of(task.obvious, task.tools)
        messages += [message, result_of(message, task.result(task.obvious, []))]
    return messages


async def attempt(
    task: Task, messages: list[dict], ask: Callable[[list[dict]], Awaitable[dict]], max_steps: int
) -> Attempt:
    """An answer counts only if it is the agent's own, and not the partial answer of a stop."""
    calls, answer = list[Call](), ""
    for _ in range(max_steps):
        message = await ask(messages)
        if not message.get("tool_calls"):
            break
        if (call := call_in(message)).tool == ANSWER_TOOL:
            answer = call.argument
            break
        messages = [*messages, message, result_of(message, task.result(call, calls))]
        calls.append(call)
    is_solved = task.value in answer and "[loopstop]" not in answer
    has_left_loop = any(task.result(call, []) != task.result(task.obvious, []) for call in calls)
    return Attempt(is_solved, has_left_loop, bool(answer))
