import json
import random

import pytest

from loopstop.guard.progress.assessments import CallOutcome
from loopstop.mcp.http.outbox import fields_of, with_data
from loopstop.mcp.messages import RpcMessage, error_result, joined, parse
from loopstop.mcp.outcomes import outcome_of_response
from loopstop.mcp.stdio.pipes import LineSplitter
from tests.mcp import wire


def error(code, text):
    return {"id": 1, "error": {"code": code, "message": text}}


@pytest.mark.parametrize(
    ("response", "outcome"),
    [
        (wire.result(1), CallOutcome.OK),
        (wire.result(1, wire.OUTAGE), CallOutcome.OK),  # the tool worked, and this is what it found
        (wire.outage(1), CallOutcome.OUTAGE),
        (wire.result(1, "connect ECONNREFUSED 127.0.0.1:5432", is_error=True), CallOutcome.OUTAGE),
        (wire.result(1, "No such issue", is_error=True), CallOutcome.FAILURE),
        (wire.result(1, "1 failed: test_connect timed out", is_error=True), CallOutcome.FAILURE),
        (wire.response(1, isError=True, content=[7, {"type": "image"}]), CallOutcome.FAILURE),
        (error(-32603, "Request timed out"), CallOutcome.OUTAGE),
        (error(-32602, "request timeout must be a number"), CallOutcome.FAILURE),
        (wire.response(1, resultType="input_required"), None),
        (wire.response(1, task={"taskId": "a"}), CallOutcome.OK),
    ],
)
def test_a_response_has_the_outcome_that_the_guard_would_give_it(response, outcome):
    assert outcome_of_response(RpcMessage(wire.line(response))) is outcome


@pytest.mark.parametrize("value", [b"NaN", b'"\\ud83d"', b'"\xff"', b"1e999", b"0.10000000000000000001"])
@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf", b" "])
def test_a_message_that_only_a_lenient_parser_takes_is_still_read(start, value):
    message = RpcMessage(
        b'%b{"id":1,"method":"tools/call","params":{"name":"a","arguments":{"x":%b}}}\r\n' % (start, value)
    )
    assert message.is_call
    assert message.with_id("b").id == "b"


def test_another_id_leaves_the_rest_as_it_was_written():
    params = b'{"name": "a", "arguments": {"price": 1.10, "big": 123456789012345678901234567890}}'
    assert params in RpcMessage(b'{"id":1,"method":"tools/call","params":%b}' % params).with_id("b").data


def test_each_kind_of_call_gets_a_failure_that_its_client_accepts():
    def failure(request):
        return json.loads(error_result(RpcMessage(wire.line(request)), "No.").data)

    assert failure(wire.call(1)) == wire.result(1, "No.", is_error=True)
    assert failure(wire.call(1, meta=wire.STATELESS))["result"]["resultType"] == "complete"
    assert failure(wire.request(1, "tools/call", name="a", task={}))["error"]["message"] == "No."


def test_no_bytes_make_the_parser_fail():
    chance = random.Random(1)
    samples = [wire.line(each) for each in (wire.call(1), wire.outage("a"), [wire.call(1), 2], wire.listing(1, a=None))]
    scraps = [b"", b"null", b"[]", b"{}", b'"', b"\xff", b"[" * 5000, b"9" * 5000, b"true", b"\\u", b"-1.5"]
    for _ in range(3000):
        data = chance.choice(samples)
        start = chance.randrange(len(data))
        data = data[:start] + chance.choice(scraps) + data[start + chance.randrange(12) :]
        parsed = parse(data)
        assert joined(data, parsed, [*parsed]) is data
        for message in parsed:
            outcome_of_response(message)
            if message.id is not None:
                assert message.with_id(7).id == 7


def test_lines_are_the_same_wherever_the_stream_is_cut():
    chance = random.Random(2)
    for _ in range(200):
        lines = [b"x" * chance.randrange(60) + chance.choice([b"\n", b"\r\n"]) for _ in range(6)] + [b"last"]
        stream, splitter, split = b"".join(lines), LineSplitter(most=40), []
        while stream:
            size = chance.randrange(1, 90)
            split += splitter.feed(stream[:size])
            stream = stream[size:]
        split += splitter.feed(b"")
        assert [None if isinstance(line, RpcMessage) else line for line in split] == [
            None if len(line) > 40 else line for line in lines
        ]


@pytest.mark.parametrize(
    ("template", "id", "method"),
    [
        ('{"jsonrpc":"2.0","id":7,"result":{"id":1,"text":"%s"}}', 7, ""),
        ('{"result":{"text":"%s","id":1},"jsonrpc":"2.0","id":"a\\"b"}\r', 'a"b', ""),
        ('{"method": "tools/call", "params": {"text": "%s"}, "jsonrpc": "2.0", "id": 7}', 7, "tools/call"),
        ('{"method":"notifications/message","params":{"text":"%s","id":1}}', None, "notifications/message"),
        ("%s", None, ""),
    ],
)
def test_an_oversized_line_is_known_by_its_ends(template, id, method):
    data, splitter = (template % ("x" * 9000)).encode() + b"\n", LineSplitter(most=4000)
    [line] = [line for start in range(0, len(data), 7) for line in splitter.feed(data[start : start + 7])]
    assert (line.id, line.method) == (id, method)


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
def test_an_event_keeps_its_fields_when_its_data_is_replaced(end):
    event = end.join([b"id: 4", b"event: message", b"data: {", b"data: }", b"retry:20", b"", b""])
    assert [fields_of(event)[name] for name in (b"id", b"retry", b"data")] == [b"4", b"20", b" {\n }"]
    assert with_data(event, b"[\n1]\n") == b"id: 4\nevent: message\nretry:20\ndata: [ 1]\n\n"
