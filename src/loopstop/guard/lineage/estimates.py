"""What a request is likely to cost, going by the turn before it."""

from msgspec.structs import astuple

from loopstop.guard.lineage.position import IncomingRequest, RunPosition
from loopstop.guard.lineage.stored import TurnState
from loopstop.guard.policy import Policy
from loopstop.guard.spending.budgets import CostEstimate, Prices
from loopstop.guard.spending.spend import Spend, tokens_in

CACHE_SECONDS = 300.0  # for which providers keep a prompt, at the least
MIN_CACHED = 1024  # tokens; no provider caches a shorter prompt


def estimate_of(
    request: IncomingRequest, before: TurnState, position: RunPosition, policy: Policy, prices: Prices, saving: float
) -> CostEstimate:
    """The provider's count of the last prompt is better than any estimate, so only what is new is estimated."""
    has_grown = request.chained or (bool(before.prompt) and request.size >= before.size)
    if request.chained:
        prompt = before.prompt + before.output + tokens_in(request.size)
    else:
        prompt = before.prompt + tokens_in(request.size - before.size) if has_grown else tokens_in(request.size)
    cached = min(before.cached, prompt) if has_grown else 0
    # Some providers show that they cache only in their second answer.
    may_begin_to_cache = position.run.spend.rounds <= 1 and prompt >= MIN_CACHED
    return CostEstimate(
        prompt,
        request.max_output,
        *prices(prompt),
        growth=max(0, prompt - before.prompt) if before.prompt and not position.fresh else 0,
        cached=cached if position.gap < CACHE_SECONDS else 0,
        cached_next=cached or prompt * may_begin_to_cache,
        cache_saving=saving,
        # Half a gap, since a closing answer waits for no tool. The shorter of two, so that one long pause is ignored.
        step_seconds=before.seconds + min(position.gap, before.gap) / 2,
        credit=_credit(before, position, policy),
        has_tools=request.traits.has_tools and not position.side,
        has_work=position.has_work,
    )


def chat_so_far(before: TurnState, position: RunPosition) -> Spend:
    """See `TurnState.chat`."""
    if not position.run.spend.rounds:
        return Spend()
    return before.chat + Spend(rounds=-1, seconds=-before.seconds - position.gap) if position.is_chat else before.chat


def _credit(before: TurnState, position: RunPosition, policy: Policy) -> Spend | None:
    """The default limits on rounds and time are for an agent that works alone. Other limits count chat too."""
    if position.between_tasks:  # the next task may need this summary, whatever the last one has spent
        return Spend(*(-amount for amount in astuple(position.run.spend)))
    if not (chat := chat_so_far(before, position)).rounds:
        return None
    return Spend(chat.rounds * policy.is_default("rounds"), seconds=chat.seconds * policy.is_default("seconds"))
