import pytest

from loopstop.frameworks import is_last_word, terminal_tool
from loopstop.guard.history.steps import Answer
from loopstop.guard.policy import BALANCED, Policy
from tests.frameworks.asking import (
    MARK,
    MARKED,
    NUMBER,
    PARTIAL,
    TEXT,
    calling,
    ending,
    only_call,
    record,
    request,
)

SEARCH = {"search": record(query=TEXT)}
OPENHANDS = record(message=TEXT, task_completed={"type": "string", "enum": ["true", "false", "partial"]})


@pytest.mark.parametrize(
    ("name", "schema", "arguments"),
    [
        ("final_answer", record(answer=TEXT), {"answer": MARKED}),
        ("attempt_completion", record(result=TEXT), {"result": MARKED}),
        ("submit", record(answer=TEXT), {"answer": MARKED}),
        ("finish", OPENHANDS, {"message": MARKED, "task_completed": "partial"}),
        ("done", record(text=TEXT, success={"type": "boolean"}), {"text": MARKED, "success": False}),
        ("submit_and_exit", record(summary=TEXT, verified={"type": "boolean"}), {"summary": MARKED, "verified": False}),
        ("finishWithAnswer", record(answer=TEXT), {"answer": MARKED}),
        ("final_result_Trip", record(tripSummary=TEXT), {"tripSummary": MARKED}),
    ],
)
def test_an_agent_is_ended_through_its_own_tool(name, schema, arguments):
    asked = request(tools=SEARCH | {name: schema})
    assert only_call(ending(asked)) == (name, arguments)
    assert is_last_word(asked, BALANCED, calling(name))
    assert not is_last_word(asked, BALANCED, calling("search", query="ferry"))


@pytest.mark.parametrize(
    ("name", "schema"),
    [
        ("submit", record(selector=TEXT)),
        ("complete_task", record(task_id=NUMBER, note=TEXT)),
        ("commit_and_exit", record(message=TEXT)),
        ("end_task", record(reason=TEXT, task_id=TEXT) | {"required": ["reason"]}),
        ("end_task", record()),
        ("task_summary", record(summary=TEXT)),
        ("complete", record(text=TEXT)),
    ],
)
def test_an_ordinary_tool_with_a_final_sounding_name_is_never_called(name, schema):
    asked = request(tools=SEARCH | {name: schema})
    assert ending(asked) == Answer(MARKED)
    assert not is_last_word(asked, BALANCED, calling(name))


def test_a_finish_call_never_reaches_a_client_that_did_not_declare_it():
    asked = request(tools=SEARCH)
    assert ending(asked, closing=calling("finish", answer="Noon.")) == Answer(MARKED)
    assert not is_last_word(asked, BALANCED, calling("finish"))
    assert not is_last_word(asked, BALANCED, calling("final_answer"))


def test_a_stopped_model_cannot_claim_success():
    closing = calling("finish", message="All done.", task_completed="true")
    _, arguments = only_call(ending(request(tools={"finish": OPENHANDS}), closing=closing))
    assert arguments == {"message": f"{MARK}\n\nAll done.", "task_completed": "partial"}


def test_a_stop_does_not_submit_the_work():
    asked = request(tools=SEARCH | {"submit": record()})
    assert ending(asked) == ending(asked, closing=calling("submit")) == Answer(MARKED)
    assert ending(request(tools={"submit": record()}, tool_choice="required")) is None


def test_the_model_or_the_operator_may_submit_it():
    asked = request(tools=SEARCH | {"submit": record()})
    for answer, text in [(ending(asked, mark=""), PARTIAL), (ending(asked, Policy(terminal_tool="submit")), MARKED)]:
        assert (answer.text, only_call(answer)) == (text, ("submit", {}))


def test_the_policy_names_a_tool_that_the_table_does_not_know():
    asked, policy = request(tools=SEARCH | {"hand_back": record(why=TEXT)}), Policy(terminal_tool="hand_back")
    assert only_call(ending(asked, policy)) == ("hand_back", {"why": MARKED})
    assert is_last_word(asked, policy, calling("hand_back"))
    assert ending(request(tools=SEARCH), policy) == Answer(MARKED)


def test_a_required_call_ends_in_the_tool_named_after_the_output_class():
    asked = request(tools=SEARCH | {"TripReport": record(summary=TEXT)}, tool_choice="required")
    assert only_call(ending(asked)) == ("TripReport", {"summary": MARKED})
    assert is_last_word(asked, BALANCED, calling("TripReport"))


@pytest.mark.parametrize(
    ("names", "choice"),
    [(["search", "Trip"], "auto"), (["Weather", "Trip"], "required"), (["search", "SendMail"], "required")],
)
def test_other_capitalised_tools_are_ordinary(names, choice):
    asked = request(tools=dict.fromkeys(names, record(message=TEXT)), tool_choice=choice)
    assert terminal_tool(asked, BALANCED) is None


def test_a_client_that_allows_no_call_gets_text():
    assert ending(request(tools={"final_answer": record(answer=TEXT)}, tool_choice="none")) == Answer(MARKED)


@pytest.mark.parametrize(("rejections", "is_last"), [(1, True), (2, False)])
def test_an_ending_that_is_always_rejected_is_a_loop_like_any_other(rejections, is_last):
    call = {"id": "c", "type": "function", "function": {"name": "submit", "arguments": "{}"}}
    rejected = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "c", "content": "No."}]
    asked = request(tools={"submit": record()}, history=rejected * rejections)
    assert is_last_word(asked, BALANCED, calling("submit")) is is_last
