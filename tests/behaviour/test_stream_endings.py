"""Every ending of a stream, wherever the provider's reads divide it, as the official SDKs put it together."""

import json
import random
from collections import deque

import anthropic
import openai
import pytest

from loopstop.guard.steering import Steering
from loopstop.proxy.http.upstream import HttpReply
from tests.dialects.wire import answered
from tests.provider import DIALECTS, Call, Reply
from tests.provider.clouds import chunk, events_in

TEXT = "First half. Second half."
READ = Call("read", {"page": 1}, "call_read")
SEARCH = Call("search", {"query": "report"}, "call_search")
TOOLS = {"read": lambda _: "A page.", "search": lambda _: "Error: no such index."}
FINISH = Call("finish", {"answer": "Found."}, "call_finish")


@pytest.fixture(params=[*DIALECTS, "bedrock"])
def dialect(request):
    return request.param


def events_of(dialect, text=TEXT, calls=()):
    body = answered(
        "messages" if dialect == "bedrock" else dialect,
        True,
        Reply(text, list(calls), input_tokens=30, output_tokens=20),
    )
    return [event + b"\n\n" for event in body.split(b"\n\n")[:-1]]


@pytest.fixture
def at_every_split(provider, make_agent, dialect, monkeypatch):
    """Yields an agent and what it heard or raised, for each way to divide the events between two reads.

    `before` is what the model answers up to then, and `after` what it answers if it is asked again.
    """
    read, sizes = HttpReply.read, deque()

    async def read_divided(reply, most=None):
        """TCP may join or divide any writes, so the division is made where the proxy reads."""
        if not (sizes and (b"x-divided", b"yes") in reply.headers):
            return await read(reply, most)
        data, size = b"", sizes.popleft()
        while len(data) < size:
            data += await read(reply, size - len(data))
        return data

    monkeypatch.setattr(HttpReply, "read", read_divided)

    async def at_every_split(proxy, events, before=(), after=()):
        events, chance = [*map(chunk, events)] if dialect == "bedrock" else events, random.Random(1)
        for split in range(1, len(events) + 1):
            replies = deque([*before, Reply(raw=[b"".join(events)], headers={"x-divided": "yes"}), *after])
            provider.script = lambda _, replies=replies: replies.popleft()
            sizes.clear()
            inside = chance.randrange(len(events[split])) if dialect == "bedrock" and events[split:] else 0
            sizes.append(sum(map(len, events[:split])) + inside)
            agent = make_agent(proxy, dialect, stream=True, tools=TOOLS, headers={"x-loopstop-session": str(split)})
            received = record_body(agent)
            agent.say("Find the report.")
            for _ in before:
                await agent.step()
            try:
                heard = await agent.step()
            except (openai.APIError, anthropic.APIError) as error:
                heard = error
            assert not sizes
            assert_well_formed(dialect, received)
            yield split == len(events), heard

    return at_every_split


def record_body(agent):
    """A buffer that holds the body of the agent's latest response."""
    received = bytearray()

    async def record(response):
        received[:] = await response.aread()

    agent.http.event_hooks["response"].append(record)
    return received


def assert_well_formed(dialect, body):
    events = [json.loads(line[6:]) for line in bytes(body).splitlines() if line.startswith(b"data: {")]
    if dialect == "bedrock" and not body.startswith(b"{"):
        events, dialect = events_in(body), "messages"
    if dialect == "responses":
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
    if dialect == "messages" and events and events[-1]["type"] != "error":
        starts, stops = (
            [event["index"] for event in events if event["type"] == f"content_block_{edge}"]
            for edge in ("start", "stop")
        )
        assert starts == stops == list(range(len(starts)))
        assert [event["type"] for event in events].count("message_start") == 1


def names(heard):
    return [call.name for call in heard.calls]


async def test_a_healthy_answer_passes(proxy, at_every_split, dialect):
    async for _, heard in at_every_split(proxy, events_of(dialect, calls=[READ])):
        assert (heard.text, heard.calls) == (TEXT, [READ])


async def test_a_substitute_keeps_the_text_and_the_agents_own_calls(start_proxy, at_every_split, dialect):
    proxy = await start_proxy(policy={"contract": "always"})
    async for _, heard in at_every_split(proxy, events_of(dialect, calls=[READ, FINISH])):
        assert (heard.text, heard.calls) == (TEXT, [READ])


async def test_a_finish_follows_the_text(start_proxy, at_every_split, dialect):
    proxy = await start_proxy(policy={"contract": "always"})
    async for is_one_read, heard in at_every_split(proxy, events_of(dialect, calls=[FINISH])):
        assert heard.text == f"{TEXT}\n\nFound." or (is_one_read and heard.text == "Found.")
        assert not heard.calls


async def test_a_stop_follows_the_text(start_proxy, at_every_split, dialect):
    proxy = await start_proxy(policy={"run": {"tool_calls": 1}})
    async for is_one_read, heard in at_every_split(proxy, events_of(dialect, calls=[READ, SEARCH])):
        assert heard.text.startswith(f"{TEXT}\n\n[loopstop]") or (is_one_read and heard.text.startswith("[loopstop]"))
        assert not heard.calls


@pytest.mark.parametrize(
    ("run", "word"), [({"tokens": 1500}, "x" * 6000), ({}, "again-" * 6000)], ids=["budget", "babble"]
)
async def test_a_cut_follows_the_text(start_proxy, at_every_split, dialect, run, word):
    text = f"{TEXT} {word} {word}"
    # The stream has no end, as the model is still writing.
    events = events_of(dialect, text)
    events = events[: max(at for at, event in enumerate(events) if word.encode() in event and b"delta" in event) + 1]
    async for _, heard in at_every_split(await start_proxy(policy={"run": run}), events):
        written, _, _ = heard.text.partition("\n\n[loopstop]")
        assert written != heard.text and written.startswith(f"{TEXT} {word}") and text.startswith(written)


async def test_a_refused_answer_leaves_no_trace(start_proxy, at_every_split, dialect):
    proxy = await start_proxy(policy={"tools": {"search": {"attempts": 1}}})
    before, after = [Reply(calls=[Call(SEARCH.name, SEARCH.arguments)])], [Reply("Another way.", [READ])]
    async for _, heard in at_every_split(proxy, events_of(dialect, calls=[SEARCH]), before, after):
        assert (heard.action, heard.text, heard.calls) == ("refusal", "Another way.", [READ])


async def test_a_second_answer_continues_a_stream_that_has_begun(start_proxy, at_every_split, dialect, monkeypatch):
    monkeypatch.setattr(Steering, "_may_refuse", lambda _: False)  # so that the refusal comes unforeseen
    proxy = await start_proxy(policy={"tools": {"search": {"attempts": 1}}})
    before, after = [Reply(calls=[Call(SEARCH.name, SEARCH.arguments)])], [Reply("Another way.", [READ])]
    async for is_one_read, heard in at_every_split(proxy, events_of(dialect, calls=[SEARCH]), before, after):
        assert heard.text == f"{TEXT}\n\nAnother way." or (is_one_read and heard.text == "Another way.")
        assert heard.calls == [READ]


async def test_a_stream_that_ends_inside_a_call_is_an_error(proxy, at_every_split, dialect):
    events = events_of(dialect, calls=[READ])
    events = events[: next(at for at, event in enumerate(events) if b"call_read" in event) + 2]
    async for _, heard in at_every_split(proxy, events):
        assert "ended inside a tool call" in str(heard)


async def test_a_stop_as_an_error_follows_the_events_that_passed(start_proxy, at_every_split, dialect):
    proxy = await start_proxy(policy={"run": {"tool_calls": 1}, "on_stop": "error"})
    async for _, heard in at_every_split(proxy, events_of(dialect, calls=[READ, SEARCH])):
        assert isinstance(heard, Exception) and "[loopstop]" in str(heard)
