"""Cuts a history into tasks and steps."""

from collections.abc import Iterable, Iterator, Sequence

from loopstop.guard.history.steps import Answer, Message, Result, Role, Step, Task


def steps_of(messages: Sequence[Message], uses_tools: bool) -> list[Task | Step]:
    """The tasks and steps in `messages`, which begin at the conversation's start or at an answer.

    `uses_tools` says that the request declares tools or that the conversation has had calls. Only
    then does a person's message after a plain answer start a new run; that answer is no step.
    """
    items: list[Task | Step] = []
    for answer, following in _exchanges(messages):
        said: list[str] = []
        results: list[Result] = []
        has_feedback = has_person = False
        for message in following:
            results += message.results
            if message.text and message.role is not Role.SYSTEM:
                said.append(message.text)
            has_feedback |= message.is_feedback
            has_person |= message.role is Role.USER and not message.is_feedback
        reply = "\n".join(said)
        if answer is None or (uses_tools and not answer.calls and not results and has_person):
            items.append(Task(reply, answer, has_feedback))
        else:
            items.append(Step(answer, tuple(results), reply, is_feedback=has_feedback))
    return items


def since_last_task(items: list[Task | Step]) -> list[Task | Step]:
    if len(items) < 2:
        return items
    return items[max((at for at, item in enumerate(items) if isinstance(item, Task)), default=0) :]


def opening_of(messages: Iterable[Message]) -> str:
    """The conversation's first user message. The system prompt is no part of it, since it may hold a clock."""
    for message in messages:
        if message.role is Role.USER:
            return message.text
    return ""


def user_text(messages: Iterable[Message]) -> str:
    return "\n".join([message.text for message in messages if message.role is Role.USER])


def persons_words(messages: Sequence[Message]) -> str:
    """What a person has just said, if anything. In Anthropic's API, it may share a message with tool results."""
    for last in reversed(messages):
        if last.role is not Role.SYSTEM:
            break
    else:
        return ""
    if last.role is Role.ASSISTANT or last.is_feedback:
        return ""
    if last.role is Role.USER:
        return last.text or "…"
    # Frameworks put reminders of their own beside results, in tags.
    return "" if last.text.lstrip().startswith("<") and last.text.rstrip().endswith(">") else last.text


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
