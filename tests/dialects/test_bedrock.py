"""Bedrock's paths and binary streams, without a socket. botocore reads what the client would get."""

import json
import random

import pytest

from loopstop.dialects import DIALECTS, dialect_at
from loopstop.dialects.base import Amendments, UnreadableError
from loopstop.guard.history.steps import Answer
from loopstop.guard.spending.spend import Usage
from tests.dialects.wire import USER, answered, meaning, passing, read
from tests.provider import Call, Reply
from tests.provider.clouds import MODELS, chunk, events_in, frame

BEDROCK = DIALECTS["bedrock"]
PROFILE = "arn:aws:bedrock:us-east-1:123456789012:application-inference-profile/abc123"
BODY = json.dumps({"anthropic_version": "bedrock-2023-05-31", "max_tokens": 9, "messages": [USER]}).encode()
REQUEST = BEDROCK.read(f"/model/{MODELS['bedrock']}/invoke-with-response-stream", BODY)


def stream_of(reply):
    return b"".join(map(chunk, answered("messages", True, reply).split(b"\n\n")[:-1]))


def made_up_reply(seed):
    chance = random.Random(seed)
    thinking, text, query = (" ".join(chance.choices(["a", "é", '"', "🙂"], k=chance.randrange(3))) for _ in range(3))
    calls = [Call("search", {"query": query}, "toolu_1")][: chance.randrange(2)]
    return Reply(text, calls, thinking, input_tokens=30, output_tokens=20)


def text_of(events):
    return "".join(event.get("delta", {}).get("text", "") for event in events)


@pytest.mark.parametrize("seed", range(6))
def test_every_ending_is_right_wherever_a_stream_is_split(seed):
    reply = made_up_reply(seed)
    stream = stream_of(reply)
    for split in range(len(stream) + 1):
        reader, received = read(REQUEST, stream[:split], stream[split:])
        assert (received, reader.broken, reader.usage.output) == (stream, False, 20)
        assert meaning(reader.answers()[0]) == (reply.text, [(c.id, c.name, c.arguments) for c in reply.calls])

    chance = random.Random(seed)
    for split in chance.sample(range(len(stream) + 1), 80):
        reader, first = REQUEST.reader(Amendments(), True), chance.randint(0, split)
        passed = passing(reader, stream[:first]) + passing(reader, stream[first:split])
        assert events_in(passed + REQUEST.error_event(502, "broke_off", "No."))[-1] == {"type": "error"}

        events = events_in(passed + reader.cut(Answer("[loopstop]"), Usage(1, 1)).body)
        kinds = [event["type"] for event in events]
        assert (kinds[0], kinds.count("message_start"), kinds[-1]) == ("message_start", 1, "message_stop")
        assert kinds.count("content_block_start") == kinds.count("content_block_stop")
        assert "tool_use" not in json.dumps(events)
        assert text_of(events).endswith("[loopstop]")
        assert reply.text.startswith(text_of(events).removesuffix("[loopstop]").strip())


def test_a_stream_that_comes_byte_by_byte_is_read():
    stream = stream_of(Reply("One two.", input_tokens=30, output_tokens=20))
    reader, received = read(REQUEST, *(stream[at : at + 1] for at in range(len(stream))))
    assert (received, reader.answers()[0].text) == (stream, "One two.")


def test_a_damaged_stream_passes_as_it_is():
    stream, chance = stream_of(made_up_reply(0)), random.Random(0)
    for _ in range(300):
        at, split = chance.randrange(len(stream)), chance.randrange(len(stream))
        damaged = stream[:at] + chance.randbytes(chance.randrange(3)) + stream[at + chance.randrange(40) :]
        assert read(REQUEST, damaged[:split], damaged[split:])[1] == damaged


def test_an_exception_breaks_an_answer_and_an_unknown_event_does_not():
    stream = stream_of(made_up_reply(0))
    assert read(REQUEST, frame("throttlingException", {"message": "Slow down."}, "exception"), stream)[0].broken
    assert not read(REQUEST, frame("novelty", {}), stream)[0].broken


def test_another_makers_model_is_not_read_as_claude():
    assert dialect_at("/model/us.amazon.nova-pro-v1:0/invoke") is None
    assert BEDROCK.read(f"/model/{PROFILE}/invoke", BODY).model == PROFILE
    with pytest.raises(UnreadableError):
        BEDROCK.read(f"/model/{PROFILE}/invoke", json.dumps({"messages": [USER]}).encode())


def test_a_rescuer_is_not_sent_the_betas_that_it_lacks():
    body = json.loads(BODY) | {"anthropic_beta": ["context-1m-2025-08-07", "effort-2025-11-24"]}
    request = BEDROCK.read(f"/model/{MODELS['bedrock']}/invoke", json.dumps(body).encode())
    sent = request.amend(Amendments(model="us.anthropic.claude-opus-4-5-20251101-v1:0"), "host")
    assert json.loads(sent) == body | {"anthropic_beta": ["effort-2025-11-24"]}
