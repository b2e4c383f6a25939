"""The guard: every decision about one client request. The engine drives it, and decides nothing.

guard = Guard(policy, linked)
commands = guard.run(recalled, allowance, breakers)    # once the engine has reserved `guard.estimate`
command = commands.send(reply)                         # until that is an `Ending`
outcome = outcome_of(guard, delivery, ...)
"""

import weakref
from collections.abc import Generator, Mapping, Sequence
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from loopstop.guard import commands
from loopstop.guard.checking import Checking
from loopstop.guard.commands import Answered, Ask, Command, Commands, Ending, Release, Reserve
from loopstop.guard.evidence import Evidence
from loopstop.guard.folding import Fold, fold_of_chain, fold_of_history
from loopstop.guard.history.conversation import opening_of, since_last_task, steps_of, user_text
from loopstop.guard.history.excerpts import shortened
from loopstop.guard.history.fingerprints import circuit
from loopstop.guard.history.sentences import limited_to, sentences_in
from loopstop.guard.history.steps import Answer, Step, Task
from loopstop.guard.lineage.estimates import estimate_of
from loopstop.guard.lineage.linking import Linked
from loopstop.guard.lineage.position import locate
from loopstop.guard.lineage.stored import Bridge, Continuation, TurnState
from loopstop.guard.observe import observed
from loopstop.guard.plan_reserve import PlanReserve
from loopstop.guard.policy import Policy
from loopstop.guard.progress.assessments import CallOutcome, Opinion, StepAssessment
from loopstop.guard.progress.table import LITTLE
from loopstop.guard.records import Action, Shown
from loopstop.guard.rescue import Rescue, RescueEnd, RescueModel, RescueState
from loopstop.guard.spending.budgets import Allowance, CostEstimate
from loopstop.guard.spending.checkpoints import Checkpoint
from loopstop.guard.spending.windows import PlanState
from loopstop.guard.steering import Again, Steering
from loopstop.guard.subagents import Member
from loopstop.guard.tools.breaker import Breaker
from loopstop.guard.verdicts import Reason, State, Verdict
from loopstop.guard.wording.partial import error, next_steps, summary_of_steps
from loopstop.guard.wording.question import RunSummary, about_checkpoint, about_loop

RECENT_STEPS = 30  # kept for a partial answer and an opinion, where the history does not have them
MIN_SHOWN = 3  # steps, without which a question cannot show what repeats
STEPS_AT_ONCE = 16  # of a long history, between two pauses


class Recalled(Struct, frozen=True):
    """What a process has of a lineage, as one turn leaves it for the next. Only the evidence can be rebuilt."""

    evidence: Evidence | None = None  # without it, the history must give it
    task: str = ""  # this and `recent` are for a partial answer and an opinion, where the history does not have them
    recent: tuple[Step, ...] = ()


class Guard:
    steering: Steering  # this and `checking`: once it runs
    checking: Checking

    def __init__(self, policy: Policy, linked: Linked) -> None:
        previous = linked.previous
        self.policy, self.linked, self.position = policy, linked, linked.position
        self.before = previous.link.state if previous else TurnState()
        self.assessments: list[StepAssessment] = []  # of `position.items`
        self.recent: tuple[Step, ...] = ()  # see `Recalled`
        self.faults: list[Exception] = []  # the request goes on without the part that raised each
        self._request, self._now = linked.request, linked.matcher.now
        self._breakers: Mapping[int, Breaker] = {}
        # A result counts towards the breakers once: not on a retry, nor in a fork or a side request.
        self._counts_outages = not previous or (previous.continuation is Continuation.FIRST and self.position.claims)
        self._is_rebuilt = previous is not None and previous.bridge is Bridge.REBUILT
        self._history_omits_steps = self._request.chained or self._is_rebuilt
        self._has_asked = False
        self._at_checkpoint: Verdict | None = None
        self._has_client_timed_out: bool | None = None  # see `commands.BeginWait`
        self.estimate = self._estimate()

    def run(
        self, recalled: Recalled, allowance: Allowance, breakers: Mapping[int, Breaker], plan: PlanState | None = None
    ) -> Commands:
        """`plan` is given for a subscription."""
        evidence, run = recalled.evidence, self.position.run.id
        if evidence and not self.position.fresh:
            self._weigh_message(evidence)
        elif not self.position.fresh:
            items = since_last_task(steps_of(self._request.history(), self.position.uses_tools))
            self.position = replace(self.position, items=items, fresh=True)
        position, policy, self._breakers = self.position, self.policy, breakers
        if position.fresh or not evidence:
            evidence = Evidence()
        else:
            evidence.task, self.recent = evidence.task or recalled.task, recalled.recent
        evidence.faults = self.faults
        if self.linked.previous and self.linked.previous.is_guess and not position.fresh:
            self._keep_own_text(evidence)
        traits = replace(self._request.traits, has_work=position.has_work, side=position.side)
        self.rescues = self.before.rescue if position.run.spend.rounds else RescueState()
        may_rescue = (policy.rescue.model or self.rescues.is_active) and not position.side
        rescue = Rescue(self.rescues, policy.rescue.steps, self._request.rescue_model) if may_rescue else None
        # A reference cycle would keep each whole request in memory until the garbage collector runs.
        find_fold = partial(Guard._find_fold, weakref.proxy(self))
        self.steering = Steering(policy, evidence, position.run_state, traits, rescue, find_fold)
        percent = policy.plan_reserve
        self.plan_reserve = PlanReserve(percent, self.linked, position, plan) if plan and percent else None
        self.checking = Checking(policy, self.linked, position, self.estimate.credit)
        decisions = self._decisions(allowance, is_other_run=position.run.id != run)
        return decisions if policy.enforce else observed(decisions, self.steering)

    def shown(self) -> Shown:
        action = self.steering.action if self.policy.enforce else Action.PASS
        reason = Reason.NONE if action is Action.PASS else self.steering.run_state.reason
        return Shown(action, reason, self.position.session.name, self.position.run.id)

    def _steps(self) -> list[Step]:
        """The run's steps, as far as their text is at hand. A rebuilt history has only fragments, and so none."""
        if self._is_rebuilt or not self.position.steps:
            return []
        return self._steps_in(steps_of(self._request.history(), self.position.uses_tools))[-self.position.steps :]

    def _keep_own_text(self, evidence: Evidence) -> None:
        """The earlier turns may be a stranger's, so of their text only what this request itself has may stay."""
        history = self._request.history()
        evidence.forget_text(opening_of(history))
        own = set(sentences_in(user_text(history))) if self._is_rebuilt else None
        self.recent = tuple(limited_to(own, step) for step in self.recent) if own else ()

    def _weigh_message(self, evidence: Evidence) -> None:
        """A user's message that says much starts the evidence anew. One with nothing new can count as a mere step."""
        position = self.position
        if not position.items or not isinstance(task := position.items[0], Task):
            return
        may_go_on = not (position.after_stop and self.policy.enforce)
        interrupts = position.said and not self.policy.enforce  # an observed run, in the middle of its work
        if len(position.items) > 1 or (new_words := evidence.new_words_in(task)) > LITTLE:
            self.position = replace(position, fresh=True)
        elif not new_words and (
            interrupts or (may_go_on and not evidence.has_moved and evidence.is_stale(task.as_step(), self.policy))
        ):
            linked = self.linked
            where = linked.previous, position.session, linked.turn, self._now
            self.position = locate(self.policy, self._request, *where, sent_back=True)
            self.estimate = self._estimate()

    def _decisions(self, allowance: Allowance, *, is_other_run: bool) -> Commands:
        """Whatever goes wrong in the guard, the request is relayed, unless a budget or an operator forbids it."""
        try:
            if is_other_run:  # the engine reserved for a different run
                allowance = yield Reserve(self.estimate)
            judge = self.policy.judge
            judge = judge if judge and self._wants_judge(allowance) and (yield from self._may_wait()) else None
            if judge:
                self.position.items[-1] = replace(self.position.items[-1], judged=(yield commands.Judge(judge)))
            yield from self._take_in_steps()
            if self.checking.is_needed and not (self.position.side or self._is_ending(allowance)):
                were_progress = self.steering.evidence.were_progress
                self._at_checkpoint = yield from self.checking.verdict(were_progress, self._opinion_at_checkpoint)
            if judge or self.checking.checkpoint or allowance.crowded:
                allowance = yield Reserve(self.estimate)
            while isinstance(ending := (yield from self._round(allowance)), Again):
                allowance = yield from self._reserve_again()
            if not isinstance(ending, Release):
                ending = self._worded(ending)
            elif ending.delay and not (yield from self._may_wait()):
                ending = Release()
            yield ending
        except Exception as fault:
            self.faults.append(fault)
            if not self._has_asked:
                forbidden = self.position.verdict or allowance.refusal
                going_on = next_steps(self.position.run.id, is_barred=True)
                yield (
                    commands.Fail(error(forbidden.finding, self.policy.stop_message, going_on)) if forbidden else Ask()
                )
            yield Release()

    def _reserve_again(self) -> Generator[Command, Any, Allowance]:
        """At the price of the model whose turn it is."""
        if rescue := self.steering.rescue:
            if rescue.is_active and not (yield from self._may_wait()):
                rescue.give_up(RescueEnd.PROVIDER)
            rescue.is_reserved = rescue.is_active
        self.estimate = self._estimate(rescue.model if rescue and rescue.is_reserved else None)
        allowance: Allowance = yield Reserve(self.estimate)
        return allowance

    def _may_wait(self) -> Generator[Command, Any, bool]:
        """A client that has timed out on a wait of ours would do so on every retry, and never get past this step."""
        if self._has_client_timed_out is None:
            self._has_client_timed_out = bool((yield commands.BeginWait()))
        return not self._has_client_timed_out

    def _worded(self, ending: Ending) -> Ending:
        """A stop says how to go on. Without closing words from the model, it gives an account of the steps."""
        going_on = next_steps(self.position.run.id, is_barred=self.steering.is_barred)
        stop_message = self.policy.stop_message
        if isinstance(ending, commands.Fail):
            return commands.Fail(error(ending.message, stop_message, going_on))
        if not (isinstance(ending, commands.Synthesize) and ending.mark and self.policy.enforce):
            return ending
        if self.position.side:  # our text would pass for a summary or a title
            return commands.Fail(error(self.steering.run_state.finding, stop_message, going_on))
        if stop_message:
            return replace(ending, mark=stop_message)
        return replace(ending, mark=f"{ending.mark}\n{going_on}", text=ending.text or summary_of_steps(self._steps()))

    def _is_ending(self, allowance: Allowance) -> bool:
        verdict = self.position.verdict or allowance.verdict
        return max(self.position.run_state.state, verdict.state if verdict else State.HEALTHY) >= State.FINISHING

    def _wants_judge(self, allowance: Allowance) -> bool:
        position = self.position
        if not (self._request.may_be_copied and position.has_work and position.items):
            return False
        ending = position.verdict or allowance.verdict or allowance.crowded or position.run_state.state is State.STOPPED
        return isinstance(position.items[-1], Step) and not ending

    def _take_in_steps(self) -> Commands:
        for count, item in enumerate(self.position.items, 1):
            taking_in = self.steering.evidence.take_in(
                self._whole(item) if self._is_rebuilt else item, self.policy, after_stop=self.position.after_stop
            )
            self.assessments.append((yield from taking_in))
            if self._history_omits_steps:
                handle = self.linked.matcher.history.previous if len(self.position.items) == 1 else ""
                kept = (replace(shortened(step), handle=handle) for step in _as_steps([item]))
                self.recent = (*self.recent, *kept)[-RECENT_STEPS:]
            if not count % STEPS_AT_ONCE:
                yield commands.Pause()
        calls = self.assessments[-1].calls if self.assessments and self._counts_outages else ()
        if calls and any(call.outcome is CallOutcome.OUTAGE or call.circuit in self._breakers for call in calls):
            counted = yield commands.CountOutages(calls, self.position.run.id)
            self._breakers = self._breakers if counted is None else counted

    def _whole(self, item: Task | Step) -> Task | Step:
        """A rebuilt history quotes only a part of the answer. All of it is assessed, which keeps none of its text."""
        if isinstance(item, Task):
            return item
        answer = self._request.messages[0]
        return replace(item, answer=Answer(answer.text, answer.calls))

    def _round(self, allowance: Allowance) -> Generator[Command, Any, Ending | Again]:
        """Ask upstream once, unless the run is stopped, and decide about what comes back."""
        steering, run = self.steering, self.position.run.id
        verdicts = [
            self.position.verdict,
            self.plan_reserve.verdict() if self.plan_reserve else None,
            self._at_checkpoint,
        ]
        for breaker in self._breakers.values():
            verdicts.append(breaker.verdict(self._now, run, self.policy))
        ask = steering.decide(allowance, [*filter(None, verdicts)])
        if not isinstance(ask, Ask):
            return ask
        self._has_asked = True
        reply = yield replace(ask, is_cut=steering.is_cut)
        if isinstance(reply, commands.Failed):
            return steering.failed(reply)
        if not isinstance(reply, Answered):
            return steering.interrupted()
        self._now = max(self._now, reply.at)
        if reply.broken and (ask.model or steering.run_state.state is State.FINISHING):
            return steering.failed(commands.Failed(502))
        if reply.acts_again and steering.run_state.state is State.FINISHING:
            return steering.stop()
        if not reply.broken and steering.wants_opinion(reply.answers[0], last_word=reply.last_word):
            steering.weighing.add_opinion((yield from self._opinion_on_loop(reply.answers[0])))
        if not reply.broken:
            steering.read_declaration(reply.answers[0])
        if steering.objects_to(reply.answers):
            steering.can_ask_again = yield from self._may_wait()
        ending = steering.answered(reply.answers, output=reply.output, last_word=reply.last_word)
        if self._breakers and isinstance(ending, Release) and (shut := (yield from self._take_probes(reply))):
            steering.can_ask_again = yield from self._may_wait()
            return steering.answered(reply.answers, output=reply.output, last_word=reply.last_word, others=shut)
        return ending

    def _take_probes(self, reply: Answered) -> Generator[Command, Any, Sequence[Verdict]]:
        """The verdicts on those open circuits of an answer whose probe another run has."""
        opened = {breaker.circuit for breaker in self._breakers.values() if breaker.is_open}
        if not opened or not (circuits := opened.intersection(map(circuit, reply.answers[0].calls))):
            return ()
        shut: Sequence[Breaker] = yield commands.TakeProbes(circuits, self.position.run.id)
        self._breakers = {**self._breakers, **{breaker.circuit: breaker for breaker in shut}}
        return [verdict for breaker in shut if (verdict := breaker.verdict(self._now, None, self.policy))]

    def _opinion_on_loop(self, planned: Answer) -> Generator[Command, Any, Opinion]:
        summary = self._summary()
        return (
            yield from self._opinion(
                about_loop(summary, planned, self.steering.weighing.repetition) if summary else None
            )
        )

    def _opinion_at_checkpoint(
        self, checkpoint: Checkpoint, members: Sequence[Member]
    ) -> Generator[Command, Any, Opinion]:
        briefs = sum(bool(member.brief.task) for member in members if member.is_subagent)
        if not (summary := self._summary()) or (checkpoint.reason is Reason.SUBAGENTS and briefs < MIN_SHOWN):
            return Opinion.NOT_ASKED
        whole_task = [each.brief.task for each in members if each.brief.task and not each.is_subagent][-1:]
        summary = replace(summary, tasks=[*whole_task, *summary.tasks]) if self._request.agent else summary
        return (yield from self._opinion(about_checkpoint(summary, checkpoint.reached, members)))

    def _opinion(self, question: str | None) -> Generator[Command, Any, Opinion]:
        if question is None:
            return Opinion.NOT_ASKED
        if not (yield from self._may_wait()):
            return Opinion.FAILED
        opinion: Opinion = yield commands.GetOpinion(question, self.policy.opinion)
        return opinion

    def _summary(self) -> RunSummary | None:
        """None where no opinion can be asked for."""
        if not self.policy.opinion.enabled:
            return None
        evidence, history = self.steering.evidence, self._request.history()
        items = steps_of(history, self.position.uses_tools)
        opening, steps = evidence.task if self._request.chained else opening_of(history), self._steps_in(items)
        # The provider holds a chained history, so its text is known only to the process that relayed it.
        if self._request.chained and not (opening and len(steps) >= min(MIN_SHOWN, len(evidence.latest))):
            return None
        latest = [item.text for item in items if isinstance(item, Task)][-1:]
        return RunSummary(
            list(dict.fromkeys(filter(None, (opening, *latest)))) or ["(not known)"], steps, evidence.latest
        )

    def _find_fold(self) -> Fold | None:
        if not (self.policy.fold and self._request.traits.can_fold) or self._is_rebuilt:
            return None
        if self._request.chained:
            return fold_of_chain(self.recent, self.steering.evidence.latest)
        return fold_of_history(self._request.history(), self.policy, uses_tools=self.position.uses_tools)

    def _steps_in(self, items: Sequence[Task | Step]) -> list[Step]:
        """`items` are those of the whole history."""
        return list(self.recent) if self._history_omits_steps else _as_steps(items)

    def _estimate(self, stronger: RescueModel | None = None) -> CostEstimate:
        """Each model has a cache of its own, so the first request after a switch finds nothing there."""
        before = self.before if self.before.by_rescue == bool(stronger) else replace(self.before, cached=0)
        priced = stronger or self._request
        return estimate_of(self._request, before, self.position, self.policy, priced.prices, priced.cache_saving)


def _as_steps(items: Sequence[Task | Step]) -> list[Step]:
    """A message that follows an answer makes a step with it."""
    return [
        item if isinstance(item, Step) else item.as_step() for item in items if isinstance(item, Step) or item.after
    ]
