"""The base class of signals. Each signal overrides only the methods that it needs."""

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


# Not measured, since recorded runs have no times. A result that takes longer than this counts as waiting.
QUICK_SECONDS = 3.0
MIN_DISCOUNT = 0.02  # a leash then lasts 50 times as long, so the time budget ends a patient wait first


def waiting_discount(assessment: StepAssessment) -> float:
    """How much of a step counts as repetition: 1 if its result came at once, and less the longer it took."""
    return max(MIN_DISCOUNT, QUICK_SECONDS / max(assessment.seconds, QUICK_SECONDS))


class Signal(Struct, dict=True):
    """Its fields are its state. They go into snapshots of the evidence, so none may hold text."""

    # If true, the signal is given tasks too, and keeps its state from one run of a lineage to the next.
    spans_runs: ClassVar[bool] = False
    stale_steps: int = 0  # stale steps in a row, for the log and the metrics

    def to_embed(self, item: Task | Step, assessment: StepAssessment) -> Sequence[str]:
        """The texts that it needs embedded before this assessment is added; usually none."""
        return ()

    def refine(self, assessment: StepAssessment, vectors: Vectors) -> StepAssessment:
        """The assessment with what the embeddings of those texts show."""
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
