"""Huge JSON is read in pieces, with the same result. Here a hundred bytes count as huge."""

import json
import random

import pytest

from loopstop.dialects import DIALECTS, codec, pieces

CHARACTERS = ["a", "bcdefgh", " ", "\n", '"', "\\", "é", "한", "😀", "\0"]
DAMAGE = [b"", b"\xff", b"\xf0\x9f", rb"\ud83d", rb"\ude00", rb"\x", rb"\ud8", rb"\ud8\\", b'"', b"\n"]


@pytest.fixture
def both_ways(monkeypatch):
    def results(work):
        whole = work()
        with monkeypatch.context() as patch:
            patch.setattr(pieces, "PIECE", 50)
            patch.setattr(codec, "HUGE", 100)
            return whole, work()

    return results


def text_of(seed, length=300):
    return "".join(random.Random(seed).choices(CHARACTERS, k=length))


@pytest.mark.parametrize("escaped", [True, False])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_value_is_the_same_wherever_the_pieces_end(both_ways, escaped, damage):
    for seed in range(50):
        text = text_of(seed)
        value = [text, {"id": text_of(seed, seed), text: [1, None, {"more": f"{text}!{text}"}]}]
        written = json.dumps(value, ensure_ascii=escaped).encode().replace(b"!", damage or b"!")
        whole, in_pieces = both_ways(lambda: (codec.value_of(written), codec.mend(written)))  # noqa: B023
        assert in_pieces == whole
        assert damage or whole[0] == value


@pytest.mark.parametrize("dialect", ["chat", "messages"])
def test_messages_and_their_digest_are_the_same(both_ways, dialect):
    call = {"id": "call_1", "function": {"name": "read", "arguments": text_of(1)}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": text_of(2)}]},
        {"role": "assistant", "content": text_of(3), "tool_calls": [call]},
        {"role": "assistant", "content": text_of(4), "tool_calls": "none"},
    ]

    def read():
        request = DIALECTS[dialect].read("", json.dumps({"model": "m", "messages": messages}).encode())
        return [request.message(index) for index in range(3)], request.prefix(3)

    whole, in_pieces = both_ways(read)
    assert in_pieces == whole
    assert whole[0][0].text == text_of(2)


def test_a_field_that_is_given_twice_is_read_the_same(both_ways):
    body = b'{"messages":[{"role":5,"role":"user","content":"%b"}]}' % (b"word " * 100)
    whole, in_pieces = both_ways(lambda: DIALECTS["chat"].read("", body).message(0))
    assert in_pieces == whole
