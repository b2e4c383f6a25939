"""The history that a WebSocket's events leave."""

import json

from loopstop.dialects.responses.websocket import History, history_after, shortened

ASKED = b'{"role":"user","content":"Hello."}'
CALL = {"type": "function_call", "call_id": "call_1", "name": "read", "arguments": "{}"}


def items_after(streamed, **response):
    events = [{"type": "response.output_item.done", "item": item} for item in streamed]
    events.append({"type": "response.completed", "response": {"id": "resp_1", "status": "completed"} | response})
    history = history_after(ASKED, [json.dumps(event).encode() for event in events])
    return history and json.loads(b"[%b]" % history.items)[1:]


def test_items_that_the_last_event_leaves_out_are_kept():
    assert items_after([CALL], output=[]) == items_after([], output=[CALL]) == [CALL]


def test_a_failed_response_leaves_none():
    assert items_after([CALL], status="failed") is None


def test_reasoning_that_could_not_be_sent_again_is_left_out():
    answer = [{"type": "reasoning", "id": "rs_1", "summary": []}, CALL | {"id": "fc_1"}]
    assert items_after(answer, store=False) == [CALL]
    assert items_after(answer, store=True) == answer


def test_a_request_is_shortened_only_by_what_it_begins_with():
    items = b'%b,{"role":"user","content":"Cut \\ud83d"}' % ASKED
    body = b'{"input":[%b]}' % items
    short = {"input": [{"role": "user", "content": "Cut \ud83d"}], "previous_response_id": "resp_1"}
    assert json.loads(shortened(body, items, History("resp_1", ASKED))) == short
    assert shortened(body, items, History("resp_1", ASKED.replace(b"Hello", b"Other"))) is body
