"""What the agents of a tree have done, for a checkpoint.

An agent that only hands its task on makes progress by its own measure: it reads the same instructions as all the
others, and each brief that it writes is new. So its steps are compared with those of the rest of the tree.
"""

from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from loopstop.guard.history.steps import Step
from loopstop.guard.progress.assessments import Progress, StepAssessment, Trace
from loopstop.guard.progress.words import unpacked

BRIEF_KEPT = 400  # characters at the end of a task; clients put their own instructions first
MIN_BRIEF_WORDS = 6  # a shorter call names a target, and is no brief
BRIEF_SHARE = 0.75  # a call is a brief if this share of its words occurs in the sub-agents' tasks
MIN_DELEGATORS = 16  # a healthy tree has a few agents that only delegate, and at first its workers have done nothing
OWN_WORDS = 8  # in a result, that no other agent has had, show real work even behind a call that reads like a brief


class Brief(Struct, frozen=True):
    """The text of an agent's task and of its latest step. Only the process that relayed them has it."""

    task: str = ""
    step: Step | None = None


class Member(Struct, frozen=True):
    """One run of a tree."""

    run: int
    is_subagent: bool
    task_words: bytes  # their codes
    steps: Sequence[tuple[int, StepAssessment]]  # its latest, each with the id of its turn
    brief: Brief = Brief()


def progress_of(members: Sequence[Member]) -> list[bool]:
    """Whether each step was progress, in the order in which they were taken."""
    steps = sorted((turn, step.counts_at_checkpoint) for member in members for turn, step in member.steps)
    return [was_progress for _, was_progress in steps]


def only_delegate(members: Sequence[Member]) -> bool:
    """Whether more sub-agents have only handed their task on than have done any work of their own.

    Those that were begun before any had handed a task on are the main agent's own. Their workers may not have begun.
    """
    subagents = [member for member in members if member.is_subagent]
    brief_words = {code for member in subagents for code in unpacked(member.task_words)}
    # For each call with its result, and for each word of a result: how many agents have had it.
    exchanges: Counter[tuple[int, int]] = Counter()
    words: Counter[int] = Counter()
    for member in subagents:
        exchanges.update({(trace.intent, trace.result) for _, step in member.steps for trace in step.traces})
        words.update({code for _, step in member.steps for code in unpacked(step.names)})

    def is_brief(trace: Trace) -> bool:
        codes = unpacked(trace.words)
        return len(codes) >= MIN_BRIEF_WORDS and len(brief_words.intersection(codes)) >= BRIEF_SHARE * len(codes)

    def is_own_work(step: StepAssessment) -> bool:
        has_own_call = any(exchanges[each.intent, each.result] == 1 and not is_brief(each) for each in step.traces)
        has_own_words = sum(words[code] == 1 for code in unpacked(step.names)) >= OWN_WORDS
        return step.progress is Progress.PROGRESS and (has_own_call or has_own_words)

    workers, handed_on_at = 0, {}  # by run: the turn with its first brief
    for member in subagents:
        if any(is_own_work(step) for _, step in member.steps):
            workers += 1
        elif turns := [turn for turn, step in member.steps if any(map(is_brief, step.traces))]:
            handed_on_at[member.run] = min(turns)
    first_brief = min(handed_on_at.values(), default=0)
    delegators = sum(run > first_brief for run in handed_on_at)  # a run has the id of its first turn
    return delegators >= MIN_DELEGATORS and delegators > workers
