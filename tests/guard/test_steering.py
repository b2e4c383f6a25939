import random

import pytest

from loopstop.guard.commands import AllowedTools, Ask, Fail, Failed, Fallback, Release, Substitute, Synthesize
from loopstop.guard.evidence import Evidence
from loopstop.guard.history.fingerprints import fingerprint
from loopstop.guard.history.steps import Answer, Call
from loopstop.guard.ladder import RunState, climb
from loopstop.guard.policy import BALANCED, PROFILES, Limits, Scope
from loopstop.guard.records import Action
from loopstop.guard.spending.budgets import Account, Allowance, CostEstimate, allow
from loopstop.guard.spending.spend import Spend
from loopstop.guard.steering import Again, RequestTraits, Steering
from loopstop.guard.verdicts import Reason, State, Verdict

SEARCH = Call("call_0", "search", '{"q": "x"}')
READ = Call("call_1", "read", '{"page": 1}')
FINISH = Call("call_2", "finish", '{"answer": "Half of it."}')
FUTILE = Verdict(Reason.ATTEMPTS, State.ADVISED, "search failed twice.", futile=frozenset({fingerprint(SEARCH)}))


def asking(state):
    return Verdict(Reason.LOOP, state, "Nothing new.")


def turn_of(*verdicts, policy=BALANCED, run_state=RunState(), allowance=Allowance(), **traits):  # noqa: B008
    turn = Steering(policy, Evidence(), run_state, RequestTraits(**traits))
    return turn, turn.decide(allowance, verdicts)


def test_the_ladder_leads_down_only_before_finishing():
    for state in State:
        for asked in State:
            reached = climb(RunState(state), [asking(asked)]).state
            assert reached == (asked if state < State.FINISHING else max(state, asked))


def test_a_run_keeps_the_reason_that_it_was_ended_for():
    finishing = climb(RunState(), [FUTILE, asking(State.FINISHING)])
    assert climb(finishing, [Verdict(Reason.TIME, State.STOPPED, "Too late.")]).reason is Reason.LOOP


def test_each_rung_is_announced_once_and_the_contract_only_with_the_warning():
    run_state, told = RunState(), []
    for state in (State.ADVISED, State.ADVISED, State.WARNED, State.ADVISED, State.HEALTHY):
        turn, ask = turn_of(asking(state), run_state=run_state)
        run_state = turn.run_state
        told.append(["failed twice" in notice for notice in ask.notices])
    assert told == [[False], [], [True], [], []]


def test_only_an_answer_of_nothing_but_futile_calls_is_refused():
    turn, ask = turn_of(FUTILE)
    assert ask.hold
    assert turn.answered([Answer(calls=(SEARCH, READ))]) == Release()
    assert turn.answered([Answer(calls=(SEARCH,)), Answer("Or this.")]) == Release()
    assert turn.answered([Answer(calls=(SEARCH,))]) == Again()


def test_a_third_refusal_leads_to_finishing():
    turn, ask = turn_of(FUTILE)
    while ask.tools is AllowedTools.OWN:
        turn.answered([Answer(calls=(SEARCH,))])
        ask = turn.decide(Allowance(), [FUTILE])
    assert turn.refusals <= 3
    assert sum("being ended" in notice for notice in ask.notices) == 1


def test_finishing_falls_back_from_trimming_to_forbidding_to_a_local_answer():
    turn, ask = turn_of(asking(State.FINISHING))
    assert (ask.tools, turn.failed(Failed(400))) == (AllowedTools.ONLY_FINISH, Again())
    assert turn.decide(Allowance(), [asking(State.FINISHING)]).tools is AllowedTools.NONE
    assert turn.failed(Failed(400)) == Again()
    assert Fallback.NOTICE_PLACE in turn.decide(Allowance(), [asking(State.FINISHING)]).given_up
    assert turn.failed(Failed(400)) == Again()
    assert turn.decide(Allowance(), [asking(State.FINISHING)]).text == ""
    assert turn.action is Action.STOP


@pytest.mark.parametrize(
    ("answer", "text"),
    [
        (Answer(calls=(FINISH,)), "Half of it."),
        (Answer("Half of it."), "Half of it."),
        (Answer("One more try.", (SEARCH,)), ""),
        (Answer('<tool_call>{"name": "search"}</tool_call>'), ""),
        (Answer(calls=(Call("call_2", "finish", '{"answer": "Ha'),)), ""),
        (Answer(), ""),
    ],
)
def test_only_a_real_closing_answer_is_used(answer, text):
    turn, _ = turn_of(asking(State.FINISHING))
    ending = turn.answered([answer])
    assert (ending.text, turn.action) == (text, Action.FINISH if text else Action.STOP)
    assert ending.mark.startswith("[loopstop]")


def test_finishing_of_its_own_accord_is_not_marked():
    turn, ask = turn_of(policy=PROFILES["strict"])
    assert ask.add_finish
    assert turn.answered([Answer(calls=(FINISH,))]).mark == ""
    assert turn.answered([Answer(calls=(READ, FINISH))]) == Substitute(Answer(calls=(READ,)))


@pytest.mark.parametrize(
    ("failed", "command"), [(Failed(500), Release()), (Failed(500, may_be_template=True), Again())]
)
def test_a_servers_error_is_blamed_on_a_notice_only_where_a_chat_template_may_refuse_it(failed, command):
    assert turn_of(FUTILE)[0].failed(failed) == command


def test_a_side_request_is_left_alone():
    assert turn_of(asking(State.FINISHING), policy=PROFILES["strict"], side=True)[1] == Ask()


def test_no_answer_is_made_up_where_no_work_was_done():
    assert isinstance(turn_of(asking(State.STOPPED), has_work=False)[1], Fail)


@pytest.mark.parametrize("profile", ["balanced", "strict"])
def test_any_course_of_events_ends_soon(profile):
    chance, policy = random.Random(profile), PROFILES[profile]
    answers = [Answer(), Answer("Done."), *(Answer(calls=(call,)) for call in (SEARCH, SEARCH, SEARCH, READ, FINISH))]
    for _ in range(2000):
        verdicts = chance.sample([FUTILE, *map(asking, State)], chance.randrange(3))
        account = Account(Scope.RUN, Limits(tokens=chance.choice([50, 9000, 10**6]), tool_calls=3), Spend())
        allowance = allow([account], CostEstimate(prompt=100, has_tools=True, has_work=True))
        traits = {name: chance.random() < 0.3 for name in ("streamed", "can_trim", "kept", "side")}
        turn, command = turn_of(*verdicts, policy=policy, allowance=allowance, **traits)
        asked = 0
        while isinstance(command, Ask):
            asked += 1
            failed = chance.random() < 0.3
            command = (
                turn.failed(Failed(chance.choice([400, 500]))) if failed else turn.answered([chance.choice(answers)])
            )
            if isinstance(command, Again):
                assert failed or not traits["kept"]
                command = turn.decide(allowance, verdicts)
        assert asked <= 6
        if isinstance(command, Synthesize) and command.mark:
            assert turn.run_state.state is State.STOPPED
            assert turn.run_state.finding in command.mark
