"""The ladder: how far the guard has gone with a run.

Each turn, every signal, tool rule and budget asks for a minimum state, and the highest counts. A run climbs as fast as
it is asked to, so a history that is read from its start is judged as it was step by step. Progress leads back down,
but not from finishing or stopped.
"""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from loopstop.guard.verdicts import Reason, State, Verdict


class RunState(Struct, frozen=True, array_like=True):
    """Where a run is on the ladder, and what its model has been told."""

    state: State = State.HEALTHY
    reason: Reason = Reason.NONE
    finding: str = ""
    told: tuple[tuple[Reason, State], ...] = ()  # the verdicts that stood at the last turn
    contract: bool = False  # the conversation has the standing instruction on when to finish

    def is_news(self, verdict: Verdict) -> bool:
        return verdict.state > max((state for reason, state in self.told if reason is verdict.reason), default=0)


def highest(verdicts: Sequence[Verdict]) -> Verdict | None:
    """Of two that ask for the same state, the earlier one."""
    if not verdicts:
        return None
    return max((verdict for verdict in verdicts if verdict.state), key=lambda verdict: verdict.state, default=None)


def climb(before: RunState, verdicts: list[Verdict]) -> RunState:
    cause = highest(verdicts)
    if before.state >= State.FINISHING:  # it keeps the reason that it is being ended for
        return replace(before, state=max(before.state, cause.state)) if cause else before
    if cause is None:
        return RunState(contract=before.contract)
    told = tuple((verdict.reason, verdict.state) for verdict in verdicts if verdict.state)
    return RunState(cause.state, cause.reason, str(cause.finding), told, before.contract)
