"""Recognises what the proxy wrote: the ids that it makes up, so that none reaches a provider, and its endings."""

import re
from secrets import token_hex

from loopstop.dialects.codec import encodable
from loopstop.guard.history.steps import Answer, Call
from loopstop.guard.wording.partial import mark

_MADE_UP = re.compile(r"[a-z]+_loopstop[0-9a-f]{24}")
ENDED = "[loopstop] The guard ended this answer."  # in place of a text that is not known
LOST = "[loopstop] This result was not kept."
ID_INFIX = b"_loopstop"
TRACE = b"loopstop"  # in every such id and ending


def make_id(kind: str) -> str:
    return f"{kind}_loopstop{token_hex(12)}"


def is_made_up(id_: str) -> bool:
    return _MADE_UP.fullmatch(id_) is not None


def has_ending(text: str) -> bool:
    """Whether the sentence with which the proxy ends a run is in this text."""
    return mark("").rstrip() in text


def with_ids(answer: Answer, kind: str) -> Answer:
    """The answer as it is sent: with an id for each call, and without reasoning."""
    calls = (Call(call.id or make_id(kind), call.tool, encodable(call.arguments) or "{}") for call in answer.calls)
    return Answer(encodable(answer.text), tuple(calls))
