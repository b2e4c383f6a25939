"""Made-up sessions, as Claude Code, Codex and ATIF exporters save them. A step is (tool, arguments, result).

Each writer has `say`, `work`, `answer` and `save`. Every answer reports `TOKENS`, and takes a second.
"""

import copy
import json
import uuid
from datetime import UTC, datetime

from tests.saved import json_lines

FRESH, CACHED, OUTPUT = 1_000, 9_000, 100  # tokens of each answer
TOKENS = FRESH + CACHED + OUTPUT
PRICES = '[prices."scripted"]\ninput = 10\ncache_read = 1\noutput = 10\n'
DOLLARS = 0.02  # of each answer, at those prices


def fresh_id(prefix=""):
    return prefix + uuid.uuid4().hex if prefix else str(uuid.uuid4())


class Session:
    def __init__(self, model="scripted"):
        self.id, self.model, self.lines, self.clock = fresh_id(), model, [], 1_780_000_000.0

    def time(self, seconds=0.0):
        self.clock += seconds
        return datetime.fromtimestamp(self.clock, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")

    def work(self, steps, wait=0.1):
        for step in steps:
            self.step(*step, wait)
        return self

    def task(self, text, steps, wait=0.1):
        return self.say(text).work(steps, wait).answer("Done.")

    def text(self):
        return json_lines(*self.lines)

    def save(self, folder):
        (path := folder / self.name()).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(self.text())
        return path


class ClaudeCode(Session):
    def __init__(self, model="scripted", parent=None):
        super().__init__(model)
        self.leaf, self.fields = None, {"isSidechain": False}
        if parent:
            self.id, self.fields = parent.id, {"isSidechain": True, "agentId": fresh_id()[:7]}

    def name(self):
        return (
            f"{self.id}/subagents/agent-{agent}.jsonl" if (agent := self.fields.get("agentId")) else f"{self.id}.jsonl"
        )

    def add(self, kind, seconds=0.0, **fields):
        line = {"parentUuid": self.leaf, "sessionId": self.id, "type": kind, "uuid": fresh_id(), **self.fields}
        self.lines.append(line | {"timestamp": self.time(seconds)} | fields)
        self.leaf = line["uuid"]
        return self

    def say(self, content, seconds=5.0, **fields):
        return self.add("user", seconds, message={"role": "user", "content": content}, **fields)

    def blocks(self, *blocks):
        """A line for each, with the usage so far."""
        message = {"id": fresh_id("msg_"), "role": "assistant", "model": self.model}
        for number, block in enumerate(blocks, 1):
            output = OUTPUT if number == len(blocks) else 1
            usage = {"input_tokens": FRESH, "cache_read_input_tokens": CACHED, "output_tokens": output}
            self.add("assistant", 1 / len(blocks), message=message | {"content": [block], "usage": usage})
        return self

    def step(self, tool, arguments, result, wait):
        call = {"type": "tool_use", "id": fresh_id("toolu_"), "name": tool, "input": arguments}
        self.blocks({"type": "thinking", "thinking": "", "signature": "sealed"}, call)
        self.say([{"type": "tool_result", "tool_use_id": call["id"], "content": result}], wait, toolUseResult=result)

    def answer(self, text):
        return self.blocks({"type": "text", "text": text})

    def compact(self):
        before, self.leaf = self.leaf, None
        self.add("system", subtype="compact_boundary", logicalParentUuid=before)
        return self.say(
            f"This session is being continued. {' '.join(map(fresh_id, 'x' * 40))}", 0, isCompactSummary=True
        )

    def fork(self):
        other = copy.deepcopy(self)
        other.id = fresh_id()
        other.lines = [line | {"sessionId": other.id} for line in other.lines]
        return other


class Codex(Session):
    def __init__(self, model="scripted", parent=None):
        super().__init__(model)
        self.answers = 0
        source = {"subagent": {"thread_spawn": {"parent_thread_id": parent.id}}} if parent else "cli"
        self.add("session_meta", id=self.id, source=source).add("turn_context", model=model)

    def name(self):
        return f"2026/05/28/rollout-{self.lines[0]['timestamp'][:19].replace(':', '-')}-{self.id}.jsonl"

    def add(self, kind, seconds=0.0, **payload):
        self.lines.append({"timestamp": self.time(seconds), "type": kind, "payload": payload})
        return self

    def say(self, text, seconds=5.0):
        self.add("response_item", seconds, type="message", role="user", content=[{"type": "input_text", "text": text}])
        return self.add("event_msg", type="user_message", message=text)

    def count(self, answers=1):
        self.answers += answers
        last = {"input_tokens": FRESH + CACHED, "cached_input_tokens": CACHED, "output_tokens": OUTPUT}
        total = {name: amount * self.answers for name, amount in last.items()}
        return self.add("event_msg", type="token_count", info={"total_token_usage": total, "last_token_usage": last})

    def step(self, tool, arguments, result, wait):
        call = fresh_id("call_")
        self.add("response_item", 0.5, type="reasoning", summary=[], encrypted_content=fresh_id("sealed"))
        self.add("response_item", 0.5, type="function_call", name=tool, arguments=json.dumps(arguments), call_id=call)
        self.count().add("response_item", wait, type="function_call_output", call_id=call, output=result).count(0)

    def answer(self, text):
        content = [{"type": "output_text", "text": text}]
        return self.add("response_item", 1, type="message", role="assistant", content=content).count()

    def compact(self):
        return self.add("compacted", message="", replacement_history=[{"type": "compaction"}])

    def fork(self):
        """The parent's lines come again, all at one time."""
        other = copy.deepcopy(self)
        other.id, other.lines = fresh_id(), []
        other.add("session_meta", 60, id=other.id, forked_from_id=self.id)
        other.lines += [line | {"timestamp": other.time()} for line in self.lines]
        return other


class Atif(Session):
    def __init__(self, model="scripted"):
        super().__init__(model)
        self.fields = {"session_id": self.id}

    def name(self):
        return f"{self.id}/trajectory.json"

    def add(self, source, message, seconds=0.0, **fields):
        step = {"step_id": len(self.lines) + 1, "timestamp": self.time(seconds), "source": source, "message": message}
        self.lines.append(step | fields)
        return self

    def say(self, text, seconds=5.0):
        return self.add("user", text, seconds)

    def step(self, tool, arguments, result, wait):
        call = {"tool_call_id": f"call_{len(self.lines)}", "function_name": tool, "arguments": arguments}
        observation = {"results": [{"source_call_id": call["tool_call_id"], "content": result}]}
        self.answer("", tool_calls=[call], observation=observation).time(wait)

    def answer(self, text, **fields):
        metrics = {"prompt_tokens": FRESH + CACHED, "cached_tokens": CACHED, "completion_tokens": OUTPUT}
        return self.add("agent", text, 1, **{"metrics": metrics} | fields)

    def compact(self):
        return self.add("system", "Context compacted.", extra={"context_management": {"type": "compaction"}})

    def fork(self):
        """A continuation, with the steps so far as its context."""
        other = copy.deepcopy(self)
        other.id = other.fields["session_id"] = fresh_id()
        other.lines = [line | {"is_copied_context": True} for line in other.lines]
        return other

    def trajectory(self):
        agent = {"name": "scripted", "version": "1", "model_name": self.model}
        return {"schema_version": "ATIF-v1.7", "agent": agent, "steps": self.lines, **self.fields}

    def text(self):
        return json.dumps(self.trajectory(), indent=2)


WRITERS = (ClaudeCode, Codex, Atif)
