import time

from loopstop.config.owners import ByPattern, Team
from loopstop.engine.billing.command_budget import CommandBudget
from loopstop.guard.policy import Limits, PeriodLimits, Policy
from loopstop.guard.spending.budgets import CostEstimate, ReservationState, allow
from loopstop.guard.spending.spend import Spend
from loopstop.guard.verdicts import State
from loopstop.store import accounts
from loopstop.store.base import new_id
from loopstop.store.payers import Payer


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


async def test_the_same_reservations_count_in_memory_as_in_the_store(store):
    limits, now = Limits(tokens=1000), time.time()
    command_budget, policy = CommandBudget(limits), Policy()
    teams = (Team("all", ByPattern({}), PeriodLimits(day=limits), {}),)  # like a command, it is wider than any key
    turns = [new_id() for _ in range(2 * len(ReservationState) + 1)]
    own = turns.pop(len(ReservationState))
    # One in each state before its own, and one after.
    states = {own: ReservationState.IN_FLIGHT} | dict(zip(turns, [*ReservationState] * 2, strict=True))

    async def stored_account(tx):
        for place, (turn, state) in enumerate(states.items()):
            command_budget.reserve(turn, spend := Spend(tokens=2**place), state)
            await accounts.reserve(tx, Payer(turn, "key", "", policy, teams=teams), spend, state, now)
        payer = Payer(own, "key", "", policy, teams=teams)
        return await accounts.read(tx, payer, payer.accounts(now), now)

    [stored], in_memory = await store.write(stored_account), command_budget.account(own, Spend())
    assert (in_memory.spent.tokens, in_memory.reserved.tokens) == (stored.spent.tokens, stored.reserved.tokens)
    assert stored.spent.tokens and stored.reserved.tokens
