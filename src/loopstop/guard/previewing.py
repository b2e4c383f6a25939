"""Works out the `Preview` of an observed turn. Where one pass cannot tell, it widens the range of what is saved."""

from math import ceil

from msgspec.structs import replace

from loopstop.guard.confirmation import LONG_LEASH
from loopstop.guard.guard import Guard
from loopstop.guard.lineage.stored import Bridge
from loopstop.guard.overhead import lacks_opinion, overhead_of
from loopstop.guard.plays import AFTER_STOP, EVERY_PLAY, HARSH_PLAYS, Overhead, Preview
from loopstop.guard.policy import Scope
from loopstop.guard.progress.assessments import ConfirmedBy
from loopstop.guard.records import ENDINGS, Action
from loopstop.guard.spending.budgets import Account, allow
from loopstop.guard.spending.spend import NOTHING, Spend, Usage
from loopstop.guard.verdicts import Reason, State, Verdict

STRIKING = 6  # steps of a confirmed loop, within which even its smallest strikes end it


def preview_of(guard: Guard, usage: Usage, spend: Spend) -> Preview | None:
    """None while enforcing would have changed nothing."""
    position, steering, before = guard.position, guard.steering, _inherited(guard)
    given, prompt = steering.weighing.given, usage.input or guard.estimate.prompt
    is_stopped = before.skipped in (AFTER_STOP, EVERY_PLAY)
    is_stopped |= State.STOPPED in (position.run_state.state, *(each.state for each in given))
    may_close = steering.action is Action.FINISH or _may_be_over_budget(guard, before.interrupted)
    # A model that heeds a notice may give up at once.
    is_acting = steering.run_state.state is not State.HEALTHY or steering.action is Action.REFUSAL
    may_end = is_stopped or before.may_end or may_close or is_acting or lacks_opinion(guard)
    if not (may_end or guard.before.preview or steering.told.notices):
        return None

    # Such a message would have begun another run after the stop.
    is_reopened = bool(position.said) and (position.uses_tools or position.is_chat) and not position.side
    # A model that gets out of its loop by itself might have done so at the first refusal, and never been stopped.
    has_recovered = before.ends_as_loop and any(each.is_content for each in guard.assessments)
    has_ended = before.must_end and not (is_reopened or has_recovered)
    is_saved = has_ended and is_stopped and not position.side
    skipped = EVERY_PLAY if is_saved else AFTER_STOP if is_stopped else HARSH_PLAYS if may_end else 0
    overhead = overhead_of(guard, before.overhead, prompt, usage.output, may_close=may_close)

    budget = next((each for each in given if each.left is not None), None)
    is_runs_own = budget is not None and budget.scope is Scope.RUN
    is_over_budget = budget is not None and is_runs_own and budget.state >= State.FINISHING
    is_over_budget &= not before.ends_as_loop  # the steps that are saved already leave room under it
    new_work = before.new_work + sum(each.is_new_work for each in guard.assessments) if may_end else 0
    ends_as_loop = not is_over_budget and _ends_whatever_is_said(guard, new_work)
    return Preview(
        skipped=skipped,
        # After a stop by its own budget a run is over, but a chat goes on, and is turned away at each message.
        used_up=_used_up(budget, spend) if budget and (position.is_chat or not is_runs_own) else None,
        surplus=min(before.surplus + _new_surplus(guard, prompt, may_end=may_end), prompt),
        may_end=may_end,
        must_end=has_ended or is_over_budget or ends_as_loop,
        new_work=new_work,
        has_message=bool(position.said),
        overhead=Overhead(notices=before.overhead.notices) if is_saved else overhead,
        interrupted=before.interrupted,
        ends_as_loop=ends_as_loop or before.ends_as_loop,
    )


def preview_of_refusal(verdict: Verdict) -> Preview:
    """For a request outside any run."""
    return Preview(AFTER_STOP, _used_up(verdict, NOTHING))


def _inherited(guard: Guard) -> Preview:
    """The last turn's preview. A new task keeps only what is still in its prompt, and a summary removes that."""
    position, previous, before = guard.position, guard.linked.previous, guard.before.preview
    if not (previous and before):
        return Preview()
    if previous.bridge is Bridge.SUMMARY:
        before = replace(before, surplus=0, overhead=replace(before.overhead, notices=0))
    if not (position.starts_task or (guard.before.is_branch and not previous.bridge)):
        return before
    is_interrupted = position.said and before.may_end and not before.must_end
    return Preview(
        surplus=before.surplus,
        overhead=Overhead(notices=before.overhead.notices),
        interrupted=guard.before.spent + (before.interrupted or NOTHING) if is_interrupted else None,
    )


def _may_be_over_budget(guard: Guard, interrupted: Spend | None) -> bool:
    if interrupted is None:
        return False
    account = Account(Scope.RUN, guard.policy.run, interrupted + guard.position.run.spend)
    return allow([account], guard.estimate).verdict is not None


def _used_up(verdict: Verdict, spend: Spend) -> Scope | None:
    """A low estimate lets one request overshoot a budget, so a request like this one has to be beyond it already."""
    overshoot = {Reason.TOKENS: spend.tokens, Reason.DOLLARS: spend.money}.get(verdict.reason, 0)
    is_beyond = verdict.state is State.STOPPED and verdict.left is not None and verdict.left <= -overshoot
    return verdict.scope if is_beyond else None


def _new_surplus(guard: Guard, prompt: int, *, may_end: bool) -> int:
    """Skipped steps stay in the history, so they also make the later tasks of a conversation dearer."""
    if not guard.linked.previous:
        return 0
    follows_skipped = guard.before.preview and guard.before.preview.may_end
    steps = 1 if follows_skipped else ceil(guard.steering.weighing.repetition) if may_end else 0
    return steps * max(prompt - guard.before.prompt, 0)


def _ends_whatever_is_said(guard: Guard, new_work: int) -> bool:
    """After WORKING the leash is longer, and new work hardly counts towards it. A rescue may get a run anywhere."""
    steering = guard.steering
    if guard.policy.rescue.model:
        return False
    if steering.action in ENDINGS and steering.confirmed_by not in (ConfirmedBy.NONE, ConfirmedBy.LEASH):
        return True
    suspicions = steering.weighing.suspicions
    return any(each.repetition - new_work >= max(each.leash, LONG_LEASH) + STRIKING for each in suspicions)
