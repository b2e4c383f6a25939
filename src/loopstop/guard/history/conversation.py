"""Cuts a history into tasks and steps."""

import re
from collections.abc import Iterable, Iterator, Sequence

from loopstop.guard.history.steps import Answer, Message, Result, Role, Step, Task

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


def is_feedback(text: str) -> bool:
    """Whether a user message is a framework's observation or retry feedback, and not a person's."""
    if _FEEDBACK_OPENING.match(text, 0, FEEDBACK_REACH):
        return True
    ends = (text[:FEEDBACK_REACH] + text[FEEDBACK_REACH:][-FEEDBACK_REACH:]).lower()
    return any(map(ends.__contains__, _FEEDBACK_WORDING))


def steps_of(messages: Sequence[Message], uses_tools: bool) -> list[Task | Step]:
    """The tasks and steps in `messages`, which begin at the conversation's start or at an answer.

    `uses_tools` says that the request declares tools or that the conversation has had calls. Only
    then does a person's message after a plain answer start a new run; that answer is no step.
    """
    items: list[Task | Step] = []
    for answer, following in _exchanges(messages):
        said: list[str] = []
        results: list[Result] = []
        for message in following:
            results += message.results
            if message.text and message.role is not Role.SYSTEM:
                said.append(message.text)
        reply = "\n".join(said)
        if answer is None or (uses_tools and not answer.calls and not results and _is_person(following)):
            items.append(Task(reply, answer))
        else:
            items.append(Step(answer, tuple(results), reply))
    return items


def since_last_task(items: list[Task | Step]) -> list[Task | Step]:
    if len(items) < 2:
        return items
    return items[max((at for at, item in enumerate(items) if isinstance(item, Task)), default=0) :]


def opening_of(messages: Iterable[Message]) -> str:
    """The conversation's first user message. The system prompt is no part of it, since it may hold a clock."""
    return next((message.text for message in messages if message.role is Role.USER), "")


def user_text(messages: Iterable[Message]) -> str:
    return "\n".join(message.text for message in messages if message.role is Role.USER)


def persons_words(messages: Sequence[Message]) -> str:
    """What a person has just said, if anything. On Messages that may share a turn with the results."""
    for last in reversed(messages):
        if last.role is not Role.SYSTEM:
            break
    else:
        return ""
    if last.role is Role.ASSISTANT or (last.text and is_feedback(last.text)):
        return ""
    if last.role is Role.USER:
        return last.text or "…"
    # Frameworks put reminders of their own beside results, in tags.
    return "" if last.text.lstrip().startswith("<") and last.text.rstrip().endswith(">") else last.text


def _is_person(following: Sequence[Message]) -> bool:
    return any(message.role is Role.USER and not is_feedback(message.text) for message in following)


def _exchanges(messages: Sequence[Message]) -> Iterator[tuple[Answer | None, list[Message]]]:
    """Each answer with the messages after it. Those before the first answer come with `None`."""
    answer: Answer | None = None
    following: list[Message] = []
    for message in messages:
        if message.role is not Role.ASSISTANT:
            following.append(message)
        elif answer is not None and not following and message.calls:
            # Some clients send one answer's text and calls as separate messages.
            answer = Answer(
                answer.text or message.text, answer.calls + message.calls, answer.reasoning or message.reasoning
            )
        else:
            if answer is not None or following:
                yield answer, following
            answer, following = Answer(message.text or message.reference, message.calls, message.reasoning), []
    if answer is not None or following:
        yield answer, following
