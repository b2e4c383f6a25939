"""Neighbours: a search that brought nothing new counts as a rewording if it means the same as an earlier one.

The run's FAISS index holds one bit for each dimension of an embedding. That is 48 bytes a search,
small and coarse enough to store, and the share of differing bits estimates the angle between two.
"""

import math
import os
from collections.abc import Sequence
from typing import Any

from msgspec import field
from msgspec.structs import replace

from loopstop.guard.history.actions import planned_in
from loopstop.guard.history.steps import Step, Task
from loopstop.guard.progress.assessments import MEANINGS, PHRASE, StepAssessment, StepKind
from loopstop.guard.progress.plans import plan_of
from loopstop.guard.signals.base import Signal, Vectors

CLOSE = 0.6  # cosine, for all-MiniLM-L6-v2; it changes no stop on the recorded runs
MAX_SEARCHES = 256  # bounds the index, which then starts anew
_MAX_DIFFERING = math.acos(CLOSE) / math.pi
_SUSPECT = (StepKind.FRUITLESS, StepKind.REWORDED)


class Neighbours(Signal):
    _searches: list[tuple[bytes, int, int]] = field(default_factory=list)  # signs, step and semantic hash

    def __post_init__(self) -> None:
        self._index: Any = None  # made when first searched: most runs never need one

    def add(self, assessment: StepAssessment) -> None:
        if not assessment.signs:
            return
        if len(self._searches) == MAX_SEARCHES or (
            self._searches and len(self._searches[0][0]) != len(assessment.signs)
        ):
            self._index, self._searches = None, []
        self._searches.append(
            (assessment.signs, assessment.number, assessment.calls[0].semantic_hash if assessment.calls else 0)
        )

    def to_embed(self, item: Task | Step, assessment: StepAssessment) -> Sequence[str]:
        if assessment.kind not in _SUSPECT or isinstance(item, Task):
            return ()
        is_search = [trace.form for trace in assessment.traces] == [PHRASE]
        return [plan_of(planned_in(item.answer)[0][0]).text] if is_search else ()

    def refine(self, assessment: StepAssessment, vectors: Vectors) -> StepAssessment:
        """The assessment with its signs, and as a rewording if the index holds a close search."""
        import numpy as np

        signs = np.packbits(vectors[0] > 0)
        assessment = replace(assessment, signs=signs.tobytes())
        if not self._searches or len(self._searches[0][0]) != len(signs):
            return assessment
        self._index = self._index or load_faiss().IndexBinaryFlat(len(signs) * 8)
        for earlier, _, _ in self._searches[self._index.ntotal :]:
            self._index.add(np.frombuffer(earlier, np.uint8)[None])
        differing, found = self._index.search(signs[None], 1)
        if differing[0, 0] > _MAX_DIFFERING * len(vectors[0]):
            return assessment
        _, step, semantic_hash = self._searches[found[0, 0]]
        calls = tuple(replace(call, semantic_hash=semantic_hash) for call in assessment.calls)
        return replace(
            assessment, kind=StepKind.REWORDED, why=MEANINGS[StepKind.REWORDED][1], repeats=step, calls=calls
        )


def load_faiss() -> Any:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # OpenMP's workers would spin between searches
    import faiss

    return faiss
