"""Translates between Responses items and messages, calls and results."""

from collections.abc import Iterable, Sequence

from loopstop.dialects.codec import Json, arguments_of, encode, mapping, mappings, string
from loopstop.dialects.content import retold, said_in, text_of
from loopstop.dialects.ids import ENDED, is_made_up
from loopstop.dialects.stored import summary_handle
from loopstop.guard.history.steps import Answer, Call, Message, Result, Role

# Calls that the client must answer: the tool's name where the item has none, the fields with its arguments,
# and the type of its result.
_CALLS = {
    "function_call": ("", ("arguments",), "function_call_output"),
    "custom_tool_call": ("", ("input",), "custom_tool_call_output"),
    "computer_call": ("computer", ("action", "actions"), "computer_call_output"),
    "shell_call": ("shell", ("action",), "shell_call_output"),
    "local_shell_call": ("local_shell", ("action",), "local_shell_call_output"),
    "apply_patch_call": ("apply_patch", ("operation",), "apply_patch_call_output"),
    "tool_search_call": ("tool_search", ("arguments",), "tool_search_output"),
    "mcp_approval_request": ("", ("arguments",), "mcp_approval_response"),
}
CALLS = frozenset(_CALLS)
SUMMARIES = frozenset({"compaction", "compaction_summary"})
RESULTS = frozenset(result for _, _, result in _CALLS.values())
BUILT_IN_TOOLS = frozenset(name for name, _, _ in _CALLS.values() if name)


def kind_of(item: Json) -> str:
    return string(item.get("type")) or ("message" if "role" in item else "item_reference")


def runs_on_server(item: Json) -> bool:
    """Shell and tool search can run on either side."""
    environment = string(mapping(item.get("environment")).get("type"))
    return item.get("execution") == "server" or environment.startswith("container")


def is_call(item: Json) -> bool:
    return kind_of(item) in _CALLS and not runs_on_server(item)


def call_id_of(item: Json) -> str:
    return string(item.get("call_id") or item.get("approval_request_id") or item.get("id"))


def _call_of(item: Json) -> Call:
    tool, fields, _ = _CALLS[kind_of(item)]
    arguments = next((item[field] for field in fields if item.get(field)), None)
    if tool and type(arguments) is dict:
        # Clients rebuild these from their own types, which add or drop the empty fields.
        arguments = {name: value for name, value in arguments.items() if value not in (None, {}, [])}
    return Call(call_id_of(item), tool or string(item.get("name")), arguments_of(arguments))


def answer_of(items: Iterable[Json]) -> Answer:
    text, calls, reasoning = [], [], []
    for item in items:
        kind = kind_of(item)
        if kind == "message":
            text.append(said_in(item.get("content")))
        elif kind == "reasoning":
            reasoning.append(said_in(item.get("content")) or said_in(item.get("summary")))
        elif is_call(item):
            calls.append(_call_of(item))
    return Answer("".join(text), tuple(calls), "".join(reasoning))


def message_of(role: Role, items: Sequence[Json]) -> Message:
    if role is Role.ASSISTANT and len(items) == 1 and (compaction := compaction_in(items)):
        return Message(role, reference=compaction, is_summary=True)
    if role is Role.ASSISTANT:
        answer = answer_of(items)
        return Message(role, answer.text, answer.calls, reasoning=answer.reasoning, reference=_reference(items))
    if role is Role.TOOL:
        return Message(role, results=(result_of(items[0]),))
    return Message(role, text_of(items[0].get("content")))


def compaction_in(items: Sequence[Json]) -> str:
    """The handle of the provider's summary, if that is the last of these items."""
    is_summary = bool(items) and kind_of(items[-1]) in SUMMARIES
    return summary_handle(string(items[-1].get("encrypted_content"))) if is_summary else ""


def _reference(items: Sequence[Json]) -> str:
    """The last item that is sent by id alone, preferring a message to reasoning or a call."""
    ids = [string(item.get("id")) for item in items if kind_of(item) == "item_reference"]
    return next((id_ for id_ in reversed(ids) if not id_.startswith(("rs_", "fc_"))), "")


def result_of(item: Json) -> Result:
    kind, output = kind_of(item), item.get("output")
    failed = item.get("status") == "failed" or item.get("approve") is False
    if kind == "shell_call_output":
        commands = mappings(output)
        text = "\n".join(string(each.get(stream)) for each in commands for stream in ("stdout", "stderr"))
        outcomes = [mapping(each.get("outcome")) for each in commands]
        failed = failed or any(outcome.get("type") == "timeout" or outcome.get("exit_code") for outcome in outcomes)
    elif kind == "tool_search_output":
        text = encode(item.get("tools")).decode()
    else:
        text = text_of(output or item.get("reason"))
    return Result(call_id_of(item), text, failed)


def user_item(text: str) -> Json:
    return {"role": "user", "content": text}


def plain_items(answer: Answer) -> list[Json]:
    """An answer in items that the provider need not know. A call that the proxy made up becomes text."""
    calls: list[Json] = [
        {"type": "function_call", "call_id": call.id, "name": call.tool, "arguments": call.arguments}
        for call in answer.calls
        if not is_made_up(call.id)
    ]
    text = retold(answer.text, (call for call in answer.calls if is_made_up(call.id)))
    return [{"role": "assistant", "content": text or ENDED}, *calls] if text or not calls else calls
