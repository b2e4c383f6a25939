"""Continues a thread from an answer that the proxy gave alone.

The provider holds the thread up to the answer before it, and may still be waiting for the results of that answer's
calls. So the next request continues from there, and brings the messages that the provider missed.
"""

from collections.abc import Sequence

from msgspec import Raw

from loopstop.dialects.base import Detour
from loopstop.dialects.codec import encode
from loopstop.dialects.content import retold, text_part
from loopstop.dialects.ids import ENDED, LOST
from loopstop.dialects.messages.history import message_of
from loopstop.guard.history.steps import Answer


def detour_of(previous: str, missed: Sequence[Raw], answer: Answer) -> Detour:
    whole = [*missed, {"role": "assistant", "content": retold(answer.text, answer.calls) or ENDED}]
    # The store keeps no text, so each awaited result is stored as a placeholder.
    awaited = message_of(missed[0]).results if missed else ()
    results = [{"type": "tool_result", "tool_use_id": result.call_id, "content": LOST} for result in awaited]
    lasting = [{"role": "user", "content": results or [text_part(LOST)]}, {"role": "assistant", "content": ENDED}]
    return Detour(encode({"previous": previous, "missed": whole}), encode({"previous": previous, "missed": lasting}))
