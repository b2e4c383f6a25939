"""The guard: every decision about one client request. The relay and `replay` drive it, and decide nothing.

guard = Guard(policy, request, previous, session, new_run=..., now=...)
commands = guard.run(evidence, allowance, breakers)    # once the driver has reserved `guard.estimate`
command = commands.send(reply)                         # until that is an `Ending`
"""

from collections.abc import Generator, Mapping, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from loopstop.guard import commands
from loopstop.guard.commands import Answered, Ask, Command, Commands, Ending, Release, Reserve
from loopstop.guard.evidence import Evidence
from loopstop.guard.history.conversation import opening_of, since_last_task, steps_of, user_text
from loopstop.guard.history.excerpts import shortened
from loopstop.guard.history.fingerprints import circuit
from loopstop.guard.history.sentences import limited_to, sentences_in
from loopstop.guard.history.steps import Answer, Step, Task
from loopstop.guard.lineage.estimates import chat_so_far, estimate_of
from loopstop.guard.lineage.position import IncomingRequest, locate
from loopstop.guard.lineage.stored import Bridge, Continuation, PreviousTurn, StoredSession, TurnState
from loopstop.guard.observe import observed
from loopstop.guard.policy import Policy
from loopstop.guard.progress.assessments import Opinion, Outcome, StepAssessment
from loopstop.guard.progress.table import LITTLE
from loopstop.guard.records import ENDINGS, Action
from loopstop.guard.rescue import Rescue, RescueEnd, RescueModel, RescueState
from loopstop.guard.spending.budgets import Allowance, CostEstimate, Prices
from loopstop.guard.spending.spend import Spend, Usage
from loopstop.guard.tools.breaker import Breaker
from loopstop.guard.turn import Again, Turn
from loopstop.guard.verdicts import Reason, State, Verdict
from loopstop.guard.wording.partial import error, next_steps
from loopstop.guard.wording.question import question

RECENT_STEPS = 30  # kept for a partial answer and an opinion, where the history does not have them
MIN_SHOWN = 3  # steps, without which a question cannot show what repeats
STEPS_AT_ONCE = 16  # of a long history, between two pauses


class Guard:
    turn: Turn  # once it runs

    def __init__(
        self,
        policy: Policy,
        request: IncomingRequest,
        previous: PreviousTurn | None,
        session: StoredSession,
        *,
        new_run: int,
        now: float,
        prices: Prices = lambda _: (0.0, 0.0),
        cache_saving: float = 0.0,
    ) -> None:
        self._locate = partial(locate, policy, request, previous, session, new_run, now)
        self.position = self._locate()
        self.before = previous.state if previous else TurnState()
        self.assessments: list[StepAssessment] = []  # of `position.items`
        self.recent: tuple[Step, ...] = ()  # the lineage's latest steps, where the history does not have them
        self.faults: list[Exception] = []  # the request goes on without the part that raised each
        self._policy, self._request, self._now, self._prices = policy, request, now, (prices, cache_saving)
        self._breakers: Mapping[int, Breaker] = {}
        # A result counts towards the breakers once: not on a retry, nor in a fork or a side request.
        self._counts_outages = not previous or (previous.continuation is Continuation.FIRST and self.position.claims)
        self._is_rebuilt = previous is not None and previous.bridge is Bridge.REBUILT
        self._is_guess = previous is not None and previous.is_guess
        self._lacks_steps = request.chained or self._is_rebuilt
        self._enforced, self._has_asked = policy.enforce, False
        self._has_given_up: bool | None = None  # see `commands.BeginWait`
        self.estimate = self._estimate()

    def run(
        self,
        evidence: Evidence | None,
        allowance: Allowance,
        breakers: Mapping[int, Breaker],
        recent: tuple[Step, ...] = (),
    ) -> Commands:
        """`evidence` and `recent` are as the previous turn left them. Without evidence, the history must give it."""
        run = self.position.run.id
        if evidence and not self.position.fresh:
            self._weigh_message(evidence)
        elif not self.position.fresh:
            items = since_last_task(steps_of(self._request.history(), self.position.uses_tools))
            self.position = replace(self.position, items=items, fresh=True)
        position, self._breakers, self.recent = self.position, breakers, () if self.position.fresh else recent
        evidence = evidence if evidence and not position.fresh else Evidence()
        evidence.faults = self.faults
        if self._is_guess and not position.fresh:
            self._keep_own_text(evidence)
        traits = replace(self._request.traits, has_work=position.has_work, side=position.side)
        rescues = self.before.rescue if position.run.spend.rounds else RescueState()
        rescue = Rescue(rescues, self._policy.rescue.steps, self._request.rescue_model)
        self.turn = Turn(self._policy, evidence, position.run_state, traits, rescue)
        decisions = self._despite_faults(allowance, is_other_run=position.run.id != run)
        return decisions if self._enforced else observed(decisions, self.turn)

    @property
    def shown(self) -> tuple[Action, Reason]:
        """What the client is told has been done, and why."""
        return (self.turn.action, self.turn.run_state.reason) if self._enforced else (Action.PASS, Reason.NONE)

    def steps(self) -> list[Step]:
        """The run's steps, as far as their text is at hand. A rebuilt history has only fragments, and so none."""
        if self._is_rebuilt or not self.position.steps:
            return []
        return self._steps_in(steps_of(self._request.history(), self.position.uses_tools))[-self.position.steps :]

    def is_forgiven(self, *, finished: bool) -> bool:
        """Whether this turn ends the stops in a row: its run got somewhere, and finished by itself."""
        return finished and self.turn.evidence.has_moved and not self._has_failed(finished)

    def turn_state(self, usage: Usage, run_spend: Spend, *, finished: bool = False) -> TurnState:
        """What the request that continues this one needs. `usage` is that of the last answer."""
        return TurnState(
            run_state=self.turn.run_state,
            enforced=self._enforced,
            fresh=self.position.fresh,
            uses_tools=self.position.uses_tools,
            had_tools=self._request.traits.has_tools,
            size=self._request.size,
            prompt=usage.input or self.estimate.prompt,
            output=usage.output,
            spent=run_spend,
            stops=0 if self.is_forgiven(finished=finished) else self.position.stops,
            request=self._request.identity,
            failed=self._has_failed(finished),
            cached=usage.cache_read + usage.cache_write if usage.input else self.before.cached,
            gap=self.position.gap,
            seconds=max(run_spend.seconds - self.position.run.spend.seconds - self.position.gap, 0.0),
            chat=chat_so_far(self.before, self.position),
            agent=self._request.agent,
            is_branch=self.position.is_branch,
            rescue=self.turn.rescue.state,
        )

    def _keep_own_text(self, evidence: Evidence) -> None:
        """The earlier turns may be a stranger's, so of their text only what this request itself has may stay."""
        history = self._request.history()
        evidence.forget_text(opening_of(history))
        own = set(sentences_in(user_text(history))) if self._is_rebuilt else None
        self.recent = tuple(limited_to(own, step) for step in self.recent) if own else ()

    def _has_failed(self, finished: bool) -> bool:
        latest = self.turn.evidence.latest
        gave_up = finished and self.position.steps > 0 and bool(latest) and latest[-1].failed
        return gave_up or (self._enforced and self.turn.action in ENDINGS)

    def _weigh_message(self, evidence: Evidence) -> None:
        """A user's message that says much starts the evidence anew. One that says nothing new may start no run."""
        position = self.position
        if not position.items or not isinstance(task := position.items[0], Task):
            return
        may_go_on = not (position.after_stop and self._enforced)
        if len(position.items) > 1 or (new_words := evidence.new_words_in(task)) > LITTLE:
            self.position = replace(position, fresh=True)
        elif may_go_on and not new_words and not evidence.has_moved and evidence.is_stale(task.as_step(), self._policy):
            self.position = self._locate(sent_back=True)
            self.estimate = self._estimate()

    def _despite_faults(self, allowance: Allowance, *, is_other_run: bool) -> Commands:
        """Whatever goes wrong in the guard, the request is relayed, unless a budget or an operator forbids it."""
        try:
            if is_other_run:  # the driver reserved for a different run
                allowance = yield Reserve(self.estimate)
            yield from self._decisions(allowance)
        except Exception as fault:
            self.faults.append(fault)
            if not self._has_asked:
                forbidden = self.position.verdict or allowance.refusal
                yield commands.Fail(f"{error(forbidden.finding)} {self._next_steps(True)}") if forbidden else Ask()
            yield Release()

    def _decisions(self, allowance: Allowance) -> Commands:
        judging = self._policy.judge if self._wants_judge(allowance) and (yield from self._may_wait()) else None
        if judging:
            self.position.items[-1] = replace(self.position.items[-1], judged=(yield commands.Judge(judging)))
        yield from self._take_in_steps()
        if judging or allowance.crowded:
            allowance = yield Reserve(self.estimate)
        while isinstance(ending := (yield from self._round(allowance)), Again):
            rescue = self.turn.rescue
            if rescue.is_active and not self.position.side and not (yield from self._may_wait()):
                rescue.give_up(RescueEnd.PROVIDER)
            rescue.is_reserved = rescue.is_active and not self.position.side
            self.estimate = self._estimate(rescue.model if rescue.is_reserved else None)
            allowance = yield Reserve(self.estimate)
        if isinstance(ending, Release) and ending.delay and not (yield from self._may_wait()):
            ending = Release()
        yield self._with_next_steps(ending)

    def _may_wait(self) -> Generator[Command, Any, bool]:
        """A client that has timed out on a wait of ours would do so on every retry, and never get past this step."""
        if self._has_given_up is None:
            self._has_given_up = bool((yield commands.BeginWait()))
        return not self._has_given_up

    def _with_next_steps(self, ending: Ending) -> Ending:
        if isinstance(ending, commands.Synthesize) and ending.mark and self.position.side:
            ending = commands.Fail(error(self.turn.run_state.finding))  # our text would pass for a summary or a title
        if isinstance(ending, commands.Fail):
            return commands.Fail(f"{ending.message} {self._next_steps(self.turn.is_barred)}")
        if isinstance(ending, commands.Synthesize) and ending.mark:
            return replace(ending, mark=f"{ending.mark}\n{self._next_steps(self.turn.is_barred)}")
        return ending

    def _next_steps(self, is_barred: bool) -> str:
        return next_steps(self.position.run.id, is_barred=is_barred)

    def _wants_judge(self, allowance: Allowance) -> bool:
        position = self.position
        if not (self._policy.judge and self._request.may_be_copied and position.has_work and position.items):
            return False
        ending = position.verdict or allowance.verdict or allowance.crowded or position.run_state.state is State.STOPPED
        return isinstance(position.items[-1], Step) and not ending

    def _take_in_steps(self) -> Commands:
        for count, item in enumerate(self.position.items, 1):
            taking_in = self.turn.evidence.take_in(self._whole(item), self._policy, after_stop=self.position.after_stop)
            self.assessments.append((yield from taking_in))
            if self._lacks_steps:
                self.recent = (*self.recent, *map(shortened, _as_steps([item])))[-RECENT_STEPS:]
            if not count % STEPS_AT_ONCE:
                yield commands.Pause()
        calls = self.assessments[-1].calls if self.assessments and self._counts_outages else ()
        if any(call.outcome is Outcome.OUTAGE or call.circuit in self._breakers for call in calls):
            counted = yield commands.CountOutages(calls)
            self._breakers = self._breakers if counted is None else counted

    def _whole(self, item: Task | Step) -> Task | Step:
        """A rebuilt history quotes only a part of the answer. All of it is assessed, which keeps none of its text."""
        if not self._is_rebuilt or isinstance(item, Task):
            return item
        answer = self._request.messages[0]
        return replace(item, answer=Answer(answer.text, answer.calls))

    def _round(self, allowance: Allowance) -> Generator[Command, Any, Ending | Again]:
        """Ask upstream once, unless the run is stopped, and decide about what comes back."""
        turn, run = self.turn, self.position.run.id
        verdicts = [self.position.verdict]
        for breaker in self._breakers.values():
            verdicts.append(breaker.verdict(self._now, run, self._policy))
        ask = turn.decide(allowance, [*filter(None, verdicts)])
        if not isinstance(ask, Ask):
            return ask
        self._has_asked = True
        reply = yield replace(ask, is_cut=turn.is_cut)
        if isinstance(reply, commands.Failed):
            return turn.failed(reply.status)
        if not isinstance(reply, Answered):
            return turn.interrupted()
        self._now = max(self._now, reply.at)
        if reply.broken and (ask.model or turn.run_state.state is State.FINISHING):
            return turn.failed(502)
        if reply.acts_again and turn.run_state.state is State.FINISHING:
            return turn.stop()
        if not reply.broken and turn.wants_opinion(reply.answers[0], last_word=reply.last_word):
            turn.opined((yield from self._opinion(reply.answers[0])))
        if turn.objects_to(reply.answers):
            turn.can_ask_again = yield from self._may_wait()
        ending = turn.answered(reply.answers, output=reply.output, last_word=reply.last_word)
        if self._breakers and isinstance(ending, Release) and (shut := (yield from self._take_probes(reply))):
            turn.can_ask_again = yield from self._may_wait()
            return turn.answered(reply.answers, output=reply.output, last_word=reply.last_word, others=shut)
        return ending

    def _take_probes(self, reply: Answered) -> Generator[Command, Any, Sequence[Verdict]]:
        """The verdicts on those open circuits of an answer whose probe another run has."""
        opened = {breaker.circuit for breaker in self._breakers.values() if breaker.is_open}
        if not opened or not (circuits := opened.intersection(map(circuit, reply.answers[0].calls))):
            return ()
        shut: Sequence[Breaker] = yield commands.TakeProbes(circuits)
        self._breakers = {**self._breakers, **{breaker.circuit: breaker for breaker in shut}}
        return [verdict for breaker in shut if (verdict := breaker.verdict(self._now, None, self._policy))]

    def _opinion(self, planned: Answer) -> Generator[Command, Any, Opinion]:
        if not self._policy.opinion.enabled:
            return Opinion.NOT_ASKED
        evidence, history = self.turn.evidence, self._request.history()
        items = steps_of(history, self.position.uses_tools)
        opening, steps = evidence.task if self._request.chained else opening_of(history), self._steps_in(items)
        # The provider holds a chained history, so its text is known only to the process that relayed it.
        if self._request.chained and not (opening and len(steps) >= min(MIN_SHOWN, len(evidence.latest))):
            return Opinion.NOT_ASKED
        if not (yield from self._may_wait()):
            return Opinion.FAILED
        latest = [item.text for item in items if isinstance(item, Task)][-1:]
        tasks = list(dict.fromkeys(filter(None, (opening, *latest)))) or ["(not known)"]
        text = question(tasks, steps, evidence.latest, planned, self.turn.repetition)
        opinion: Opinion = yield commands.GetOpinion(text, self._policy.opinion)
        return opinion

    def _steps_in(self, items: Sequence[Task | Step]) -> list[Step]:
        """`items` are those of the whole history."""
        return list(self.recent) if self._lacks_steps else _as_steps(items)

    def _estimate(self, stronger: RescueModel | None = None) -> CostEstimate:
        """Each model has a cache of its own, so the first request after a switch finds nothing there."""
        before = self.before if self.before.by_rescue == bool(stronger) else replace(self.before, cached=0)
        prices = (stronger.prices, stronger.cache_saving) if stronger else self._prices
        return estimate_of(self._request, before, self.position, self._policy, *prices)


def _as_steps(items: Sequence[Task | Step]) -> list[Step]:
    """A message that follows an answer makes a step with it."""
    return [
        item if isinstance(item, Step) else item.as_step() for item in items if isinstance(item, Step) or item.after
    ]
