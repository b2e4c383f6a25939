"""Restores the steps of clients that do not keep answers and results in messages of their own.

- When a tool raises, smolagents' ToolCallingAgent drops the model's answer and appends the error to
  the last user message.
- Classic ReAct keeps its whole scratchpad in one prompt, which ends in "Thought:".
- CrewAI, where it acts in text, appends each observation to the model's own message.

Read as written, such a request would have no result to judge, or no step at all and no answer to link to.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache

from msgspec.structs import replace

from loopstop.dialects.base import Amendments, Choice, Request
from loopstop.guard.history.fingerprints import digest
from loopstop.guard.history.steps import Message, Role

TASK_START = "New task:\n"
ERROR_START = "\nError:\n"
TOOL_REMINDER = "\nYou ONLY have access to the following tools"  # CrewAI adds this to every third observation
_ERROR_END = re.compile(r"\nNow let's retry: [^\n]*\n?")
_FAILED_CALL = re.compile(r"('[^'\n]{1,100}') with arguments (.{0,2000}?\}): ")
_OPEN_THOUGHT = re.compile(r"\nThought ?\d*:\s*\Z")
_QUESTION = re.compile(r"^(?:Question|Claim|Task):", re.MULTILINE)
_THOUGHT = re.compile(r"\n(?=Thought ?\d*:)")
_OBSERVATION = re.compile(r"\n(?=Observation ?\d*:)")
_SIDES = (Role.ASSISTANT, Role.USER)

Split = Callable[[Message], Sequence[Message]]


def as_it_happened(request: Request) -> Request:
    """The request, with a history in which each step has its answer. Its body stays as it is."""
    split = None if request.previous else _splitter(request)
    return _restoring(request.__class__)(request, split) if split else request


def _splitter(request: Request) -> Split | None:
    """Only the first two messages decide, so that all requests of a conversation are read in the same way."""
    opening = (request.message(index).text for index in range(min(len(request), 2)))
    if request.choice is Choice.REQUIRED and any(text.startswith(TASK_START) for text in opening):
        return _appended_errors
    if not request.has_tools and any(map(_ends_in_thought, opening)):
        return _react
    return None


class Restored(Request):
    """Mixed into the request's own class, and overrides only what depends on the numbering of messages."""

    def __init__(self, written: Request, split: Split) -> None:
        vars(self).update(vars(written))
        self._written = written
        self._restored: list[Message] = []
        self._positions: list[int] = []  # for each of those, the written message before which a notice goes
        for index in range(len(written)):
            first, *others = split(written.message(index))
            self._restored += [first, *others]
            self._positions += [index] + [index + 1] * len(others)

    def __len__(self) -> int:
        return len(self._restored)

    def message(self, index: int) -> Message:
        return self._restored[index]

    def prefix(self, count: int) -> int:
        return digest(*(repr(replace(message, text=message.text.strip())) for message in self._restored[:count]))

    def amend(self, amendments: Amendments, provider: str) -> bytes:
        positions = [*self._positions, len(self._written)]
        notices = tuple((positions[min(index, len(self))], text) for index, text in amendments.notices)
        joined = frozenset(positions[min(index, len(self))] for index in amendments.joined)
        foreign = frozenset(positions[index] for index in amendments.foreign if index < len(self))
        return self._written.amend(replace(amendments, notices=notices, joined=joined, foreign=foreign), provider)


@cache
def _restoring(dialect: type[Request]) -> type[Restored]:
    return type(f"Restored{dialect.__name__}", (Restored, dialect), {})


def _appended_errors(message: Message) -> Sequence[Message]:
    """What the message first said, and then an answer and a reply for each error that was appended."""
    *errors, rest = _ERROR_END.split(message.text)
    if message.role is not Role.USER or not errors:
        return [message]
    # A message may also begin with an error, if the model wrote some text that the client kept.
    said, found, error = errors[0].rpartition(ERROR_START)
    said, errors = (said, [found + error, *errors[1:]]) if found else (errors[0], errors[1:])
    messages = [Message(Role.USER, said), *(part for error in errors for part in _step(error.strip()))]
    return [*messages, Message(Role.USER, rest)] if rest.strip() else messages


def _step(error: str) -> Iterator[Message]:
    """The answer is written as the client writes those that it keeps, as far as the error tells it."""
    call = _FAILED_CALL.search(error)
    function = f"{{'name': {call[1]}, 'arguments': {call[2]}}}" if call else repr(error)
    yield Message(Role.ASSISTANT, f"Calling tools:\n[{{'type': 'function', 'function': {function}}}]")
    yield Message(Role.USER, error)


def _ends_in_thought(text: str) -> bool:
    return _OPEN_THOUGHT.search(text[-32:]) is not None


def _react(message: Message) -> Sequence[Message]:
    if message.role is Role.ASSISTANT:
        return _observed(message.text.partition(TOOL_REMINDER)[0].rstrip())
    if message.role is not Role.USER or not _ends_in_thought(message.text):
        return [message]
    # The steps follow the last question. Those before it are examples.
    question = max((found.end() for found in _QUESTION.finditer(message.text)), default=0)
    task, *steps = _THOUGHT.split(message.text[question:])
    restored = [part for step in steps[:-1] for part in _observed(step)]
    return [Message(Role.USER, message.text[:question] + task), *restored]


def _observed(step: str) -> list[Message]:
    """A step as the model's part and, if there is one, the observation."""
    return [Message(role, text) for role, text in zip(_SIDES, _OBSERVATION.split(step, maxsplit=1), strict=False)]
