"""Works out the `Preview` of an observed turn. Where one pass cannot tell, it widens the range of what is saved."""

from math import ceil

from loopstop.guard.confirmation import LONG_LEASH
from loopstop.guard.guard import Guard
from loopstop.guard.lineage.stored import Bridge
from loopstop.guard.plays import AFTER_STOP, EVERY_PLAY, HARSH_PLAYS, Play, Preview
from loopstop.guard.policy import Scope
from loopstop.guard.progress.assessments import ConfirmedBy, Opinion
from loopstop.guard.records import ENDINGS, Action
from loopstop.guard.verdicts import State, Verdict

STRIKING = 6  # steps of a confirmed loop, within which even its smallest strikes end it

_NO_ANSWER = (Opinion.NOT_ASKED, Opinion.FAILED)


def preview_of(guard: Guard, prompt: int) -> Preview | None:
    """None while enforcing would have changed nothing. `prompt` is in tokens."""
    position, steering, previous = guard.position, guard.steering, guard.linked.previous
    is_new_task = position.starts_task or (guard.before.is_branch and previous and not previous.bridge)
    before = (None if is_new_task else guard.before.preview) or Preview()
    given, was_stopped = steering.weighing.given, position.run_state.state is State.STOPPED
    is_stopped = was_stopped or before.skipped & Play.ASSUMED or any(each.state is State.STOPPED for each in given)
    may_end = bool(is_stopped or before.may_end or _may_end(guard))
    surplus = _surplus(guard, prompt, may_end=may_end)
    if not may_end:
        return Preview(surplus=surplus) if surplus else None

    # The closing answer and the refusals before it are paid for, so the step after a stop is not surely saved.
    follows_closing = was_stopped and not before.skipped & Play.ASSUMED
    # Such a message would have begun another run after the stop.
    is_reopened = bool(position.said) and (position.uses_tools or position.is_chat) and not position.side
    has_ended = before.must_end and not is_reopened
    if is_stopped:
        skipped = EVERY_PLAY if has_ended and not (follows_closing or position.side) else AFTER_STOP
    else:  # the answer of the turn that ends a run may be cut, or never asked for
        skipped = HARSH_PLAYS if before.may_end or steering.action in ENDINGS else 0

    budget = next((each for each in given if each.left is not None), None)
    is_runs_own = budget is not None and budget.scope is Scope.RUN
    # After a stop by its own budget a run is over, but a chat goes on, and is turned away at each message.
    used_up = _used_up(budget) if budget and not follows_closing and (position.is_chat or not is_runs_own) else None
    new_work = before.new_work + sum(each.is_new_work for each in guard.assessments)
    is_over_budget = budget is not None and is_runs_own and budget.state >= State.FINISHING
    must_end = has_ended or is_over_budget or _ends_whatever_is_said(guard, new_work)
    return Preview(skipped, used_up, surplus, may_end, must_end, new_work, bool(position.said))


def preview_of_refusal(verdict: Verdict) -> Preview:
    """For a request outside any run."""
    return Preview(AFTER_STOP, _used_up(verdict))


def _used_up(verdict: Verdict) -> Scope | None:
    return verdict.scope if verdict.state is State.STOPPED and verdict.left is not None and verdict.left <= 0 else None


def _surplus(guard: Guard, prompt: int, *, may_end: bool) -> int:
    """Skipped steps stay in the history, so they also make the later tasks of a conversation dearer."""
    before, previous = guard.before.preview or Preview(), guard.linked.previous
    if not previous or previous.bridge is Bridge.SUMMARY:
        return 0
    new_steps = 1 if before.may_end else ceil(guard.steering.weighing.repetition) if may_end else 0
    return min(before.surplus + new_steps * max(prompt - guard.before.prompt, 0), prompt)


def _may_end(guard: Guard) -> bool:
    """Whether an opinion or a missed offer could have ended the run here, or the refusals of a stubborn model."""
    steering, checkpoint = guard.steering, guard.checking.checkpoint
    lacks_opinion = steering.weighing.opinion in _NO_ANSWER or bool(checkpoint and checkpoint.opinion in _NO_ANSWER)
    # A suspicion is enough where offers decide, or where it has outlasted a missing opinion and a short message.
    is_enough = guard.policy.opinion.declaration or steering.evidence.confirmation.offers.lacks_opinion
    is_acting = steering.run_state.state >= State.WARNED or steering.action is Action.REFUSAL
    return lacks_opinion or is_acting or (is_enough and bool(steering.weighing.suspicions))


def _ends_whatever_is_said(guard: Guard, new_work: int) -> bool:
    """After WORKING the leash is longer, and new work hardly counts towards it. A rescue may get a run anywhere."""
    steering = guard.steering
    if guard.policy.rescue.model:
        return False
    if steering.action in ENDINGS and steering.confirmed_by not in (ConfirmedBy.NONE, ConfirmedBy.LEASH):
        return True
    suspicions = steering.weighing.suspicions
    return any(each.repetition - new_work >= max(each.leash, LONG_LEASH) + STRIKING for each in suspicions)
