"""Finds the action in an answer of an agent that acts in text, and presents it as a call."""

import re
from functools import lru_cache

import msgspec

from loopstop.guard.history.fingerprints import encoded
from loopstop.guard.history.steps import Answer, Call

REACH = 20_000  # characters at the end of an answer in which its action is sought

_SMOLAGENTS = "Calling tools:"
_CALL_ID = re.compile(r"""['"]id['"]: ?['"][^'"]{0,100}['"],? ?""")
_ACTION_LINE = re.compile(r"^Action(?: \d+)?: *", re.MULTILINE)
_BRACKETED = re.compile(r"(\w{1,64})(?:\[|\s*+\nAction Input:)(.*)", re.DOTALL)
_THINKING = re.compile(r"\A.*</think(?:ing)?>", re.DOTALL)


def without_thinking(text: str) -> str:
    """Some servers leave a model's reasoning in its text."""
    return _THINKING.sub("", text)


def planned_in(answer: Answer) -> tuple[tuple[Call, ...], str]:
    """The answer's calls, or else its action, and the thought that led there."""
    said = answer.text or answer.reasoning
    if answer.calls:
        return answer.calls, said
    action, thought = _action_of(said)
    return (action,), thought


def has_action(text: str) -> bool:
    """Whether an answer in text is meant for a program: it marks an action, or is a JSON object."""
    text = text[-REACH:].strip()
    return text.startswith("{") or _divided(text)[1] != text


@lru_cache(maxsize=1)  # the answer before a message is read twice
def _action_of(text: str) -> tuple[Call, str]:
    """The answer's action and the thought before it. An answer that marks no action is all action."""
    text = text[-REACH:].strip()
    thought, action = _divided(text)
    if named := _BRACKETED.match(action):
        return Call("", named[1].lower(), named[2].removesuffix("]")), thought
    command = encoded(action.strip()).decode(errors="replace")
    return Call("", "", msgspec.json.encode({"command": command}).decode()), thought


def _divided(text: str) -> tuple[str, str]:
    before, marked, calls = text.partition(_SMOLAGENTS)
    if marked and "<code>" not in before:
        return before, _CALL_ID.sub("", calls)
    thought, marked, code = before.partition("<code>")
    if marked:
        return thought, code.partition("</code>")[0]
    if "Action" in text and (line := _ACTION_LINE.search(text)):
        return text[: line.start()], text[line.end() :]
    thought, *fenced = text.split("```")
    if len(fenced) >= 2:
        return thought, "\n".join(block.partition("\n")[2] or block for block in fenced[::2])
    return "", text
