import pytest

from loopstop.dialects.base import Amendments
from loopstop.guard.history.steps import Call, Result, Role
from loopstop.guard.spending.spend import Usage
from loopstop.guard.wording.partial import mark
from tests.dialects.wire import USER, amended, frames, read, request_of

CALL = {"type": "tool_use", "id": "a", "name": "f", "input": {"x": 1}}
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": "none", "is_error": True}
NOTICE = {"type": "text", "text": "Mind."}


def turn(role, *blocks):
    return {"role": role, "content": list(blocks)}


def test_results_and_the_text_beside_them_are_one_message():
    message = request_of("messages", [turn("user", RESULT, NOTICE)]).message(0)
    assert (message.role, message.results, message.text) == (Role.TOOL, (Result("a", "none", True),), "Mind.")


def test_only_the_clients_tools_count():
    tools = [{"type": "web_search_20250305", "name": "web_search"}, {"type": "bash_20250124", "name": "bash"}]
    assert [tool.name for tool in request_of("messages", tools=tools).tools()] == ["bash"]


def test_a_call_inside_message_start_is_held():
    reader = request_of("messages").reader(Amendments(), streamed=True)
    assert not reader.feed(frames({"type": "message_start", "message": {"content": [CALL]}}))
    assert reader.answers()[0].calls == (Call("a", "f", '{"x":1}'),)


def test_a_server_tool_is_no_call_and_is_not_held():
    start = {"type": "content_block_start", "index": 0, "content_block": CALL | {"type": "server_tool_use"}}
    reader = request_of("messages").reader(Amendments(), streamed=True)
    assert reader.feed(frames(start)) and reader.take() == frames(start) and not reader.answers()[0].calls


def test_later_usage_replaces_only_what_it_names():
    start = {"type": "message_start", "message": {"usage": {"input_tokens": 5, "cache_read_input_tokens": 70}}}
    delta = {
        "type": "message_delta",
        "usage": {"input_tokens": 30, "cache_read_input_tokens": None, "output_tokens": 9},
    }
    assert read(request_of("messages"), frames(start, delta))[0].usage == Usage(100, 9, cache_read=70)


def test_a_notice_follows_the_results_and_leaves_a_system_message_last():
    history = [USER, turn("assistant", CALL), turn("user", RESULT), {"role": "system", "content": "Be brief."}]
    messages = amended(request_of("messages", history), notices=((4, "Mind."),))["messages"]
    assert messages == [*history[:2], turn("user", RESULT, NOTICE), history[3]]


def test_a_notice_waits_while_the_providers_code_awaits_a_result():
    history = [USER, turn("assistant", CALL | {"caller": {"type": "code_execution_20250825"}}), turn("user", RESULT)]
    assert amended(request_of("messages", history), notices=((3, "Mind."),))["messages"] == history
    later = [*history, turn("assistant", CALL), turn("user", RESULT)]
    messages = amended(request_of("messages", later), notices=((3, "Mind."),))["messages"]
    assert messages == [*later[:4], turn("user", RESULT, NOTICE)]


@pytest.mark.parametrize(("limit", "budget"), [(5000, 4000), (3000, 1500), (1100, 1024), (1024, None)])
def test_the_thinking_budget_stays_below_the_limit(limit, budget):
    request = request_of("messages", max_tokens=8000, thinking={"type": "enabled", "budget_tokens": 4000})
    body = amended(request, max_output=limit)
    assert (body["max_tokens"], body.get("thinking", {}).get("budget_tokens")) == (limit, budget)


def test_adaptive_thinking_is_left_alone():
    request = request_of("messages", max_tokens=8000, thinking={"type": "adaptive"})
    assert amended(request, max_output=10)["thinking"] == {"type": "adaptive"}


def test_scrubbing_drops_what_a_cut_left_unfinished_and_nothing_else():
    unsigned, searching = {"type": "thinking", "thinking": "Hm", "signature": ""}, CALL | {"type": "server_tool_use"}
    ending = {"type": "text", "text": mark("Out of time.")}
    healthy = [USER, turn("assistant", unsigned, CALL), turn("user", RESULT), turn("assistant", NOTICE, searching)]
    healthy += [USER, turn("assistant", unsigned, searching, NOTICE | {"text": "It prints [loopstop]."}), USER]
    history = [*healthy, turn("assistant", unsigned, searching, ending), USER, turn("assistant", unsigned, ending)]
    messages = amended(request_of("messages", history), scrub=True)["messages"]
    assert messages == [*healthy, turn("assistant", unsigned, ending), USER, turn("assistant", ending)]
