from itertools import chain, zip_longest

from loopstop.guard.history.steps import Task
from tests import saved
from tests.sessions import TOKENS, ClaudeCode

STEPS = saved.assessment(3)


def test_an_answer_is_one_turn_even_if_a_result_comes_between_its_lines(turns):
    calls = [{"type": "tool_use", "id": name, "name": "read", "input": {"page": name}} for name in "ab"]
    session = ClaudeCode().say(saved.TASK).blocks({"type": "text", "text": "Both."}, *calls)
    for name in "ab":
        session.say([{"type": "tool_result", "tool_use_id": name, "content": f"Page {name}", "is_error": name == "b"}])
    session.lines[3:5] = reversed(session.lines[3:5])

    [turn] = turns(session)

    assert (turn.answer.text, len(turn.answer.calls), turn.spend.tokens) == ("Both.", 2, TOKENS)
    assert [(result.text, result.flagged) for result in turn.sequel.results] == [("Page a", False), ("Page b", True)]


def test_lines_that_a_file_repeats_are_read_once(turns):
    session = ClaudeCode().task(saved.TASK, STEPS)
    session.lines += session.lines

    assert len(turns(session.task("Go on.", STEPS[:1]))) == 6


def test_a_rewind_starts_afresh_and_the_abandoned_work_was_still_paid_for(turns):
    session = ClaudeCode().task(saved.TASK, STEPS[:1])
    fork_point = session.leaf
    session.task("Try this.", STEPS[1:]).leaf = fork_point

    found = turns(session.task("No, that.", STEPS[1:]))

    assert [turn.opening and turn.opening[-1].text for turn in found] == [
        saved.TASK,
        *[None] * 4,
        "No, that.",
        None,
        None,
    ]


def test_side_chains_among_the_sessions_lines_are_agents_of_their_own(read):
    session = ClaudeCode().task(saved.TASK, STEPS)
    chains = [ClaudeCode(parent=session) for _ in range(2)]
    for number, each in enumerate(chains):
        del each.fields["agentId"]
        each.task(f"Look into part {number}.", STEPS[number:])
    session.lines[3:3] = filter(None, chain(*zip_longest(*(each.lines for each in chains))))

    found = read(session)

    assert [(each.origin.is_subagent, len(each.recording.turns)) for each in found] == [
        (False, 4),
        (True, 4),
        (True, 3),
    ]
    assert {each.origin.session for each in found} == {session.id}


def test_the_stream_that_claude_code_prints_is_read_too(read):
    lines = [(line, None) for line in ClaudeCode().task(saved.TASK, STEPS).lines]
    lines[3:3] = [(line, "toolu_1") for line in ClaudeCode().task("Look.", STEPS[:1]).lines]
    stream = [{"type": line["type"], "message": line["message"], "parent_tool_use_id": call} for line, call in lines]

    assert [len(each.recording.turns) for each in read(saved.json_lines(*stream))] == [4, 2]


def test_what_the_harness_adds_in_mid_run_is_part_of_the_step(turns):
    session = ClaudeCode().say(saved.TASK).work(STEPS[:1]).say("The skill says: read on.", isMeta=True).work(STEPS[1:2])
    session.add("attachment", attachment={"type": "queued_command", "prompt": "Also page 9."}).answer("Done.")

    skill, queued, _ = turns(session)

    assert (skill.sequel.reply, queued.sequel.reply) == ("The skill says: read on.", "Also page 9.")
    assert not skill.is_followed_by_user


def test_a_hook_that_sends_the_agent_back_speaks_as_the_user(turns):
    session = ClaudeCode().task(saved.TASK, []).say("Stop hook feedback: tests fail.", isMeta=True).answer("Done.")

    assert isinstance(turns(session)[0].sequel, Task)


def test_claude_codes_own_messages_are_no_answers(turns):
    session = ClaudeCode().say(saved.TASK)
    session.model = "<synthetic>"
    session.answer("API Error: 529").model = "scripted"

    assert [turn.answer.text for turn in turns(session.task("Try again.", []))] == ["Done."]


def test_a_file_with_only_titles_has_no_session(read):
    assert read(saved.json_lines({"type": "summary", "summary": "Fixing the build", "leafUuid": "1"})) == []
