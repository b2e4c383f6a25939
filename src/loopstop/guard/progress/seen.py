"""What a lineage has seen and tried so far, as digests. It is built from assessments alone.

It forgets old pieces, calls and results, and a set of word codes has at most 65,536. So its size is bounded.
"""

from collections.abc import Iterable
from itertools import chain
from operator import attrgetter

from msgspec import Struct

from loopstop.guard.progress.assessments import Progress, StepAssessment, StepKind, Trace
from loopstop.guard.progress.plans import FEW_PAIRS, MAX_TEXT, Plan
from loopstop.guard.progress.words import SHORT, codes_of, unpacked, without_figures, words_in

RECENT_CALLS = 32  # calls that a new call is compared with; at 64, a scripted run that fills in a web form was stopped
# The words of this many latest results are not new in the next one. `is_padded` and `is_next_target` look back
# as many calls. At 8, nearly twice as many successful runs of current agents were stopped.
LATEST = 4
# These three bound the memory of a lineage.
MAX_RESULTS = 64  # results whose words are kept, and shapes of call whose own results are
MAX_PIECES = 16_384  # about as many lines as a model's context holds
MAX_CALLS = 512

# Bytes in memory, measured with tracemalloc.
CALL_BYTES, DIGEST_BYTES = 300, 80

_SHAPE, _STEMS, _PAIRS = attrgetter("shape"), attrgetter("stems"), attrgetter("pairs")
_WORDS = attrgetter("words")


class Earlier(Struct, frozen=True, array_like=True):
    """The last time that a call was made."""

    clock: int  # see `Seen.clock`
    step: int  # the step's number in its run
    times: int  # how often it had then been made since the last progress, that time included
    results: tuple[int, ...]  # the digests of its latest results


class Seen(Struct, dict=True):
    noise: set[int] = set()  # the places in results that have turned out to be noise; see `content`
    calls: dict[int, Earlier] = {}  # by intent, the latest last
    task: frozenset[int] = frozenset()  # the word codes of the lineage's tasks
    clock: int = 0  # counts steps and tasks; the next four are readings of it
    run_began: int = 0
    last_progress: int = 0
    last_new_call: int = 0
    last_new_shape: int = 0  # the last new call whose shape no recent call had
    last_circuits: set[int] = set()  # those of the last step's calls
    last_failed: bool = False  # whether the last step failed
    _pieces: list[bytes] = []  # what each step added to `pieces`, packed
    _words: set[int] = set()  # the word codes of all calls
    _traces: list[Trace] = []  # those of the recent calls
    _results: list[bytes] = []  # the word codes of each recent step's new content
    _results_of: dict[int, list[bytes]] = {}  # the same for each shape of call: its first result, and its latest ones

    def __post_init__(self) -> None:
        self.pieces = set(unpacked(b"".join(self._pieces), "I"))  # their digests; see `content`

    @property
    def weight(self) -> int:
        """Roughly, the bytes held."""
        digests = len(self.pieces) + len(self.noise) + len(self.task) + len(self._words)
        return DIGEST_BYTES * digests + CALL_BYTES * len(self.calls) + 2 * sum(map(len, self._results))

    def add(self, assessment: StepAssessment) -> None:
        self.clock += 1
        if assessment.pieces:
            self.pieces.update(unpacked(assessment.pieces, "I"))
            self._pieces.append(assessment.pieces)
        if assessment.progress is Progress.TASK:
            self.task, self.run_began = self.task.union(unpacked(assessment.names)), self.clock
        if assessment.progress in (Progress.PROGRESS, Progress.TASK) and assessment.kind <= StepKind.NEW_FAILURE:
            self.last_progress = self.clock
        self.last_failed, self.last_circuits = assessment.failed, {call.circuit for call in assessment.calls}
        if assessment.names:
            self._results.append(assessment.names)
            del self._results[:-MAX_RESULTS]
        for trace in assessment.traces:
            earlier = self.calls.pop(trace.intent, None)
            if not earlier:
                self.last_new_call = self.clock
                if trace.is_novel and trace.shape not in map(_SHAPE, self._traces):
                    self.last_new_shape = self.clock
            results = earlier.results[1 - LATEST :] if earlier else ()
            self.calls[trace.intent] = Earlier(self.clock, assessment.number, trace.times + 1, (*results, trace.result))
            if trace.noise:
                self.noise.update(unpacked(trace.noise))
            self._words.update(unpacked(trace.words))
            self._traces.append(trace)
            del self._traces[:-RECENT_CALLS]
            if assessment.names:
                own = self._results_of[trace.shape] = self._results_of.pop(trace.shape, [])
                own.append(assessment.names)
                del own[1 : 1 - LATEST]
        while len(self.pieces) > MAX_PIECES and len(self._pieces) > 1:
            self.pieces.difference_update(unpacked(self._pieces.pop(0), "I"))
        while len(self.calls) > MAX_CALLS:
            del self.calls[next(iter(self.calls))]
        while len(self._results_of) > MAX_RESULTS:
            del self._results_of[next(iter(self._results_of))]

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
            for trace in reversed(self._traces)
        )

    def is_padded(self, plan: Plan, result: int) -> bool:
        """Whether a one-line call is one of the latest with some words added or dropped, and got the same result."""
        if len(plan.text) > SHORT or "\n" in plan.text:
            return False
        others = (set(unpacked(trace.words)) for trace in self._traces[-LATEST:] if trace.result == result)
        by_length = (sorted((codes, plan.codes), key=len) for codes in others if codes)
        return any(shorter <= longer and len(longer) <= 2 * len(shorter) for shorter, longer in by_length)

    def is_recent_shape(self, plan: Plan) -> bool:
        """Whether the call differs from a recent one only in figures, or only in one phrase."""
        stems = chain.from_iterable(map(_STEMS, self._traces))
        return plan.shape in map(_SHAPE, self._traces) or not plan.stems.isdisjoint(stems)

    def is_recent_failure(self, cause: int) -> bool:
        """Whether a recent call failed for this cause."""
        return any(trace.failure == cause for trace in self._traces)

    def known_words(self, plan: Plan, others: Iterable[int]) -> set[int]:
        """The codes of the words that are not new in this call's result, and `others`."""
        results = {*self._results_of.get(plan.shape, ()), *self._results[-LATEST:]}
        return {*others, *unpacked(b"".join(results))}

    def are_own_words(self, plan: Plan, text: bytes) -> bool:
        """Whether the words that are new in this text all come from earlier recent calls."""
        if not self._words:
            return False
        codes = codes_of(without_figures(words_in(text[: MAX_TEXT // 2])[:-1]))  # the last word may be cut
        if 2 * len(codes - self._words) > len(codes):  # only for speed
            return False
        new = codes - self.known_words(plan, plan.codes)
        return bool(new) and new.issubset(unpacked(b"".join(map(_WORDS, self._traces))))

    def is_next_target(self, plan: Plan) -> bool:
        """Whether the call has a new name where one of the latest had another, and the task or a result lists both."""
        if not self._traces or not self.new_words(plan):
            return False
        closest = min(
            (set(unpacked(trace.words)) for trace in reversed(self._traces[-LATEST:])),
            key=lambda codes: len(codes ^ plan.codes),
        )
        if closest <= plan.codes:
            return False
        names = closest ^ plan.codes
        sample = min(names).to_bytes(2, "little")  # spares unpacking most results
        return names <= self.task or any(names.issubset(unpacked(each)) for each in self._results if sample in each)
