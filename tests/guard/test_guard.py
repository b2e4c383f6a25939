"""The guard as its drivers see it: commands out, replies in."""

import random

import pytest
from msgspec.structs import replace

from loopstop.analysis.replay import KnownHistory
from loopstop.guard.commands import Answered, Ask, Ending, Failed, GetOpinion, Release, Reserve, Synthesize
from loopstop.guard.guard import Guard, Recalled
from loopstop.guard.history.steps import Answer, Call
from loopstop.guard.lineage.linking import Linker
from loopstop.guard.lineage.matching import Matcher
from loopstop.guard.lineage.position import IncomingRequest
from loopstop.guard.lineage.stored import StoredSession
from loopstop.guard.policy import BALANCED, PROFILES, Limits, Scope
from loopstop.guard.progress.assessments import Opinion
from loopstop.guard.signals import SIGNALS
from loopstop.guard.signals.base import Signal
from loopstop.guard.spending.budgets import Account, Allowance, allow
from loopstop.guard.spending.spend import Spend
from loopstop.guard.steering import RequestTraits
from loopstop.guard.verdicts import Reason
from tests.guard.scripts import conversation, step

REFUND = step("refund", {"order": 7}, "Error: the order is not refundable")
SESSION = StoredSession("s", "s")


def guard_of(steps, policy=BALANCED, session=SESSION, **traits):
    matcher = Matcher(KnownHistory(conversation("Refund it.", steps)[:-1]), "key", None, "", now=0.0)
    request = IncomingRequest(history=matcher.messages, traits=RequestTraits(**traits), size=400)
    return Guard(policy, Linker(policy, request, matcher, turn=1).after(None, session))


def commands_of(guard, answer, allowance=Allowance()):  # noqa: B008
    """All of them, where the model always gives `answer()`."""
    commands, given, reply = guard.run(Recalled(), allowance, {}), [], None
    while not given or not isinstance(given[-1], Ending):
        given.append(command := commands.send(reply))
        reply = (
            answer() if isinstance(command, Ask) else {Reserve: allowance, GetOpinion: Opinion.STUCK}.get(type(command))
        )
    return given


def stubbornly():
    return Answered([Answer(calls=REFUND[0].calls)])


@pytest.mark.parametrize("profile", ["balanced", "strict"])
def test_under_observe_a_request_goes_up_once_as_it_came_and_its_answer_is_released(profile):
    chance, policy = random.Random(profile), replace(PROFILES[profile], enforce=False)
    replies = [stubbornly(), Answered([Answer("Done.")]), Answered([Answer(calls=(Call("", "finish", "{}"),))])]
    replies += [Failed(400), Failed(500)]
    for _ in range(300):
        traits = {name: chance.random() < 0.3 for name in ("streamed", "can_trim", "kept")}
        guard = guard_of(
            [REFUND] * chance.randrange(8), policy, replace(SESSION, is_stopped=chance.random() < 0.1), **traits
        )
        limits = Limits(tokens=chance.choice([50, 9000, 10**6]), tool_calls=chance.choice([0, 3]))
        allowance = allow([Account(Scope.RUN, limits, Spend())], guard.estimate)
        *earlier, ending = commands_of(guard, lambda: chance.choice(replies), allowance)
        [ask] = [command for command in earlier if isinstance(command, Ask)]
        assert (replace(ask, is_cut=None), ending) == (Ask(whole_calls=False), Release())
        assert not (ask.is_cut and ask.is_cut(10**9, 0, str))
        assert not guard.faults and not guard.steering.refusals


@pytest.mark.parametrize("method", ["to_embed", "add", "verdicts", "delay"])
def test_a_signal_that_raises_costs_only_that_signal(monkeypatch, method):
    monkeypatch.setitem(SIGNALS, "drift", type("Broken", (Signal,), {method: lambda *_: 1 / 0}))
    looping = guard_of([REFUND] * 30)
    assert isinstance(commands_of(looping, stubbornly)[-1], Synthesize)
    assert looping.steering.run_state.reason is Reason.LOOP

    held = guard_of([REFUND], session=replace(SESSION, is_stopped=True))
    assert "operator" in commands_of(held, stubbornly)[-1].mark

    healthy = guard_of([REFUND])
    assert commands_of(healthy, stubbornly)[-1] == Release()
    assert {type(fault) for fault in healthy.faults} == {ZeroDivisionError}


def test_an_operators_stop_holds_even_if_the_step_cannot_be_assessed(monkeypatch):
    monkeypatch.setattr("loopstop.guard.evidence.assess_step", lambda *_: 1 / 0)
    [ending] = commands_of(guard_of([REFUND], session=replace(SESSION, is_stopped=True)), stubbornly)
    assert "operator" in ending.message
