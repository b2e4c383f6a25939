"""The runs that are played: recorded ones from a corpus, and made-up ones of a chosen shape."""

import gzip
import random
import string
from typing import NamedTuple

from msgspec.json import decode, encode

MAX_RUNS = 100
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
    chance = random.Random(steps)
    words = ["".join(chance.choices(string.ascii_lowercase, k=7)) for _ in range(5000)]
    messages = [{"role": "user", "content": "Read the manual."}]
    for page in range(steps):
        call = {"name": "read", "arguments": encode({"page": page}).decode()}
        text = "\n".join(" ".join(chance.choices(words, k=8)) for _ in range(size // 64))
        messages.append(
            {"role": "assistant", "tool_calls": [{"id": f"call_{page}", "type": "function", "function": call}]}
        )
        messages.append({"role": "tool", "tool_call_id": f"call_{page}", "content": text})
    return Run(_TOOLS, [*messages, {"role": "assistant", "content": "It is read."}])


def talking(tokens):
    """One question, and an answer of this many tokens."""
    text = "".join(random.Random(tokens).choices(string.ascii_lowercase + "     ", k=4 * tokens))
    return Run(_TOOLS, [{"role": "user", "content": "Tell a story."}, {"role": "assistant", "content": text}])


def numbered_answers(runs):
    """{number: (run, position)} for each answer."""
    places = (
        (run, at) for run in runs for at, message in enumerate(run.messages) if at and message["role"] == "assistant"
    )
    return dict(enumerate(places))
