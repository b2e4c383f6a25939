from loopstop.guard.spending.spend import DOLLAR
from tests import saved
from tests.sessions import TOKENS, Atif

STEPS = saved.assessment(3)


def test_embedded_sub_agents_and_side_chains_are_agents_of_their_own(read):
    session, child = Atif().task(saved.TASK, STEPS), Atif().task("Read on.", STEPS[:1])
    session.fields["subagent_trajectories"] = [child.trajectory() | {"trajectory_id": "reader"}]
    session.lines[2]["extra"] = {"is_sidechain": True}

    found = [(each.id, each.origin.is_subagent, len(each.recording.turns)) for each in read(session)]

    assert found == [(session.id, False, 3), (f"{session.id}/agent-side", True, 1), (f"{session.id}/reader", True, 2)]


def test_a_recorded_cost_counts_and_a_step_without_metrics_is_free(turns):
    session = Atif().task(saved.TASK, STEPS[:2])
    session.lines[1]["metrics"] = None
    session.lines[2]["metrics"]["cost_usd"] = 0.25

    charges = [(turn.spend.tokens, turn.charge.money) for turn in turns(session)]

    assert charges == [(0, 0), (TOKENS, DOLLAR // 4), (TOKENS, None)]


def test_totals_alone_are_shared_out_among_the_steps(turns):
    session = Atif().task(saved.TASK, STEPS)
    session.lines = [line | {"metrics": None} for line in session.lines]
    session.fields["final_metrics"] = {"total_prompt_tokens": 9_000, "total_completion_tokens": 77, "total_cost_usd": 2}

    found = turns(session)

    assert (sum(turn.spend.tokens for turn in found), sum(turn.spend.money for turn in found)) == (9_077, 2 * DOLLAR)
    assert found[0].usage.input < found[-1].usage.input


def test_an_agent_that_acts_in_text_gets_its_observation_as_the_reply(read):
    session = Atif().say(saved.TASK).answer("```bash\nls\n```", observation={"results": [{"content": "report.txt"}]})

    [transcript] = read(session)

    assert (transcript.recording.has_tools, transcript.recording.turns[0].sequel.reply) == (False, "report.txt")


def test_trajectories_may_stand_one_to_a_line(read):
    assert len(read(saved.json_lines(*(Atif().task(saved.TASK, STEPS).trajectory() for _ in range(3))))) == 3


def test_a_step_without_a_known_source_is_named(read):
    [problem] = read(Atif().say(saved.TASK).add("assistant", "Hello."))

    assert 'step 2 must have a "source"' in problem.cause
