import pytest

from loopstop.dialects import DIALECTS
from loopstop.dialects.questions import little_thinking

LOW_OUTPUT = {"output_config": {"effort": "low"}}


def rules_of(dialect):
    return DIALECTS[dialect].question_type.thinking_rules


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ({"output_config": {"effort": "max", "format": {"type": "json_schema"}}}, LOW_OUTPUT),
        ({"thinking": {"type": "between_tools"}}, {"thinking": {"type": "between_tools"}}),
        ({"thinking": {"type": "enabled", "budget_tokens": 9000}}, {}),
        ({"reasoning_effort": "none"}, {"reasoning_effort": "none"}),
        ({"reasoning": {"max_tokens": 9000}}, {"reasoning": {"effort": "low"}}),
        ({"thinking_budget": 256}, {"thinking_budget": 256}),
        ({"thinking_budget": 9000}, {"thinking_budget": 1024}),
        ({"chat_template_kwargs": {"thinking": True, "documents": []}}, {"chat_template_kwargs": {"thinking": False}}),
        ({"reasoning": "much", "thinking": [], "output_config": 7}, {}),
    ],
)
def test_the_clients_own_fields_are_lowered(own, expected):
    assert little_thinking(own.get, rules_of("chat"), "gateway.test", "an-alias") == expected


@pytest.mark.parametrize(
    ("dialect", "host", "model", "expected"),
    [
        ("messages", "gateway.test", "claude-opus-5-5", LOW_OUTPUT),
        ("messages", "gateway.test", "claude-haiku-4-5", {}),
        ("messages", "gateway.test", "deepseek-v4-pro", LOW_OUTPUT),
        ("responses", "gateway.test", "openai/gpt-5.5", {"reasoning": {"effort": "low"}}),
        ("chat", "gateway.test", "gpt-5-chat-latest", {}),
        ("chat", "gateway.test", "gpt-4o", {}),
        ("chat", "dashscope.aliyuncs.com", "qwen3.5-plus", {"enable_thinking": False}),
        ("chat", "gateway.test", "qwen3.5-plus", {}),
    ],
)
def test_only_a_model_that_thinks_by_default_is_told_unasked_to_think_little(dialect, host, model, expected):
    assert little_thinking({}.get, rules_of(dialect), host, model) == expected


def test_a_client_that_turned_thinking_off_gets_no_effort_added():
    own = {"thinking": {"type": "disabled"}}
    assert little_thinking(own.get, rules_of("chat"), "gateway.test", "deepseek-v4-pro") == own
