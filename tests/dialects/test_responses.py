import json

import pytest

from loopstop.dialects.base import Amendments
from loopstop.guard.history.steps import Answer, Role
from loopstop.guard.spending.spend import Usage
from tests.dialects.wire import USER, amended, frames, read, request_of

CALL = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}
OUTPUT = {"type": "function_call_output", "call_id": "a", "output": "a secret"}
MESSAGE = {"type": "message", "id": "msg_1", "role": "assistant", "content": [{"type": "output_text", "text": "Hi."}]}
STOP = Answer("[loopstop] Stopped.")


def done(index, item):
    return {"type": "response.output_item.done", "output_index": index, "item": item}


def test_the_items_of_one_answer_are_one_message():
    reasoning = {"type": "reasoning", "summary": [{"text": "Hm."}]}
    request = request_of("responses", [USER, reasoning, MESSAGE, CALL, CALL, OUTPUT, OUTPUT])
    answer = request.message(1)
    assert [request.message(index).role for index in range(len(request))] == ["user", "assistant", "tool", "tool"]
    assert (answer.reasoning, answer.text, len(answer.calls)) == ("Hm.", "Hi.", 2)


def test_an_input_that_is_a_string_is_the_start_of_later_ones():
    later = request_of("responses", [{"type": "message"} | USER, CALL, OUTPUT])
    assert request_of("responses", USER["content"]).prefix(1) == later.prefix(1)


def test_text_sent_by_reference_names_its_item():
    references = [{"type": "item_reference", "id": "rs_1"}, {"id": "msg_1"}]
    assert request_of("responses", [USER, *references, CALL]).message(1).reference == "msg_1"


@pytest.mark.parametrize(
    ("call", "output", "tool", "failed"),
    [
        ({"type": "custom_tool_call", "name": "sql", "input": "END"}, {"output": "said"}, "sql", False),
        ({"type": "local_shell_call", "action": {"command": ["ls"]}}, {"output": "said"}, "local_shell", False),
        (
            {"type": "shell_call", "action": {"commands": ["ls"]}},
            {"output": [{"stdout": "said", "outcome": {"type": "exit", "exit_code": 2}}]},
            "shell",
            True,
        ),
        (
            {"type": "apply_patch_call", "operation": {"path": "a.py"}},
            {"output": "said", "status": "failed"},
            "apply_patch",
            True,
        ),
        (
            {"type": "computer_call", "action": {"type": "click"}},
            {"output": {"type": "computer_screenshot", "image_url": "data:,"}},
            "computer",
            False,
        ),
    ],
)
def test_every_kind_of_call_is_held_and_matched_with_its_result(call, output, tool, failed):
    call, output = call | {"call_id": "a"}, output | {"type": call["type"] + "_output", "call_id": "a"}
    request = request_of("responses", [USER, call, output])
    reader = request.reader(Amendments(), streamed=True)
    assert not reader.feed(frames(done(0, call)))
    (planned,), (result,) = reader.answers()[0].calls, request.message(2).results
    assert (planned,) == request.message(1).calls
    assert (planned.tool, result.call_id, result.flagged) == (tool, "a", failed)
    assert result.text.startswith(("said", "[screenshot "))


def test_a_shell_that_the_provider_runs_is_part_of_the_answer():
    call = {"type": "shell_call", "call_id": "a", "environment": {"type": "container_reference"}}
    request = request_of("responses", [USER, call, {"type": "shell_call_output", "call_id": "a"}, MESSAGE])
    assert (len(request), request.message(1).role, request.message(1).calls) == (2, Role.ASSISTANT, ())


def test_streamed_items_count_where_the_final_output_is_empty():
    completed = {"type": "response.completed", "response": {"id": "resp_1", "output": []}}
    reader, _ = read(request_of("responses", conversation={"id": "conv_1"}), frames(done(0, MESSAGE), completed))
    assert (reader.answers(), reader.handles) == ([Answer("Hi.")], ("resp_1", "msg_1", "conv_1"))


def test_a_queued_response_is_pending():
    body = json.dumps({"id": "resp_1", "status": "queued", "output": []}).encode()
    reader, _ = read(request_of("responses", background=True), body, streamed=False)
    assert (reader.pending, reader.broken, reader.handles) == (True, False, ("resp_1",))


def test_the_output_limit_is_at_least_sixteen():
    assert amended(request_of("responses"), max_output=3)["max_output_tokens"] == 16


def going_on_from(request, earlier=b""):
    rendered = request.synthesize(STOP, Usage())
    following = request_of("responses", "Go on.", previous_response_id=rendered.handles[0])
    return following, request.detour(earlier, rendered.answer)


def test_detours_add_up_until_the_provider_answers_again():
    second, detour = going_on_from(request_of("responses", [OUTPUT], previous_response_id="resp_1"))
    third, detour = going_on_from(second, detour.whole)
    body = amended(third, detour=detour.whole)
    assert body["previous_response_id"] == "resp_1"
    assert [item.get("content", item) for item in body["input"]] == [OUTPUT, STOP.text, "Go on.", STOP.text, "Go on."]


def test_the_lasting_detour_has_the_awaited_results_and_no_text():
    own = [CALL | {"call_id": "b"}, OUTPUT | {"call_id": "b"}]
    following, detour = going_on_from(request_of("responses", [OUTPUT, USER, *own], previous_response_id="resp_1"))
    assert b"secret" not in detour.lasting and b"report" not in detour.lasting
    assert [item.get("call_id") for item in amended(following, detour=detour.lasting)["input"]] == ["a", None, None]


def test_a_made_up_id_never_reaches_the_provider_even_without_a_detour():
    following, _ = going_on_from(request_of("responses"))
    assert "previous_response_id" not in amended(following)
    output = json.loads(request_of("responses").synthesize(STOP, Usage()).body)["output"]
    body = amended(request_of("responses", [USER, *output, USER]))
    assert body["input"] == [USER, {"role": "assistant", "content": STOP.text}, USER]


def test_an_aside_stays_out_of_the_stored_conversation():
    body = amended(request_of("responses", [OUTPUT], conversation="conv_1"), aside=True)
    assert body == {"model": "m", "input": [{"role": "user", "content": "a secret"}], "store": False}
