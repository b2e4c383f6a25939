"""What a lineage has seen and tried so far, as digests. It is built from assessments alone.

It forgets the oldest of everything, so that neither its size nor the time to restore it grows with the run.
"""

from collections.abc import Iterable
from collections.abc import Set as AbstractSet
from itertools import chain, islice
from operator import attrgetter

from msgspec import Struct

from loopstop.guard.progress.assessments import Progress, StepAssessment, StepKind, Trace
from loopstop.guard.progress.plans import FEW_PAIRS, MAX_PHRASE, Plan
from loopstop.guard.progress.words import has_all, overlap, packed, unpacked

RECENT_CALLS = 32  # whose arguments a new call is compared with
SIMILAR_AMONG = 12  # of those, the ones that it may be a variant of
CLOSEST_AMONG = 4  # of those, the ones among which the last target of a list is sought
RECENT_RESULTS = 4  # whose words are not new in any result
OWN_RESULTS = 8  # of one shape of call, likewise
LISTS = 64  # results in which a target may have been named
MAX_NAME = 8  # words
MAX_PIECES = 16_384  # about as many lines as a model's context holds
MAX_CALLS = 512
MAX_SHAPES = 64  # whose own results are kept

# Bytes in memory, measured with tracemalloc.
CALL_BYTES, DIGEST_BYTES = 300, 80

_SHAPE, _STEMS, _PAIRS = attrgetter("shape"), attrgetter("stems"), attrgetter("pairs")


class Earlier(Struct, frozen=True, array_like=True):
    """The last time that a call was made."""

    clock: int
    step: int  # its number in its run
    times: int  # see `Trace.times`; that one included
    results: tuple[int, ...]  # the digests of its latest ones


class Seen(Struct, dict=True):
    noise: set[int] = set()  # places; see `novelty`
    calls: dict[int, Earlier] = {}  # by intent, the latest last
    task: frozenset[int] = frozenset()  # its word codes
    clock: int = 0  # steps and tasks so far
    run_began: int = 0  # this and the next three: by the clock
    progressed: int = 0
    tried_new_call: int = 0
    tried_new_shape: int = 0
    failed: bool = False  # the last step did
    circuits: set[int] = set()  # of the last step's calls
    _pieces: list[bytes] = []  # those that each step added to `pieces`, packed
    _words: set[int] = set()  # of all calls
    _traces: list[Trace] = []  # of the latest calls
    _results: list[bytes] = []  # the word codes of each of the latest steps' new content
    _results_of: dict[int, list[bytes]] = {}  # the same by shape: the first, and the latest

    def __post_init__(self) -> None:
        self.pieces = set(unpacked(b"".join(self._pieces), "I"))  # of results and messages, and causes of failures

    @property
    def weight(self) -> int:
        """Roughly, the bytes held."""
        digests = len(self.pieces) + len(self.noise) + len(self.task) + len(self._words)
        return DIGEST_BYTES * digests + CALL_BYTES * len(self.calls) + 2 * sum(map(len, self._results))

    def add(self, assessment: StepAssessment) -> None:
        self.clock += 1
        if assessment.pieces:
            self._add_pieces(assessment.pieces)
        if assessment.progress is Progress.TASK:
            self.task, self.run_began = self.task.union(unpacked(assessment.names)), self.clock
        if assessment.progress in (Progress.PROGRESS, Progress.TASK) and assessment.kind <= StepKind.NEW_FAILURE:
            self.progressed = self.clock
        self.failed, self.circuits = assessment.failed, {call.circuit for call in assessment.calls}
        if assessment.names:
            self._results.append(assessment.names)
            del self._results[:-LISTS]
        for trace in assessment.traces:
            earlier = self.calls.pop(trace.intent, None)
            if not earlier:
                self.tried_new_call = self.clock
                if trace.is_novel and trace.shape not in map(_SHAPE, self._traces):
                    self.tried_new_shape = self.clock
            results = earlier.results[1 - OWN_RESULTS :] if earlier else ()
            self.calls[trace.intent] = Earlier(self.clock, assessment.number, trace.times + 1, (*results, trace.result))
            if trace.noise:
                self.noise.update(unpacked(trace.noise))
            self._words.update(unpacked(trace.words))
            self._traces.append(trace)
            del self._traces[:-RECENT_CALLS]
            if assessment.names:
                shape = trace.shape or trace.intent
                own = self._results_of[shape] = self._results_of.pop(shape, [])
                own.append(assessment.names)
                del own[1 : 1 - OWN_RESULTS]
        while len(self.calls) > MAX_CALLS:
            del self.calls[next(iter(self.calls))]
        while len(self._results_of) > MAX_SHAPES:
            del self._results_of[next(iter(self._results_of))]

    def _add_pieces(self, pieces: bytes) -> None:
        """A step that fails for a known cause has that among its pieces again, which must not add to what is held."""
        known = len(self.pieces)
        self.pieces.update(unpacked(pieces, "I"))
        if len(self.pieces) > known:
            self._pieces.append(pieces)
        while len(self.pieces) > MAX_PIECES and len(self._pieces) > 1:
            self.pieces.difference_update(unpacked(self._pieces.pop(0), "I"))

    def new_pairs(self, plan: Plan) -> int:
        """How many of the call's pairs of words no recent call had."""
        return len(plan.pairs.difference(unpacked(b"".join(set(map(_PAIRS, self._traces))))))

    def new_words(self, plan: Plan) -> set[int]:
        """The codes of the call's words that no call has had."""
        return plan.codes - self._words

    def is_variant(self, plan: Plan) -> bool:
        """Whether the call is a recent one with other figures, another remark, or a few words changed."""
        return self.is_recent_shape(plan) or any(
            len(plan.pairs.difference(unpacked(trace.pairs))) <= FEW_PAIRS
            and 2 * len(plan.codes.intersection(unpacked(trace.words))) >= len(plan.codes)
            for trace in islice(reversed(self._traces), SIMILAR_AMONG)
        )

    def is_rewording(self, plan: Plan, result: int) -> bool:
        """Whether a short call only adds words to one of the last, or drops some, and got the very same result."""
        if len(plan.text) > MAX_PHRASE or "\n" in plan.text:
            return False
        latest = (
            set(unpacked(each.words)) for each in islice(reversed(self._traces), CLOSEST_AMONG) if each.result == result
        )
        return any(
            codes and overlap(codes, plan.codes) >= 0.5 and (codes <= plan.codes or codes >= plan.codes)
            for codes in latest
        )

    def is_recent_shape(self, plan: Plan) -> bool:
        stems = chain.from_iterable(map(_STEMS, self._traces))
        return plan.shape in map(_SHAPE, self._traces) or not plan.stems.isdisjoint(stems)

    def known_words(self, plan: Plan, others: Iterable[int]) -> set[int]:
        """The codes of the words that are not new in this call's result, and `others`."""
        own = self._results_of.get(plan.shape) or self._results_of.get(plan.intent, [])
        return {*others, *unpacked(b"".join({*own, *islice(reversed(self._results), RECENT_RESULTS)}))}

    def is_next_target(self, plan: Plan) -> bool:
        """Whether the call puts one name where a recent one had another, and both come from the same list."""
        recent = [set(unpacked(trace.words)) for trace in islice(reversed(self._traces), CLOSEST_AMONG)]
        closest = max(recent, key=lambda codes: overlap(plan.codes, codes), default=set())
        name, former = plan.codes - closest, closest - plan.codes
        if not (0 < len(name) <= MAX_NAME and 0 < len(former) <= MAX_NAME):
            return False
        return bool(self.new_words(plan)) and self._lists(name | former)

    def _lists(self, codes: AbstractSet[int]) -> bool:
        """Whether the task, or any one of the latest results, has all of these words."""
        sample = packed({min(codes)})
        return codes <= self.task or any(has_all(names, codes) for names in self._results if sample in names)
