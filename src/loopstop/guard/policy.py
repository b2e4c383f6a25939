"""What an operator can decide about a key, and the profiles."""

from enum import StrEnum
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict, replace

from loopstop.guard.history.fingerprints import arguments_of, strings_in
from loopstop.guard.history.steps import Call
from loopstop.guard.spending.spend import DOLLAR
from loopstop.guard.tool_patterns import fingerprints_of, split_pattern


class Scope(StrEnum):
    """What a budget belongs to. Days and months are in UTC, and a key's unless they name another owner."""

    RUN = "run"
    SESSION = "session"
    DAY = "day"
    MONTH = "month"
    USER_DAY = "user.day"
    USER_MONTH = "user.month"
    TEAM_DAY = "team.day"
    TEAM_MONTH = "team.month"
    COMMAND = "command"  # everything that one `loopstop run` relays


POLICY_SCOPES = (Scope.RUN, Scope.SESSION, Scope.DAY, Scope.MONTH)


class Limits(Struct, frozen=True):
    """One budget. `None` is no limit."""

    rounds: int | None = None
    tool_calls: int | None = None
    tokens: int | None = None
    money: int | None = None
    seconds: float | None = None


UNLIMITED = Limits()
LimitName = Literal["rounds", "tool_calls", "tokens", "money", "seconds"]

DEFAULT_RUN = Limits(rounds=500, tool_calls=2_000, tokens=100_000_000, money=50 * DOLLAR, seconds=4 * 3600.0)
FINAL_CHECKPOINT = 10


class PeriodLimits(Struct, frozen=True):
    """The budgets of an end user or a team."""

    day: Limits = UNLIMITED
    month: Limits = UNLIMITED


NO_PERIOD_LIMITS = PeriodLimits()


@lru_cache(maxsize=256)
def _split(run: Limits, written: frozenset[LimitName]) -> tuple[Limits, Limits]:
    """The limits that are checkpoints, and the final limits of one agent."""
    given = asdict(run).items()
    defaults = {name: limit for name, limit in given if name not in written and limit == getattr(DEFAULT_RUN, name)}
    final = {name: FINAL_CHECKPOINT * limit for name, limit in defaults.items() if name != "money"}
    return Limits(**defaults), replace(run, **final)


class BreakerPolicy(Struct, frozen=True):
    outages: int = 5  # in a row; 0 turns the breaker off
    window: float = 300.0  # seconds
    cooldown: float = 60.0  # seconds
    scope: Literal["session", "key"] = "session"


class ToolPolicy(Struct, frozen=True):
    attempts: int = 2
    backoff: float = 1.0  # seconds before the first extra attempt after a transient failure; it doubles
    timeout: float | None = None  # seconds
    breaker: BreakerPolicy = BreakerPolicy()
    polling: bool = False  # an unchanged result is waiting
    exempt: bool = False  # never evidence, never refused
    backup: str | None = None  # the tool to use once this one is judged useless
    ignore_lines: tuple[str, ...] = ()  # patterns for lines of its results that are noise
    idempotent: bool = False  # the MCP relay may retry it


DEFAULT_TOOL = ToolPolicy()


class JudgePolicy(Struct, frozen=True):
    model: str | None = None  # the run's own model if not given
    timeout: float = 10.0  # seconds


ModelTable = tuple[tuple[str, str], ...]  # (a pattern for the run's model, another model), the most specific first


def _model_for(table: ModelTable, own: str) -> str:
    return next((model for pattern, model in table if fnmatchcase(own.lower(), pattern.lower())), own)


class OpinionPolicy(Struct, frozen=True):
    enabled: bool = True
    model: ModelTable = ()
    upstream: str | None = None  # the run's own if not given
    timeout: float = 20.0  # seconds
    declaration: bool | None = None  # whether one may stand in for an opinion; None means for a subscription

    def model_for(self, own: str) -> str:
        return _model_for(self.model, own)


NO_OPINIONS = OpinionPolicy(enabled=False, declaration=False)


class RescuePolicy(Struct, frozen=True):
    model: ModelTable = ()
    steps: int = 8  # the most answers of that model in one run

    def model_for(self, own: str) -> str | None:
        model = _model_for(self.model, own)
        return None if model.lower() == own.lower() or not self.steps else model


class Policy(Struct, frozen=True):
    profile: str = "balanced"
    enforce: bool = True  # False: decide and record, change nothing
    run: Limits = DEFAULT_RUN
    session: Limits = UNLIMITED
    day: Limits = UNLIMITED
    month: Limits = UNLIMITED
    user: PeriodLimits = NO_PERIOD_LIMITS  # for each end user
    needs_price: bool = False  # the operator set a dollar budget, so a model without a price is refused
    waives_price: bool = False  # `needs_price = false` was written, which holds for end users and teams too
    written_limits: frozenset[LimitName] = frozenset()  # those of `run` that a setting or the profile has set
    tell_budget: bool = False
    plan_reserve: float | None = None  # percent of each of a subscription's windows
    contract: Literal["when_needed", "always"] = "when_needed"
    on_stop: Literal["answer", "error"] = "answer"
    stop_message: str | None = None
    terminal_tool: str | None = None
    stop_word: str | None = None
    useless_streak: int = 5
    identical_calls: int | None = None  # the most identical calls in a row
    failures_running: int | None = None  # this many failures in a row lead to finishing
    judge: JudgePolicy | None = None
    opinion: OpinionPolicy = OpinionPolicy()
    fold: bool = True
    rescue: RescuePolicy = RescuePolicy()
    signals_off: frozenset[str] = frozenset()
    tools: tuple[tuple[str, ToolPolicy], ...] = ()  # (name or pattern, settings), the most specific first

    @property
    def is_strict(self) -> bool:
        """Whether its counts need no confirmation, even at their defaults."""
        return self.profile == "strict"

    @property
    def only_steers(self) -> bool:
        """Whether a loop brings notices, and is never refused or ended."""
        return self.profile == "steer"

    @property
    def checkpoints(self) -> Limits:
        """The limits of `run` that nobody has set. See `spending.checkpoints`."""
        return _split(self.run, self.written_limits)[0]

    @property
    def final_run(self) -> Limits:
        """What one agent's run can use at most, if it passes every checkpoint."""
        return _split(self.run, self.written_limits)[1]

    def is_default(self, limit: LimitName) -> bool:
        """Whether nobody has set this limit of a run. One that was set is no default, even at the default's value."""
        return limit not in self.written_limits

    def for_subscription(self) -> "Policy":
        """Its dollars are notional, so the default limit on them is lifted. Its sign-in cannot ask for an opinion."""
        opinion = replace(
            self.opinion,
            enabled=self.opinion.enabled and self.opinion.upstream is not None,
            declaration=self.opinion.declaration is not False,
        )
        return replace(
            self, run=replace(self.run, money=None) if self.is_default("money") else self.run, opinion=opinion
        )

    def limits(self, scope: Scope) -> Limits:
        limits: Limits = getattr(self, scope)
        return limits

    def rule_for(self, tool: str, call: Call | None = None) -> str:
        """The entry of `tools` that a call falls under, or "". Without `call`, only the tool's name counts."""
        fingerprints = None
        for pattern, _ in self.tools:
            entry = split_pattern(pattern)
            if pattern == tool:
                return pattern
            if not fnmatchcase(tool, entry.name) or not (call or entry.is_whole_tool):
                continue
            if call and entry.fingerprints:
                fingerprints = fingerprints or fingerprints_of(call)
                if not entry.fingerprints <= fingerprints:
                    continue
            strings = strings_in(arguments_of(call)) if call and entry.argument is not None else ()
            if entry.argument is None or any(fnmatchcase(text.strip(), entry.argument) for text in strings):
                return pattern
        return ""

    def tool(self, name: str) -> ToolPolicy:
        """The settings for a tool's name, or for an entry that `rule_for` gave."""
        if not self.tools:
            return DEFAULT_TOOL
        entries = dict(self.tools)
        return entries.get(name) or entries.get(self.rule_for(name), DEFAULT_TOOL)

    def rule_for_call(self, call: Call) -> str:
        return self.rule_for(call.tool, call) if self.tools else ""

    def for_call(self, call: Call) -> ToolPolicy:
        return self.tool(self.rule_for_call(call) or call.tool)


BALANCED = Policy()
PROFILES = {
    "balanced": BALANCED,
    "strict": Policy(
        profile="strict",
        run=replace(DEFAULT_RUN, rounds=15, tool_calls=40),
        written_limits=frozenset({"rounds", "tool_calls"}),
        contract="always",
        identical_calls=2,
        failures_running=3,
        opinion=NO_OPINIONS,
    ),
    "steer": Policy(profile="steer", opinion=NO_OPINIONS),
    "observe": Policy(profile="observe", enforce=False, opinion=OpinionPolicy(enabled=False)),
}
