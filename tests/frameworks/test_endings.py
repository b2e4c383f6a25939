import json

from loopstop.frameworks import is_last_word
from loopstop.guard.history.steps import Answer
from loopstop.guard.policy import BALANCED, Policy
from tests.frameworks.asking import MARK, MARKED, NUMBER, PARTIAL, TEXT, ending, record, request

SEARCH = {"search": record(query=TEXT)}


def test_most_clients_end_on_marked_text():
    assert ending(request(tools=SEARCH)) == Answer(MARKED)


def test_the_models_closing_words_come_before_the_local_ones():
    assert ending(request(), closing=Answer("Noon, I think.")) == Answer(f"{MARK}\n\nNoon, I think.")


def test_an_answer_of_the_models_own_accord_is_not_marked():
    assert ending(request(tools=SEARCH), mark="") == Answer(PARTIAL)


def test_the_policy_can_ask_for_an_error_on_a_stop():
    policy = Policy(on_stop="error")
    assert ending(request(), policy) is None
    assert ending(request(), policy, mark="") == Answer(PARTIAL)


def test_a_client_that_requires_a_call_and_has_none_to_end_on_gets_an_error():
    asked = request(tools=SEARCH, tool_choice="required")
    assert ending(asked) is None
    assert not is_last_word(asked, BALANCED, Answer("Noon."))


def test_a_team_gets_the_stop_word_that_its_prompt_asks_for_once():
    asked = request(system="Say TERMINATE at the end.", tools=SEARCH)
    assert ending(asked) == ending(asked, closing=Answer(f"{PARTIAL} TERMINATE")) == Answer(f"{MARKED}\n\nTERMINATE")


def test_the_policy_names_its_own_stop_word():
    policy = Policy(stop_word="OVER")
    assert ending(request(), policy) == Answer(f"{MARKED}\n\nOVER")
    assert is_last_word(request(), policy, Answer("Noon. OVER"))


def test_plain_text_ends_a_run_only_where_the_agent_acts_through_tools():
    assert is_last_word(request(tools=SEARCH), BALANCED, Answer("Noon."))
    assert not is_last_word(request(), BALANCED, Answer("go north"))


def listing(**actions):
    choices = [record(**{name: fields}) for name, fields in actions.items()]
    return request(
        schema=record(memory={"type": ["string", "null"]}, steps={"type": "array", "items": {"anyOf": choices}})
    )


def test_an_agent_that_lists_actions_gets_the_one_that_ends_it():
    asked = listing(click=record(index=NUMBER), done=record(text=TEXT, success={"type": "boolean"}))
    done = {"steps": [{"done": {"success": False, "text": MARKED}}], "memory": None}
    assert json.loads(ending(asked).text) == done
    assert is_last_word(asked, BALANCED, Answer(json.dumps(done)))
    assert not is_last_word(asked, BALANCED, Answer('{"steps": [{"click": {"index": 1}}]}'))


def test_an_action_that_needs_more_than_a_report_is_not_taken():
    assert "submit" not in (ending(listing(submit=record(text=TEXT, form=NUMBER))) or Answer()).text
