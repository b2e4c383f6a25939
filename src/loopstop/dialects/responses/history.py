"""A Responses input: how its items make messages, and how notices, scrubbing and detours change them."""

from collections.abc import Mapping, Sequence

from msgspec import Raw, Struct

from loopstop.dialects.base import Detour
from loopstop.dialects.codec import ABSENT, Json, encode, fields_of, object_of, string, value_of, without
from loopstop.dialects.content import Inserted, with_texts
from loopstop.dialects.ids import ENDED, LOST, has_ending, is_made_up
from loopstop.dialects.responses.items import (
    CALLS,
    RESULTS,
    SUMMARIES,
    answer_of,
    call_id_of,
    is_call,
    kind_of,
    plain_items,
    result_of,
    runs_on_server,
    user_item,
)
from loopstop.dialects.stored import Route
from loopstop.guard.history.steps import Answer, Call, Role

TRIGGER, MORE_TOOLS = "compaction_trigger", "additional_tools"

_ROLES = {"user": Role.USER, "assistant": Role.ASSISTANT}
# For the items that name no role.
_ROLES_BY_TYPE: dict[str | None, Role] = {
    **dict.fromkeys((None, "item_reference", "reasoning", "program", *CALLS, *SUMMARIES), Role.ASSISTANT),
    **dict.fromkeys(RESULTS, Role.TOOL),
    **dict.fromkeys((TRIGGER, "configuration_update", "current_time_reminder"), Role.SYSTEM),
    "agent_message": Role.USER,  # from another agent of the same team
}
_EITHER_SIDE = frozenset({"shell_call", "shell_call_output", "tool_search_output"})

_BLANK_IMAGE = (
    "data:image/png;base64,"
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNkYPhfDwAChwGA60e6kgAAAABJRU5ErkJggg=="
)
# The store keeps no text, so a result is stored as a placeholder. These types do not accept a plain string.
_PLACEHOLDERS: dict[str, Json] = {
    "computer_call_output": {"output": {"type": "computer_screenshot", "image_url": _BLANK_IMAGE}},
    "shell_call_output": {"output": [{"stdout": "", "stderr": LOST, "outcome": {"type": "exit", "exit_code": 1}}]},
    "tool_search_output": {"tools": []},
    "mcp_approval_response": {},
}
_KEPT_FIELDS = ("type", "id", "call_id", "approval_request_id", "approve", "status", "execution")

# For an id of the proxy's own whose detour is no longer known.
_NO_HISTORY = {"role": "assistant", "content": f"{ENDED} The conversation before it is no longer available."}
FORGOTTEN = Route("", [Raw(encode(_NO_HISTORY))])


class Head(Struct, gc=False):
    """The fields of an item that decide its role, and its ids."""

    type: str | None = None
    role: str | None = None
    id: Raw = ABSENT
    call_id: Raw = ABSENT


def grouped(heads: Sequence[Head], items: Sequence[Raw]) -> tuple[list[Role], list[int]]:
    """The role and the first item of each message, and then the end. The items of one answer are one message."""
    roles: list[Role] = []
    starts = []
    on_server = set()
    in_answer = False
    system, assistant = Role.SYSTEM, Role.ASSISTANT  # looking up a member would cost more than the rest of the loop
    for index, head in enumerate(heads):
        if head.role:
            role = _ROLES.get(head.role, system)
        elif (known := _ROLES_BY_TYPE.get(head.type)) is None:
            # An answer does not begin with an unknown item, unless that is the call of a tool that the provider runs.
            role = assistant if in_answer or "_call" in f"{head.type}" or "mcp_" in f"{head.type}" else system
        else:
            role = known
            if head.type in _EITHER_SIDE:
                item = object_of(items[index])
                if runs_on_server(item) or call_id_of(item) in on_server:
                    on_server.add(call_id_of(item))
                    role = assistant
        if not in_answer or role is not assistant:
            roles.append(role)
            starts.append(index)
        in_answer = role is assistant and head.type not in SUMMARIES
    return roles, [*starts, len(heads)]


def with_notices(messages: Sequence[Sequence[Raw]], notices: Mapping[int, Inserted]) -> list[Raw | Json]:
    """The items of these messages, and each notice as a user message unless it is to be joined."""
    items: list[Raw | Json] = []
    for index, message in enumerate([*messages, ()]):
        if inserted := notices.get(index):
            if inserted.joined and index and (joined := _joined(messages[index - 1][-1], inserted.texts)):
                items[-1] = joined
            else:
                items += map(user_item, inserted.texts)
        items += message
    return items


def _joined(item: Raw, texts: list[str]) -> Json | None:
    """The item with these texts at its end, if it is one that holds text from the user's side."""
    fields = fields_of(item)
    if value_of(fields.get("type", ABSENT)) in ("function_call_output", "custom_tool_call_output"):
        return fields | {"output": with_texts(fields.get("output", ABSENT), texts, "input_text")}
    if value_of(fields.get("role", ABSENT)) == "user":
        return fields | {"content": with_texts(fields.get("content", ABSENT), texts, "input_text")}
    return None


def scrubbed(role: Role, items: Sequence[Json], suspect: bool) -> list[Json]:
    """Plain items in place of a message that the proxy had a part in, and none for any other message.

    The provider has stored none of a cut answer, so its own items in it must go as well. A client
    that strips ids leaves only the words of the ending to go by, which count if the history is `suspect`.
    """
    if role is Role.TOOL:
        return [as_text(items[0])] if is_made_up(call_id_of(items[0])) else []
    if role is not Role.ASSISTANT:
        return []
    answer = answer_of(items)
    ids = [item.get(field) for item in items for field in ("id", "call_id")]
    is_stripped_ending = suspect and not items[-1].get("id") and not answer.calls and has_ending(answer.text)
    if is_stripped_ending or any(is_made_up(string(id_)) for id_ in ids):
        return plain_items(answer)
    return []


def without_reasoning(items: Sequence[Json]) -> list[Json]:
    """An item that keeps its id is refused without the reasoning that it came with, so the ids go too."""
    kept = [item for item in items if kind_of(item) != "reasoning" and not string(item.get("id")).startswith("rs_")]
    if len(kept) == len(items):
        return []
    return [item if kind_of(item) == "item_reference" else _without_id(item) for item in kept] or plain_items(Answer())


def _without_id(item: Json) -> Json:
    if kind_of(item) == "message":
        return {"role": "assistant", "content": answer_of([item]).text}
    return without(item, "id") if "call_id" in item else item


def for_other_calls(item: Raw | Json, call_ids: Mapping[str, str]) -> Raw | Json:
    """A result as that of an earlier, equal call. Any other item stays as it is."""
    fields = fields_of(encode(item))
    call_id = call_ids.get(string(value_of(fields.get("call_id", ABSENT))))
    return without(fields, "id") | {"call_id": call_id} if call_id else item


def as_text(result: Json) -> Json:
    """A result whose call the provider does not know."""
    return user_item(result_of(result).text or "(no output)")


def detour_of(previous: str, missed: Sequence[Raw], answer: Answer) -> Detour:
    """Continues from an answer that the provider does not hold."""
    whole = [*missed, *plain_items(answer)]
    items = [object_of(raw) for raw in missed]
    calls = {call_id_of(item) for item in items if is_call(item)}
    awaited = [item for item in items if kind_of(item) in RESULTS and call_id_of(item) not in calls]
    bare = Answer(calls=tuple(Call(call.id, call.tool, "{}") for call in answer.calls))
    lasting = [*map(_placeholder, awaited), *plain_items(bare)]
    return Detour.after(previous, whole, lasting)


def _placeholder(result: Json) -> Json:
    kept = {field: result[field] for field in _KEPT_FIELDS if field in result}
    return kept | _PLACEHOLDERS.get(kind_of(result), {"output": LOST})
