"""What the scripted model is asked and what it replies, in no particular dialect."""

import hashlib
import json
import re
import uuid
from dataclasses import dataclass, field, replace
from itertools import takewhile


class RejectedError(Exception):
    """A real provider would answer 400."""


class NoThreadError(Exception):
    """Messages does not hold the thread. Clients expect that, and send it anew."""


def require(condition, message):
    if not condition:
        raise RejectedError(message)


@dataclass
class Call:
    name: str
    arguments: dict | str = field(default_factory=dict)  # a string is sent as it is
    id: str = ""  # a fresh one if not given
    custom: bool = False  # on Responses, a call of a tool that takes free text
    namespace: str = ""

    @property
    def written(self):
        return self.arguments if isinstance(self.arguments, str) else json.dumps(self.arguments)


@dataclass
class Reply:
    text: str = ""
    calls: list[Call] = field(default_factory=list)
    thinking: str = ""  # signed on Messages, a reasoning item on Responses
    input_tokens: int | None = None  # by default a quarter of the request's bytes
    output_tokens: int | None = None  # by default a quarter of the characters, and at most the request's limit
    cached_tokens: int = 0  # part of the input
    fields: dict = field(default_factory=dict)  # more fields for the answer, such as its service tier...
    usage: dict = field(default_factory=dict)  # ...and for its usage
    status: int = 200  # any other is an error with `text` as its message
    headers: dict = field(default_factory=dict)
    raw: list[bytes] | None = None  # the body, chunk by chunk, in place of all the above
    delay: float = 0.0  # seconds before the headers
    gap: float = 0.0  # seconds between events; there is one for each word
    fault: str = ""  # "stall", "reset", "end", "garbage" or "error"...
    after: int = 0  # ...once this many events are sent


@dataclass
class Said:
    """One entry of the history that the model sees."""

    role: str  # system, user, assistant or tool
    text: str = ""
    calls: list[str] = field(default_factory=list)  # ids
    answers: str = ""  # the call that a result is for


@dataclass
class Asked:
    method: str
    path: str
    headers: dict  # with names in lower case
    body: bytes
    json: dict = field(default_factory=dict)
    dialect: str = ""  # empty for any other path
    history: list[Said] = field(default_factory=list)  # with what the provider holds itself
    tools: list[str] = field(default_factory=list)  # those that the model may call
    max_output: int | None = None
    reasoners: set[str] = field(default_factory=set)  # the models whose signed or encrypted reasoning it has
    usage: dict = field(default_factory=dict)  # the input and output tokens that its answer reported
    sent: bytes = b""  # the answer's body so far
    left: bool = False  # the connection was closed before the answer ended
    socket: object = None  # the `Socket` that it came on, if any...
    held: dict = field(default_factory=dict)  # ...and the responses that live on that, with their items

    @property
    def model(self):
        return self.json.get("model")

    @property
    def is_for_opinion(self):
        return self.headers.get("x-loopstop-aside") == "opinion"

    @property
    def is_for_compaction(self):
        """Whether a Responses request asks the provider for a summary, which no script writes."""
        items = self.json.get("input")
        return isinstance(items, list) and items[-1:] == [{"type": "compaction_trigger"}]

    @property
    def is_warm_up(self):
        return self.json.get("generate") is False

    def has_read(self, text):
        return any(text in said.text for said in self.history)

    @property
    def step(self):
        """How many answers the history has."""
        return sum(said.role == "assistant" for said in self.history)

    @property
    def notices(self):
        return [notice for said in self.history for notice in re.findall(r"\[Loopstop notice\].*", said.text)]


def stubborn(tool="search", arguments=None, *, closing="I found nothing.", **reply):
    """A model that makes one call for as long as it may. With `closing=None` it never finishes."""

    def script(asked):
        if tool in asked.tools or closing is None:
            return Reply(calls=[Call(tool, arguments or {"query": "the missing report"})], **reply)
        return Reply(calls=[Call("finish", {"answer": closing})]) if "finish" in asked.tools else Reply(closing)

    return script


def diligent(steps=4, tool="read", **reply):
    """A model that reads one new page after another, and then answers."""

    def script(asked):
        if asked.step < steps and tool in asked.tools:
            return Reply(f"Next is page {asked.step}.", [Call(tool, {"page": asked.step})], **reply)
        return Reply("All pages are read.", **reply)

    return script


def declaring(script):
    """The same model, but it takes each offer to declare that it repeats on purpose."""

    def declared(asked):
        reply = script(asked)
        since_answer = takewhile(lambda said: said.role != "assistant", reversed(asked.history))
        if reply.calls and any("Repeating on purpose" in said.text for said in since_answer):
            return replace(reply, text="Repeating on purpose: the queue is not empty yet.")
        return reply

    return declared


def own_reasoning_only(asked):
    """A rule of some gateways and clouds. Anthropic and OpenAI themselves skip what a model cannot read."""
    require(asked.reasoners <= {asked.model}, "the reasoning was made by another model")


def check_order(history):
    """Every call is answered at once, and nothing else is."""
    waiting = []
    for said in history:
        if said.role == "tool":
            require(said.answers in waiting, f"no call for the result {said.answers}")
            waiting.remove(said.answers)
        else:
            require(not waiting, f"no result for the calls {waiting}")
            waiting = list(said.calls)
    require(not waiting, f"no result for the calls {waiting}")


def fresh_id(kind):
    return f"{kind}_{uuid.uuid4().hex}"


def digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def words(text):
    return re.findall(r"\s*\S+|\s+", text)


def text_in(content):
    if isinstance(content, list):
        return "\n".join(part.get("text", "") for part in content)
    return content or ""


def event(data, named=True):
    name = f"event: {data['type']}\n" if named else ""
    return f"{name}data: {json.dumps(data)}\n\n".encode()
