"""Which coding agent a request is from, its folder, and whether it is only a side request."""

import json

import pytest

from loopstop.dialects import DIALECTS
from loopstop.frameworks import label_of
from loopstop.guard.records import RunLabel
from tests.frameworks.asking import record, request

TOOLS = {"shell": record()}
CLAUDE = {"user-agent": "claude-cli/2.1.0 (external, cli)"}
CODEX = {"originator": "codex-tui"}


def label(headers, *, folders=True, **asked):
    return label_of(request(**asked), headers, is_side=False, is_first=True, folders=folders)


@pytest.mark.parametrize(
    ("headers", "asked", "expected"),
    [
        (CLAUDE, {"system": "Here:\n - Primary working directory: /src/my shop/\n"}, ("Claude Code", "my shop")),
        (CLAUDE, {"system": "<env>\nWorking directory: C:\\src\\shop\r\n</env>"}, ("Claude Code", "shop")),
        (CLAUDE, {"system": "<env>\nWorking directory: /" + "x" * 999}, ("Claude Code", "x" * 59 + "…")),
        (CLAUDE, {"task": "My notes:\nWorking directory: /private"}, ("Claude Code", "")),
        (CODEX, {"task": "<environment_context>\n  <cwd>/src/r&amp;d</cwd>"}, ("Codex", "r&d")),
        ({"user-agent": "opencode/1.0"}, {"system": "<env>\n  Working directory: /src/shop\n"}, ("opencode", "shop")),
        ({"x-interaction-type": "conversation"}, {"system": "\n* Current working directory: /a"}, ("Copilot", "a")),
        ({"user-agent": "pi/1.0"}, {"system": "Hello.\n<cwd>\n/src/shop\n</cwd>"}, ("pi", "shop")),
        ({"user-agent": "OpenAI/Python 3"}, {"system": "<env>\n  Working directory: /src/shop\n"}, ("", "")),
    ],
)
def test_an_agent_is_known_by_its_headers_and_states_its_folder(headers, asked, expected):
    assert label(headers, tools=TOOLS, **asked) == RunLabel(*expected)
    assert label(headers, tools=TOOLS, folders=False, **asked) == RunLabel(expected[0])


def test_a_folder_is_not_taken_from_what_follows_an_answer():
    later = [
        {"role": "assistant", "content": "Done."},
        {"role": "user", "content": "<environment_context><cwd>/private</cwd>"},
    ]
    assert label(CODEX, tools=TOOLS, history=later).folder == ""


def test_a_title_is_a_side_request_and_a_task_without_tools_is_not():
    assert label(CLAUDE).is_side
    assert label(CODEX | {"x-codex-turn-metadata": '{"thread_source":"thread_title"}'}, tools=TOOLS).is_side
    assert not label(CLAUDE, system="Here:\n - Primary working directory: /src", folders=False).is_side
    assert not label({"user-agent": "OpenAI/Python 3"}).is_side


def test_a_search_that_the_provider_runs_is_a_side_request():
    tools, messages = [{"type": "web_search_20250305", "name": "web_search"}], [{"role": "user", "content": "Ferries"}]
    search = DIALECTS["messages"].read("", json.dumps({"model": "m", "messages": messages, "tools": tools}).encode())
    assert label_of(search, CLAUDE, is_side=False, is_first=True, folders=False).is_side
