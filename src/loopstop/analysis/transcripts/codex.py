"""Codex's rollouts: ~/.codex/sessions/YEAR/MONTH/DAY/rollout-TIME-THREAD.jsonl, or .jsonl.zst.

A line has one item of the Responses API, or an event. A sub-agent has a file of its own. That file, or a fork's, may
begin with a copy of its parent's lines, with new times.
"""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from msgspec import Raw, Struct
from msgspec.json import Decoder

from loopstop.analysis.recording import Pricing, RecordedExchange
from loopstop.analysis.transcripts.base import Origin, Transcript
from loopstop.analysis.transcripts.lineage import UNIQUE_ID, Lineage, session_recording
from loopstop.analysis.transcripts.values import SessionLines
from loopstop.dialects import codec
from loopstop.dialects.codec import ABSENT, Json, count, mapping, object_of, string
from loopstop.dialects.content import text_of
from loopstop.dialects.responses.items import RESULTS, answer_of, kind_of, result_of, runs_on_server
from loopstop.dialects.usage import openai_usage
from loopstop.guard.history.fingerprints import digest
from loopstop.guard.history.steps import Message, Role
from loopstop.guard.spending.spend import Usage

FORMAT = "Codex"

_KINDS = ("session_meta", "response_item", "event_msg", "turn_context", "compacted")
_COUNTS = {  # from Codex's name for each count to the API's
    "input_tokens": "input_tokens",
    "output_tokens": "output_tokens",
    "cached_input_tokens": "cached_tokens",
    "cache_write_input_tokens": "cache_write_tokens",
    "reasoning_output_tokens": "reasoning_tokens",
}


class _RolloutLine(Struct, gc=False):
    type: Any = None
    timestamp: Any = None
    ordinal: Any = None
    payload: Raw = ABSENT


class _Event(Struct, gc=False):
    """The fields that matter of any payload but an item."""

    type: Any = None
    info: Any = None
    usage: Any = None
    model: Any = None
    service_tier: Any = None
    message: Any = None
    thread_settings: Any = None


_RAW, _LINE, _EVENT = Decoder(Raw), Decoder(_RolloutLine), Decoder(_Event)


def is_line(fields: Json) -> bool:
    if "payload" in fields:
        return codec.value_of(fields.get("type", ABSENT)) in _KINDS
    return {"id", "timestamp"} < fields.keys() <= {"id", "timestamp", "instructions", "git"}


def read(file: SessionLines, pricing: Pricing) -> Iterator[Transcript]:
    lines = map(_line_of, file.decoded(_RAW))
    if not (first := next((line for line in lines if line.type in _KINDS), None)):
        return
    meta = object_of(first.payload) if first.type == "session_meta" else {}
    thread, source = string(meta.get("id")) or str(file.path), mapping(meta.get("source"))
    spawn = mapping(mapping(source.get("subagent")).get("thread_spawn"))
    parent = string(meta.get("parent_thread_id") or spawn.get("parent_thread_id"))
    is_subagent = bool(parent) or "subagent" in source
    session = (string(meta.get("session_id")) or parent or thread) if is_subagent else thread
    agent, own_from = _Thread(thread), count(meta.get("subagent_history_start_ordinal")) or 0

    def exchanges() -> Iterator[RecordedExchange]:
        for line in chain([first], lines):
            if line is first or not own_from or (count(line.ordinal) or own_from) >= own_from:
                agent.add(line)
            # The one before the current may yet be charged for a compaction.
            while len(agent.complete) > 1:
                yield agent.complete.popleft()
        agent.charge_side_requests()
        yield from agent.close()

    name = thread if session == thread else f"{session}/{thread}"
    yield Transcript(name, session_recording(exchanges(), pricing), Origin(FORMAT, session, is_subagent))


def _line_of(raw: Raw) -> _RolloutLine:
    """The first versions wrote bare items, after a line with the thread's id."""
    line = codec.read(_LINE, raw) or _RolloutLine()
    if line.payload is not ABSENT:
        return line
    return _RolloutLine(
        "response_item" if line.type or not line.timestamp else "session_meta", line.timestamp, None, raw
    )


class _Thread(Lineage):
    def __init__(self, thread: str) -> None:
        super().__init__()
        self._root = thread  # in a fork, the thread that it was copied from
        self._is_fork = False
        self._model, self._tier = "", None
        self._threads_tier = None  # holds for each turn that names no service tier of its own
        self._answers = 0
        self._is_open = False  # the current answer may get more items
        self._has_id = False  # the current answer's key comes from a unique id
        self._total: Json = {}  # the latest cumulative counts
        self._has_records = False  # in this task, each request has a line with its own usage
        self._unclaimed: list[Usage] = []  # reported before its answer, or with none

    def add(self, line: _RolloutLine) -> None:
        if line.type == "response_item":
            self._add_item(object_of(line.payload), line.timestamp)
            return
        if line.type == "session_meta":
            meta = object_of(line.payload)
            self._root = string(meta.get("forked_from_id") or meta.get("id")) or self._root
            self._is_fork |= bool(meta.get("forked_from_id"))
            return
        event = codec.read(_EVENT, line.payload) or _Event()
        if line.type == "turn_context":
            self._model, self._tier = string(event.model) or self._model, event.service_tier or self._threads_tier
        elif event.type == "thread_settings_applied":
            settings = mapping(event.thread_settings)
            self._model = string(settings.get("model")) or self._model
            self._tier = self._threads_tier = settings.get("service_tier")
        elif line.type == "token_usage_record":
            self._has_records = True
            self._charge(mapping(event.usage))
        elif line.type == "compacted":
            self._compact(string(event.message))
            self.advance_clock(line.timestamp)
        elif event.type == "token_count":
            self._count(mapping(event.info))
        elif event.type == "task_started":
            self._has_records = False
        elif event.type == "thread_rolled_back":
            self._is_open = False
            self.rewind()

    def charge_side_requests(self) -> None:
        if self.current:
            self.current.usages += self._unclaimed
            self._unclaimed = []

    def _add_item(self, item: Json, timestamp: Any) -> None:
        kind, role = kind_of(item), item.get("role")
        if kind == "reasoning" or kind.endswith("_call") or (kind == "message" and role == "assistant"):
            self._add_answer(item, timestamp)
            return
        if kind in RESULTS and not runs_on_server(item):
            self.add_input(Message(Role.TOOL, results=(result_of(item),)), timestamp)
        elif kind in ("message", "agent_message"):
            text = text_of(item.get("content"))
            if kind == "agent_message" or (role == "user" and text.startswith("<") and text.rstrip().endswith(">")):
                self.add_injected(text, timestamp)
            else:
                self.add_input(Message(Role.USER if role == "user" else Role.SYSTEM, text), timestamp)
        else:
            return
        self._is_open = False

    def _add_answer(self, item: Json, timestamp: Any) -> None:
        part, exchange = answer_of([item]), self.current
        if not (exchange and self._is_open):
            exchange, self._is_open, self._has_id = self.begin_answer(self._model), True, False
            exchange.usages, self._unclaimed = self._unclaimed[::-1], []
            self._answers += 1
            exchange.key = digest(FORMAT, self._root, str(self._answers))
        self.extend_answer(part, timestamp)
        if not self._has_id:
            ids = (string(item.get(field)) for field in ("call_id", "encrypted_content", "id"))
            unique = next((each for each in ids if len(each) >= UNIQUE_ID), "")
            self._has_id = bool(unique)
            said = (str(exchange.key), part.text, *(call.id + call.arguments for call in part.calls))
            exchange.key = digest(FORMAT, unique) if unique else digest(*said)

    def _count(self, info: Json) -> None:
        """The counts are repeated whenever anything else changes. A fork's totals start from its parent's."""
        total = {name: count(mapping(info.get("total_token_usage")).get(name)) or 0 for name in _COUNTS}
        before, self._total = self._total, total if any(total.values()) else self._total
        is_inherited = self._is_fork and not self.current
        if total != before and not self._has_records and not is_inherited:
            added = {name: amount - before.get(name, 0) for name, amount in total.items()}
            self._charge(mapping(info.get("last_token_usage")) or added)

    def _charge(self, counts: Json) -> None:
        usage = openai_usage({in_api: counts.get(in_codex) for in_codex, in_api in _COUNTS.items()}, self._tier)
        if usage and self.current and not self.current.usages and not self.is_at_start:
            self.current.usages, self._is_open = [usage], False
        elif usage:
            self._unclaimed.append(usage)

    def _compact(self, summary: str) -> None:
        """The run goes on. Where the model wrote the summary as an answer, that answer is no step."""
        exchange, self._is_open = self.current, False
        if exchange and self.complete and exchange.opening is None:
            said = exchange.messages[0]
            if said.text and not said.calls and said.text.strip() in summary:
                self._unclaimed, self.current = exchange.usages + self._unclaimed, self.complete.pop()
        self.charge_side_requests()
