"""The parts of scripted runs. The tests hold the guard to the runs in `loops` and `healthy`."""

import json
import random
import uuid
from itertools import cycle, islice
from typing import NamedTuple

from loopstop.frameworks import marked
from loopstop.guard.history.steps import Call, Message, Result, Role


class Script(NamedTuple):
    messages: list
    has_tools: bool
    stop_by: int | None = None  # the answer by which a loop must have been stopped


def word(seed):
    chance = random.Random(f"word {seed}")
    return "".join(chance.choice("bdgklmnprstvz") + chance.choice("aeiou") for _ in range(4))


def prose(seed, lines=8):
    return "\n".join(" ".join(word((seed, line, at)) for at in range(7)) for line in range(lines))


def fresh_id(seed):
    return str(uuid.UUID(int=random.Random(seed).getrandbits(128)))


def step(tool, arguments, result, thought=""):
    call = Call("call_0", tool, arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False))
    text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
    return [Message(Role.ASSISTANT, thought, (call,)), Message(Role.TOOL, results=(Result("call_0", text),))]


def shell(command, output="", status=0, thought=""):
    return step("shell", {"command": command}, f"{output}\nexit code: {status}", thought)


def said(answer, reply):
    return [Message(Role.ASSISTANT, answer), marked(Message(Role.USER, reply))]


def conversation(task, steps):
    return [Message(Role.USER, task), *(message for one in steps for message in one), Message(Role.ASSISTANT, "Done.")]


def nth(options, n):
    return next(islice(cycle(options), n, None))


NAMES = [word(n) for n in range(40)]
SOURCE = prose("source", 150).splitlines()
ASKING = ["{} opening hours", "when is {} open", "{} hours of business", "opening times of {}", "{} closing time"]
ASKING += ["{} open today", "{} weekend hours", "what time does {} open", "{} holiday hours", "{} timetable"]


def numbered(start, count):
    return "\n".join(f"{at + 1:6}\t{SOURCE[at]}" for at in range(start, min(start + count, len(SOURCE))))
