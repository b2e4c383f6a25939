"""Reads a history as it happened: marks what a framework wrote in the user's name, and restores lost steps.

Some clients do not keep answers and results in messages of their own:
- When a tool raises, smolagents' ToolCallingAgent drops the model's answer and appends the error to
  the last user message.
- Classic ReAct keeps its whole scratchpad in one prompt, which ends in "Thought:".
- CrewAI, where it acts in text, appends each observation to the model's own message.

Read as written, such a request would have no result to judge, or no step at all and no answer to link to.
"""

import re
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from loopstop.dialects.base import Choice, Request
from loopstop.guard.history.steps import USERS_SIDE, Message, Role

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

FEEDBACK_REACH = 300  # characters at each end of a message in which a framework's wording is sought

_FEEDBACK_OPENING = re.compile(
    r"\s*(?:Observation(?: \d+)?:|Call id:|Error:\n|Execution logs:|Output: |EXECUTION RESULT|Invalid (?:action|format)"
    r"|<(?:returncode|output|observation|error|exception|tool_(?:result|response|output))>"
    r'|\{\s*"(?:returncode|exit_code)"|exitcode: \d|\[ERROR\] You |\[[^\]\n]{1,200}\] Result:'
    r"|Tool (?:call error|result|output|response)|Format error|Validation feedback|\d+ validation errors?)",
    re.IGNORECASE,
)
_FEEDBACK_WORDING = (
    "fix the errors and try again",  # pydantic-ai
    "now let's retry",  # smolagents
    "exactly one action",  # mini-swe-agent
    "no tool calls found",
    "must include at least one tool call",
    "was not formatted correctly",  # SWE-agent
    "\n(current directory: ",
    "did not use a tool",  # Cline
    "this is an automated message",
    "never ask for human",  # OpenHands
    "i did it wrong",  # CrewAI
    "could not parse",  # ReAct agents of LangChain and LlamaIndex
)


def as_it_happened(request: Request) -> Request:
    """The request, with its feedback marked and a history in which each step has its answer. Its body stays as it is.

    Only the first two messages decide, so that all requests of a conversation are read in the same way.
    """
    request.messages.mark = marked
    if request.previous or (request.has_tools and request.choice is not Choice.REQUIRED):
        return request
    opening = [request.message(index).text for index in range(min(len(request), 2))]
    if request.choice is Choice.REQUIRED and any(text.startswith(TASK_START) for text in opening):
        return _restored(request, _appended_errors)
    if not request.has_tools and any(map(_ends_in_thought, opening)):
        return _restored(request, _react)
    return request


def marked(message: Message) -> Message:
    """The message, which says whether its text is a framework's observation or retry feedback, and not a person's."""
    if not (text := message.text) or message.role not in USERS_SIDE:
        return message
    ends = (text[:FEEDBACK_REACH] + text[FEEDBACK_REACH:][-FEEDBACK_REACH:]).lower()
    is_feedback = bool(_FEEDBACK_OPENING.match(text, 0, FEEDBACK_REACH)) or any(
        map(ends.__contains__, _FEEDBACK_WORDING)
    )
    return message if is_feedback == message.is_feedback else replace(message, is_feedback=is_feedback)


def _restored(request: Request, split: Callable[[Message], Sequence[Message]]) -> Request:
    messages: list[Message] = []
    places: list[int] = []  # for each of those, the written message before which a notice goes
    for index in range(len(request)):
        parts = split(request.message(index))
        messages += map(marked, parts)
        places += [index] + [index + 1] * (len(parts) - 1)
    return request.restored(messages, [*places, len(request)])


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
