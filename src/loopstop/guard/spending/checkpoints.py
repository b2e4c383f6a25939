"""Checkpoints: a default limit does not end a run that is getting somewhere, but grants as much again.

They count a run together with its sub-agents, as one `Tree`. A limit that somebody has set is no checkpoint.
"""

from collections.abc import Sequence

from msgspec import Struct

from loopstop.guard.policy import FINAL_CHECKPOINT, Policy, Scope
from loopstop.guard.progress.assessments import Opinion
from loopstop.guard.spending.budgets import AMOUNTS, SUBJECTS
from loopstop.guard.spending.spend import Spend
from loopstop.guard.verdicts import Finding, Reason, State, Verdict

FIRST_SUBAGENTS = 32  # a checkpoint, as is each doubling
RECENT_STEPS = 64  # that decide without an opinion
CHECKPOINT_REASONS = (Reason.ROUNDS, Reason.TOOL_CALLS, Reason.TOKENS, Reason.TIME, Reason.DOLLARS, Reason.SUBAGENTS)

Passed = dict[Reason, int]  # the number of the latest checkpoint that has been passed, for each limit


class Tree(Struct, frozen=True):
    """A run with the sub-agents that were begun under it."""

    root: int  # the id of that run; 0 while it has no sub-agent
    spend: Spend  # its time is by the clock, so agents that work side by side count once
    passed: Passed
    subagents: int = 0
    reason: Reason = Reason.NONE  # this and `finding`: of the checkpoint that it failed
    finding: str = ""


class Checkpoint(Struct, frozen=True, array_like=True):
    """One that a run has reached, and what came of it. It is stored, so a new field goes last."""

    reason: Reason
    number: int  # from 1
    amount: int | float  # a count must be read back as one
    has_subagents: bool
    opinion: Opinion = Opinion.NONE
    is_passed: bool = False
    only_delegates: bool = False  # that is why it was not passed

    @property
    def reached(self) -> str:
        """Such as "1,000 rounds"."""
        return AMOUNTS[self.reason](self.amount)

    @property
    def is_final(self) -> bool:
        return self.number >= FINAL_CHECKPOINT

    @property
    def finding(self) -> str:
        """For one that was not passed."""
        shared = ", which it shares with its sub-agents," if self.has_subagents else ""
        budget = f"{SUBJECTS[Scope.RUN]} of {self.reached}{'' if self.reason is Reason.SUBAGENTS else shared}"
        if self.is_final:
            return f"{budget} is used up."
        cause = "a second opinion said that the run is stuck"
        if self.only_delegates:
            cause = "its sub-agents mostly hand their tasks on to further sub-agents"
        elif self.opinion is not Opinion.STUCK:
            cause = "most of the recent steps brought nothing new"
        return f"{budget} is used up. It was not renewed, because {cause}."


def due(tree: Tree, policy: Policy) -> Checkpoint | None:
    """One that the tree has reached, and has not passed yet."""
    limits, spend = policy.checkpoints, tree.spend
    for reason, limit, used in (
        (Reason.ROUNDS, limits.rounds, spend.rounds + 1),  # this request may have to be the closing answer
        (Reason.TOOL_CALLS, limits.tool_calls, spend.tool_calls),
        (Reason.TOKENS, limits.tokens, spend.tokens),
        (Reason.TIME, limits.seconds, spend.seconds),
        (Reason.DOLLARS, limits.money if tree.root else None, spend.money),  # for one agent, that limit is final
    ):
        if limit and (number := int(used // limit)) > tree.passed.get(reason, 0):
            return Checkpoint(reason, number, number * limit, bool(tree.root))
    number = (tree.subagents // FIRST_SUBAGENTS).bit_length()
    if number > tree.passed.get(Reason.SUBAGENTS, 0) and "subagents" not in policy.signals_off:
        return Checkpoint(Reason.SUBAGENTS, number, FIRST_SUBAGENTS * 2 ** (number - 1), has_subagents=True)
    return None


def is_mostly_progress(were_progress: Sequence[int]) -> bool:
    """`were_progress` has a flag for each step, the latest last. With no step, nothing speaks against the run."""
    recent = were_progress[-RECENT_STEPS:]
    return 2 * sum(recent) > len(recent) or not recent


def verdict_of(reason: Reason, finding: str, *, has_work: bool) -> Verdict:
    """For each agent of a tree that has failed a checkpoint. One that has only just begun gets an error."""
    state = State.FINISHING if has_work else State.STOPPED
    return Verdict(reason, state, Finding("{finding}", {"finding": finding}), scope=Scope.RUN)
