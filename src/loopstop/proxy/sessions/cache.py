"""What is known of a lineage up to one answer, and the bounded cache of it."""

from collections.abc import Iterator, Sequence

from loopstop.guard.evidence import Evidence
from loopstop.guard.history.steps import Answer, Step
from loopstop.guard.progress.assessments import decode_assessments
from loopstop.store.ancestry import Ancestor
from loopstop.store.links import Link

_BARE_WEIGHT = 4000  # bytes of a lineage that has seen nothing


class CachedLineage:
    def __init__(self) -> None:
        self.link: Link | None = None  # its latest answer
        self.before: Link | None = None  # the one before, for a retry while the store is down
        self.folded = 0  # the turn that the evidence stands at
        self.evidence: Evidence | None = None
        self.notices: dict[int, Sequence[str]] = {}  # by turn
        # The rest is text, which the store does not have. It is kept only for an answer with handles or keys.
        self.handles: Sequence[int] = ()
        self.answer = Answer()
        self.detour = b""
        self.recent: tuple[Step, ...] = ()  # the steps that led to the answer

    @property
    def weight(self) -> int:
        text = len(self.answer.text) + len(self.detour)
        for call in self.answer.calls:
            text += len(call.arguments)
        evidence = self.evidence.weight if self.evidence else 0
        return _BARE_WEIGHT + evidence + text + 1000 * len(self.recent) + 500 * len(self.notices)

    def catch_up(self, ancestors: Sequence[Ancestor], folded: int) -> None:
        """Fold the turns that this process has not seen. Its evidence stands at the turn `folded`."""
        start = max((at for at, ancestor in enumerate(ancestors) if ancestor.turn_state.fresh), default=None)
        if not start and ancestors and ancestors[0].snapshot:
            self.evidence, start = Evidence.restored(ancestors[0].snapshot), 1
        elif not self.evidence or start is not None or not ancestors or ancestors[0].parent != folded:
            self.evidence = Evidence()
        for ancestor in ancestors[start:]:
            for assessment in decode_assessments(ancestor.assessments):
                self.evidence.add(assessment)


class LineageCache:
    """A turn takes its lineage out and puts it back, so no two turns ever share one."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._lineages: dict[int, tuple[CachedLineage, int]] = {}  # least recently used first, with their weights
        self._weight = 0

    def answer_of(self, link: Link, *, may_act_in_text: bool) -> Answer:
        """The linked answer, with its text if this process still has that."""
        lineage, _ = self._lineages.get(link.lineage, (None, 0))
        if lineage and lineage.link and lineage.link.turn == link.turn and lineage.answer != Answer():
            return lineage.answer
        return Answer(calls=link.turn_state.action if may_act_in_text else link.turn_state.planned)

    def links(self) -> Iterator[tuple[Link, Sequence[int]]]:
        """With their handles, the latest first."""
        for lineage, _ in reversed(self._lineages.values()):
            if lineage.link:
                yield lineage.link, lineage.handles
            if lineage.before:
                yield lineage.before, ()

    def take(self, lineage_id: int) -> CachedLineage:
        return self._remove(lineage_id) or CachedLineage()

    def put(self, lineage: CachedLineage) -> None:
        if lineage.link is None:
            return
        self._remove(lineage.link.lineage)
        weight = lineage.weight
        while self._lineages and self._weight + weight > self._capacity:
            self._remove(next(iter(self._lineages)))
        self._lineages[lineage.link.lineage] = lineage, weight
        self._weight += weight

    def _remove(self, lineage_id: int) -> CachedLineage | None:
        lineage, weight = self._lineages.pop(lineage_id, (None, 0))
        self._weight -= weight
        return lineage
