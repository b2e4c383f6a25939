"""Continues from an answer that the provider does not hold."""

from collections.abc import Sequence

from msgspec import Raw

from loopstop.dialects.base import Detour, Route
from loopstop.dialects.codec import Json, encode, object_of
from loopstop.dialects.ids import ENDED, LOST
from loopstop.dialects.responses.items import RESULTS, call_id_of, is_call, kind_of, plain_items
from loopstop.guard.history.steps import Answer, Call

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


def detour_of(previous: str, missed: Sequence[Raw], answer: Answer) -> Detour:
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
