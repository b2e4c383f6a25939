"""The one thing that every signal, tool rule and budget returns."""

from collections.abc import Mapping
from enum import IntEnum, StrEnum

from msgspec import Struct

from loopstop.guard.policy import Scope


class State(IntEnum):
    """The rungs of the ladder."""

    HEALTHY = 0
    ADVISED = 1
    WARNED = 2
    FINISHING = 3
    STOPPED = 4


class Reason(StrEnum):
    """Why the guard acted. Users see these values in headers, records and metrics."""

    NONE = ""
    LOOP = "loop"
    USELESS = "useless"
    DRIFT = "drift"
    BABBLE = "babble"
    ATTEMPTS = "attempts"
    FAILURES = "failures"
    TIMEOUT = "timeout"
    BREAKER = "breaker"
    ROUNDS = "rounds"
    TOOL_CALLS = "tool_calls"
    TOKENS = "tokens"
    DOLLARS = "dollars"
    TIME = "time"
    PLAN_RESERVE = "plan_reserve"
    SUBAGENTS = "subagents"
    OPERATOR = "operator"


BUDGET_REASONS = frozenset(
    {Reason.ROUNDS, Reason.TOOL_CALLS, Reason.TOKENS, Reason.DOLLARS, Reason.TIME, Reason.PLAN_RESERVE}
)


class Finding(Struct, frozen=True):
    """What was found: counts and tool names, never text of the conversation. `str` makes a sentence of it."""

    template: str
    facts: Mapping[str, object] = {}

    def __str__(self) -> str:
        return self.template.format_map(self.facts)


class Suspicion(Struct, frozen=True):
    """What a verdict rests on, where that is repetition which may be intentional. See `confirmation`."""

    repetition: float  # in steps; one that waited counts for less
    leash: float  # the repetition that confirms it without an opinion
    is_lasting: bool = False  # worth an opinion whatever the next answer plans, and not only if that repeats too
    is_plain: bool = True  # the strict profile takes it for a loop


class Verdict(Struct, frozen=True):
    reason: Reason
    state: State  # the least state that it asks for
    finding: Finding
    advice: str = ""  # what the model should do about it, where the ladder's own advice is not enough
    futile: frozenset[int] = frozenset()  # the `call_keys` of the calls that may be refused
    scope: Scope | None = None  # of the budget that gives it
    suspicion: Suspicion | None = None  # until that is confirmed, the verdict brings a notice and no more
    may_be_meant: bool = False  # its notice lets the model carry on, if the repetition is on purpose
    is_final: bool = False  # it is an operator's or the lock's, so no profile softens it
    left: float | None = None  # under the limit of the budget that gives it


OPERATORS_STOP = Verdict(Reason.OPERATOR, State.STOPPED, Finding("An operator stopped this session."), is_final=True)
