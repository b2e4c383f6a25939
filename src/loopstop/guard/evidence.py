"""The evidence of one lineage: what it has seen, and the state of each signal.

It is built from the assessments alone, so the stored ones give the same verdicts again, and so does a snapshot.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from operator import attrgetter, methodcaller
from typing import Any, TypeVar

from msgspec import Raw, Struct, msgpack
from msgspec.structs import replace

from loopstop.guard.commands import Embed
from loopstop.guard.confirmation import Confirmation
from loopstop.guard.history.steps import Answer, Step, Task
from loopstop.guard.policy import Policy
from loopstop.guard.progress.assess import assess_refusal, assess_step, assess_task, new_words_in
from loopstop.guard.progress.assessments import ConfirmedBy, Declaration, Opinion, Progress, StepAssessment, StepKind
from loopstop.guard.progress.plans import plan_of
from loopstop.guard.progress.seen import Seen
from loopstop.guard.signals import SIGNALS
from loopstop.guard.signals.base import Signal
from loopstop.guard.spending.checkpoints import RECENT_STEPS
from loopstop.guard.verdicts import Verdict

T = TypeVar("T")

LATEST = 12  # steps in an opinion's question
TASK_KEPT = 1_500  # characters

# What the evidence takes in memory besides `Seen`, measured with tracemalloc. Only the latest steps are held whole.
EMPTY_BYTES, STEP_BYTES = 5_000, 2_000

_STALE_STEPS: Callable[[Signal], int] = attrgetter("stale_steps")


class _Snapshot(Struct):
    steps: int
    judgments: str
    has_moved: bool
    were_progress: bytes
    confirmation: Confirmation
    latest: list[StepAssessment]
    seen: Seen
    signals: dict[str, Raw]


class Evidence:
    def __init__(self) -> None:
        self.steps = 0
        self.judgments = ""  # what the agent said of each step's result
        self.faults: list[Exception] = []  # a signal that raises is skipped for that one call
        self.confirmation = Confirmation()
        self.latest: deque[StepAssessment] = deque(maxlen=LATEST)  # steps, and tasks that followed an answer
        self.has_moved = False  # since the last message from the user's side, or by that message
        self.were_progress = b""  # a flag for each of the run's recent steps
        self.task = ""  # the start of it, for an opinion; only the process that read it has this
        self._seen = Seen()
        self._signals = {name: signal() for name, signal in SIGNALS.items()}

    @property
    def loop_count(self) -> int:
        return max(map(_STALE_STEPS, self._signals.values()))

    @property
    def weight(self) -> int:
        """Roughly, the bytes held."""
        return EMPTY_BYTES + STEP_BYTES * len(self.latest) + self._seen.weight

    def snapshot(self) -> bytes:
        """All of it that is no text. Only the same version of Loopstop can restore it."""
        signals = {name: Raw(msgpack.encode(signal)) for name, signal in self._signals.items()}
        parts = self.were_progress, self.confirmation, [*self.latest], self._seen, signals
        return msgpack.encode(_Snapshot(self.steps, self.judgments, self.has_moved, *parts))

    @classmethod
    def restored(cls, snapshot: bytes) -> "Evidence":
        new, saved = cls(), msgpack.decode(snapshot, type=_Snapshot)
        new.steps, new.judgments, new.has_moved = saved.steps, saved.judgments, saved.has_moved
        new.were_progress, new.confirmation, new._seen = saved.were_progress, saved.confirmation, saved.seen
        new.latest += saved.latest
        new._signals |= {name: msgpack.decode(data, type=SIGNALS[name]) for name, data in saved.signals.items()}
        return new

    def take_in(
        self, item: Task | Step, policy: Policy, *, after_stop: bool = False
    ) -> Generator[Embed, Any, StepAssessment]:
        """Assess a task or a step, let the signals refine that with embeddings, and add it."""
        if isinstance(item, Task):
            assessment = replace(assess_task(item, policy, self._seen), after_stop=after_stop)
            self.task = self.task or item.text[:TASK_KEPT]
            self._begin_run(assessment)  # so that the run's own signals see its task
        else:
            assessment = assess_step(item, self.steps + 1, policy, self._seen)
            if self.confirmation.offers.declarations:
                assessment = replace(assessment, follows_declaration=True)
        for signal in self._active(policy):
            try:
                if (texts := signal.to_embed(item, assessment)) and (vectors := (yield Embed(texts))) is not None:
                    assessment = signal.refine(assessment, vectors)
            except Exception as fault:
                self.faults.append(fault)
        self._update(assessment)
        return assessment

    def add_refusal(self, answer: Answer) -> StepAssessment:
        self.add(assessment := assess_refusal(answer, self.steps))
        return assessment

    def add_opinion(
        self,
        opinion: Opinion,
        repetition: float,
        declaration: Declaration = Declaration.NONE,
        confirmed_by: ConfirmedBy = ConfirmedBy.NONE,
    ) -> StepAssessment:
        assessment = StepAssessment(
            self.steps,
            Progress.OPINION,
            opinion=opinion,
            repetition=repetition,
            declaration=declaration,
            confirmed_by=confirmed_by,
        )
        self.add(assessment)
        return assessment

    def add(self, assessment: StepAssessment) -> None:
        if assessment.progress is Progress.TASK:
            self._begin_run(assessment)
        self._update(assessment)

    def forget_text(self, task: str) -> None:
        """Drop all the text that is kept in memory, and take this for the task."""
        self.task = task[:TASK_KEPT]
        self._ask_each(self._signals.values(), methodcaller("forget_text"))

    def new_words_in(self, task: Task) -> int:
        return new_words_in(task, self._seen)

    def is_stale(self, step: Step, policy: Policy) -> bool:
        return assess_step(step, 0, policy, self._seen).progress is not Progress.PROGRESS

    def is_more_of_the_same(self, answer: Answer) -> bool:
        """Whether each call of an answer is a known one, or resembles a recent one."""
        if not answer.calls:  # it ends the run, unless answers in words are what leads nowhere
            return any(not step.calls and step.kind > StepKind.NEW_FAILURE for step in self.latest)
        seen, plans = self._seen, map(plan_of, answer.calls)
        return all(plan.intent in seen.calls or seen.is_variant(plan) or not seen.new_words(plan) for plan in plans)

    def verdicts(self, policy: Policy) -> list[Verdict]:
        found: list[Verdict] = []
        for signal in self._active(policy):
            try:
                found += signal.verdicts(policy)
            except Exception as fault:
                self.faults.append(fault)
        return found

    def verdict_on_stream(self, written: int, tail: Callable[[int], str], policy: Policy) -> Verdict | None:
        verdicts = self._ask_each(self._active(policy), methodcaller("verdict_on_stream", written, tail))
        return next(filter(None, verdicts), None)

    def delay(self, answer: Answer, policy: Policy) -> float:
        return max(self._ask_each(self._signals.values(), methodcaller("delay", answer.calls, policy)), default=0.0)

    def _begin_run(self, task: StepAssessment) -> None:
        """What the lineage has seen stays. So does its suspicion, unless the last run was stopped for that."""
        if task.after_stop:
            self.confirmation = Confirmation.after_stop()
        if not self._seen.clock:
            return
        self.steps, self.judgments = 0, ""
        self._signals |= {name: kind() for name, kind in SIGNALS.items() if task.after_stop or not kind.spans_runs}

    def _update(self, assessment: StepAssessment) -> None:
        is_task = assessment.progress is Progress.TASK
        if is_task or assessment.is_step:
            self._seen.add(assessment)
            moved = assessment.kind <= StepKind.DETAIL if is_task else assessment.progress is Progress.PROGRESS
            self.has_moved = moved or (self.has_moved and not is_task)
            self.steps = assessment.number
            flag = bytes([assessment.counts_at_checkpoint])
            self.were_progress = b"" if is_task else self.were_progress[1 - RECENT_STEPS :] + flag
            self.judgments += assessment.judgment if assessment.number > 1 else ""
            self.latest += [assessment] if assessment.is_step or assessment.traces else []
        self.confirmation.add(assessment)
        if assessment.declaration and not assessment.opinion:  # an offer by itself tells the signals nothing
            return
        signals = [each for each in self._signals.values() if each.spans_runs] if is_task else self._signals.values()
        self._ask_each(signals, methodcaller("add", assessment))

    def _active(self, policy: Policy) -> Iterable[Signal]:
        if not policy.signals_off:
            return self._signals.values()
        return [signal for name, signal in self._signals.items() if name not in policy.signals_off]

    def _ask_each(self, signals: Iterable[Signal], question: Callable[[Signal], T]) -> list[T]:
        answers = []
        for signal in signals:
            try:
                answers.append(question(signal))
            except Exception as fault:
                self.faults.append(fault)
        return answers
