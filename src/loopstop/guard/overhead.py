"""Works out the `Overhead` of an observed turn: what our notices, opinions and further rounds might have cost."""

from math import ceil

from loopstop.guard.guard import Guard
from loopstop.guard.plays import Overhead
from loopstop.guard.progress.assessments import ConfirmedBy, Opinion
from loopstop.guard.records import ENDINGS
from loopstop.guard.steering import MAX_REFUSALS

# In tokens.
NOTICE = 120  # the longest usual notice; or an offer with its declaration, or the contract with `finish`
QUESTION = 500  # an opinion's question, without what it quotes of the run...
WHOLE_QUESTION = 4_000  # ...and with that, at the most

LATER_OPINIONS = 2  # that a run which is said to be WORKING gets between the short leash and the long one


def lacks_opinion(guard: Guard) -> bool:
    checkpoint = guard.checking.checkpoint
    sought = guard.steering.weighing.opinion, checkpoint and checkpoint.opinion
    return Opinion.NOT_ASKED in sought or Opinion.FAILED in sought


def overhead_of(guard: Guard, before: Overhead, prompt: int, output: int, *, may_close: bool) -> Overhead:
    """`prompt` and `output` are the turn's tokens. `may_close` says that a closing answer might have been asked for."""
    steering, estimate, request = guard.steering, guard.estimate, guard.linked.request
    is_leashed = steering.action in ENDINGS and steering.confirmed_by is ConfirmedBy.LEASH
    opinions = LATER_OPINIONS if is_leashed else int(lacks_opinion(guard))
    offers = opinions if guard.policy.opinion.declaration else 0
    notices = before.notices + NOTICE * (len(steering.told.notices) + offers)
    tokens, money = notices, estimate.money_for(notices, before.notices if estimate.cached else 0)
    if opinions:
        question = min(QUESTION + prompt, WHOLE_QUESTION)
        input_price, output_price = request.opinion_prices(question)
        tokens += opinions * (question + output)
        money += opinions * (question * input_price + output * output_price)

    # A loop's refused answers and its closing answer are paid for once, so only their growth is added to that.
    # They may miss the provider's cache, since a fold changes the history, and the closing request the tools.
    rounds, prices = int(may_close), (estimate.input_price, estimate.output_price)
    if opinions or steering.confirmed_by:
        rounds = MAX_REFUSALS
        if stronger := request.rescue_model():
            rounds, prices = rounds + guard.policy.rescue.steps, max(prices, stronger.prices(prompt))
    prompts = max(rounds * (prompt + notices + NOTICE) - before.prompts, 0)
    outputs = max(rounds * output - before.outputs, 0)
    tokens += prompts + outputs
    money += prompts * prices[0] + outputs * prices[1]
    return Overhead(tokens, ceil(money), notices, before.prompts + prompts, before.outputs + outputs)
