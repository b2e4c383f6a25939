"""What `loopstop run` says is not guarded."""

import asyncio
import json
import os
import pty
import sys
import termios
import tty

import pytest

from loopstop.cli.run import bypasses, messages
from loopstop.cli.run.environment import redirect
from loopstop.config import Options, load


@pytest.fixture(autouse=True)
def _at_home(home, monkeypatch):
    monkeypatch.chdir(home.path)


def warnings(command, environment, **options):
    arguments = command.split()
    redirection = redirect(Options(**options), load(Options(**options)), environment, arguments)
    others = bypasses.other_bypasses(arguments[0], redirection, load(redirection.options), environment)
    return " ".join([*bypasses.agent_bypasses(arguments, redirection, environment), *others])


@pytest.mark.parametrize(
    ("command", "environment", "words"),
    [
        ("cline", {}, 'providers.json, give your provider "baseUrl": "http://127.0.0.1:8786"'),
        ("pi", {}, "~/.pi/agent/models.json"),
        ("copilot", {}, "set COPILOT_PROVIDER_BASE_URL"),
        ("gemini", {"GEMINI_API_KEY": "AIza-secret"}, "selectedType"),
        ("python", {"GROQ_API_KEY": "secret", "XAI_API_KEY": "secret"}, "$GROQ_API_KEY or $XAI_API_KEY"),
        ("python", {"LLM_BASE_URL": "https://me:secret@gateway.example"}, "$LLM_BASE_URL cannot be redirected"),
    ],
)
def test_a_warning_says_what_to_change_and_shows_no_key(command, environment, words):
    said = warnings(command, environment)
    assert words in said
    assert "secret" not in said


@pytest.mark.parametrize(
    ("command", "environment"),
    [
        ("claude", {"GROQ_API_KEY": "gsk_1", "GEMINI_API_KEY": "AIza-1"}),
        ("python", {"GEMINI_API_KEY": "AIza-1"}),
        ("copilot", {"COPILOT_PROVIDER_BASE_URL": "https://gateway.example/v1"}),
        ("python", {"GROQ_API_KEY": "gsk_1", "OPENAI_BASE_URL": "https://api.groq.com/openai/v1"}),
    ],
)
def test_a_guarded_agent_gets_none(command, environment):
    assert warnings(command, environment) == ""


@pytest.mark.parametrize(
    ("command", "file", "variables", "warns"),
    [
        ("claude", "settings.json", {"CLAUDE_CODE_USE_FOUNDRY": 1}, True),
        ("claude", "../.claude.json", {"CLAUDE_CODE_USE_FOUNDRY": 1}, True),
        ("claude", "settings.json", {"CLAUDE_CODE_USE_VERTEX": "0"}, False),
        ("claude", "settings.json", {"ANTHROPIC_BASE_URL": "https://gateway.example"}, False),
        ("claude --settings own.json", "settings.json", {"ANTHROPIC_BASE_URL": "https://gateway.example"}, True),
        ("claude", "settings.local.json", {"ANTHROPIC_BASE_URL": "https://gateway.example"}, True),
    ],
)
def test_claude_codes_own_settings_count_too(home, command, file, variables, warns):
    home.write(f".claude/{file}", "\ufeff" + json.dumps({"env": variables}))
    assert bool(warnings(command, {})) is warns


@pytest.mark.parametrize("has_had_request", [False, True])
async def test_silence_is_a_warning_once_the_agent_has_left_the_terminal(monkeypatch, has_had_request):
    monkeypatch.setattr(messages, "SILENCE_SECONDS", 0.01)
    ours, theirs = pty.openpty()
    with os.fdopen(ours), os.fdopen(theirs, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        said, before = [], termios.tcgetattr(terminal)
        tty.setraw(terminal)
        patch.setattr(messages, "warn", said.append)
        waiting = asyncio.create_task(messages.warn_of_silence(lambda: has_had_request))
        await asyncio.sleep(0.05)
        assert not said
        termios.tcsetattr(terminal, termios.TCSANOW, before)
        await waiting
    assert len(said) == (not has_had_request)
