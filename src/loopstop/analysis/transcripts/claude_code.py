"""Claude Code's sessions: ~/.claude/projects/PROJECT/SESSION.jsonl, and SESSION/subagents/agent-ID.jsonl.

A line has one message of the Messages API, or one block of an answer with the whole answer's usage so far. Each names
the line that it follows. Older versions keep the lines of sub-agents among the session's own, as side chains.
"""

from collections import deque
from collections.abc import Iterator
from itertools import chain
from typing import Any

from msgspec import Raw, Struct, field
from msgspec.json import Decoder

from loopstop.analysis.recording import Pricing, RecordedExchange
from loopstop.analysis.transcripts import plain
from loopstop.analysis.transcripts.base import Origin, Transcript
from loopstop.analysis.transcripts.files import SESSION_ID
from loopstop.analysis.transcripts.lineage import UNIQUE_ID, Lineage, session_recording
from loopstop.analysis.transcripts.values import SessionLines
from loopstop.dialects.codec import ABSENT, Json, fields_of, mapping, object_of, string, value_of
from loopstop.dialects.content import text_of
from loopstop.dialects.messages.history import answer_of, message_of
from loopstop.dialects.usage import anthropic_usage
from loopstop.guard.history.fingerprints import digest
from loopstop.guard.history.steps import Role

FORMAT = "Claude Code"
MAX_REMEMBERED = 100_000  # lines of one file; a file repeats only lines since its last compaction

_SPEAKERS = ("user", "assistant")
_OWN_MODEL = "<synthetic>"  # of the answers that Claude Code writes itself, such as errors


class _Line(Struct, rename="camel", gc=False):
    type: Any = None
    uuid: str | None = None
    parent_uuid: str | None = ""  # None at the start of a conversation, and after a compaction
    session_id: str | None = None
    agent_id: str | None = None
    parent_call: str | None = field(default=None, name="parent_tool_use_id")  # a sub-agent's, in `claude -p` output
    request_id: Any = None
    timestamp: Any = None
    is_sidechain: Any = False
    is_meta: Any = False
    is_compact_summary: Any = False
    message: Raw = ABSENT
    attachment: Raw = ABSENT


_LINE = Decoder(_Line)


def is_line(fields: Json) -> bool:
    if "type" not in fields:
        return False
    has_message = value_of(fields["type"]) in _SPEAKERS and "role" in fields_of(fields.get("message", ABSENT))
    # A log of requests may have a type and a session too.
    has_session = "sessionId" in fields and not plain.is_line(fields)
    return has_message or has_session or not fields.keys().isdisjoint(("parentUuid", "leafUuid", "isSnapshotUpdate"))


def read(file: SessionLines, pricing: Pricing) -> Iterator[Transcript]:
    """The first agent in the file is read as its turns are taken, and any other afterwards."""
    lines = _once_each(file.decoded(_LINE))
    if not (first := next((line for line in lines if line.type in _SPEAKERS), None)):
        return
    # The lines that a resumed session repeats may keep the id of the session that they come from.
    named = SESSION_ID.match(file.path.name)
    session = named[0] if named and not first.is_sidechain else first.session_id or str(file.path)
    agents = _Agents()
    main = agents.of(first)

    def exchanges() -> Iterator[RecordedExchange]:
        for line in chain([first], lines):
            agents.of(line).add(line)
            while main.complete:
                yield main.complete.popleft()
        yield from main.close()

    def transcript(agent: _Agent, exchanges: Iterator[RecordedExchange]) -> Transcript:
        name = f"{session}/agent-{agent.name}" if agent.name else session
        return Transcript(name, session_recording(exchanges, pricing), Origin(FORMAT, session, bool(agent.name)))

    yield transcript(main, unread := exchanges())
    deque(unread, maxlen=0)
    others = (agent for agent in agents.by_name.values() if agent is not main and agent.current)
    yield from (transcript(agent, agent.close()) for agent in others)


def _once_each(lines: Iterator[_Line]) -> Iterator[_Line]:
    seen: set[int] = set()
    for line in lines:
        if not line.uuid:
            if line.type in _SPEAKERS:
                yield line
        elif (code := hash(line.uuid)) not in seen:
            if len(seen) == MAX_REMEMBERED:
                seen.clear()
            seen.add(code)
            yield line


class _Agent(Lineage):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name  # empty for the session's own
        self.latest: set[str | None] = set()  # the lines from the current answer on
        self._answer: tuple[Any, Any] = (None, None)  # the ids of the current answer and its request

    def add(self, line: _Line) -> None:
        if line.type == "assistant":
            self._add_answer(line, object_of(line.message))
        elif line.type == "user":
            self._add_message(line)
        elif line.type == "attachment":
            attachment = object_of(line.attachment)
            if attachment.get("type") == "queued_command":  # typed, or reported by a task, while the agent was at work
                self.add_injected(text_of(attachment.get("prompt")), line.timestamp)
        self.latest.add(line.uuid or "")

    def _add_answer(self, line: _Line, message: Json) -> None:
        given_id, model, content = message.get("id"), message.get("model"), message.get("content")
        if model == _OWN_MODEL or content is None:
            return
        exchange, ids = self.current, (given_id, line.request_id)
        # A call's result may come before the answer's next block.
        if not exchange or self.is_at_start or ids != self._answer or not (given_id or len(exchange.messages) == 1):
            exchange, self._answer = self.begin_answer(string(model)), ids
            id_ = string(given_id)
            exchange.key = (
                digest(id_) if len(id_) >= UNIQUE_ID else digest(id_, line.uuid or "", string(line.timestamp))
            )
            self.latest.clear()
        self.extend_answer(answer_of(content), line.timestamp)
        usage = anthropic_usage(mapping(message.get("usage")))
        if usage and all(usage.tokens >= earlier.tokens for earlier in exchange.usages):
            exchange.usages = [usage]

    def _add_message(self, line: _Line) -> None:
        message = message_of(line.message)
        if line.is_compact_summary and self.current:  # a summary is not a new task: the run goes on
            self.advance_clock(line.timestamp)
        elif line.is_meta and not message.results:
            self.add_injected(message.text, line.timestamp)
        else:
            if message.role is Role.USER and line.parent_uuid != "" and line.parent_uuid not in self.latest:
                self.rewind()
            self.add_input(message, line.timestamp)


class _Agents:
    """Finds the agent that a line belongs to."""

    def __init__(self) -> None:
        self.by_name: dict[str, _Agent] = {}

    def of(self, line: _Line) -> _Agent:
        name = (line.agent_id or self._chain_of(line)) if line.is_sidechain else line.parent_call or ""
        if name not in self.by_name:
            self.by_name[name] = _Agent(name)
        return self.by_name[name]

    def _chain_of(self, line: _Line) -> str:
        chains = (name for name, agent in reversed(self.by_name.items()) if name and line.parent_uuid in agent.latest)
        return next(chains, None) or (line.uuid or "side")[:8]
