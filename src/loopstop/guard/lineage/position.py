"""Places a request in a run: a new one, the one that it continues, or a fork of that."""

from collections.abc import Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from loopstop.guard.history.actions import has_action
from loopstop.guard.history.conversation import opening_of, persons_words, since_last_task, steps_of, user_text
from loopstop.guard.history.fingerprints import without_text
from loopstop.guard.history.sentences import limited_to, sentences_in
from loopstop.guard.history.steps import Answer, Message, Step, Task
from loopstop.guard.ladder import RunState
from loopstop.guard.lineage.stored import Bridge, Continuation, Match, StoredRun, StoredSession, TurnState
from loopstop.guard.policy import Policy
from loopstop.guard.rescue import RescueModel
from loopstop.guard.spending.budgets import MAX_GAP, Prices
from loopstop.guard.steering import RequestTraits
from loopstop.guard.verdicts import BUDGET_REASONS, OPERATORS_STOP, Finding, Reason, State, Verdict

MAX_STOPS = 3  # after this many stops in a row a lineage is locked and gets errors: some frameworks never stop asking
LOCK_SECONDS = 120.0  # that the lock lasts after each such stop; then one attempt gets through
PAUSE = 600.0  # seconds without a request that end a run which has no tool calls


class IncomingRequest(Struct, frozen=True, kw_only=True):
    """What the guard needs to know of a request, whatever its wire format."""

    messages: Sequence[Message] = ()  # once it is linked: from the answer that it continues, or else from its start
    history: Callable[[], Sequence[Message]]  # decodes all of its messages, which is slower
    traits: RequestTraits
    size: int  # in bytes of text
    identity: int = 0  # see `TurnState.request`
    max_output: int | None = None  # its own limit in tokens, over all choices
    is_side: bool = False  # it shows that it is a side request: it forbids tools, or asks for a summary
    agent: int = 0  # a digest of the name that the client gives this sub-agent; 0 for its main agent
    parent_session: str = ""  # the id of the session that a sub-agent says it was begun in
    setup: Callable[[], tuple[int, ...]] = tuple  # digests of its tools and output fields, and of its system prompt
    instructions: Callable[[], str] = str  # its system prompt
    answers_in_json: Callable[[], bool] = bool  # it has a response schema, or asks for a JSON object
    chained: bool = False  # the provider holds its history
    may_be_copied: bool = True  # the judge may be sent a copy of it
    account: str | None = None  # for a token that rotates: what stays the same
    is_automatic: Callable[[bool], bool] = lambda _: False  # see `frameworks.is_automatic`
    prices: Prices = lambda _: (0.0, 0.0)
    opinion_prices: Prices = lambda _: (0.0, 0.0)
    cache_saving: float = 0.0  # see `CostEstimate`
    rescue_model: Callable[[], RescueModel | None] = lambda: None
    is_named: bool = False  # the client names its session


class RunPosition(Struct, frozen=True):
    """Where a request stands in its run. The defaults are those of a lineage's first request."""

    session: StoredSession
    run: StoredRun
    items: list[Task | Step]  # the tasks and steps that it brings, which are not yet in the evidence
    uses_tools: bool
    said: str  # the person's message at its end, unless that is a task in `items`
    side: bool  # the client wants a summary, a title or the like, and no step of the agent
    is_branch: bool  # it counts as a side request only because it adds a message to an earlier history
    claims: bool  # it takes the previous answer for its own, so that any other request from there is a fork
    verdict: Verdict | None  # a stop by an operator, or by the lock
    run_state: RunState = RunState()
    fresh: bool = True  # the evidence starts anew with `items`
    earlier_steps: int = 0  # of the run, before `items`
    gap: float = 0.0  # seconds since the run's last answer that count towards its time limit
    is_chat: bool = False  # it has no tools, and a person's message follows an answer that has no action
    between_tasks: bool = False  # it is a side request after the run's last answer
    after_stop: bool = False  # the turn before it was stopped
    stops: int = 0  # see `TurnState.stops`
    locked: bool = False
    steps: int = 0  # of the run, `items` included

    @property
    def starts_task(self) -> bool:
        return bool(self.items) and isinstance(self.items[0], Task)

    @property
    def has_work(self) -> bool:
        """See `RequestTraits.has_work`."""
        return self.steps > 0 and (self.uses_tools or not self.said) and not self.locked and not self.side


def locate(
    policy: Policy,
    request: IncomingRequest,
    previous: Match | None,
    session: StoredSession,
    new_run: int,
    now: float,
    *,
    sent_back: bool = False,
) -> RunPosition:
    """The request's position. If it starts a run, that gets the id `new_run`.

    `sent_back` says that its user message only tells the agent to go on, and is no new task.
    """
    before, bridge = (previous.link.state, previous.bridge) if previous else (TurnState(), None)
    messages = request.messages
    uses_tools = before.uses_tools or request.traits.has_tools or any(message.calls for message in messages)
    items = _new_items(messages, bridge, uses_tools)
    if sent_back:
        items = [item.as_step() if isinstance(item, Task) else item for item in items]
    said = "" if bridge or (items and isinstance(items[0], Task)) else persons_words(messages)
    is_branch = not request.is_side and _is_branch(request, previous, said)
    side = request.is_side or is_branch or (before.had_tools and not request.traits.has_tools)
    verdict = OPERATORS_STOP if session.is_stopped else None
    is_chat = bool(said) and not uses_tools and not has_action(messages[0].text)
    position = RunPosition(
        session, StoredRun(new_run), items, uses_tools, said, side, is_branch, not side, verdict, is_chat=is_chat
    )
    if previous and not (side or bridge or before.agent == request.agent):
        # A sub-agent may begin with a copy of its parent's history, and still has a lineage of its own.
        position = replace(position, items=[Task(messages[-1].text or user_text(messages))], claims=False)
    elif previous:
        waited = now - previous.link.run.last_at
        position = _with_stops(position, previous, policy, waited)
        is_over = previous.link.run.resumed or (not uses_tools and waited >= PAUSE)
        if side and not is_over:
            position = _place_side_request(position, request, previous, waited)
        else:
            position = _place_in_run(position, request, previous, waited, is_over=is_over, sent_back=sent_back)
    return replace(position, steps=position.earlier_steps + sum(isinstance(item, Step) for item in position.items))


def _with_stops(position: RunPosition, previous: Match, policy: Policy, waited: float) -> RunPosition:
    """Adds what the lineage carries from run to run: the state after its last turn, its stops and the lock."""
    before, run = previous.link.state, previous.link.run
    run_state = _run_state(previous, policy, bool(position.said) and not position.uses_tools)
    after_stop = run_state.state is State.STOPPED and not run.resumed
    is_forgiven = run.resumed or run.last_at < position.session.resumed_at
    stops = 0 if is_forgiven else before.stops + (after_stop and before.enforced)
    locked = after_stop and stops >= MAX_STOPS and waited < LOCK_SECONDS
    verdict = position.verdict or (_lock_verdict(run.reason, stops) if locked else None)
    return replace(position, run_state=run_state, after_stop=after_stop, stops=stops, locked=locked, verdict=verdict)


def _place_in_run(
    position: RunPosition, request: IncomingRequest, previous: Match, waited: float, *, is_over: bool, sent_back: bool
) -> RunPosition:
    """Places the request in a new run, in a fork or in the previous turn's run.

    `is_over` says that a long pause or an operator's resume has ended the previous run.
    """
    before, items, said, starts_task = previous.link.state, position.items, position.said, position.starts_task
    fresh = is_over or (starts_task and waited >= PAUSE)
    if not starts_task:
        if before.enforced and before.run_state.state is State.STOPPED and not said:
            items = items[1:]  # our closing answer is no step, whatever a framework replies to it
        is_reopened = position.after_stop and before.enforced and (said or previous.bridge)
        is_interrupted = said and not sent_back and _interrupts_observed(request, previous, items)
        if is_reopened or is_interrupted or (not position.uses_tools and waited >= PAUSE):
            items, starts_task = [Task(said or opening_of(request.history()))], True
        elif is_over:
            items, starts_task = [Task(opening_of(request.history())), *items], True
    if starts_task:
        run_state = RunState(contract=before.run_state.contract and bool(before.notice_positions))
        return replace(position, items=items, fresh=fresh, run_state=run_state)
    if previous.continuation is Continuation.FORK or (before.is_branch and not previous.bridge):
        # It inherits the spend, or forking would reset the budget.
        parent = previous.link.run
        run = replace(position.run, spend=before.spent, forked_from=parent.id, tree=parent.tree, passed=parent.passed)
        return replace(position, items=items, fresh=False, run=run, earlier_steps=previous.link.step)
    if len(items) == 1 and isinstance(items[0], Step) and previous.continuation is Continuation.FIRST:
        items = [replace(items[0], seconds=max(waited, 0.0))]
    return replace(
        position,
        items=items,
        fresh=False,
        run=previous.link.run,
        earlier_steps=previous.link.step,
        gap=_counted_gap(waited),
    )


def _interrupts_observed(request: IncomingRequest, previous: Match, items: Sequence[Task | Step]) -> bool:
    """Whether a person breaks into a run that enforcing may have ended by now, so that their task is no part of it.

    A message that comes with every step is a framework's.
    """
    preview = previous.link.state.preview
    if not (preview and preview.may_end) or preview.has_message:
        return False
    is_at_work = bool(items) and isinstance(items[0], Step) and bool(items[0].answer.calls)
    return is_at_work and not request.is_automatic(previous.continuation is Continuation.FIRST)


def _place_side_request(position: RunPosition, request: IncomingRequest, previous: Match, waited: float) -> RunPosition:
    """A side request is charged to the run. Its own words are no task and no evidence."""
    steps = [item for item in position.items if isinstance(item, Step)]
    has_ended = position.starts_task or (request.traits.has_tools and not any(step.results for step in steps))
    between_tasks = has_ended or previous.link.run.state is State.STOPPED
    is_latest = previous.continuation is not Continuation.FORK and not between_tasks
    run_state = position.run_state
    return replace(
        position,
        run=previous.link.run,
        run_state=run_state if run_state.state < State.FINISHING else RunState(contract=run_state.contract),
        items=[
            replace(step, reply="") if step.results else step for step in steps if step.results or not between_tasks
        ],
        fresh=False,
        earlier_steps=previous.link.step,
        gap=_counted_gap(waited) if is_latest else 0.0,
        between_tasks=between_tasks,
        stops=position.stops if position.locked else previous.link.state.stops,  # the next task adds the latest stop
    )


def _counted_gap(waited: float) -> float:
    return min(max(waited, 0.0), MAX_GAP)


def _is_branch(request: IncomingRequest, previous: Match | None, said: str) -> bool:
    """Whether the request adds a message to an earlier history, which is how coding agents ask for a summary.

    They keep the tools for the sake of the cache. If a later request continues the answer, it was a fork after all.
    """
    if not (previous and previous.continuation is Continuation.FORK and said and request.is_named):
        return False
    return previous.link.state.agent == request.agent and any(message.results for message in request.messages)


def _new_items(messages: Sequence[Message], bridge: Bridge | None, uses_tools: bool) -> list[Task | Step]:
    """The tasks and steps that the request brings.

    Over a bridge, the first message is the answer that the history lacks. It may be a stranger's, so the items get
    only those of its sentences that the request itself has.
    """
    if bridge is None and messages and messages[0].is_summary and not user_text(messages):
        return []
    if bridge is None:
        return since_last_task(steps_of(messages, uses_tools))
    answer, text = Answer(messages[0].text, messages[0].calls), user_text(messages)
    is_feedback = any(message.is_feedback for message in messages)
    match bridge:
        case Bridge.SUMMARY:
            return []
        case Bridge.REBUILT:
            return [replace(limited_to(set(sentences_in(text)), Step(answer)), reply=text, is_feedback=is_feedback)]
        case Bridge.RESENT | Bridge.WITHOUT_CALLS:
            calls = without_text(answer.calls)
            return [Step(Answer(calls=calls), dropped=True, lost_calls=bridge is Bridge.WITHOUT_CALLS)]
        case Bridge.RESTARTED:
            return [Task(text, Answer(), is_feedback)]


def _run_state(previous: Match, policy: Policy, chatting: bool) -> RunState:
    """The state in which the request finds its run."""
    run, run_state = previous.link.run, previous.link.state.run_state
    # A stop that was sent as an error leaves no turn to link to, so only the run's own row shows it.
    if run.state is State.STOPPED and previous.continuation is not Continuation.FORK:
        run_state = replace(run_state, state=State.STOPPED, reason=run.reason, finding=run.finding)
    # A stop lapses when the policy changes between observing and enforcing. A budget's stop of a chat lapses with each
    # message, which is weighed against the budget again.
    lapsed = previous.link.state.enforced != policy.enforce or (chatting and run_state.reason in BUDGET_REASONS)
    return RunState(contract=run_state.contract) if lapsed and run_state.state is State.STOPPED else run_state


def _lock_verdict(reason: Reason, stops: int) -> Verdict:
    template = "This agent was stopped {stops} times in a row, and must wait {seconds:g} seconds after the last stop."
    finding = Finding(template, {"stops": stops, "seconds": LOCK_SECONDS})
    return Verdict(reason or Reason.LOOP, State.STOPPED, finding, is_final=True)
