"""What a request becomes on its way to another model."""

import json

import pytest

from loopstop.dialects import DIALECTS
from loopstop.dialects.adapting.table import adapted_headers
from loopstop.dialects.base import Amendments
from loopstop.guard.history.steps import Answer, Call

TASK = {"role": "user", "content": "Go."}
TOOLS = [{"type": "function", "function": {"name": "read"}}]
CALL = {"id": "1", "type": "function", "function": {"name": "read", "arguments": "{}"}}
CLEARING = [{"type": "clear_thinking_20251015"}, {"type": "compact_20260112"}, {"type": "clear_tool_uses_20250919"}]
SIGNED = {"extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}}


def read(dialect, fields):
    body = {"model": "own", "input" if dialect == "responses" else "messages": [TASK]} | fields
    return DIALECTS[dialect].read("", json.dumps(body).encode())


def sent_to(model, dialect, fields):
    return json.loads(read(dialect, fields).amend(Amendments(model=model), "api.openai.com"))


def answered(**fields):
    return {"messages": [TASK, {"role": "assistant", "tool_calls": [CALL]} | fields]}


def effort(level):
    return {"reasoning": {"effort": level}}


# The model, the dialect, the client's fields, and those of them that change. None is a field that goes.
CASES = [
    ("claude-opus-5-5", "messages", {"thinking": {"type": "disabled"}}, {"thinking": {"type": "adaptive"}}),
    ("claude-opus-4-8", "messages", {"thinking": {"type": "disabled"}, "speed": "fast"}, {}),
    ("claude-opus-5-5", "messages", {"thinking": {"type": "between_tools"}}, {"thinking": {"type": "adaptive"}}),
    ("claude-sonnet-5-5", "messages", {"thinking": {"type": "between_tools"}}, {}),
    ("claude-fable-5-1", "messages", {"speed": "fast", "fallbacks": [{}]}, {"speed": None, "fallbacks": None}),
    ("claude-haiku-5-5", "messages", {"tool_choice": {"type": "any"}}, {}),
    (
        "us.anthropic.claude-opus-5-5-v1:0",
        "messages",
        {"tool_choice": {"type": "tool", "name": "read", "disable_parallel_tool_use": True}},
        {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}},
    ),
    ("anthropic/claude-opus-5.5", "chat", {"tool_choice": "required"}, {"tool_choice": "auto"}),
    (
        "claude-opus-4-5-20251101",
        "messages",
        {"thinking": {"type": "adaptive"}, "context_management": {"edits": CLEARING}, "inference_geo": "us"},
        {"thinking": None, "context_management": {"edits": CLEARING[2:]}},
    ),
    (
        "claude-opus-4-6",
        "messages",
        {"output_config": {"effort": "xhigh", "task_budget": {}, "format": {}}, "temperature": 0, "top_p": 1},
        {"output_config": {"effort": "high", "format": {}}, "top_p": None},
    ),
    ("claude-sonnet-4-5", "messages", {"output_config": {"effort": "low"}}, {"output_config": None}),
    (
        "claude-opus-4-20250514",
        "messages",
        {"max_tokens": 64_000, "thinking": {"type": "enabled", "budget_tokens": 63_999}},
        {"max_tokens": 32_000, "thinking": {"type": "enabled", "budget_tokens": 16_000}},
    ),
    (
        "claude-opus-4-5",
        "messages",
        {"tools": [{"type": "web_search_20260209"}]},
        {"tools": [{"type": "web_search_20250305"}]},
    ),
    (
        "claude-opus-4-8",
        "messages",
        {"messages": [TASK, {"role": "system", "content": [], "output_config": {"effort": "low"}}]},
        {"messages": [TASK]},
    ),
    ("gpt-5.5", "chat", {"max_tokens": 9, "top_p": 1}, {"max_tokens": None, "max_completion_tokens": 9, "top_p": None}),
    ("gpt-5.5", "chat", {"reasoning_effort": "high"}, {}),
    ("gpt-5.4", "chat", {"reasoning_effort": "high", "tools": TOOLS}, {"reasoning_effort": None}),
    ("openai/gpt-6-sol", "chat", {"reasoning_effort": "high", "tools": TOOLS}, {}),
    ("gpt-6-sol", "chat", {"reasoning_effort": "max"}, {"reasoning_effort": "xhigh"}),
    ("gpt-6-sol", "responses", effort("none"), {}),
    ("gpt-6.1-sol", "responses", effort("none"), effort("low")),
    ("gpt-5-2025-08-07", "responses", effort("max"), effort("high")),
    ("gpt-5.5-pro", "responses", effort("low"), {"reasoning": None}),
    ("gpt-5.2", "responses", {"reasoning": {"context": "all_turns", "mode": "pro"}}, {"reasoning": None}),
    ("o3", "chat", {"parallel_tool_calls": True, "verbosity": "low"}, {"parallel_tool_calls": None, "verbosity": None}),
    (
        "gpt-4.1",
        "responses",
        effort("low") | {"include": ["reasoning.encrypted_content"], "max_output_tokens": 99_000, "temperature": 0},
        {"reasoning": None, "include": [], "max_output_tokens": 32_768},
    ),
    (
        "gpt-5.5",
        "responses",
        {"input": [TASK | {"content": [{"text": "Go.", "prompt_cache_breakpoint": {}}]}], "prompt_cache_options": {}},
        {"input": [TASK | {"content": [{"text": "Go."}]}], "prompt_cache_options": None},
    ),
    (
        "deepseek-v4-pro",
        "chat",
        answered() | {"tool_choice": "required"},
        answered(reasoning_content="(no reasoning)") | {"tool_choice": "auto"},
    ),
    ("gemini-3.1-pro-preview", "chat", answered(), answered(tool_calls=[CALL | SIGNED])),
    ("grok-4.6", "chat", {"stop": "\n", "presence_penalty": 1}, {"stop": None, "presence_penalty": None}),
    ("gpt-oss-120b", "chat", {"temperature": 0, "reasoning_effort": "low", "stop": "\n"}, {}),
    ("our-own-alias", "messages", {"temperature": 0, "tool_choice": {"type": "any"}}, {}),
]


@pytest.mark.parametrize(("model", "dialect", "fields", "changes"), CASES)
def test_only_what_the_model_rejects_is_changed(model, dialect, fields, changes):
    expected = json.loads(read(dialect, fields).body) | changes | {"model": model}
    assert sent_to(model, dialect, fields) == {name: value for name, value in expected.items() if value is not None}


@pytest.mark.parametrize("odd", [7, "text", [7, None, {"type": [], "tools": 7}], {"type": [], "effort": {}}], ids=repr)
def test_an_odd_value_is_left_for_the_provider_to_judge(odd):
    for model, dialect, fields, _ in CASES:
        odd_fields = {name: odd for name in fields if name not in ("messages", "input")}
        assert sent_to(model, dialect, odd_fields)["model"] == model


def test_tools_that_system_messages_add_or_remove_change_the_list():
    def change(kind, **tool):
        return {"type": f"tool_{kind}", "tool": tool}

    changes = [change("addition", name="b"), change("removal", name="a"), change("addition", definition={"name": "c"})]
    fields = {
        "tools": [{"name": "a"}, {"name": "b", "defer_loading": True}],
        "messages": [TASK, {"role": "system", "content": changes}],
    }
    sent = sent_to("claude-opus-4-7", "messages", fields)
    assert (sent["tools"], sent["messages"]) == ([{"name": "b"}, {"name": "c"}], [TASK])
    assert read("messages", fields).adaptation("claude-opus-4-7").first_changed == 0
    assert read("messages", fields).adaptation("claude-opus-5-5").first_changed is None


def test_tools_in_the_input_move_to_the_top_unless_the_response_is_stored():
    def namespace(name, *tools):
        return {"type": "namespace", "name": name, "tools": list(tools)}

    run, sleep, now = ({"type": "function", "name": name} for name in ("run", "sleep", "now"))
    declared = [
        {"type": "additional_tools", "tools": [namespace("functions", run), namespace("clock", sleep)]},
        {"type": "additional_tools", "tools": [namespace("clock", now)]},
    ]
    items = [*declared, TASK, {"type": "configuration_update"} | effort("high")]
    sent = sent_to("gpt-5.5", "responses", {"input": items, "store": False})
    assert (sent["tools"], sent["input"]) == ([run, namespace("clock", sleep, now)], [TASK])
    assert sent_to("gpt-5.5", "responses", {"input": items})["input"] == [*declared, TASK]


def test_a_single_call_is_still_demanded_of_a_model_that_cannot_be_told():
    adaptation, call = read("chat", {"parallel_tool_calls": False}).adaptation("o3"), Call("1", "read", "{}")
    assert adaptation.fitted(Answer(calls=(call,))) == Answer(calls=(call,))
    assert adaptation.fitted(Answer(calls=(call, call))) is None


def test_a_model_gets_only_the_betas_and_headers_that_it_takes():
    betas, lite = (
        (b"anthropic-beta", b"context-1m-2025-08-07, oauth-2025-04-20"),
        b"x-openai-internal-codex-responses-lite",
    )
    assert adapted_headers([betas], "claude-opus-4-5") == [(b"anthropic-beta", b"oauth-2025-04-20")]
    assert adapted_headers([betas], "claude-opus-5-5") == [betas]
    models = ("gpt-5.5", "gpt-5.6-sol", "gpt-6.3-astra", "alias")
    assert [bool(adapted_headers([(lite, b"true")], model)) for model in models] == [False, True, True, False]
