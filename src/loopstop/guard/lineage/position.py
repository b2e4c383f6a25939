"""Places a request in a run: a new one, the one that it continues, or a fork of that."""

from collections.abc import Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from loopstop.guard.budgets import MAX_GAP
from loopstop.guard.history.actions import has_action
from loopstop.guard.history.conversation import opening_of, persons_words, since_last_task, steps_of, user_text
from loopstop.guard.history.steps import Answer, Message, Step, Task
from loopstop.guard.ladder import RunState
from loopstop.guard.lineage.stored import Bridge, Continuation, PreviousTurn, StoredRun, StoredSession, TurnState
from loopstop.guard.policy import Policy
from loopstop.guard.turn import RequestTraits
from loopstop.guard.verdicts import BUDGET_REASONS, OPERATORS_STOP, Finding, Reason, State, Verdict

MAX_STOPS = 3  # in a row, before a lineage gets errors: some frameworks never stop asking
LOCK_SECONDS = 120.0  # after each of those stops, until one attempt gets through
PAUSE = 600.0  # seconds without a request that end a run which has no tool calls


class IncomingRequest(Struct, frozen=True, kw_only=True):
    messages: Sequence[Message]  # from the answer that it continues, or else from its start
    history: Callable[[], Sequence[Message]]  # all of its messages, which takes longer
    traits: RequestTraits
    size: int  # in bytes of text
    identity: int = 0  # see `TurnState.request`
    max_output: int | None = None  # its own limit in tokens, over all choices
    is_side: bool = False  # it says so itself: it forbids tools, or asks for a summary
    agent: int = 0  # a digest of the name that the client gives this sub-agent; 0 for its main agent
    setup: Callable[[], tuple[int, ...]] = tuple  # digests of its tools' names and of its system prompt
    chained: bool = False  # the provider holds its history
    may_be_copied: bool = True  # for the judge
    is_named: bool = False  # the client names its session


class RunPosition(Struct, frozen=True):
    session: StoredSession
    run: StoredRun
    run_state: RunState
    items: list[Task | Step]  # not yet in the evidence
    fresh: bool  # the evidence starts with them
    steps: int  # of the run, these included
    gap: float  # seconds since the run's last answer, as far as they count
    uses_tools: bool
    is_chat: bool  # it has no tools, and a person's message follows an answer that has no action
    said: bool  # it ends with a message from the user's side
    side: bool  # the client wants a summary, a title or the like, and no step of the agent
    between_tasks: bool  # it is a side request after the run's last answer
    is_branch: bool  # it is taken for a side request only because it branches off with a message of its own
    claims: bool  # it may become the request that continues the answer before it
    has_work: bool  # see `RequestTraits.has_work`
    after_stop: bool  # the turn before it was stopped
    stops: int  # see `TurnState.stops`
    verdict: Verdict | None  # of an operator, or of the lock


def locate(
    policy: Policy,
    request: IncomingRequest,
    previous: PreviousTurn | None,
    session: StoredSession,
    new_run: int,
    now: float,
    *,
    sent_back: bool = False,
) -> RunPosition:
    """`new_run` is the id for a run that this starts. `sent_back` says that its user message is no new task."""
    before, messages = previous.state if previous else TurnState(), request.messages
    uses_tools = before.uses_tools or request.traits.has_tools or any(message.calls for message in messages)
    items = _items(messages, previous.bridge if previous else None, uses_tools)
    starts_task = bool(items) and isinstance(items[0], Task)
    if sent_back:
        items, starts_task = [item.as_step() if isinstance(item, Task) else item for item in items], False
    said = "" if starts_task or (previous and previous.bridge) else persons_words(messages)
    is_branch = _is_branch(request, previous, said)
    side = request.is_side or is_branch or (before.had_tools and not request.traits.has_tools)
    # A sub-agent may begin with a copy of its parent's history, and still has a lineage of its own.
    is_new_agent = previous is not None and not previous.bridge and before.agent != request.agent and not side
    if is_new_agent:
        previous, items = None, [Task(messages[-1].text or user_text(messages))]

    run, run_state, steps, gap = StoredRun(new_run), RunState(), 0, 0.0
    fresh, after_stop, stops, locked, between_tasks = True, False, 0, False, False
    if previous:
        run_state, waited = _run_state(previous, policy, bool(said) and not uses_tools), now - previous.run.last_at
        is_resumed = previous.run.last_at < session.resumed_at
        is_paused = not uses_tools and waited >= PAUSE
        after_stop = run_state.state is State.STOPPED and not is_resumed
        stops = 0 if is_resumed else before.stops + (after_stop and before.enforced)
        locked = after_stop and stops >= MAX_STOPS and waited < LOCK_SECONDS
        joins_run = side and not is_resumed and not is_paused
        if joins_run:  # it is charged to the run, and its own words are no task and no evidence
            is_over = previous.run.state is State.STOPPED or not (messages and messages[0].calls)
            between_tasks = is_over and (starts_task or request.traits.has_tools or after_stop)
            steps_only = (item for item in items if isinstance(item, Step) and (item.results or not between_tasks))
            items = [replace(step, reply="") if step.results else step for step in steps_only]
            starts_task, stops = False, stops if locked else before.stops
            run_state = run_state if run_state.state < State.FINISHING else RunState(contract=run_state.contract)
        fresh = is_resumed or is_paused or (starts_task and waited >= PAUSE)
        is_reopened = after_stop and before.enforced and (said or previous.bridge) and not joins_run
        is_fork = previous.continuation is Continuation.FORK or (before.is_branch and not previous.bridge)
        if not starts_task and (is_paused or is_reopened):
            items, starts_task = [Task(said or opening_of(request.history()))], True
        elif not starts_task and is_resumed:
            items, starts_task = [Task(opening_of(request.history())), *items], True
        if starts_task:
            run_state = RunState(contract=before.run_state.contract and bool(before.notice_positions))
        elif joins_run and (is_fork or between_tasks):
            run, steps = previous.run, previous.step
        elif is_fork:  # it inherits the spend, or forking would reset the budget
            run, steps = StoredRun(new_run, spend=before.spent, forked_from=previous.run.id), previous.step
        else:
            run, steps, gap = previous.run, previous.step, min(max(waited, 0.0), MAX_GAP)
            if len(items) == 1 and isinstance(items[0], Step) and previous.continuation is Continuation.FIRST:
                items = [replace(items[0], seconds=max(waited, 0.0))]

    steps += sum(isinstance(item, Step) for item in items)
    return RunPosition(
        session=session,
        run=run,
        run_state=run_state,
        items=items,
        fresh=fresh,
        steps=steps,
        gap=gap,
        uses_tools=uses_tools,
        is_chat=bool(said) and not uses_tools and not has_action(messages[0].text),
        said=bool(said) or starts_task,
        side=side,
        between_tasks=between_tasks,
        is_branch=is_branch and not request.is_side,
        claims=not side and not is_new_agent,
        has_work=steps > 0 and (uses_tools or not said) and not locked and not side,
        after_stop=after_stop,
        stops=stops,
        verdict=OPERATORS_STOP if session.held else _lock(previous.run.reason, stops) if previous and locked else None,
    )


def _is_branch(request: IncomingRequest, previous: PreviousTurn | None, said: str) -> bool:
    """Coding agents ask for a summary on a copy of an earlier history, with the tools kept for the sake of the cache.

    If a later request continues the answer, it was a fork after all.
    """
    if not (previous and previous.continuation is Continuation.FORK and said and request.is_named):
        return False
    return previous.state.agent == request.agent and any(message.results for message in request.messages)


def _items(messages: Sequence[Message], bridge: Bridge | None, uses_tools: bool) -> list[Task | Step]:
    """Over a bridge, the first message is the answer that the history lacks."""
    if bridge is None and messages and messages[0].is_summary and not user_text(messages):
        return []
    if bridge is None:
        return since_last_task(steps_of(messages, uses_tools))
    answer, text = Answer(messages[0].text, messages[0].calls), user_text(messages)
    match bridge:
        case Bridge.SUMMARY:
            return []
        case Bridge.REBUILT:
            return [Step(answer, reply=text)]
        case Bridge.RESENT:
            return [Step(answer, dropped=True)]
        case Bridge.RESTARTED:
            return [Task(text, Answer())]


def _run_state(previous: PreviousTurn, policy: Policy, chatting: bool) -> RunState:
    run, run_state = previous.run, previous.state.run_state
    # An error leaves no answer to link to, so the run has the last word on whether it was stopped.
    if run.state is State.STOPPED and previous.continuation is not Continuation.FORK:
        run_state = replace(run_state, state=State.STOPPED, reason=run.reason, finding=run.finding)
    # A stop lapses when the policy changes between observing and enforcing. A budget's stop of a chat lapses with each
    # message, which is weighed against the budget again.
    lapsed = previous.state.enforced != policy.enforce or (chatting and run_state.reason in BUDGET_REASONS)
    return RunState(contract=run_state.contract) if lapsed and run_state.state is State.STOPPED else run_state


def _lock(reason: Reason, stops: int) -> Verdict:
    template = "This agent was stopped {stops} times in a row, and must wait {seconds:g} seconds after the last stop."
    finding = Finding(template, {"stops": stops, "seconds": LOCK_SECONDS})
    return Verdict(reason or Reason.LOOP, State.STOPPED, finding, is_final=True)
