"""Which coding agent a request is from, its folder, and whether it is only a side request."""

import pytest

from loopstop.frameworks import label_of
from loopstop.guard.records import RunLabel
from tests.frameworks.asking import record, request

TOOLS = {"shell": record()}
CLAUDE = {"user-agent": "claude-cli/2.1.0 (external, cli)"}
CODEX = {"originator": "codex-tui"}


def label(headers, *, with_folder=True, **asked):
    return label_of(request(**asked), headers, is_side=False, with_folder=with_folder)


@pytest.mark.parametrize(
    ("headers", "asked", "expected"),
    [
        (CLAUDE, {"system": "Here:\n - Primary working directory: /src/my shop/\n"}, ("Claude Code", "my shop")),
        (CLAUDE, {"system": "<env>\nWorking directory: C:\\src\\shop\r\n</env>"}, ("Claude Code", "shop")),
        (CLAUDE, {"system": "<env>\nWorking directory: /" + "x" * 999}, ("Claude Code", "x" * 59 + "…")),
        (CLAUDE, {"task": "My notes:\nWorking directory: /private"}, ("Claude Code", "")),
        (CODEX, {"task": "<environment_context>\n  <cwd>/src/r&amp;d</cwd>"}, ("Codex", "r&d")),
        ({"user-agent": "opencode/1.0"}, {"system": "<env>\n  Working directory: /src/shop\n"}, ("opencode", "shop")),
        ({"user-agent": "OpenAI/Python 3"}, {"system": "<env>\n  Working directory: /src/shop\n"}, ("", "")),
    ],
)
def test_an_agent_is_known_by_its_headers_and_states_its_folder(headers, asked, expected):
    assert label(headers, tools=TOOLS, **asked) == RunLabel(*expected)
    assert label(headers, tools=TOOLS, with_folder=False, **asked) == RunLabel(expected[0])


def test_a_folder_is_not_taken_from_what_follows_an_answer():
    later = [
        {"role": "assistant", "content": "Done."},
        {"role": "user", "content": "<environment_context><cwd>/private</cwd>"},
    ]
    assert label(CODEX, tools=TOOLS, history=later).folder == ""


def test_a_title_is_a_side_request_and_a_task_without_tools_is_not():
    assert label(CLAUDE).is_side
    assert label(CODEX | {"x-codex-turn-metadata": '{"thread_source":"thread_title"}'}, tools=TOOLS).is_side
    assert not label(CLAUDE, system="Here:\n - Primary working directory: /src", with_folder=False).is_side
    assert not label({"user-agent": "OpenAI/Python 3"}).is_side
