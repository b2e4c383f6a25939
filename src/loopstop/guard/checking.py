"""Takes one request through the checkpoints of its run, or of the tree that its run belongs to."""

from collections.abc import Callable, Generator, Sequence
from typing import Any

from msgspec.structs import replace

from loopstop.guard.commands import ClaimCheckpoint, Command, FindTree
from loopstop.guard.lineage.linking import Linked
from loopstop.guard.lineage.position import PAUSE, RunPosition
from loopstop.guard.lineage.stored import Continuation, Match
from loopstop.guard.policy import Policy
from loopstop.guard.progress.assessments import Opinion
from loopstop.guard.spending.checkpoints import Checkpoint, Tree, due, is_mostly_progress, verdict_of
from loopstop.guard.spending.spend import Spend
from loopstop.guard.subagents import Member, only_delegate, progress_of
from loopstop.guard.verdicts import Reason, Verdict

AskOpinion = Callable[[Checkpoint, Sequence[Member]], Generator[Command, Any, Opinion]]


class Checking:
    """Afterwards `tree`, `checkpoint` and `is_new_subagent` say what is to be stored."""

    def __init__(self, policy: Policy, linked: Linked, position: RunPosition, credit: Spend | None) -> None:
        """`credit` is what the run has spent that does not count, as negative amounts."""
        run, previous = position.run, linked.previous
        root = run.tree or (_inherited_root(linked, previous) if previous and previous.link.run.tree else 0)
        self.tree = Tree(root, run.spend + credit if credit else run.spend, run.passed)
        self.checkpoint: Checkpoint | None = None  # the one that this request has decided
        self.is_new_subagent = False
        self._policy, self._linked, self._position = policy, linked, position

    @property
    def is_needed(self) -> bool:
        """False for most requests."""
        return bool(self.tree.root or self._linked.request.agent or due(self.tree, self._policy))

    def verdict(self, were_progress: Sequence[int], ask: AskOpinion) -> Generator[Command, Any, Verdict | None]:
        """`were_progress` is about the run's own steps."""
        yield from self._find_tree()
        if not self.tree.reason and (checkpoint := due(self.tree, self._policy)):
            yield from self._decide(checkpoint, were_progress, ask)
        tree = self.tree
        return verdict_of(tree.reason, tree.finding, has_work=self._position.has_work) if tree.reason else None

    def _find_tree(self) -> Generator[Command, Any, None]:
        request, root = self._linked.request, self.tree.root
        if not (root or (request.agent and request.traits.has_tools)):
            return
        sessions = (*filter(None, [request.parent_session]), self._position.session.id)
        found = yield FindTree(root, sessions)
        if found and found.reason and root and request.agent and not self._position.run.tree:
            # It has a new task, which may come from a run that a person has begun since its tree failed.
            found = yield FindTree(0, sessions)
        if found:
            self.tree, self.is_new_subagent = found, found.root != root

    def _decide(
        self, checkpoint: Checkpoint, were_progress: Sequence[int], ask: AskOpinion
    ) -> Generator[Command, Any, None]:
        tree, passed = self.tree, self.tree.passed | {checkpoint.reason: checkpoint.number}
        members: Sequence[Member] | None = (yield ClaimCheckpoint(tree, passed)) if tree.root else ()
        if members is None:
            return
        if tree.root:
            counted = [each for each in members if each.is_subagent or checkpoint.reason is not Reason.SUBAGENTS]
            were_progress = progress_of(counted)
        opinion = Opinion.NONE if checkpoint.is_final else (yield from ask(checkpoint, members))
        if checkpoint.is_final or opinion in (Opinion.WORKING, Opinion.STUCK):
            is_passed, only_delegates = opinion is Opinion.WORKING, False
        else:
            only_delegates = only_delegate(members)
            is_passed = is_mostly_progress(were_progress) and not only_delegates
        self.checkpoint = replace(checkpoint, opinion=opinion, is_passed=is_passed, only_delegates=only_delegates)
        self.tree = replace(tree, passed=passed)
        if not is_passed:
            self.tree = replace(tree, reason=checkpoint.reason, finding=self.checkpoint.finding)


def _inherited_root(linked: Linked, previous: Match) -> int:
    """A new run stays in the tree of the one before, unless a person has begun it or it is a new sub-agent's."""
    request, earlier = linked.request, previous.link
    if earlier.state.agent != request.agent:
        return 0
    is_soon = linked.matcher.now - earlier.run.last_at < PAUSE
    stays = is_soon if request.agent else request.is_automatic(previous.continuation is Continuation.FIRST)
    return earlier.run.tree if stays else 0
