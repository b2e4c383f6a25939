"""What the model is told. A notice never quotes a result, which would lend it the user's authority."""

from collections.abc import Sequence

from msgspec import Struct

from loopstop.guard.verdicts import State, Verdict

FINISH_TOOL = "finish"
FINISH_ARGUMENT = "answer"
FINISH_DESCRIPTION = (
    "End the task. Give the best answer that you have, and say plainly what you could not do or find out."
)
JUDGES_QUESTION = (
    "Pause the task. Did the latest result bring anything that helps with it? Answer with one word: USEFUL or USELESS."
)

_HEADING = "[Loopstop notice]"
_CONTRACT = (
    "Finish as soon as you have enough to answer, or know that you cannot get it. "
    "Never repeat a call that has failed twice."
)
_ADVICE = {
    State.ADVISED: "Try another way.",
    State.WARNED: "Repeating this will not help. Do something different now or finish, or the run will be ended.",
}
_RETHINK = (
    "Do not repeat those steps. Work out why they led nowhere, and take another way. "
    "If there is none, finish and say what is in the way."
)
_CLOSING = (
    "This run is being ended, and no more actions will be carried out. Give your final answer now: "
    "what you found, what you tried, and what remains undone. Claim nothing that you have not confirmed."
)


class Notice(Struct, frozen=True, omit_defaults=True):
    text: str
    refusal: bool = False  # it tells why an answer was discarded


def contract() -> Notice:
    return Notice(_joined(_CONTRACT))


def steering(verdicts: Sequence[Verdict], *, with_contract: bool) -> Notice:
    """What was found and what to do about it."""
    findings = [verdict.finding for verdict in verdicts]
    advice = [verdict.advice or _ADVICE[verdict.state] for verdict in verdicts]
    return Notice(_joined(*findings, *advice, *([_CONTRACT] if with_contract else [])))


def refusal(tools: Sequence[str], verdicts: Sequence[Verdict]) -> Notice:
    discarded = f"Your last answer was discarded, and its call to {', '.join(dict.fromkeys(tools))} was not made."
    findings = [verdict.finding for verdict in verdicts]
    return Notice(_joined(discarded, *findings, _ADVICE[State.WARNED]), refusal=True)


def rescue(verdicts: Sequence[Verdict], tools: Sequence[str]) -> Notice:
    """For the stronger model, which takes over without having seen the run get stuck. `tools` were called in vain."""
    in_vain = [f"What has not worked: the latest calls to {', '.join(tools)}."] if tools else []
    return Notice(_joined("This run is stuck.", *(verdict.finding for verdict in verdicts), *in_vain, _RETHINK))


def closing(finding: str) -> Notice:
    return Notice(_joined(finding, _CLOSING))


def _joined(*sentences: object) -> str:
    return " ".join(dict.fromkeys(map(str, (_HEADING, *sentences))))
