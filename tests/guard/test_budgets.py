import random

from loopstop.guard.policy import Limits, Scope
from loopstop.guard.spending.budgets import Account, CostEstimate, allow
from loopstop.guard.spending.spend import DOLLAR, Spend
from loopstop.guard.verdicts import Reason, State


def tokens(limit, spent=0, reserved=0, scope=Scope.RUN):
    return Account(scope, Limits(tokens=limit), Spend(tokens=spent), Spend(tokens=reserved))


def test_a_request_whose_prompt_fits_may_start_with_what_is_left():
    allowance = allow([tokens(1000)], CostEstimate(prompt=900))
    assert (allowance.verdict, allowance.output.amount) == (None, 100)
    assert allow([tokens(1000)], CostEstimate(prompt=1001)).verdict.state is State.STOPPED


def test_a_run_finishes_when_a_step_and_a_closing_answer_no_longer_both_fit():
    estimate = CostEstimate(prompt=1000, growth=100, has_work=True)
    assert allow([tokens(10_000, 7000)], estimate).verdict is None
    assert allow([tokens(10_000, 8000)], estimate).verdict.state is State.FINISHING


def test_a_limit_of_the_requests_own_that_fits_is_left_alone():
    assert allow([tokens(1000)], CostEstimate(prompt=100, output=900)).output.bound is None


def test_the_tightest_budget_decides_and_is_named():
    money = Account(Scope.DAY, Limits(money=DOLLAR), Spend(money=DOLLAR - 5000))
    allowance = allow([tokens(10**6), money], CostEstimate(prompt=100, input_price=10, output_price=40))
    assert (allowance.output.amount, allowance.output.bound.reason) == (100, Reason.DOLLARS)
    assert "daily budget of $1.00" in str(allowance.output.bound.verdict().finding)


def test_requests_in_flight_make_another_wait_and_do_not_stop_it():
    allowance = allow([tokens(1000, reserved=900)], CostEstimate(prompt=100, output=100))
    assert allowance.crowded
    assert allowance.verdict is None


def test_requests_that_state_their_limit_never_pass_a_cap_together():
    chance = random.Random(5)
    for _ in range(200):
        spent, flying = 0, []
        for _ in range(150):
            estimate = CostEstimate(prompt=chance.randrange(1, 300), output=chance.randrange(1, 500))
            allowance = allow([tokens(8000, spent, sum(held for held, _ in flying), Scope.DAY)], estimate)
            if not (allowance.verdict or allowance.crowded):
                output = chance.randint(0, min(estimate.output, allowance.output.amount))
                flying.append((allowance.reservation.tokens, estimate.prompt + output))
            if flying and chance.random() < 0.5:
                spent += flying.pop(chance.randrange(len(flying)))[1]
        assert spent + sum(used for _, used in flying) <= 8000
