"""Ends a run when one of its subscription's windows has less than `plan_reserve` left.

The reserve is kept for the person. Their message may use each window that is below it already, until that window
resets. The permission passes from turn to turn, and through the session to sub-agents.
"""

from collections.abc import Iterable, Sequence
from operator import attrgetter

from loopstop.guard.history.steps import Step, Task
from loopstop.guard.lineage.linking import Linked
from loopstop.guard.lineage.position import RunPosition
from loopstop.guard.lineage.stored import Continuation
from loopstop.guard.policy import Scope
from loopstop.guard.spending.windows import PlanState, Window
from loopstop.guard.verdicts import Finding, Reason, State, Verdict


class PlanReserve:
    """For one request of a subscription."""

    def __init__(self, percent: float, linked: Linked, position: RunPosition, stored: PlanState) -> None:
        """`stored` has what the subscription's other runs have seen, and what a sub-agent's session is allowed."""
        before = linked.previous.link.state.plan if linked.previous else PlanState()
        self._percent, self._position, self._now = percent, position, linked.matcher.now
        self._allowed = [each for each in (*before.allowed, *stored.allowed) if each.resets_at > self._now]
        self._is_from_person = _is_from_person(linked, position)
        self._may_start_agents = linked.request.traits.has_tools
        # Some windows are for one model, so a conversation heeds only those that its own answers report.
        own = {window.name for window in before.windows}
        self._windows = _latest([*before.windows, *(each for each in stored.windows if each.name in own or not own)])

    def verdict(self) -> Verdict | None:
        if self._position.side:  # the person's next message may need this summary
            return None
        if not (closed := [window for window in self._low(self._windows) if not self._is_allowed(window)]):
            return None
        facts = {"window": max(closed, key=attrgetter("resets_at")), "reserve": self._percent}
        finding = Finding("{window} The last {reserve:g}% is kept for you.", facts)
        state = State.FINISHING if self._position.has_work else State.STOPPED
        return Verdict(Reason.PLAN_RESERVE, state, finding, scope=Scope.RUN)

    def state_after(self, reported: Sequence[Window]) -> PlanState:
        """`reported` came with this request's answer, which may be the first to show that a window is low."""
        windows = tuple(reported) or self._windows
        return PlanState(windows, _latest([*self._allowed, *filter(self._is_allowed, self._low(windows))]))

    def allowed_for_subagents(self, reported: Sequence[Window]) -> tuple[Window, ...]:
        """What this request opens for its session. One without tools may be the client's own, such as for a title."""
        if not (self._is_from_person and self._may_start_agents):
            return ()
        return _latest(self._low([*self._windows, *reported]))

    def _low(self, windows: Iterable[Window]) -> list[Window]:
        return [window for window in windows if window.used > 100 - self._percent and window.resets_at > self._now]

    def _is_allowed(self, window: Window) -> bool:
        return self._is_from_person or any(map(window.is_same_period, self._allowed))


def _is_from_person(linked: Linked, position: RunPosition) -> bool:
    request, first = linked.request, position.items[0] if position.items else None
    if position.side or request.agent or (isinstance(first, Step) and first.sent_back):
        return False
    if isinstance(first, Task):
        has_message = not (first.after and first.is_feedback)
    else:  # without tools, a user's message may be the result of an action
        has_message = bool(position.said) and (position.uses_tools or position.is_chat)
    is_first_try = not linked.previous or linked.previous.continuation is Continuation.FIRST
    return has_message and not request.is_automatic(is_first_try)


def _latest(windows: Iterable[Window]) -> tuple[Window, ...]:
    """The latest report on each."""
    return tuple({window.name: window for window in sorted(windows, key=attrgetter("seen_at"))}.values())
