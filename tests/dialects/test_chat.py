import json

import pytest

from loopstop.dialects.base import Tool
from loopstop.dialects.quirks import rejects_usage_option
from loopstop.guard.history.steps import Answer, Call, Result
from loopstop.guard.spending.spend import Usage
from tests.dialects.wire import USER, amended, frames, read, request_of

CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
HISTORY = [USER, {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "tool_call_id": "a", "content": "none"}]
USAGE = {"prompt_tokens": 9, "completion_tokens": 2}


def chunk(finish_reason=None, **delta):
    return {"id": "c", "model": "m", "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def piece(index=None, id=None, name=None, arguments=None):
    return {"index": index, "id": id, "function": {"name": name, "arguments": arguments}}


ONE = [Call("a", "f", '{"x":1}')]
TWO = [*ONE, Call("b", "f", '{"x":2}')]
DEVIATIONS = {
    "whole in one chunk": ([[piece(0, "a", "f", '{"x":1}')]], ONE),
    "two in one chunk": ([[piece(0, "a", "f", '{"x":1}'), piece(1, "b", "f", '{"x":2}')]], TWO),
    "no index": ([[piece(None, "a", "f", '{"x":1}')], [piece(None, "b", "f", '{"x"')], [piece(arguments=":2}")]], TWO),
    "first index 1": ([[piece(1, "a", "f")], [piece(1, arguments='{"x":1}')]], ONE),
    "index reused": ([[piece(0, "a", "f", '{"x":1}')], [piece(0, "b", "f", '{"x":2}')]], TWO),
    "id and name repeated": ([[piece(0, "a", "f", '{"x"')], [piece(0, "a", "f", ":1}")]], ONE),
    "id blank later": ([[piece(0, "a", "f", '{"x"')], [piece(0, "", "", ":1}")]], ONE),
    "interleaved": (
        [[piece(0, "a", "f"), piece(1, "b", "f")], [piece(1, arguments='{"x":2}')], [piece(0, arguments='{"x":1}')]],
        TWO,
    ),
    "no ids": ([[piece(0, None, "f", "{}")], [piece(0, None, "g", "{}")]], [Call("", "f", "{}"), Call("", "g", "{}")]),
    "arguments as an object": ([[piece(0, "a", "f", {"x": 1})]], ONE),
    "no arguments": ([[piece(0, "a", "f")]], [Call("a", "f", "{}")]),
    "broken arguments": ([[piece(0, "a", "f", '{"x": "un')]], [Call("a", "f", '{"x": "un')]),
    "custom": ([[{"index": 0, "id": "a", "custom": {"name": "sql", "input": "END"}}]], [Call("a", "sql", "END")]),
}


@pytest.mark.parametrize("deviation", DEVIATIONS)
def test_calls_are_assembled(deviation):
    deltas, calls = DEVIATIONS[deviation]
    reader, _ = read(request_of("chat"), frames(*(chunk(tool_calls=delta) for delta in deltas), b"[DONE]"))
    assert list(reader.answers()[0].calls) == calls and not reader.broken


@pytest.mark.parametrize(
    "delta",
    [
        {"reasoning_content": "Hm.", "content": "Yes."},
        {"reasoning": "Hm.", "reasoning_details": [{"text": "Hm."}], "content": "Yes."},
        {"content": [{"type": "thinking", "thinking": [{"text": "Hm."}]}, {"type": "text", "text": "Yes."}]},
        {"content": "<think>Hm.</think>Yes."},
        {"reasoning_details": [{"summary": "Hm."}], "refusal": "Yes."},
    ],
)
def test_reasoning_is_kept_apart_from_text(delta):
    reader, _ = read(request_of("chat"), frames(chunk("stop", **delta)))
    echo = request_of("chat", [{"role": "assistant"} | delta]).message(0)
    assert reader.answers() == [Answer("Yes.", (), "Hm.")] == [Answer(echo.text, (), echo.reasoning)]


def test_a_first_chunk_without_an_id_does_not_name_the_stream():
    reader, _ = read(request_of("chat"), frames({"id": "", "model": "", "choices": []}, chunk(content="So")))
    assert reader.model == "m" and b'"id":"c"' in reader.cut(Answer("End."), Usage()).body


def test_the_answer_has_not_ended_until_every_choice_has():
    second = {"choices": [{"index": 1, "delta": {"content": "Two."}, "finish_reason": "stop"}]}
    assert not read(request_of("chat", n=2), frames(chunk("stop", content="One.")))[0].ended
    reader, _ = read(request_of("chat", n=2), frames(second, chunk("stop", content="One.")))
    assert reader.ended and [answer.text for answer in reader.answers()] == ["One.", "Two."]


def test_only_a_chunk_that_holds_nothing_but_usage_is_hidden():
    shown = frames(chunk("stop", content="Hi.") | {"x_groq": {"usage": USAGE}})
    assert read(request_of("chat"), shown)[0].usage == Usage(9, 2)
    last = frames({"choices": [], "usage": USAGE | {"completion_tokens": 3}})
    reader, given = read(request_of("chat", stream=True), shown, last, ask_usage=True)
    assert (reader.usage, given) == (Usage(9, 3), shown)


def test_usage_is_asked_for_beside_the_clients_own_options():
    for options in (None, {"include_usage": False}, {"include_obfuscation": False}):
        body = amended(request_of("chat", stream=True, stream_options=options), ask_usage=True)
        assert body["stream_options"] == (options or {}) | {"include_usage": True}
    assert "stream_options" not in amended(request_of("chat", stream=True), "api.mistral.ai", ask_usage=True)
    assert rejects_usage_option(422, b'{"loc": ["body", "stream_options"]}')
    assert not rejects_usage_option(400, b"context too long")


@pytest.mark.parametrize(
    ("host", "model", "history", "roles"),
    [
        ("localhost", "qwen", HISTORY, "user assistant tool user"),
        ("localhost", "qwen", [USER], "user"),
        ("api.openai.com", "gpt-4o", [USER], "user user"),
        ("api.mistral.ai", "any", HISTORY, "user assistant tool"),
        ("localhost", "Devstral-Small", HISTORY, "user assistant tool"),
    ],
)
def test_a_notice_goes_where_the_provider_accepts_it(host, model, history, roles):
    messages = amended(request_of("chat", history, model=model), host, notices=((len(history), "Mind."),))["messages"]
    assert [message["role"] for message in messages] == roles.split()
    assert messages[-1]["content"].endswith("Mind.")


def test_a_notice_never_parts_a_call_from_its_result():
    messages = amended(request_of("chat", HISTORY), "api.openai.com", notices=((2, "Mind."),))["messages"]
    assert messages[messages.index(HISTORY[1]) + 1] == HISTORY[2]


@pytest.mark.parametrize(
    ("host", "fields", "limits"),
    [
        ("api.openai.com", {}, {"max_completion_tokens": 50}),
        ("gateway.example", {"model": "openai/gpt-5"}, {"max_completion_tokens": 50}),
        ("api.openai.com", {"max_tokens": 900}, {"max_tokens": 50}),
        ("localhost", {}, {"max_tokens": 50}),
        ("localhost", {"max_completion_tokens": 900.0}, {"max_completion_tokens": 50}),
        ("api.deepseek.com", {"max_completion_tokens": 900}, {"max_completion_tokens": 50, "max_tokens": 50}),
        ("api.deepseek.com", {"max_completion_tokens": 20}, {"max_completion_tokens": 20, "max_tokens": 50}),
        (
            "localhost",
            {"max_completion_tokens": 20, "max_tokens": 900},
            {"max_completion_tokens": 20, "max_tokens": 50},
        ),
    ],
)
def test_the_output_limit_goes_in_a_field_that_the_provider_obeys(host, fields, limits):
    body = amended(request_of("chat", **fields), host, max_output=50)
    assert {name: value for name, value in body.items() if name.startswith("max_")} == limits


def test_legacy_functions_work_throughout():
    call = {"name": "f", "arguments": "{}"}
    history = [USER, {"role": "assistant", "function_call": call}, {"role": "function", "name": "f", "content": "no"}]
    request = request_of("chat", history, functions=[{"name": "f"}])
    pieces = frames(chunk(function_call={"name": "f"}), chunk("function_call", function_call={"arguments": "{}"}))

    assert read(request, pieces)[0].answers()[0].calls == request.message(1).calls == (Call("f", "f", "{}"),)
    assert request.message(2).results == (Result("f", "no"),)
    assert amended(request, no_tools=True)["function_call"] == "none"
    assert amended(request, only_tool=Tool("finish"))["functions"][0]["name"] == "finish"
    synthesized = json.loads(request.synthesize(Answer(calls=(Call("", "f", "{}"),)), Usage()).body)
    assert synthesized["choices"][0]["message"]["function_call"] == call
