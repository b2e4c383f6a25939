from loopstop.guard.policy import Limits
from loopstop.guard.spending.budgets import CostEstimate, allow
from loopstop.guard.spending.spend import Spend
from loopstop.guard.verdicts import State
from loopstop.proxy.billing.command_budget import CommandBudget
from loopstop.store.accounts import ReservationState


def weigh(budget, turn):
    allowance = allow([budget.account(turn, Spend())], CostEstimate(prompt=100, output=500))
    budget.reserve(turn, Spend() if allowance.crowded else allowance.reservation, ReservationState.IN_FLIGHT)
    return allowance


def settle(budget, turn, tokens):
    budget.settle(turn, Spend(tokens=tokens))


def test_requests_in_flight_cannot_pass_the_limit_together():
    command_budget = CommandBudget(Limits(tokens=1000))

    assert not weigh(command_budget, 1).crowded
    assert not weigh(command_budget, 1).crowded, "a turn does not stand in its own way"
    assert weigh(command_budget, 2).crowded
    settle(command_budget, 1, 200)
    assert not weigh(command_budget, 2).crowded
    settle(command_budget, 2, 750)
    assert weigh(command_budget, 3).verdict.state is State.STOPPED
