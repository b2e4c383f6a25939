"""Chooses the form in which a run's last answer reaches the client.

    the request shows            the ending is
    ---------------------------  -----------------------------------------------
    a terminal tool              a call to it, unless that would only hand the work in
    a convention in its prompt   text, or a command, that follows it, with the same exception
    a response schema            JSON that meets it, and takes its terminal action if it has one
    that a call is required      an error: text would be retried, or read as no result
    none of these                plain text

A form that has no place for the `[loopstop]` mark, or would need a made-up value, becomes an error too.
"""

import json
import re
from collections.abc import Mapping
from itertools import islice
from typing import Any

from loopstop.dialects.base import Choice, Request, Tool
from loopstop.dialects.content import paragraphs
from loopstop.frameworks.conventions import SUBMIT, Convention, convention_of, opening, without_commands
from loopstop.frameworks.schemas import ObjectSchema, json_object
from loopstop.frameworks.terminal import is_terminal, may_take_terminal_action, terminal_action, terminal_tool
from loopstop.guard.history.steps import Answer, Call, Message, Role
from loopstop.guard.policy import Policy

# AutoGen's default prompt asks for this word, and a team goes on until it is said.
DEFAULT_STOP_WORD = "TERMINATE"
# One rejection is normal: SWE-agent answers the first `submit` with a checklist.
REJECTED_ENDINGS = 2
# How the user agents of mini-swe-agent's HTTP libraries start. Other harnesses borrow its prompt.
MINI_LIBRARIES = ("openai/python", "azureopenai/python", "litellm/", "python-requests/")


def is_last_word(request: Request, policy: Policy, answer: Answer) -> bool:
    """Whether this answer ends the run by the agent's own choice."""
    convention = None if answer.calls else convention_of(request)
    if answer.calls or convention:
        return _finishes(request, policy, answer, convention) and not _keeps_failing(request, policy, convention)
    if request.has_tools:
        return request.choice is not Choice.REQUIRED
    if may_take_terminal_action(answer.text) and (action := terminal_action(request)):
        return action.values_in(answer.text) is not None
    return (policy.stop_word or DEFAULT_STOP_WORD) in answer.text


def closing_text(request: Request, policy: Policy, closing: Answer) -> str:
    """What the model's closing answer says to the user. Empty if it says nothing, or only acts again."""
    if closing.calls:
        tool = terminal_tool(request, policy)
        return _said(ObjectSchema(tool.schema), _arguments(closing, tool)) if tool else ""
    if convention := convention_of(request):
        return convention.read(closing.text)
    if action := terminal_action(request):
        return _said(action.fields, action.values_in(closing.text) or {})
    schema = request.response_schema()
    return (_said(ObjectSchema(schema), json_object(closing.text)) if schema else "") or closing.text


def ending(
    request: Request, headers: Mapping[str, str], policy: Policy, *, mark: str, text: str, closing: Answer | None
) -> Answer | None:
    """The answer that ends this client, or None if only an error can do that honestly.

    `mark` says why the run was stopped, and is empty if the model finished of its own accord. `text`
    is the partial answer. `closing` is the model's last answer, whose words and values are preferred.
    """
    if mark and policy.on_stop == "error":
        return None
    closing = closing or Answer()
    text, stop_word = closing_text(request, policy, closing) or text, _stop_word(request, policy)
    text = paragraphs(mark, text.strip().removesuffix(stop_word).rstrip(), stop_word)
    if request.choice is not Choice.NONE and (tool := terminal_tool(request, policy)):
        return _as_call(request, policy, tool, mark, text, closing)
    if convention := convention_of(request):
        if mark and convention.submits:
            # Plain text submits nothing, but mini-swe-agent is known to discard it and ask again.
            may_be_mini = headers.get("user-agent", "").lower().startswith(MINI_LIBRARIES)
            return None if may_be_mini else _as_text(request, mark, without_commands(text))
        if convention.shell_tool:
            return Answer(calls=(Call("", request.tools()[0].name, _json({"command": convention.write(text)})),))
        return Answer(convention.write(text))
    if action := terminal_action(request):
        values = action.answer_with(_fill(action.fields, mark, text, action.values_in(closing.text) or {}))
        return None if values is None else Answer(_json(values))
    if (schema := request.response_schema()) is not None:
        given = json_object(closing.text)
        values = _fill(ObjectSchema(schema), mark, text, given) if schema else given | {"answer": text}
        return None if values is None else Answer(_json(values))
    return _as_text(request, mark, text)


def acts_again(request: Request, answer: Answer) -> bool:
    """Whether an answer in JSON lists further actions, and not the one that ends the run."""
    action = terminal_action(request)
    return action is not None and action.values_in(answer.text) is None


def _finishes(request: Request, policy: Policy, answer: Answer | Message, convention: Convention | None) -> bool:
    if convention and not convention.shell_tool:
        return convention.final.search(answer.text) is not None
    return any(
        is_terminal(call.tool, request, policy) or (SUBMIT in call.arguments and len(request.tools()) == 1)
        for call in answer.calls
    )


def _keeps_failing(request: Request, policy: Policy, convention: Convention | None) -> bool:
    """Whether the latest answers tried to finish too. An ending that is always rejected is a loop like any other."""
    latest = map(request.message, reversed(range(len(request))))
    answers = islice((message for message in latest if message.role is Role.ASSISTANT), REJECTED_ENDINGS)
    return sum(_finishes(request, policy, answer, convention) for answer in answers) == REJECTED_ENDINGS


def _as_call(request: Request, policy: Policy, tool: Tool, mark: str, text: str, closing: Answer) -> Answer | None:
    schema = ObjectSchema(tool.schema)
    values = _fill(schema, mark, text, _arguments(closing, tool) or json_object(closing.text))
    if values is not None:
        return Answer(calls=(Call("", tool.name, _json(values)),))
    if schema.required:
        return None
    # A bare `submit` hands the work in as done. Only the model or the operator may decide on that.
    if not mark or tool.name == policy.terminal_tool:
        return Answer(text, (Call("", tool.name, "{}"),))
    return _as_text(request, mark, text)


def _as_text(request: Request, mark: str, text: str) -> Answer | None:
    return None if mark and request.choice is Choice.REQUIRED else Answer(text)


def _stop_word(request: Request, policy: Policy) -> str:
    if policy.stop_word:
        return policy.stop_word
    return DEFAULT_STOP_WORD if re.search(rf"\b{DEFAULT_STOP_WORD}\b", opening(request)) else ""


def _fill(schema: ObjectSchema, mark: str, text: str, given: dict[str, Any]) -> dict[str, Any] | None:
    return schema.fill(text, given, keep=len(mark), stopped=bool(mark))


def _arguments(answer: Answer, tool: Tool) -> dict[str, Any]:
    return next((json_object(call.arguments) for call in answer.calls if call.tool == tool.name), {})


def _said(schema: ObjectSchema, values: dict[str, Any]) -> str:
    name = schema.text_field()
    value = values.get(name) if name else None
    if value is None:
        return ""
    return value if isinstance(value, str) else _json(value)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
