"""Finds the tool, or the action in a response schema, by which an agent ends its own run.

The proxy may call that tool itself, so a wrong guess would act in the user's name. A name that
could also belong to an ordinary tool therefore counts only if the tool asks for nothing but a report.
"""

import re
from typing import Any

from msgspec import Struct

from loopstop.dialects.base import Choice, Request, Tool
from loopstop.dialects.codec import mapping, mappings
from loopstop.frameworks.schemas import ObjectSchema, json_object, words_of
from loopstop.guard.policy import Policy

# Names are compared in lower case, without separators. These count whatever their schema is.
CERTAIN = (
    "finalanswer",  # smolagents
    "finalresult",  # pydantic-ai, which appends the type's name if there are several
    "finaloutput",
    "finalresponse",
    "submitfinalanswer",
    "attemptcompletion",  # Cline, Roo Code
    "structuredoutput",  # Claude Agent SDK, opencode
    "setmodelresponse",  # Google ADK
)
# These count only if the tool asks for nothing but a report.
LIKELY = {
    "finish",  # OpenHands, DSPy
    "submit",  # SWE-agent, Inspect
    "done",  # browser-use
    "terminate",  # OpenManus
    "taskdone",  # Trae
    "answer",
    "completetask",
    "finishtask",
    "submitanswer",
    "taskcomplete",
}
# So does a longer name that has one of these verbs and says nothing else, such as Cline's `submit_and_exit`. Any other
# word, as in `commit_and_exit`, may be a further effect.
_ENDING_VERBS = {"complete", "end", "exit", "finish", "submit", "terminate"}
_ENDING_WORDS = _ENDING_VERBS | {"and", "answer", "done", "final", "result", "summary", "task", "with"}
# LangChain's ToolStrategy requires a call and appends a tool named after the user's class: a noun.
_CLASS_NAME = re.compile(
    r"(?!(Add|Book|Call|Cancel|Create|Delete|Edit|Execute|Fetch|Find|Get|List|Make|Post|Publish|Query|Read|Remove"
    r"|Run|Save|Search|Send|Set|Transfer|Update|Write)(?![a-z]))[A-Z][a-z][A-Za-z0-9]*"
)
_LISTED_KEY = re.compile(r'"([\w-]{1,40})"\s*:\s*\{')


def terminal_tool(request: Request, policy: Policy) -> Tool | None:
    """The agent's own way to finish, if it declares one."""
    tools = request.tools() if request.has_tools else ()
    if not tools:
        return None
    return (
        next((tool for tool in tools if tool.name == policy.terminal_tool), None)
        or next((tool for tool in tools if _is_certain(tool.name)), None)
        or next(filter(_is_likely, tools), None)
        or _output_class(request)
    )


def is_terminal(name: str, request: Request, policy: Policy) -> bool:
    """Whether a call to this tool ends the run. For an ordinary name, the tools are not even decoded."""
    if name == policy.terminal_tool or _is_certain(name):
        return any(tool.name == name for tool in request.tools())
    if (
        _normalized(name) in LIKELY
        or _only_says_end(name)
        or (request.choice is Choice.REQUIRED and name[:1].isupper())
    ):
        tool = terminal_tool(request, policy)
        return tool is not None and tool.name == name
    return False


class TerminalAction(Struct, frozen=True):
    """browser-use and similar agents answer with a list of actions, such as {"action": [{"done": {"text": "…"}}]}."""

    answer: ObjectSchema
    listing: str  # the field with the list
    name: str
    fields: ObjectSchema

    def values_in(self, text: str) -> dict[str, Any] | None:
        """What an answer gives this action, if it takes it."""
        taken = (mapping(action.get(self.name)) for action in mappings(json_object(text).get(self.listing)))
        return next(filter(None, taken), None)

    def answer_with(self, values: dict[str, Any] | None) -> dict[str, Any] | None:
        return values and self.answer.completed({self.listing: [{self.name: values}]})


def terminal_action(request: Request) -> TerminalAction | None:
    if not (schema := request.response_schema()):
        return None
    answer = ObjectSchema(schema)
    for listing, name, fields in answer.actions():
        if _is_certain(name) or (_normalized(name) in LIKELY and fields.only_reports(skip_nullable=True)):
            return TerminalAction(answer, listing, name, fields)
    return None


def may_take_terminal_action(text: str) -> bool:
    """A quick look, so that the schema is not decoded for an ordinary answer."""
    names = _LISTED_KEY.findall(text)
    return any(_is_certain(name) or _normalized(name) in LIKELY for name in names)


def _output_class(request: Request) -> Tool | None:
    """The last tool, if a call is required and that tool alone is named like a class."""
    *others, last = request.tools()
    if request.choice is not Choice.REQUIRED or not others or any(tool.name[:1].isupper() for tool in others):
        return None
    return last if _CLASS_NAME.fullmatch(last.name) else None


def _is_likely(tool: Tool) -> bool:
    if _normalized(tool.name) in LIKELY:
        return ObjectSchema(tool.schema).only_reports()
    return _only_says_end(tool.name) and ObjectSchema(tool.schema).takes_only_a_report()


def _only_says_end(name: str) -> bool:
    words = set(words_of(name))
    return len(words) > 1 and words <= _ENDING_WORDS and not words.isdisjoint(_ENDING_VERBS)


def _is_certain(name: str) -> bool:
    return _normalized(name) in CERTAIN or name.startswith("final_result_")


def _normalized(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")
