"""What the model is told. A notice never quotes a result, since that would pass for the user's words."""

from collections.abc import Sequence

from msgspec import Struct

from loopstop.guard.verdicts import Reason, State, Verdict

FINISH_TOOL = "finish"
FINISH_ARGUMENT = "answer"
FINISH_DESCRIPTION = (
    "End the task. Give the best answer that you have, and say plainly what you could not do or find out."
)
JUDGES_QUESTION = (
    "Pause the task. Did the latest result bring anything that helps with it? Answer with one word: USEFUL or USELESS."
)

DECLARATION = "Repeating on purpose:"

_HEADING = "[Loopstop notice]"
_CONTRACT = (
    "Finish as soon as you have enough to answer, or know that you cannot get it. "
    "Never repeat a call that has failed twice."
)
_ADVICE = {
    State.ADVISED: "Try another way.",
    State.WARNED: "Repeating this will not help. Do something different now or finish, or the run will be ended.",
}
_OFFER = (
    "If you are repeating on purpose, for example to wait for a job or to work through a batch, "
    f'write "{DECLARATION}" and your reason in your next message, and carry on.'
)
_WITHOUT_OFFER = "If this repetition is meant, carry on."  # for a model that cannot write free text
_IF_NOT = {
    State.ADVISED: "If not, try another way.",
    State.WARNED: "If not, do something different now or finish, or the run will be ended.",
}
_STILL_LITTLE = "The last step brought little that is new."
# Chosen with `bench.rescue.wording`. After "Try another way", a small model often gave up.
_CHANGE = "Change the arguments or use another tool."
_CLOSING = (
    "This run is being ended, and no more actions will be carried out. Give your final answer now: "
    "what you found, what you tried, and what remains undone. Claim nothing that you have not confirmed."
)


class Notice(Struct, frozen=True, omit_defaults=True):
    text: str
    refusal: bool = False  # it tells why an answer was discarded
    folded_steps: int = 0  # it tells of a fold, which left out so many of the latest steps
    is_replaced: bool = False  # a later request of the same turn went without it, so it is never put back


def contract() -> Notice:
    return Notice(_joined(_CONTRACT))


def steering(verdicts: Sequence[Verdict], *, with_contract: bool, with_offer: bool) -> Notice:
    """What was found and what to do about it. An offer that is made again may have no verdict."""
    findings = [str(verdict.finding) for verdict in verdicts] or [_STILL_LITTLE]
    advice = [_advice_on(verdict, with_offer) for verdict in verdicts] or [_OFFER, _IF_NOT[State.ADVISED]]
    return Notice(_joined(*findings, *advice, *([_CONTRACT] if with_contract else [])))


def _advice_on(verdict: Verdict, with_offer: bool) -> str:
    state = max(verdict.state, State.ADVISED)
    if verdict.may_be_meant or (with_offer and verdict.suspicion):
        return f"{_OFFER if with_offer else _WITHOUT_OFFER} {_IF_NOT[state]}"
    return verdict.advice or _ADVICE[state]


def refusal(tools: Sequence[str], verdicts: Sequence[Verdict], *, with_offer: bool) -> Notice:
    discarded = f"Your last answer was discarded, and its call to {', '.join(dict.fromkeys(tools))} was not made."
    findings = [verdict.finding for verdict in verdicts]
    if with_offer:
        return Notice(_joined(discarded, *findings, _OFFER, _IF_NOT[State.WARNED]), refusal=True)
    if any(verdict.reason is Reason.BREAKER for verdict in verdicts):  # other arguments do not help if a tool is down
        return Notice(_joined(discarded, *findings, _ADVICE[State.WARNED]), refusal=True)
    return Notice(_joined(discarded, _CHANGE), refusal=True)


def fold(steps: int, counts: Sequence[tuple[str, int]], *, with_offer: bool, is_refusal: bool) -> Notice:
    """See `Fold`. It does not say that the steps were in vain, since that made a small model give up."""
    (tools, times), *others = counts
    count = f"This call to {tools} was made {times} times in all." if tools else f"This was done {times} times in all."
    if others:
        each = ", ".join(f"{tools or 'an action'} {times} times" for tools, times in counts)
        count = f"These steps were repeated. In all, they were made this often: {each}."
    advice = [_OFFER, f"If not, {_CHANGE.lower()}"] if with_offer else [_CHANGE]
    return Notice(_joined(count, *advice), refusal=is_refusal, folded_steps=steps)


def makes_offer(notice: str) -> bool:
    return _OFFER in notice


def rescue(verdicts: Sequence[Verdict]) -> Notice:
    """For the stronger model, where nothing can be folded."""
    findings = [verdict.finding for verdict in verdicts]
    return Notice(_joined("This run is stuck, and you are taking over.", *findings, _CHANGE))


def closing(finding: str) -> Notice:
    return Notice(_joined(finding, _CLOSING))


def _joined(*sentences: object) -> str:
    return " ".join(dict.fromkeys(map(str, (_HEADING, *sentences))))
