"""Trajectories in the Agent Trajectory Interchange Format, version 1, as Harbor and others write them.

A step of the agent holds an answer with its results and its usage. It has one time, so the wait for its results cannot
be told from the time that the next answer took.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

from loopstop.analysis.recording import Pricing, RecordedExchange, turns_of
from loopstop.analysis.transcripts.base import Origin, Transcript, UnreadablePart
from loopstop.analysis.transcripts.lineage import Lineage, session_recording
from loopstop.analysis.transcripts.values import Value
from loopstop.dialects.codec import ABSENT, Json, arguments_of, mapping, mappings, object_of, string, value_of
from loopstop.dialects.content import said_in, text_of
from loopstop.dialects.usage import openai_usage
from loopstop.guard.history.fingerprints import digest
from loopstop.guard.history.steps import Answer, Call, Message, Result, Role
from loopstop.guard.spending.spend import Usage

FORMAT = "ATIF"

_SOURCES = ("system", "user", "agent")


def is_trajectory(fields: Json) -> bool:
    return string(value_of(fields.get("schema_version", ABSENT))).upper().startswith("ATIF")


def read(value: Value, pricing: Pricing) -> Iterator[Transcript | UnreadablePart]:
    """The agent's transcript, and those of the sub-agents that the trajectory embeds."""
    root = object_of(value.json)
    session = string(root.get("session_id")) or string(root.get("trajectory_id")) or value.place
    pending = [(root, string(root.get("trajectory_id")) or session)]
    for trajectory, name in pending:
        if cause := _fault_in(trajectory.get("steps")):
            yield UnreadablePart(value.place, cause, is_certain=True)
            continue
        agents: dict[str, list[Json]] = {"": []}
        for step in trajectory["steps"]:
            extra = mapping(step.get("extra"))
            chain = (string(extra.get("agent_id")) or "side") if extra.get("is_sidechain") else ""
            agents.setdefault(chain, []).append(step)
        agent = mapping(trajectory.get("agent"))
        has_tools = bool(agent.get("tool_definitions")) or any(step.get("tool_calls") for step in trajectory["steps"])
        for chain, steps in agents.items():
            id_ = f"{name}/agent-{chain}" if chain else name
            exchanges = list(_lineage_of(steps, string(agent.get("model_name")), id_, has_tools).close())
            if len(agents) == 1 and not any(exchange.usages for exchange in exchanges):
                _share_out(mapping(trajectory.get("final_metrics")), exchanges)
            origin = Origin(FORMAT, session, is_subagent=bool(chain) or trajectory is not root)
            yield Transcript(id_, session_recording(exchanges, pricing, has_tools=has_tools), origin)
        for number, each in enumerate(mappings(trajectory.get("subagent_trajectories")), 1):
            pending.append((each, f"{name}/{string(each.get('trajectory_id')) or number}"))


def _fault_in(steps: object) -> str:
    if not isinstance(steps, list):
        return 'a trajectory must have a list of "steps"'
    for number, step in enumerate(steps, 1):
        if mapping(step).get("source") not in _SOURCES:
            return f'step {number} must have a "source" that is one of: {", ".join(_SOURCES)}'
    return ""


def _lineage_of(steps: Sequence[Json], model: str, name: str, has_tools: bool) -> Lineage:
    lineage, key = Lineage(), digest(FORMAT, name)
    has_usage = any(map(_usage_of, steps))
    for step in steps:
        timestamp, source = step.get("timestamp"), step["source"]
        if source != "agent":
            text = text_of(step.get("message"))
            key = digest(str(key), text)
            if lineage.is_at_start or not step.get("is_copied_context"):
                lineage.add_input(Message(Role.USER if source == "user" else Role.SYSTEM, text), timestamp)
        elif not step.get("is_copied_context"):
            calls = tuple(map(_call_of, mappings(step.get("tool_calls"))))
            answer = Answer(said_in(step.get("message")), calls, string(step.get("reasoning_content")))
            lineage.advance_clock(timestamp)
            exchange = lineage.begin_answer(string(step.get("model_name")) or model)
            lineage.extend_answer(answer, timestamp)
            key = digest(str(key), string(timestamp), answer.text, *(call.id + call.arguments for call in calls))
            exchange.key = key
            # Some exporters spread one answer over several steps, and give its usage with one of them.
            exchange.usages = [_usage_of(step) or Usage(money=0)] if has_usage else []
            exchange.messages += _observed(step, calls, has_tools)
    return lineage


def _call_of(call: Json) -> Call:
    return Call(
        string(call.get("tool_call_id")), string(call.get("function_name")), arguments_of(call.get("arguments"))
    )


def _observed(step: Json, calls: Sequence[Call], has_tools: bool) -> Iterator[Message]:
    results = list(mappings(mapping(step.get("observation")).get("results")))
    for result in results:
        call, text = string(result.get("source_call_id")), text_of(result.get("content"))
        if not has_tools:
            yield Message(Role.USER, text)
        elif call or len(results) >= len(calls):
            yield Message(
                Role.TOOL, results=(Result(call, text, mapping(result.get("extra")).get("is_error") is True),)
            )
        else:  # one screen for several commands
            yield Message(Role.TOOL, text)


def _share_out(final_metrics: Json, exchanges: Sequence[RecordedExchange]) -> None:
    """Where only the totals are reported, each step gets a share by its size."""
    total = _usage_in({name.removeprefix("total_"): value for name, value in final_metrics.items()})
    if total is None:
        return
    sizes = [turn.usage for turn in turns_of(exchanges, has_tools=True)]
    prompts, outputs = [size.input for size in sizes], [size.output for size in sizes]
    columns = _shares(total.input, prompts), _shares(total.output, outputs), _shares(total.cache_read, prompts)
    for exchange, money, input_, output, cached in zip(
        exchanges, _shares(total.money or 0, prompts), *columns, strict=True
    ):
        known = None if total.money is None else money
        exchange.usages = [Usage(input_, output, min(cached, input_), money=known, estimated=True)]


def _shares(amount: int, weights: Sequence[int]) -> list[int]:
    """Splits the amount by the weights, into whole numbers that add up to it."""
    whole = sum(weights) or 1
    return [end - start for start, end in pairwise(amount * part // whole for part in accumulate(weights, initial=0))]


def _usage_of(step: Json) -> Usage | None:
    return _usage_in(mapping(step.get("metrics")))


def _usage_in(metrics: Json) -> Usage | None:
    """A cost of 0 is what exporters write where they know no price."""
    counts = {name: metrics.get(name) for name in ("prompt_tokens", "completion_tokens", "cached_tokens")}
    return openai_usage(mapping(metrics.get("extra")) | counts | {"cost": metrics.get("cost_usd") or None})
