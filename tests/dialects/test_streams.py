"""Properties of all three readers and writers."""

import json
import random
import re

import pytest

from loopstop.dialects import DIALECTS
from loopstop.dialects.base import Amendments
from loopstop.dialects.sse import burst_after
from loopstop.guard.history.steps import Answer, Call, Role
from loopstop.guard.spending.spend import Usage
from loopstop.guard.wording.partial import mark
from tests.dialects.wire import CALLS, REPLY, STAND_INS, USER, answered, frames, meaning, passing, read, request_of
from tests.provider import Asked, Reply

FRAMINGS = {
    "LF": lambda body: body,
    "CRLF": lambda body: body.replace(b"\n", b"\r\n"),
    "CR": lambda body: body.replace(b"\n", b"\r"),
    "comments": lambda body: body.replace(b"\n\n", b"\nid: 7\n\n: data: still here\n\n\n"),
    "BOM": lambda body: b"\xef\xbb\xbf" + body,
    "no space": lambda body: body.replace(b"data: ", b"data:"),
    "data on two lines": lambda body: body.replace(b"data: {", b"data: {\ndata: "),
    "unclosed": lambda body: body.rstrip(),
}
ENDINGS = {
    "text": Answer(mark("Out of time.")),
    "call": Answer(calls=(Call("", "search", '{"query": "[loopstop] Out of time."}'),)),
}


def split(body, seed):
    places = sorted(random.Random(seed).sample(range(len(body)), seed % 60 + 1))
    return [body[start:end] for start, end in zip([0, *places], [*places, len(body)], strict=True)]


@pytest.mark.parametrize("framing", FRAMINGS)
def test_reading_depends_neither_on_framing_nor_on_splits(dialect, framing):
    body = FRAMINGS[framing](answered(dialect, streamed=True))
    bytewise = [body[index : index + 1] for index in range(len(body))]
    for chunks in ([body], bytewise, *(split(body, seed) for seed in range(40))):
        reader, given = read(request_of(dialect), *chunks)
        (answer,) = reader.answers()
        assert given == body
        assert meaning(answer) == (REPLY.text, [(call.id, call.name, call.arguments) for call in CALLS])
        assert answer.reasoning == REPLY.thinking
        assert reader.usage == Usage(input=100, output=20, cache_read=60)
        assert (reader.model, reader.ended, reader.broken) == ("m", True, False)


def test_an_unstreamed_answer_is_held_whole(dialect):
    body = answered(dialect, streamed=False)
    reader = request_of(dialect).reader(Amendments(), streamed=False)
    assert not reader.feed(body[:50]) and not reader.feed(body[50:])
    reader.close()
    assert reader.release() == body
    assert meaning(reader.answers()[0]) == meaning(read(request_of(dialect), answered(dialect, True))[0].answers()[0])
    assert reader.written > len(REPLY.text + REPLY.thinking)


def test_a_stream_that_stops_early_is_broken_and_loses_no_byte(dialect):
    body = answered(dialect, streamed=True)
    body = body[: body.index(b"call_2")]
    reader, given = read(request_of(dialect), body)
    assert reader.broken and given == body


@pytest.mark.parametrize("body", [b"", b"<html>", b"[]", b'\n \n{"error": {"message": "no"}}', b"[" * 5000])
def test_a_body_that_is_no_answer_is_broken_and_passes(dialect, stream, body):
    body = b"data: %b\n\n" % body.strip() if stream else body
    reader, given = read(request_of(dialect), body, streamed=stream)
    assert (reader.broken, reader.answers(), given) == (True, [Answer()], body)


def test_a_line_of_five_megabytes_is_read(dialect):
    text = "x" * 5_000_000
    body = answered(dialect, True, Reply(text, input_tokens=1, output_tokens=1))
    reader, given = read(request_of(dialect), *(body[start : start + 1024] for start in range(0, len(body), 1024)))
    assert given == body and reader.answers()[0].text == text
    assert (reader.written, reader.tail(3)) == (len(text), "xxx")


def test_the_tail_is_of_what_is_being_written(dialect):
    body = answered(dialect, streamed=True)
    reader = request_of(dialect).reader(Amendments(), streamed=True)
    reader.feed(body[: body.index(b" do.")])
    assert (reader.tail(8), reader.tail(99)) == ("hings to", "Two things to")


def test_the_tail_follows_a_stream_as_it_grows(dialect):
    text = "One line,\r\nthen a caf\u00e9 and a \U0001f642. " * 20
    body = answered(dialect, True, Reply(text, input_tokens=1, output_tokens=1))
    reader = request_of(dialect).reader(Amendments(), streamed=True)
    for start in range(0, len(body), 300):
        reader.feed(body[start : start + 300])
        so_far = text[: reader.written]
        assert (reader.tail(0), reader.tail(7), reader.tail(10**6)) == ("", so_far[-7:], so_far)
    assert so_far == text


@pytest.fixture
def hear(provider, make_agent, dialect):
    """Gives a body to the official SDK, and returns what it made of it and the history that it would send next."""

    async def hear(body, streamed):
        provider.script = [Reply(raw=[body])]
        agent.stream, agent.history = streamed, [USER]
        return await agent.step(), agent.history

    agent = make_agent(provider, dialect)
    return hear


def assert_understood(dialect, rendered, heard, history):
    """The SDK holds what we think it does, and a provider accepts its next request once that is scrubbed."""
    calls = [(call.id, call.name, call.arguments) for call in heard.calls]
    assert (heard.text.strip(), calls) == meaning(rendered.answer)
    assert heard.final.usage

    request = request_of(dialect, history if heard.calls else [*history, USER], max_tokens=100)
    assert request.message(1).role is Role.ASSISTANT
    assert meaning(request.message(1)) == meaning(rendered.answer)
    body = request.amend(Amendments(scrub=True), "localhost")
    assert b"_loopstop" not in body and b"Out of time" in body
    STAND_INS[dialect]().read(Asked("POST", "", {}, body, json.loads(body)))


@pytest.mark.parametrize("ending", ENDINGS)
async def test_a_stream_cut_at_any_byte_ends_as_a_valid_answer(dialect, ending, hear):
    body = answered(dialect, streamed=True)
    endings = {}
    for place in range(len(body) + 1):
        reader = request_of(dialect, stream=True).reader(Amendments(), streamed=True)
        passed = passing(reader, body[:place])
        assert b"call_1" not in passed
        rendered = reader.cut(ENDINGS[ending], Usage(100, 5))
        # Made-up ids differ each time, but their length does not.
        endings[passed, len(rendered.body)] = rendered
    assert len(endings) > 6
    for (passed, _), rendered in endings.items():
        assert_understood(dialect, rendered, *await hear(passed + rendered.body, streamed=True))


@pytest.mark.parametrize("ending", ENDINGS)
async def test_a_synthesized_answer_is_valid(dialect, stream, ending, hear):
    rendered = request_of(dialect, stream=stream).synthesize(ENDINGS[ending], Usage())
    assert_understood(dialect, rendered, *await hear(rendered.body, stream))
    reader, _ = read(request_of(dialect), rendered.body, streamed=stream)
    assert not reader.broken and reader.usage.input and reader.usage.output
    assert reader.handles == rendered.handles


@pytest.mark.parametrize(
    ("written", "ending", "expected"),
    [
        ("Two things.", "Two things.", "Two things."),
        (" Two things.", " Two things.", " Two things."),
        ("Two things.", "Two things.\n\nDone.", "Two things.\n\nDone."),
        ("[", "[loopstop] Stopped.", "[\n\n[loopstop] Stopped."),
    ],
)
def test_an_ending_repeats_no_text_and_loses_none(dialect, written, ending, expected):
    reader = request_of(dialect, stream=True).reader(Amendments(), streamed=True)
    reader.feed(answered(dialect, True, Reply(written, CALLS, input_tokens=1, output_tokens=1)))
    rendered = reader.cut(Answer(ending), Usage())
    assert read(request_of(dialect), rendered.body)[0].answers()[0] == rendered.answer == Answer(expected)


def test_text_that_was_held_with_a_call_is_not_lost():
    call = {"index": 0, "id": "a", "function": {"name": "f", "arguments": "{}"}}
    deltas = [{"role": "assistant", "content": "Hel"}, {"content": "lo", "tool_calls": [call]}, {"content": " there."}]
    reader = request_of("chat", stream=True).reader(Amendments(), streamed=True)
    passed = passing(reader, frames(*({"id": "c", "choices": [{"delta": delta}]} for delta in deltas)))
    body = passed + reader.cut(Answer("Stopped."), Usage()).body
    assert read(request_of("chat"), body)[0].answers() == [Answer("Hello there.\n\nStopped.")]


async def test_an_error_event_makes_the_sdk_raise(dialect, hear):
    request = request_of(dialect, stream=True)
    passed = passing(request.reader(Amendments(), streamed=True), answered(dialect, streamed=True))
    with pytest.raises(Exception, match="It broke off"):
        await hear(
            passed + request.dialect.keep_alive + request.error_event(502, "broke_off", "It broke off."), streamed=True
        )
    assert json.loads(DIALECTS[dialect].error_body(402, "spent", "No more."))["error"]["message"] == "No more."


PIECES = ["a", " b", "", '"', "\\", '","', "\n\n", "é", "😀", "\ud83d", "\ude00", '"text":"', "}", "{", "data:"]


@pytest.mark.parametrize("seed", range(30))
def test_a_burst_of_tokens_reads_as_its_events_do_one_by_one(dialect, seed):
    chance = random.Random(seed)
    events = []
    for event in answered(dialect, streamed=True).split(b"\n\n")[:-1]:
        events.append(event + b"\n\n")
        if token := re.search(rb'"(?:content|arguments|text|thinking|partial_json|delta)": ?("[^"]+")', event):
            pieces = chance.choices(chance.sample(PIECES, 4), k=chance.randrange(12))
            before, after = event[: token.start(1)], event[token.end(1) :]
            endings = [after] * 20 + [after[:-1] + b',"obfuscation":"x"}', b',"name":"other"' + after]
            events += [before + json.dumps(piece).encode() + chance.choice(endings) + b"\n\n" for piece in pieces]
    together, given = read(request_of(dialect), b"".join(events))
    singly, _ = read(request_of(dialect), *events)
    assert given == b"".join(events)
    assert together.answers() == singly.answers()
    assert (together.written, together.events, together.tail(50)) == (singly.written, len(events), singly.tail(50))


def test_numbers_and_padding_do_not_break_a_burst():
    event = b'data: {"sequence_number":%d,"delta":"t%d","obfuscation":"%b"}\n\n'
    first, *later = [event % (n, n, b"x" * n) for n in range(12)]
    tokens, size = burst_after(first, b"".join(later) + b"data: [DONE]\n\n")
    assert tokens == [f"t{n}" for n in range(1, 11)]
    assert size == len(b"".join(later[:10]))


@pytest.mark.parametrize("blank_line", [b"\n\n", b"\r\n\r\n"])
def test_a_burst_leaves_its_last_whole_event_to_be_read_in_full(blank_line):
    first, *later = [b'event: token\ndata: {"delta":"t%d"}%b' % (n, blank_line) for n in range(8)]
    for cut in range(1, len(later[-1])):
        tokens, size = burst_after(first, b"".join(later)[:-cut])
        assert (tokens, size) == ([f"t{n}" for n in range(1, 6)], 5 * len(first))
