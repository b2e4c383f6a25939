import json

import pytest

from loopstop.dialects.base import Amendments
from loopstop.frameworks import as_it_happened
from loopstop.guard.history.steps import Role
from tests.frameworks.asking import TEXT, record, request

TASK = "New task:\nWhen is the ferry?"


def error(day):
    return (
        f"\nError:\nError executing tool 'look' with arguments {{'day': {day}}}: KeyError: {day}"
        "\nNow let's retry: another way.\n"
    )


def seen(task, *texts):
    history = [{"role": ("assistant", "user")[at % 2], "content": text} for at, text in enumerate(texts)]
    tools = {"final_answer": record(answer=TEXT)}
    return as_it_happened(request(task=task, history=history, tools=tools, tool_choice="required"))


def test_other_clients_requests_are_left_as_they_are():
    asked = request(task=f"What does this mean? {error(1)}", tools={"look": record()}, tool_choice="required")
    assert as_it_happened(asked) is asked


def test_each_appended_error_is_a_step_with_its_call():
    asked = seen(TASK + error(1) + error(2))
    task, *steps = map(asked.message, range(1, len(asked)))
    assert task.text == TASK
    assert [message.role for message in steps] == [Role.ASSISTANT, Role.USER] * 2
    assert "'name': 'look', 'arguments': {'day': 2}" in steps[2].text
    assert "KeyError: 2" in steps[3].text


@pytest.mark.parametrize("last", ["Observation:\nPier 4.\n", f"Observation:\nPier 4.{error(1)}", error(1).lstrip()])
def test_a_history_with_one_more_error_continues_the_one_before(last):
    before, after = seen(TASK, "Let me look.", last), seen(TASK, "Let me look.", last + error(2))
    assert len(after) == len(before) + 2
    assert after.prefix(len(before)) == before.prefix(len(before))


def test_a_notice_inside_a_grown_message_goes_right_after_it():
    asked = seen(TASK + error(1) + error(2), "Let me look.", "Observation:\nPier 4.")
    body = asked.amend(Amendments(notices=((4, "First."), (len(asked), "Second."))), "api.openai.com")
    written = json.dumps(json.loads(body)["messages"])
    places = [written.index(text) for text in ("KeyError: 2", "First.", "Let me look.", "Pier 4.", "Second.")]
    assert places == sorted(places)
    assert asked.amend(Amendments(), "api.openai.com") is asked.body


EXAMPLE = "Question: Capital of Peru?\nThought 1: Easy.\nAction 1: Search[Peru]\nObservation 1: Lima.\n"


def scratchpad(steps):
    lines = (f"Thought {n}: Again.\nAction {n}: Search[ferry]\nObservation {n}: None.\n" for n in range(1, steps + 1))
    return as_it_happened(request(task=f"{EXAMPLE}Question: When is the ferry?\n{''.join(lines)}Thought {steps + 1}:"))


def test_a_scratchpad_is_read_as_the_steps_after_its_examples():
    asked = scratchpad(1)
    assert [asked.message(index).text for index in range(1, len(asked))] == [
        f"{EXAMPLE}Question: When is the ferry?",
        "Thought 1: Again.\nAction 1: Search[ferry]",
        "Observation 1: None.",
    ]


@pytest.mark.parametrize("steps", [0, 3])
def test_a_scratchpad_with_one_more_step_continues_the_one_before(steps):
    before = scratchpad(steps)
    assert scratchpad(steps + 1).prefix(len(before)) == before.prefix(len(before))


def test_an_observation_in_the_models_own_message_is_a_reply():
    history = [{"role": "assistant", "content": "Action: look\nObservation: Pier 4."}]
    asked = as_it_happened(request(task="When is the ferry?\n\nThought:", history=history))
    assert [(asked.message(index).role, asked.message(index).text) for index in (2, 3)] == [
        (Role.ASSISTANT, "Action: look"),
        (Role.USER, "Observation: Pier 4."),
    ]


def is_feedback(text):
    asked = as_it_happened(request(task=text))
    return asked.message(len(asked) - 1).is_feedback


@pytest.mark.parametrize(
    "text",
    [
        "Observation 3: nothing",
        "Call id: call_4\nError:\nit broke",
        "<returncode>0</returncode>",
        "1 validation error for Report\n\nFix the errors and try again.",
        "x" * 5000 + "\nThis is an automated message, so do not answer it.",
    ],
)
def test_feedback_is_recognised(text):
    assert is_feedback(text)


@pytest.mark.parametrize(
    "text", ["continue", "Try again, please.", "Error: I meant Tuesday", "Observations so far?", ""]
)
def test_people_are_not_taken_for_feedback(text):
    assert not is_feedback(text)


def test_a_restored_history_has_the_digest_that_stores_hold():
    assert scratchpad(2).prefix(5) == 2010483783379238361
