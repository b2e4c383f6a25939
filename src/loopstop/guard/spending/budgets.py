"""Whether a request fits its budgets, and how much it may then use."""

from collections.abc import Callable, Iterable
from enum import IntEnum
from functools import partial
from math import ceil, inf

from msgspec import Struct
from msgspec.structs import astuple, replace

from loopstop.guard.policy import Limits, Scope
from loopstop.guard.spending.spend import DOLLAR, MAX_MONEY, MAX_TOKENS, NOTHING, Spend, dollars_of
from loopstop.guard.verdicts import Finding, Reason, State, Verdict
from loopstop.guard.wording import plural

MAX_GAP = 600.0  # seconds: the most that the wait between two requests counts for
ASSUMED_OUTPUT = 4096  # tokens reserved for an answer whose request states no limit
CLOSING_OUTPUT = 200  # tokens: a few sentences on what was found and what was not
PROMPT_MARGIN = 2  # a prompt is estimated from its size, so twice the estimate is reserved
NEGLIGIBLE = 0.01  # of what is left
NEARLY_SPENT = 0.8  # the share of a budget after which `tell_budget` tells, and the operator is alerted
LAST_REQUESTS = 4  # average ones: a run needs room for two more, and its last requests are twice its average

Prices = Callable[[int], tuple[float, float]]  # for a prompt of this size, the money for a token of input and of output

# In the order of `Spend` and `Limits`. Each value is the name of the setting.
MEASURES = (Reason.ROUNDS, Reason.TOOL_CALLS, Reason.TOKENS, Reason.DOLLARS, Reason.TIME)

SUBJECTS = {
    Scope.COMMAND: "The run's budget",
    Scope.RUN: "The run's budget",
    Scope.SESSION: "The session's budget",
    Scope.DAY: "The key's daily budget",
    Scope.MONTH: "The key's monthly budget",
    Scope.USER_DAY: "The end user's daily budget",
    Scope.USER_MONTH: "The end user's monthly budget",
    Scope.TEAM_DAY: "Team {owner}'s daily budget",
    Scope.TEAM_MONTH: "Team {owner}'s monthly budget",
}


def _dollars(money: float) -> str:
    exact = dollars_of(int(money)).normalize()
    return f"${exact:,.2f}" if exact == round(exact, 2) else f"${exact:,f}"


def _duration(seconds: float) -> str:
    size, unit = next(((s, u) for s, u in ((3600, "hours"), (60, "minutes")) if seconds >= 2 * s), (1, "seconds"))
    return f"{round(seconds / size, 1):g} {unit}"


AMOUNTS: dict[Reason, Callable[[float], str]] = {
    Reason.ROUNDS: partial(plural, noun="round"),
    Reason.TOOL_CALLS: partial(plural, noun="tool call"),
    Reason.TOKENS: partial(plural, noun="token"),
    Reason.DOLLARS: _dollars,
    Reason.TIME: _duration,
    Reason.SUBAGENTS: partial(plural, noun="sub-agent"),
}


class ReservationState(IntEnum):
    IN_FLIGHT = 0
    OWED = 2  # a background response whose cost is not known yet; it counts as spent
    # These wait for others to settle, and count only against requests that came later. Each keeps its place under the
    # narrowest budget that is in its way and under none that is wider, so that one user's burst holds up no other user.
    WAITING_FOR_TEAM = 1  # or for the command's budget
    WAITING_FOR_KEY = 3
    WAITING_FOR_USER = 4  # or for a session's or a run's


_WAITING_FOR = (
    dict.fromkeys(Scope, ReservationState.WAITING_FOR_USER)
    | dict.fromkeys((Scope.DAY, Scope.MONTH), ReservationState.WAITING_FOR_KEY)
    | dict.fromkeys((Scope.TEAM_DAY, Scope.TEAM_MONTH, Scope.COMMAND), ReservationState.WAITING_FOR_TEAM)
)


class Reservation(Struct, frozen=True):
    """What another request has set aside, or several in one state."""

    state: ReservationState
    turn: int  # of the earliest
    spend: Spend


class Account(Struct, frozen=True):
    """One owner's spend in one period. Owners nest, and a request must fit the account of each of its owners."""

    scope: Scope
    limits: Limits
    spent: Spend
    reserved: Spend = Spend()  # by other requests in flight, and by those that wait ahead of this one
    owner: str | int = ""  # the id of a run or a session; a key's hash; the name of an issued key, user or team
    begins: str = ""  # the period's first day; empty if the account lasts as long as its owner
    resets: str = ""  # the first day of the next period

    @property
    def subject(self) -> str:
        return SUBJECTS[self.scope].format(owner=self.owner)

    def with_reservations(self, others: Iterable[Reservation], turn: int) -> "Account":
        """As the request `turn` finds it."""
        spent, reserved = self.spent, NOTHING
        for other in others:
            if other.state is ReservationState.OWED:
                spent += replace(other.spend, rounds=0)
            elif other.state is ReservationState.IN_FLIGHT or (
                other.turn < turn and other.state <= _WAITING_FOR[self.scope]
            ):
                reserved += other.spend
        return replace(self, spent=spent, reserved=reserved)

    def bounds(self) -> list["Bound"]:
        measured = zip(MEASURES, astuple(self.limits), astuple(self.spent), strict=True)
        return [Bound(self, reason, limit, limit - used) for reason, limit, used in measured if limit is not None]


class CostEstimate(Struct, frozen=True):
    """What a request is expected to use."""

    prompt: int = 0  # tokens
    output: int | None = None  # tokens: its own limit
    input_price: float = 0.0  # money for one token; what is charged afterwards is exact
    output_price: float = 0.0
    growth: int = 0  # tokens that the last step added to the prompt
    cached: int = 0  # tokens of this prompt that the provider will most likely read from its cache...
    cached_next: int = 0  # ...and of the next
    cache_saving: float = 0.0  # the share of the input price that such a token saves
    step_seconds: float = 0.0  # how long a step is likely to take
    credit: Spend | None = None  # negative: what the run has spent that does not count against it
    may_wait: bool = True  # for other requests to settle
    has_tools: bool = False
    has_work: bool = False  # there are steps behind it that a partial answer could report

    def money_for(self, prompts: int, cached: int) -> float:
        return (prompts - cached * self.cache_saving) * self.input_price


class Bound(Struct, frozen=True):
    """What is left under one limit."""

    account: Account
    reason: Reason
    limit: float
    left: float

    @property
    def is_nearly_spent(self) -> bool:
        """Whether even usual requests will soon not fit, as opposed to only one that is very large."""
        used, growth = self.limit - self.left, 1 + LAST_REQUESTS / max(self.account.spent.rounds, 1)
        return used >= NEARLY_SPENT * self.limit or used * growth > self.limit

    def verdict(self, state: State = State.STOPPED) -> Verdict:
        advised = state is State.ADVISED
        rest = "has {left} left" if advised else "is used up" if self.left <= 0 else "has too little left to go on"
        finding, advice = self.finding(rest, with_reset=not advised), "Plan to finish within it." if advised else ""
        return Verdict(self.reason, state, finding, advice, scope=self.account.scope, left=self.left)

    def as_fields(self) -> dict[str, object]:
        owner, _, period = self.account.scope.rpartition(".")
        limit, left = (each / DOLLAR if self.reason is Reason.DOLLARS else each for each in (self.limit, self.left))
        return {
            "owner": owner or "key",
            **({"name": self.account.owner} if owner else {}),
            "period": period,
            "measure": self.reason,
            "limit": limit,
            "left": max(left, 0),
            "resets": f"{self.account.resets}T00:00:00Z",
        }

    def finding(self, predicate: str, *, with_reset: bool = True) -> Finding:
        account, amount = self.account, AMOUNTS[self.reason]
        facts = {
            "budget": account.subject,
            "limit": amount(self.limit),
            "left": amount(self.left),
            "day": account.resets,
        }
        ending = ". It resets on {day} at 00:00 UTC." if account.resets and with_reset else "."
        return Finding("{budget} of {limit} " + predicate + ending, facts)


class Cap(Struct, frozen=True):
    """How much of something this request may use, and the limit that says so."""

    amount: float = inf
    bound: Bound | None = None


class Allowance(Struct, frozen=True):
    verdict: Verdict | None = None
    crowded: ReservationState | None = None  # how it waits, if it may fit once the requests in flight have settled
    reservation: Spend = Spend()
    output: Cap = Cap()  # tokens; only set where the request's own limit does not keep it inside
    tool_calls: Cap = Cap()
    seconds: Cap = Cap()
    is_negligible: bool = False  # its reservation is tiny beside what is left under every limit
    needs_cache: bool = False  # it fits only if the provider's cache holds, so its tools must stay as they are

    @property
    def refusal(self) -> Verdict | None:
        """The verdict, if the request cannot even start."""
        return self.verdict if self.verdict and self.verdict.state is State.STOPPED else None


def to_go_on(estimate: CostEstimate) -> Spend:
    """What one more step and a closing answer take: this prompt, and the longer one after it."""
    prompts = 2 * estimate.prompt + estimate.growth
    money = ceil(
        estimate.money_for(prompts, estimate.cached + estimate.cached_next) + CLOSING_OUTPUT * estimate.output_price
    )
    return Spend(2, 1, prompts + CLOSING_OUTPUT, money, 2 * estimate.step_seconds)


def allow(accounts: Iterable[Account], estimate: CostEstimate, *, tell: bool = False) -> Allowance:
    """Weigh one request against every limit that applies to it."""
    prompt_money = estimate.money_for(estimate.prompt, estimate.cached)
    uncached = estimate.money_for(estimate.prompt, 0)
    most_output = ASSUMED_OUTPUT if estimate.output is None else estimate.output
    share = Spend(
        rounds=1,
        tokens=min(PROMPT_MARGIN * estimate.prompt + most_output, MAX_TOKENS),
        money=min(ceil(max(PROMPT_MARGIN * prompt_money, uncached) + most_output * estimate.output_price), MAX_MONEY),
    )
    more, prompt = to_go_on(estimate), estimate.prompt

    asked, cause, negligible, needs_cache = State.HEALTHY, None, True, False
    crowded: ReservationState | None = None
    output = tool_calls = seconds = Cap()
    for account in accounts:
        scope, limits, spent, others = account.scope, account.limits, account.spent, account.reserved
        spent = spent + estimate.credit if scope is Scope.RUN and estimate.credit else spent
        most_calls = limits.tool_calls if estimate.has_tools else None
        # The limit, what is spent and what others have reserved; then what it takes to start, to go on, and to reserve.
        for reason, limit, used, taken, start, go_on, wanted in (
            (Reason.ROUNDS, limits.rounds, spent.rounds, others.rounds, 1, more.rounds, 1),
            (Reason.TOOL_CALLS, most_calls, spent.tool_calls, 0, -inf, more.tool_calls, 0),
            (Reason.TOKENS, limits.tokens, spent.tokens, others.tokens, prompt or 1, more.tokens, share.tokens),
            (Reason.DOLLARS, limits.money, spent.money, others.money, prompt_money or 1, more.money, share.money),
            (Reason.TIME, limits.seconds, spent.seconds, 0, 1e-3, more.seconds, 0),
        ):  # fmt: skip
            if limit is None:
                continue
            bound = Bound(account, reason, limit, left := limit - used)
            if left < start:
                state = State.STOPPED
            elif left < go_on and (estimate.has_work or reason is Reason.TOOL_CALLS):
                state = State.FINISHING if estimate.has_work else State.STOPPED
            else:
                state = State.ADVISED if tell and estimate.has_work and used >= NEARLY_SPENT * limit else State.HEALTHY
            # Of several periods that are used up, the one that resets last says when the client can go on.
            if state > asked or (cause and state is asked and "" < cause.account.resets < account.resets):
                asked, cause = state, bound
            negligible &= wanted <= NEGLIGIBLE * left
            if estimate.may_wait and taken > 0 and wanted > left - taken:
                crowded = max(_WAITING_FOR[scope], crowded or ReservationState.WAITING_FOR_TEAM)
            if reason is Reason.TOKENS:
                output = _lower(output, left - estimate.prompt, bound)
            elif reason is Reason.DOLLARS and estimate.output_price:
                needs_cache |= bool(estimate.cached) and left < uncached + CLOSING_OUTPUT * estimate.output_price
                output = _lower(output, (left - prompt_money) // estimate.output_price, bound)
            elif reason is Reason.TOOL_CALLS:
                tool_calls = _lower(tool_calls, left, bound)
            elif reason is Reason.TIME:
                seconds = _lower(seconds, left, bound)

    verdict = cause.verdict(asked) if cause else None
    if asked is State.STOPPED:
        return Allowance(verdict)
    if estimate.output is not None and estimate.output <= output.amount:
        output = Cap()
    return Allowance(verdict, crowded, share, output, tool_calls, seconds, negligible, needs_cache)


def _lower(cap: Cap, amount: float, bound: Bound) -> Cap:
    return Cap(amount, bound) if amount < cap.amount else cap
