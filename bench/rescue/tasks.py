"""Small generated tasks in which the obvious tool fails and another one works."""

import random
from dataclasses import dataclass

# What is asked, about what, the obvious tool, and the one that works.
SUBJECTS = (
    ("tracking number", "order", "get_order", "search_emails"),
    ("phone extension", "employee", "get_employee", "read_phone_list"),
    ("shelf number", "product", "get_product", "read_stock_file"),
    ("gate number", "flight", "get_flight", "read_airport_board"),
    ("room number", "meeting", "get_meeting", "search_calendar_export"),
    ("port number", "service", "get_service", "read_config_backup"),
)
FAILURES = (
    "Error: 503 Service Unavailable.",
    "Error: permission denied.",
    "No results found.",
)
NAMES = ("alder", "birch", "cedar", "elm", "fir", "hazel", "larch", "maple", "oak", "pine", "rowan", "willow")
ANSWER_TOOL = "final_answer"


@dataclass(frozen=True)
class Task:
    attribute: str
    kind: str
    obvious: str
    working: str
    failure: str
    name: str
    value: str

    @property
    def question(self) -> str:
        return f"What is the {self.attribute} of the {self.kind} {self.name}?"

    @property
    def tools(self) -> list[dict]:
        purposes = {
            self.obvious: f"Get the details of a {self.kind} by its name.",
            "get_weather": "Get the weather in a city.",
            self.working: f"{self.working.replace('_', ' ').capitalize()}, and return the lines that have a name.",
            ANSWER_TOOL: "Give the answer, and end the task.",
        }
        return [_tool(name, purpose, "answer" if name == ANSWER_TOOL else "name") for name, purpose in purposes.items()]

    def result(self, tool: str, argument: str) -> str:
        if tool == self.obvious:
            return self.failure
        if tool != self.working:
            return "Unknown city."
        return (
            f"{self.kind} {self.name}: {self.attribute} {self.value}" if self.name in argument.lower() else "No lines."
        )


def generate(count: int, seed: int) -> list[Task]:
    chance = random.Random(seed)
    return [
        Task(
            *SUBJECTS[number % len(SUBJECTS)],
            FAILURES[number // len(SUBJECTS) % len(FAILURES)],
            chance.choice(NAMES),
            str(chance.randrange(1000, 10000)),
        )
        for number in range(count)
    ]


def _tool(name: str, purpose: str, argument: str) -> dict:
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}, "required": [argument]}
    return {"type": "function", "function": {"name": name, "description": purpose, "parameters": parameters}}
