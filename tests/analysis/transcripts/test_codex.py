from tests import saved
from tests.sessions import CACHED, FRESH, OUTPUT, TOKENS, Codex

STEPS = saved.assessment(3)
USAGE = {"input_tokens": FRESH + CACHED, "cached_input_tokens": CACHED, "output_tokens": OUTPUT}


def tokens(turns):
    return [turn.spend.tokens for turn in turns]


def counts(session):
    return [line["payload"]["info"] for line in session.lines if line["payload"].get("type") == "token_count"]


def test_cumulative_counts_alone_give_each_answers_usage(turns):
    session = Codex().task(saved.TASK, STEPS)
    for info in counts(session):
        del info["last_token_usage"]

    assert tokens(turns(session)) == [TOKENS] * 4


def test_counts_may_start_again_when_a_thread_is_resumed(turns):
    session = Codex().task(saved.TASK, STEPS)
    session.answers = 0

    assert tokens(turns(session.task("Go on.", STEPS[:1]))) == [TOKENS] * 6


def test_a_count_may_come_before_its_answer(turns):
    session = Codex().say(saved.TASK)
    for call in "ab":
        session.count().add("response_item", type="function_call", name="read", arguments="{}", call_id=call)
        session.add("response_item", type="function_call_output", call_id=call, output="A page.")

    assert tokens(turns(session)) == [TOKENS] * 2


def test_a_requests_own_record_and_its_count_are_one_charge(turns):
    session = Codex().task(saved.TASK, [])
    session.lines.insert(-1, session.add("token_usage_record", usage=USAGE).lines.pop())

    assert tokens(turns(session)) == [TOKENS]


def test_a_summary_is_charged_and_is_no_step(turns):
    session = Codex().say(saved.TASK).work(STEPS[:1]).answer("We read one page.")
    session.add("compacted", message="Another model began this.\nWe read one page.").work(STEPS[1:2])

    assert tokens(turns(session.count().compact().answer("Done."))) == [2 * TOKENS, 2 * TOKENS, TOKENS]


def test_a_sub_agent_leaves_out_the_history_that_it_was_given(read):
    parent = Codex().task(saved.TASK, STEPS)
    child = Codex(parent=parent)
    child.lines += parent.lines
    child.lines[0]["payload"]["subagent_history_start_ordinal"] = len(child.lines)
    child.add("turn_context", model="scripted")
    child.add("response_item", type="agent_message", content=[{"type": "input_text", "text": "Read page 0."}])
    child.lines = [line | {"ordinal": number} for number, line in enumerate(child.work(STEPS[:1]).lines)]

    [transcript] = read(child)

    assert (transcript.origin.session, transcript.origin.is_subagent) == (parent.id, True)
    assert [turn.opening[-1].text for turn in transcript.recording.turns] == ["Read page 0."]


def test_a_fork_does_not_pay_for_the_count_that_it_inherits(turns):
    session = Codex()
    session.lines[0]["payload"]["forked_from_id"] = "its parent"

    assert tokens(turns(session.count(40).task(saved.TASK, STEPS[:1]))) == [TOKENS] * 2


def test_a_rollback_starts_afresh(turns):
    session = Codex().task(saved.TASK, STEPS[:1]).add("event_msg", type="thread_rolled_back", num_turns=1)

    assert turns(session.task("Once more.", STEPS[:1]))[2].opening[-1].text == "Once more."


def test_the_first_versions_bare_items_are_read_with_estimated_tokens(read):
    header = {"id": "thread", "timestamp": "2025-08-01T10:00:00Z", "instructions": None}

    [transcript] = read(saved.json_lines(header, {"record_type": "state"}, *saved.responses(STEPS)["input"]))

    assert transcript.id == "thread"
    assert [(turn.usage.estimated, turn.spend.tokens > 0) for turn in transcript.recording.turns] == [(True, True)] * 4


def test_the_threads_service_tier_holds_until_it_is_changed(turns):
    session = Codex()
    for settings in ({"service_tier": "priority"}, {}):
        session.add("event_msg", type="thread_settings_applied", thread_settings=settings)
        session.add("turn_context", model="scripted").task(saved.TASK, [])

    assert [turn.usage.service.tier for turn in turns(session)] == ["priority", ""]
