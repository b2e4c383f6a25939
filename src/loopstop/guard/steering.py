"""Steers one turn, once the run's new steps are in its evidence: what to ask for, and what to do with the answer.

    decide      -> Ask | Synthesize | Fail | Again
    is_cut      -> whether to cut the answer, while it arrives
    interrupted -> Synthesize
    wants_opinion, read_declaration                              once the answer is whole
    answered    -> Release | Substitute | Synthesize | Again     after Again, decide once more
    failed      -> Release | Synthesize | Again

Afterwards `run_state`, `action`, `told`, `weighing` and `rescue` say what was decided.
"""

from collections.abc import Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from loopstop.guard.commands import AllowedTools, Ask, Fail, Failed, Fallback, Release, Substitute, Synthesize
from loopstop.guard.evidence import Evidence
from loopstop.guard.fallbacks import next_fallback
from loopstop.guard.folding import Fold
from loopstop.guard.history.fingerprints import call_keys
from loopstop.guard.history.steps import Answer
from loopstop.guard.ladder import RunState, climb, highest
from loopstop.guard.policy import Policy, Scope
from loopstop.guard.progress.assessments import ConfirmedBy
from loopstop.guard.records import Action
from loopstop.guard.rescue import Rescue, RescueEnd, confirms_loop
from loopstop.guard.spending.budgets import Allowance, Cap
from loopstop.guard.told import Told
from loopstop.guard.verdicts import BUDGET_REASONS, Finding, Reason, State, Verdict
from loopstop.guard.weighing import Weighing
from loopstop.guard.wording import notices, partial

MAX_REFUSALS = 3
CHECK_EVERY = 1_000  # characters of a stream between two looks by the signals
# With this much room an answer is left unlimited: few are longer, and a limit above the model's own is rejected.
ROOMY_OUTPUT = 32_000


class RequestTraits(Struct, frozen=True):
    """What matters about the request itself."""

    has_tools: bool = True
    has_work: bool = True  # there are steps behind it that a partial answer could report
    streamed: bool = False
    can_trim: bool = True
    can_fold: bool = True  # each of its messages can be left out by itself
    has_terminal: bool = False  # the agent has a finishing tool of its own; only set where `finish` could be added
    had_finish: bool | None = None  # whether the conversation's earlier requests got `finish`, if that is known
    given_up: frozenset[Fallback] = frozenset()  # what this upstream is known to reject
    holds_tools: bool = False  # the provider keeps the tools, so a request that continues this one declares none
    kept: bool = False  # the provider keeps the answer whatever we do, so it is never discarded or cut
    side: bool = False  # a title or a summary: only a verdict of STOPPED touches it
    has_free_text: Callable[[], bool] = lambda: True  # the answer is not forced to be a call, or to meet a schema


class Again(Struct, frozen=True):
    """Discard any answer, reserve for the model whose turn it is, and decide again."""


class Steering:
    def __init__(
        self,
        policy: Policy,
        evidence: Evidence,
        run_state: RunState,
        traits: RequestTraits,
        rescue: Rescue | None = None,
        find_fold: Callable[[], Fold | None] = lambda: None,
    ) -> None:
        self.evidence = evidence
        self.run_state = run_state
        self.action = Action.PASS
        self.told = Told(find_fold)
        self.refusals = 0
        self.weighing = Weighing(policy, evidence, is_side=traits.side)
        self.scope: Scope | None = None  # of the budget that ended the run, if one did
        self.given_up = traits.given_up
        self.rescue = rescue  # None where no rescue is possible
        self.can_ask_again = True  # the client has time for another answer
        # Where the upstream takes no notice, nothing is refused and no closing answer is asked for.
        self._can_tell = not self.given_up or Fallback.NOTICES not in self.given_up
        self._has_contract_always = policy.contract == "always" and traits.has_tools and not traits.side
        self._policy = policy
        self._traits = traits
        self._allowance = Allowance()
        self._ask = Ask()
        self._discarded: tuple[Answer, Verdict] | None = None  # with the first objection to it
        self._has_told_rescue = False
        self._is_fold_accepted = False  # the provider has answered under it, so a later error has another cause
        self._has_dropped_fold = False  # the latest answer was given under it, and so cannot be used
        self._check_at = CHECK_EVERY

    @property
    def is_barred(self) -> bool:
        """Whether what ended the run would also turn away a new one."""
        return self.scope not in (None, Scope.RUN) or any(verdict.is_final for verdict in self.weighing.given)

    @property
    def confirmed_by(self) -> ConfirmedBy:
        """What lets the guard warn of a loop, refuse its calls or end it."""
        if self.evidence.confirmation.by and self.weighing.suspicions:
            return self.evidence.confirmation.by
        is_acting = self.refusals or self.run_state.state >= State.WARNED
        is_loop = not (self.scope or self.is_barred or self.run_state.reason in BUDGET_REASONS)
        return ConfirmedBy.RULE if is_acting and is_loop else ConfirmedBy.NONE

    def decide(self, allowance: Allowance, others: Sequence[Verdict] = ()) -> Ask | Synthesize | Fail | Again:
        """The budgets have been weighed. `others` are the verdicts of breakers and of the session."""
        if self._discarded:
            self._count_refusal(*self._discarded)
        self._allowance = allowance
        self.weighing.set_verdicts([*others, *self.evidence.verdicts(self._policy), *filter(None, [allowance.verdict])])
        if self.rescue:
            self._review_rescue(self.rescue)
            if self.rescue.is_active != self.rescue.is_reserved:
                return Again()
        before = self.run_state
        if self.weighing.verdicts or before.state:
            self._climb(self.weighing.verdicts)
        if self.run_state.state >= (State.STOPPED if self._can_tell else State.FINISHING):
            self.told.clear()
            stop = self.stop()
            return stop if self._traits.has_work else Fail(self.run_state.finding)
        may_tell = self.weighing.verdicts or self.run_state.state or self.evidence.confirmation.offers.is_due
        if self._can_tell and (may_tell or self._has_contract_always):
            self._tell(before)
        if self.rescue and self.rescue.is_active:
            self.action = Action.RESCUE
        self._ask = self._asking()
        return self._ask

    def is_cut(self, output: int, written: int, tail: Callable[[int], str]) -> bool:
        """A stream has brought `output` tokens so far, in `written` characters."""
        if self._traits.kept:
            return False
        if output > self._allowance.output.amount:
            self.stop(_exceeded(self._allowance.output))
        elif written >= self._check_at and not (self._traits.side or self._policy.only_steers):
            self._check_at = written + CHECK_EVERY
            if verdict := self.evidence.verdict_on_stream(written, tail, self._policy):
                self.stop(verdict)
        return self.run_state.state is State.STOPPED

    def interrupted(self) -> Synthesize:
        """The answer was cut, or else met its deadline."""
        return self.stop(None if self.run_state.state is State.STOPPED else _exceeded(self._allowance.seconds))

    def wants_opinion(self, answer: Answer, *, last_word: bool) -> bool:
        if not self.weighing.suspicions or self.run_state.state >= State.FINISHING or (last_word and answer.calls):
            return False
        if self.told.has_offered and not self._policy.opinion.enabled and self.weighing.takes_declarations:
            return False
        goes_on = bool(answer.calls) or not (self._traits.has_tools and answer.text)
        return self.weighing.wants_opinion(answer, goes_on=goes_on)

    def read_declaration(self, answer: Answer) -> None:
        """Call it with each whole answer, after any opinion, since that outranks a declaration."""
        has_offered, self.told.has_offered = self.told.has_offered, False
        if not has_offered or self.run_state.state >= State.FINISHING:
            return
        if self.weighing.add_answer_to_offer(answer) and self.told.fold and answer.calls:
            self.told.unfold_without_notices()
            self._has_dropped_fold = True

    def objects_to(self, answers: Sequence[Answer]) -> bool:
        return bool(self.weighing.verdicts and self._objections(answers, ()))

    def answered(
        self, answers: Sequence[Answer], *, output: int = 0, last_word: bool = False, others: Sequence[Verdict] = ()
    ) -> Release | Substitute | Synthesize | Again:
        """The answer is whole. `last_word` says that it ends the run in the agent's own way."""
        answer, traits = answers[0], self._traits
        self._is_fold_accepted = self._ask.fold is not None
        if self._has_dropped_fold:
            self._has_dropped_fold = False
            return Again()
        if self.rescue and self._ask.model and not others:  # with `others`, this answer has been counted already
            if not (answer.calls or answer.text.strip()):  # it has spent the client's output limit on reasoning
                return self._give_up_rescue()
            self.rescue.count_step()
        if self._ask.max_output is not None and output >= self._ask.max_output and not traits.kept:
            acts = not traits.has_tools and partial.is_another_action(answer.text, acts_in_text=True)
            return replace(self.stop(_exceeded(self._allowance.output)), text="" if acts else answer.text.strip())
        if self.run_state.state is State.FINISHING:
            return self._close(answer, last_word)
        if self._ask.add_finish and any(call.tool == notices.FINISH_TOOL for call in answer.calls):
            return _finish_freely(answer)
        if not answer.calls or last_word or traits.kept or traits.side or self.run_state.state is State.STOPPED:
            return Release()
        if len(answer.calls) > self._allowance.tool_calls.amount:
            return self.stop(_exceeded(self._allowance.tool_calls))
        if (
            self.can_ask_again
            and (self.weighing.verdicts or others)
            and (objections := self._objections(answers, others))
        ):
            self._refuse(answer, objections)
            return Again()
        return Release(self.evidence.delay(answer, self._policy))

    def failed(self, failed: Failed) -> Release | Synthesize | Again:
        fallback = next_fallback(replace(self._ask, fold=None) if self._is_fold_accepted else self._ask, failed)
        if fallback is None:
            return self.stop() if self.run_state.state is State.FINISHING else Release()
        if fallback is Fallback.RESCUE:
            return self._give_up_rescue()
        self.given_up |= {fallback}
        self.told.has_offered &= fallback is not Fallback.EVERYTHING
        if fallback is Fallback.FOLD:
            self.told.unfold_with_notices()
        if fallback is Fallback.NOTICES:
            self._can_tell = False
            self.told.clear()
            self._reset_action()
        return Again()

    def stop(self, verdict: Verdict | None = None, action: Action = Action.STOP) -> Synthesize:
        """End the run, for this verdict or for the one that it is finishing for."""
        if verdict:
            self._climb([verdict])
        self.run_state, self.action = replace(self.run_state, state=State.STOPPED), action
        return Synthesize(partial.mark(self.run_state.finding))

    def _refuse(self, answer: Answer, objections: Sequence[Verdict]) -> None:
        """The run's own model gets the fold first. If it keeps to its call even so, a rescue may begin."""
        self.action, self._discarded = Action.REFUSAL, (answer, objections[0])
        with_offer = all(each.suspicion for each in objections) and self._could_declare()
        notice = notices.refusal([call.tool for call in answer.calls], objections, with_offer=with_offer)
        # The model has to hear that a tool is down, and a fold's notice would not say so.
        is_first_fold = not self.told.fold and all(each.reason is not Reason.BREAKER for each in objections)
        if is_first_fold:
            self.told.add_or_fold(notice)
        else:
            self.told.add(notice)
        if self.rescue and not (is_first_fold and self.told.fold):
            self.rescue.begin()
            self.action = Action.RESCUE if self.rescue.has_begun else self.action

    def _review_rescue(self, rescue: Rescue) -> None:
        latest = self.evidence.latest
        has_moved = bool(latest) and latest[-1].can_end_loop and not (rescue.has_begun or self.refusals)
        is_stopping = any(each.state is State.STOPPED for each in self.weighing.verdicts)
        is_ending = self.run_state.state >= State.FINISHING or is_stopping
        if not is_ending and self._is_time_for_rescue():
            rescue.begin()
        rescue.review(self.weighing.verdicts, self._allowance, has_moved=has_moved, is_ending=is_ending)
        self.weighing.verdicts = rescue.softened(self.weighing.verdicts)
        if self.action is Action.RESCUE and not rescue.is_active:
            self._reset_action()

    def _is_time_for_rescue(self) -> bool:
        """While a confirmed loop is only warned of, the run's own model is to have the fold first."""
        if not (states := [verdict.state for verdict in self.weighing.verdicts if confirms_loop(verdict)]):
            return False
        can_refuse = (
            self._traits.has_tools and self._can_tell and any(verdict.futile for verdict in self.weighing.verdicts)
        )
        return max(states) is State.FINISHING or not (can_refuse and self.told.possible_fold)

    def _give_up_rescue(self) -> Again:
        assert self.rescue
        self.rescue.give_up(RescueEnd.PROVIDER)
        return Again()

    def _reset_action(self) -> None:
        self.action = Action.REFUSAL if self.refusals else Action.NOTICE if self.told.notices else Action.PASS

    def _climb(self, verdicts: list[Verdict]) -> None:
        self.run_state = climb(self.run_state, verdicts)
        if (cause := highest(verdicts)) and cause.reason is self.run_state.reason:
            self.scope = cause.scope

    def _tell(self, before: RunState) -> None:
        """Add the notices that the new state calls for."""
        run_state = self.run_state
        if run_state.state is State.FINISHING:
            if before.state is not State.FINISHING:
                self.told.add(notices.closing(run_state.finding))
            self.action = Action.FINISH
            return
        if self.rescue and self.rescue.has_begun and not self._has_told_rescue:
            self._has_told_rescue = True
            causes = [verdict for verdict in self.weighing.verdicts if verdict.state and not verdict.scope]
            self.told.add_or_fold(notices.rescue(causes))
            return
        if self.refusals:  # a refusal has its own notice
            return
        news, offers = list(filter(before.is_news, self.weighing.verdicts)), self.evidence.confirmation.offers
        is_unconfirmed = not self.evidence.confirmation.by
        is_offer_due = offers.is_due and is_unconfirmed and not self.told.notices and self._could_declare()
        if is_offer_due:
            news = [each for each in self.weighing.verdicts if each.suspicion or each in news]
        elif offers.quiet_steps and self.weighing.takes_declarations:
            news = [each for each in news if not each.may_be_meant]
        with_contract = not run_state.contract and (
            self._has_contract_always or any(each.state is State.WARNED for each in news)
        )
        if news or is_offer_due:
            with_offer = self._traits.has_free_text() if is_unconfirmed else self._could_declare()
            self.told.add(notices.steering(news, with_contract=with_contract, with_offer=with_offer))
        elif with_contract:
            self.told.add(notices.contract())
        else:
            return
        self.run_state = replace(run_state, contract=run_state.contract or with_contract)
        if self.action is Action.PASS:
            self.action = Action.NOTICE

    def _could_declare(self) -> bool:
        return self.weighing.takes_declarations and self._traits.has_free_text()

    def _asking(self) -> Ask:
        traits, allowance = self._traits, self._allowance
        finishing = self.run_state.state is State.FINISHING
        tools = AllowedTools.OWN
        if finishing and traits.has_tools and not allowance.needs_cache:
            can_trim = traits.can_trim and Fallback.TRIMMED_TOOLS not in self.given_up
            tools = AllowedTools.ONLY_FINISH if can_trim else AllowedTools.NONE
        # Thinking may be signed with the tools, so a conversation has `finish` in all its requests or in none.
        wants_finish = self._has_contract_always and not traits.has_terminal and not traits.kept
        always = traits.has_tools and (wants_finish if traits.had_finish is None else traits.had_finish)
        suspect = bool(self.weighing.verdicts) and self._may_refuse()
        tight = allowance.output.amount < ROOMY_OUTPUT
        limited = tight and Fallback.OUTPUT_LIMIT not in self.given_up and (traits.kept or not traits.streamed)
        stronger = self.rescue.model if self.rescue and self.rescue.is_active else None
        return Ask(
            model=stronger.name if stronger else None,
            notices=self.told.texts if self.told.notices else (),
            fold=self.told.fold,
            given_up=self.given_up,
            tools=tools,
            add_finish=always and tools is not AllowedTools.ONLY_FINISH,
            hold=finishing or bool(stronger) or (suspect and traits.has_tools and not traits.kept),
            max_output=max(1, int(allowance.output.amount)) if limited else None,
            seconds=allowance.seconds.amount if allowance.seconds.bound and not traits.kept else None,
            tight=tight,
        )

    def _may_refuse(self) -> bool:
        has_objection = any(verdict.futile or verdict.reason is Reason.BREAKER for verdict in self.weighing.verdicts)
        return has_objection or (self._policy.opinion.enabled and bool(self.weighing.worth_an_opinion()))

    def _objections(self, answers: Sequence[Answer], others: Sequence[Verdict]) -> list[Verdict]:
        """The verdicts against an answer that plans only futile calls; none against any other."""
        verdicts = [
            verdict for verdict in (*self.weighing.verdicts, *map(self.weighing.confirmed, others)) if verdict.futile
        ]
        if not (verdicts and self._traits.has_tools and self._can_tell and all(answer.calls for answer in answers)):
            return []
        objections: list[Verdict] = []
        for call in (call for answer in answers for call in answer.calls):
            against = [verdict for verdict in verdicts if verdict.futile & call_keys(call)]
            settings = self._policy.for_call(call)
            if not settings.breaker.outages:  # other calls may have opened a breaker that is off for this one
                against = [verdict for verdict in against if verdict.reason is not Reason.BREAKER]
            if not against or settings.exempt:
                return []
            objections += against
        return objections

    def _count_refusal(self, answer: Answer, objection: Verdict) -> None:
        # Our changes are tried again, since the refusal needs its notice.
        self._discarded, self.given_up = None, self.given_up - {Fallback.EVERYTHING}
        self.refusals += 1
        self.weighing.add_refusal(answer)
        # The refusal under the fold does not count against the rescuer.
        was_folded_first = bool(self.told.fold and self.rescue and self.rescue.is_active)
        if self.refusals >= MAX_REFUSALS + was_folded_first:
            facts = {"cause": objection.finding, "times": self.refusals}
            finding = Finding("{cause} The model asked for the same again {times} times.", facts)
            self._climb([Verdict(objection.reason, State.FINISHING, finding)])
            self.told.add(notices.closing(self.run_state.finding))

    def _close(self, answer: Answer, last_word: bool) -> Synthesize | Release:
        """Use the model's closing answer, if that is what it gave."""
        has_tools = self._traits.has_tools
        if self._traits.kept and (answer.calls or not answer.text):
            self.stop(action=Action.FINISH)
            return Release()
        text = partial.finish_text(answer) or ("" if answer.calls else answer.text.strip())
        if last_word and (answer.calls or not has_tools):
            return replace(self.stop(action=Action.FINISH), text=text, closing=answer)
        if not text or (not answer.calls and partial.is_another_action(text, acts_in_text=not has_tools)):
            return self.stop()
        return replace(self.stop(action=Action.FINISH), text=text, closing=Answer(text))


def _finish_freely(answer: Answer) -> Substitute | Synthesize:
    """The model called a `finish` that the client does not know."""
    if own := tuple(call for call in answer.calls if call.tool != notices.FINISH_TOOL):
        return Substitute(Answer(answer.text, own))
    text = partial.finish_text(answer) or answer.text
    return Synthesize("", text, Answer(text))


def _exceeded(cap: Cap) -> Verdict:
    assert cap.bound, "only a limit can be exceeded"
    return (cap.bound if cap.bound.reason is Reason.TOOL_CALLS else replace(cap.bound, left=0)).verdict()
