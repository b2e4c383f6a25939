"""The runs that are played: recorded ones from a corpus, and made-up ones of a chosen shape."""

import gzip
import random
import string
from typing import NamedTuple

from msgspec.json import decode, encode

MAX_RUNS = 100
_CHANCE = random.Random(1)
_WORDS = ["".join(_CHANCE.choices(string.ascii_lowercase, k=7)) for _ in range(5000)]
_TOOLS = [{"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}]


class Run(NamedTuple):
    tools: list
    messages: list


def file_of(corpus, source):
    if not (path := next(corpus.rglob(f"{source}.jsonl.gz"), None)):
        raise SystemExit(f"there is no {source}.jsonl.gz under {corpus}")
    return path


def recorded(corpus, source, outcome="success"):
    with gzip.open(file_of(corpus, source)) as lines:
        runs = [Run(run["tools"], run["messages"]) for run in map(decode, lines) if run["outcome"] == outcome]
    return random.Random(1).sample(runs, min(len(runs), MAX_RUNS))


def reading(steps, size=1000):
    """A healthy run that reads a new page of `size` bytes at each step."""
    messages = [{"role": "user", "content": "Read the manual."}]
    for page in range(steps):
        messages += _step({f"call_{page}": ({"page": page}, _page(size))})
    return Run(_TOOLS, [*messages, {"role": "assistant", "content": "It is read."}])


def then_looping(run, steps, size=100):
    """The run, which then makes one call again and again, with one result of `size` bytes."""
    result = f"Error: there is no such page.\n{_page(size)}"
    loop = [message for step in range(steps) for message in _step({f"again_{step}": ({"page": -1}, result)})]
    return run._replace(messages=[*run.messages[:-1], *loop, run.messages[-1]])


def calling(calls, size=16):
    """One step with this many calls, each with arguments of `size` bytes."""
    task, end = reading(0).messages
    made = {f"call_{page}": ({"page": page, "note": _page(size)}, _page(128)) for page in range(calls)}
    return Run(_TOOLS, [task, *_step(made), end])


def searching(steps):
    """A run whose searches find nothing, so that they are embedded."""
    task, end = reading(0).messages
    searches = ({f"call_{step}": ({"query": _page(40)}, "Nothing was found.")} for step in range(steps))
    return Run(_TOOLS, [task, *(message for search in searches for message in _step(search)), end])


def pasting(size):
    """A person's second message has `size` bytes."""
    first = reading(1).messages
    return Run(_TOOLS, [*first, {"role": "user", "content": _page(size)}, first[-1]])


def with_tools(run, count):
    tools = ({"name": f"tool_{number}", "description": _page(1000)} for number in range(count))
    return run._replace(tools=[*run.tools, *({"type": "function", "function": tool} for tool in tools)])


def ending_in(text, run, index):
    """The run, with this text at the end of one message."""
    run.messages[index]["content"] += text
    return run


def answering(size):
    return Run(_TOOLS, [{"role": "user", "content": "Tell a story."}, {"role": "assistant", "content": _page(size)}])


def _step(calls):
    """`calls` has the arguments and the result of each, by its id."""
    made = [
        {"id": id_, "type": "function", "function": {"name": "read", "arguments": encode(arguments).decode()}}
        for id_, (arguments, _) in calls.items()
    ]
    results = [{"role": "tool", "tool_call_id": id_, "content": result} for id_, (_, result) in calls.items()]
    return [{"role": "assistant", "tool_calls": made}, *results]


def _page(size):
    words = _CHANCE.choices(_WORDS, k=size // 8)
    return "\n".join(" ".join(words[start : start + 8]) for start in range(0, len(words), 8))


def numbered_answers(runs):
    """{number: (run, position)} for each answer."""
    places = (
        (run, at) for run in runs for at, message in enumerate(run.messages) if at and message["role"] == "assistant"
    )
    return dict(enumerate(places))
