"""What a signal can do. Each overrides only what it needs."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, ClassVar, TypeAlias

from msgspec import Struct

from loopstop.guard.history.steps import Call, Step, Task
from loopstop.guard.policy import Policy
from loopstop.guard.progress.assessments import StepAssessment
from loopstop.guard.verdicts import Verdict

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Vectors: TypeAlias = "NDArray[np.float32]"  # a row of unit length for each text


PROMPT_SECONDS = 3.0  # a result that takes longer has been waited for
MIN_DISCOUNT = 0.02  # so that waiting stretches the leash, and the time budget is what ends a patient wait


def waiting_discount(assessment: StepAssessment) -> float:
    """The share of a step that counts as repetition: all of one whose result came at once."""
    return max(MIN_DISCOUNT, PROMPT_SECONDS / max(assessment.seconds, PROMPT_SECONDS))


class Signal(Struct, dict=True):
    """Its fields are its state. They go into snapshots of the evidence, so none may hold text."""

    # It keeps its state, and is told of the task, when a run follows another in one lineage.
    spans_runs: ClassVar[bool] = False
    stale_steps: int = 0  # how many steps running it holds against the run, for the log and the metrics

    def to_embed(self, item: Task | Step, assessment: StepAssessment) -> Sequence[str]:
        """The texts that it needs embedded before this assessment is added; usually none."""
        return ()

    def refine(self, assessment: StepAssessment, vectors: Vectors) -> StepAssessment:
        return assessment

    def add(self, assessment: StepAssessment) -> None:
        """Take in a step, a refusal or an opinion."""

    def forget_text(self) -> None:
        """Drop any text that it keeps in memory, since the next step may be another user's."""

    def verdicts(self, policy: Policy) -> Iterable[Verdict]:
        return ()

    def verdict_on_stream(self, written: int, tail: Callable[[int], str]) -> Verdict | None:
        """A verdict cuts the answer. `written` characters have arrived, and `tail(n)` gives the last n."""
        return None

    def delay(self, calls: Sequence[Call], policy: Policy) -> float:
        """Seconds for which an answer with these calls is held back."""
        return 0.0
