from loopstop.guard.history.steps import Answer, Call, Result, Step
from loopstop.guard.wording.partial import summary_of_steps


def step(tool, result, arguments="{}"):
    return Step(Answer(calls=(Call("call_0", tool, arguments),)), (Result("call_0", result),))


def test_the_account_says_what_was_found_tried_and_failed():
    text = summary_of_steps(
        [step("lookup", "Order 7 was paid on 3 May."), *[step("refund", "Error: not permitted")] * 3]
    )
    found, tried, failed = text.split("\n\n")
    assert "paid on 3 May" in found
    assert "not permitted" not in found
    assert "refund {} (3 times)" in tried
    assert "not permitted" in failed


def test_a_long_run_has_a_short_account():
    assert len(summary_of_steps([step("read", f"page {n} " * 5000, f'{{"page": {n}}}') for n in range(500)])) < 3000


def test_an_action_written_as_text_is_told_apart_from_its_thought():
    steps = [Step(Answer(f"Try {n}.\nAction: Search[Varga]"), reply="Error: no such page") for n in range(3)]
    assert "- search Varga (3 times)" in summary_of_steps(steps)


def test_a_tools_escape_sequences_do_not_reach_the_clients_terminal():
    text = summary_of_steps([step("build", "\x1b[32mall green\x1b[0m")])
    assert "all green" in text
    assert "\x1b" not in text
