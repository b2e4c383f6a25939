"""The circuit breaker of one tool, or of one host or program behind a general tool.

Closed, it counts outages in a row. Open, it objects to the circuit's calls. After the cooldown one run
sends a probe, and only that run's result closes it or opens it again.
"""

from collections.abc import Iterable, Mapping
from math import ceil

from msgspec import Struct
from msgspec.structs import replace

from loopstop.guard.confirmation import LEASH, leash_for
from loopstop.guard.policy import DEFAULT_TOOL, Policy, ToolPolicy
from loopstop.guard.progress.assessments import CallAssessment, CallOutcome
from loopstop.guard.tool_patterns import split_pattern
from loopstop.guard.verdicts import Finding, Reason, State, Suspicion, Verdict

PROBE_TIMEOUT = 60.0  # seconds after which a probe of a tool without a timeout counts as lost


class Breaker(Struct, frozen=True):
    circuit: int
    tool: str
    outages: int
    since: float  # when the first of these outages came
    open_until: float | None = None  # when a probe may go; None while it is closed
    probing: int = 0  # the run whose probe is out
    enforced: bool = True  # at its latest outage; no decision rests on it

    @property
    def is_open(self) -> bool:
        return self.open_until is not None

    def may_probe(self, now: float, run: int | None = None) -> bool:
        """After the cooldown any run may. The probing run may too: if it asks again, it never got its call."""
        return self.open_until is not None and (now >= self.open_until or self.probing == run)

    def verdict(self, now: float, run: int | None = None, policy: Policy | None = None) -> Verdict | None:
        if self.open_until is None:
            return None
        finding = Finding("{tool} has had {outages} outages in a row.", {"tool": self.tool, "outages": self.outages})
        if self.may_probe(now, run):
            return Verdict(Reason.BREAKER, State.HEALTHY, finding)
        wait = "until it has recovered" if self.probing else f"for the next {ceil(self.open_until - now)} seconds"
        advice = f"Calls to the failing service are refused {wait}. Use another way, or say that it is down."
        default = DEFAULT_TOOL.breaker.outages
        leash = policy and leash_for(policy.tool(self.tool).breaker.outages or default, default, LEASH, policy)
        suspicion = Suspicion(self.outages, leash) if leash else None
        return Verdict(Reason.BREAKER, State.ADVISED, finding, advice, frozenset({self.circuit}), suspicion=suspicion)


def after_result(
    breaker: Breaker | None, call: CallAssessment, run: int, policy: ToolPolicy, now: float, *, enforced: bool = True
) -> Breaker | None:
    """The breaker once this result is in. `None` is one that is closed and counts nothing."""
    rule = policy.breaker
    if breaker and breaker.is_open and breaker.probing != run:
        return breaker
    if call.outcome is not CallOutcome.OUTAGE or not rule.outages or policy.exempt:
        return None
    if breaker is None or (not breaker.is_open and now - breaker.since > rule.window):
        # It must find its settings again by this name, so what narrows its entry is part of it.
        breaker = Breaker(call.circuit, call.tool if split_pattern(call.rule).is_whole_tool else call.rule, 0, now)
    outages = breaker.outages + 1
    open_until = now + rule.cooldown if outages >= rule.outages else None
    return replace(breaker, outages=outages, open_until=open_until, probing=0, enforced=enforced)


def has_opened(before: Breaker | None, after: Breaker | None) -> bool:
    return after is not None and after.is_open and not (before and before.is_open)


def with_probe(breaker: Breaker, run: int, policy: ToolPolicy, now: float) -> Breaker:
    """The breaker while this run's probe is out. It stays open to the others until the probe counts as lost."""
    return replace(breaker, probing=run, open_until=now + max(policy.breaker.cooldown, policy.timeout or PROBE_TIMEOUT))


def without_probe(breaker: Breaker, run: int, now: float) -> Breaker:
    """The breaker once this run's call has ended with no result. If that was the probe, another may go at once."""
    return replace(breaker, probing=0, open_until=now) if breaker.probing == run else breaker


def count_results(
    breakers: Mapping[int, Breaker], calls: Iterable[CallAssessment], run: int, policy: Policy, now: float
) -> dict[int, Breaker]:
    """The breakers, by circuit, once a step's results are in."""
    after = dict(breakers)
    for call in calls:
        before, settings = after.pop(call.circuit, None), policy.tool(call.policy_name)
        if breaker := after_result(before, call, run, settings, now, enforced=policy.enforce):
            after[call.circuit] = breaker
    return after
