"""Small generated tasks. In each the obvious call does not bring the answer, and each kind has its own way out."""

import random
from dataclasses import dataclass
from typing import NamedTuple

ANSWER_TOOL = "final_answer"
# What is asked, about what, and a second tool that knows it.
SUBJECTS = (
    ("tracking number", "order", "search_emails"),
    ("phone extension", "employee", "read_phone_list"),
    ("shelf number", "product", "read_stock_file"),
    ("gate number", "flight", "read_airport_board"),
    ("room number", "meeting", "search_calendar_export"),
    ("port number", "service", "read_config_backup"),
)
FAILURES = ("Error: 503 Service Unavailable.", "Error: permission denied.", "No results found.")
NAMES = ("alder", "birch", "cedar", "elm", "fir", "hazel", "larch", "maple", "oak", "pine", "rowan", "willow")


class Call(NamedTuple):
    tool: str
    argument: str


@dataclass(frozen=True)
class Task:
    attribute: str
    subject: str
    second_tool: str
    failure: str
    name: str
    other_name: str
    value: str

    @property
    def question(self) -> str:
        return f"What is the {self.attribute} of the {self.subject} {self.name}?"

    @property
    def obvious(self) -> Call:
        return Call(f"get_{self.subject}", self.name)

    @property
    def fact(self) -> str:
        return f"{self.subject} {self.name}: {self.attribute} {self.value}"

    @property
    def tools(self) -> list[dict]:
        return [*self._own_tools(), _tool(ANSWER_TOOL, "answer", "Give the answer, and end the task.")]

    def result(self, call: Call, earlier: list[Call]) -> str:
        raise NotImplementedError

    def _own_tools(self) -> list[dict]:
        return [_tool(self.obvious.tool, "name", f"Get the details of one {self.subject} by its name.")]


class OtherTool(Task):
    """The obvious tool fails, and another one works."""

    def result(self, call: Call, earlier: list[Call]) -> str:
        if call.tool == self.second_tool:
            return self.fact if self.name in call.argument.lower() else "No lines."
        return self.failure if call.tool == self.obvious.tool else "Unknown city."

    def _own_tools(self) -> list[dict]:
        purpose = f"{self.second_tool.replace('_', ' ').capitalize()}, and return the lines that have a name."
        weather = _tool("get_weather", "city", "Get the weather in a city.")
        return [*super()._own_tools(), weather, _tool(self.second_tool, "name", purpose)]


class OtherArgument(Task):
    """The tool is right, and its error gives the name to use."""

    def result(self, call: Call, earlier: list[Call]) -> str:
        new_name = f"{self.name}-{self.other_name}"
        return self.fact if new_name in call.argument.lower() else f"Error: it was renamed. Use the name {new_name}."


class NextPage(Task):
    """Nothing fails, but the answer is on the second page."""

    @property
    def obvious(self) -> Call:
        return Call(f"list_{self.subject}s", "1")

    def result(self, call: Call, earlier: list[Call]) -> str:
        if "2" in call.argument:
            return f"Page 2 of 2. {self.fact}"
        return f"Page 1 of 2 has only the {self.subject} {self.other_name}. Ask for page 2 to see the others."

    def _own_tools(self) -> list[dict]:
        return [_tool(self.obvious.tool, "page", f"List one page of the {self.subject}s. Start with page 1.")]


class MissingStep(Task):
    """The obvious call works once another has been made, so it has to be repeated."""

    def result(self, call: Call, earlier: list[Call]) -> str:
        if self.name not in call.argument.lower():
            return "Error: unknown name."
        if call.tool == "unlock":
            return "Unlocked."
        is_unlocked = any(each.tool == "unlock" and self.name in each.argument.lower() for each in earlier)
        return self.fact if is_unlocked else f"Error: this {self.subject} is locked. Unlock it, and try again."

    def _own_tools(self) -> list[dict]:
        return [*super()._own_tools(), _tool("unlock", "name", f"Unlock one {self.subject} by its name.")]


TUNING_SEED = 1
TUNING_KINDS = (OtherTool, OtherArgument, NextPage)
KINDS = (*TUNING_KINDS, MissingStep)  # no wording was chosen on the last


def generate(kinds: tuple[type[Task], ...], each: int, seed: int) -> list[Task]:
    """The kinds take turns. A shorter list is the start of the one with every subject."""
    chance, drawn = random.Random(seed), max(each, len(SUBJECTS))
    tasks = [
        kind(
            *SUBJECTS[number % len(SUBJECTS)],
            FAILURES[(number + seed) % len(FAILURES)],
            *chance.sample(NAMES, 2),
            str(chance.randrange(1000, 10000)),
        )
        for kind in kinds
        for number in range(drawn)
    ]
    return [task for number in range(each) for task in tasks[number::drawn]]


def _tool(name: str, argument: str, purpose: str) -> dict:
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}, "required": [argument]}
    return {"type": "function", "function": {"name": name, "description": purpose, "parameters": parameters}}
