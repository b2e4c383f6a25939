"""Drift: several steps in a row have little to do with the task. It only ever asks for a new plan.

A step's subgoal is its thought and its arguments. Subgoals that share no word with the task are embedded, to check.
"""

from collections.abc import Iterator, Sequence
from collections.abc import Set as AbstractSet

from msgspec.structs import replace

from loopstop.guard.history.actions import planned_in
from loopstop.guard.history.steps import Step, Task
from loopstop.guard.policy import Policy
from loopstop.guard.progress.assessments import StepAssessment
from loopstop.guard.progress.plans import Plan, plan_of
from loopstop.guard.progress.words import codes_of, words_of
from loopstop.guard.signals.base import Signal, Vectors
from loopstop.guard.verdicts import Finding, Reason, State, Verdict

MAX_TASK = 500  # characters that are embedded
MAX_SUBGOAL = 200  # characters of the thought, and as many of the arguments
MAX_OFF_TASK = 8  # after this many steps in a row without a word of the task, no more are embedded
# Drift stops no run, so no benchmark can tune these two. They are set so that one stray step brings no notice.
MIN_WORDS = 3  # a subgoal with fewer says too little
STREAK = 3  # this many steps without a word of the task start the embedding, and this many far ones bring the notice
FAR = 0.1  # cosine; unrelated sentences score about 0 with all-MiniLM-L6-v2, and steps towards a task above 0.15

_COMMON = codes_of(
    words_of(
        "a about after again all also an and any are as at be been but by can check could did do does find first "
        "for from get go had has have how i if in into is it its just let ll look me more my need next no not now "
        "of on one or our out please s search see should so some t than that the their them then there these they "
        "this thought to true try up us use want was we were what when where which who why will with would you your "
    )
)
_ADVICE = "Read the task again, and make a new plan that leads to it."


def subgoal_of(thought: str, plan: Plan) -> str:
    return f"{thought[:MAX_SUBGOAL]} {plan.text[:MAX_SUBGOAL]}".strip()


def is_off_task(subgoal: str, task: AbstractSet[int]) -> bool | None:
    """Whether the subgoal shares no word with the task, apart from common ones. None if it says too little."""
    words = codes_of([word for word in words_of(subgoal) if word.isalpha() or not word.isascii()]) - _COMMON
    if not words.isdisjoint(task):
        return False
    return True if len(words) >= MIN_WORDS and len(task) > MIN_WORDS else None


class Drift(Signal):
    _off_task: int = 0
    _far: int = 0

    def __post_init__(self) -> None:
        self._task = ""  # text, so it is kept only in memory; evidence restored from the store finds no drift
        self._task_vector: Vectors | None = None

    def to_embed(self, item: Task | Step, assessment: StepAssessment) -> Sequence[str]:
        if isinstance(item, Task):
            self._task, self._task_vector = item.text[:MAX_TASK], None
            return ()
        steps = self._off_task + 1
        is_due = assessment.off_task and self._task and steps <= MAX_OFF_TASK and (self._far or steps % STREAK == 0)
        if not is_due or assessment.waits:
            return ()
        calls, thought = planned_in(item.answer)
        subgoal = subgoal_of(thought, plan_of(calls[0]))
        return (subgoal, self._task) if self._task_vector is None else (subgoal,)

    def refine(self, assessment: StepAssessment, vectors: Vectors) -> StepAssessment:
        if self._task_vector is None:
            self._task_vector = vectors[1]
        return replace(assessment, far=bool(vectors[0] @ self._task_vector < FAR))

    def add(self, assessment: StepAssessment) -> None:
        if assessment.off_task is not None:
            self._off_task = self._off_task + 1 if assessment.off_task else 0
            self._far = self._far + 1 if assessment.far else 0

    def forget_text(self) -> None:
        self._task, self._task_vector = "", None

    def verdicts(self, policy: Policy) -> Iterator[Verdict]:
        if self._far >= STREAK:
            finding = Finding(
                "The last {steps} steps seem to have little to do with the task.", {"steps": self._off_task}
            )
            yield Verdict(Reason.DRIFT, State.ADVISED, finding, _ADVICE)
