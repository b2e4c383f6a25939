"""The coding agents that we can name, and where each states its working folder."""

import re
from collections.abc import Iterator, Mapping
from html import unescape
from pathlib import PureWindowsPath

from msgspec import Struct

from loopstop.dialects.base import Request
from loopstop.guard.history.excerpts import clip
from loopstop.guard.history.steps import Role
from loopstop.guard.records import RunLabel

MAX_FOLDER_LENGTH = 60  # characters


class CodingAgent(Struct, frozen=True):
    name: str
    signs: Mapping[str, str]  # any of these headers, with a value that starts like this in lower case
    folder: str  # a pattern whose group is the path
    folder_role: Role = Role.SYSTEM  # of the message that has it
    side_marks: tuple[tuple[str, str], ...] = ()  # a header, and what it holds in a side request that has tools


CODEX = CodingAgent(
    "Codex",
    {"originator": "codex", "user-agent": "codex"},
    r"<environment_context>\s*<cwd>(.+)</cwd>",
    Role.USER,
    side_marks=(("x-codex-turn-metadata", '"thread_source":"thread_title"'),),
)
AGENTS = (
    CodingAgent(
        "Claude Code",
        {"x-claude-code-session-id": "", "user-agent": "claude-cli/"},
        r"\n(?: - Primary w|W)orking directory: (.+)",
    ),
    CODEX,
    CodingAgent("opencode", {"user-agent": "opencode"}, r"\n +Working directory: (.+)"),
    CodingAgent("Copilot", {"x-interaction-type": "conversation"}, r"\n\* Current working directory: (.+)"),
    CodingAgent("Gemini CLI", {"user-agent": "geminicli"}, r"\*\*Workspace Directories:\*\*\n +- (.+)", Role.USER),
    CodingAgent("pi", {"user-agent": "pi/"}, r"\n<cwd>\n(.+)"),
)
_SIGNS = [(header, start, agent) for agent in AGENTS for header, start in agent.signs.items()]


def agent_of(headers: Mapping[str, str]) -> CodingAgent | None:
    for header, start, agent in _SIGNS:
        if header in headers and headers[header].lower().startswith(start):
            return agent
    return None


def is_codex(headers: Mapping[str, str]) -> bool:
    return agent_of(headers) is CODEX


def label_of(request: Request, headers: Mapping[str, str], *, is_side: bool, is_first: bool, folders: bool) -> RunLabel:
    """`is_side` is what `is_side_request` says, and `is_first` that the request begins a run.

    More requests count as side requests here, where a mistake would hide a run but never change a verdict: also those
    of a coding agent that have no tool for it to run and state no folder, such as a title or a web search.
    """
    if not (agent := agent_of(headers)):
        return RunLabel(is_side=request.asks_for_summary)
    # The tools are decoded only once in a run, and not if the provider holds them.
    has_tools = bool(request.tools()) if is_first and not request.previous else request.has_tools
    with_folder = folders and is_first
    path = _working_folder(agent, request) if with_folder or not has_tools else ""
    is_marked = any(mark in headers.get(header, "") for header, mark in agent.side_marks)
    # Windows' rules split a path at both kinds of slash.
    folder = clip(PureWindowsPath(path).name, MAX_FOLDER_LENGTH) if with_folder else ""
    return RunLabel(agent.name, folder, is_side or is_marked or not (has_tools or path))


def _working_folder(agent: CodingAgent, request: Request) -> str:
    for role, text in _opening_texts(request):
        if role is agent.folder_role and (found := re.search(agent.folder, text)):
            # Claude Code and Codex escape some characters as XML does.
            return re.sub(r"&\w+;", lambda entity: unescape(entity[0]), found[1].strip())
    return ""


def _opening_texts(request: Request) -> Iterator[tuple[Role, str]]:
    """What comes before the model's first answer, and so before anything that a tool has read."""
    yield Role.SYSTEM, request.instructions()
    for message in map(request.message, range(len(request))):
        if message.role is Role.ASSISTANT:
            return
        yield message.role, message.text
