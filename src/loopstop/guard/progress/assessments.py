"""What the guard made of a step. An assessment is stored: it holds no text, and a new field goes last."""

from enum import IntEnum, StrEnum
from operator import attrgetter

import msgspec
from msgspec import Struct

from loopstop.guard.history.steps import Judgment

PHRASE = 2  # how `Trace.form` stores `Plan.is_phrase`

_WAITS = attrgetter("waits")


class Progress(StrEnum):
    TASK = "task"  # not a step: the start of a run
    PROGRESS = "progress"
    WAITING = "waiting"
    NEUTRAL = "neutral"
    STALE = "stale"
    REFUSED = "refused"  # an answer that the agent never got
    OPINION = "opinion"  # not a step: a suspicion was confirmed, or was not


_NO_STEPS = (Progress.TASK, Progress.REFUSED, Progress.OPINION)


class CallOutcome(StrEnum):
    OK = "ok"
    FAILURE = "failure"
    OUTAGE = "outage"  # a failure that looks transient: timeout, connection, 429, 5xx


class Opinion(StrEnum):
    """What came of a suspicion."""

    NONE = ""
    STUCK = "stuck"
    WORKING = "working"
    FAILED = "failed"  # an error, a timeout or another word
    NOT_ASKED = "not_asked"  # opinions are off, or there is no key, budget or text to ask with
    NOT_NEEDED = "not_needed"  # the leash or the strict profile confirmed it


class Declaration(StrEnum):
    """What came of an offer to declare that a repetition is meant. See `declarations`."""

    NONE = ""
    OFFERED = "offered"  # the answer lacked the words, and its step is still to come
    DECLARED = "declared"
    MISSED = "missed"  # that step brought no new content


class ConfirmedBy(StrEnum):
    """Every way in which a loop is confirmed. Users see these values in the log."""

    NONE = ""
    OPINION = "opinion"  # it said STUCK
    MISSED_OFFERS = "missed_offers"  # two offers in a row got no declaration, and no new content
    LEASH = "leash"
    STRICT = "strict"  # that profile takes plain repetition for a loop
    RULE = "rule"  # a signal that needs no confirmation, such as a count that is set below its default


class StepKind(IntEnum):
    """What a call amounted to, from the most hopeful to the least. `MEANINGS` explains each."""

    CONTENT = 10
    DETAIL = 11
    NAMED = 12
    CHANGE = 13
    NEW_FAILURE = 18
    POLL = 21
    RETRY = 30
    EXEMPT = 32
    ALTERED = 39
    REREAD = 40
    FRUITLESS = 41
    VARIED = 44
    REWORDED = 45
    REVISIT = 46
    REPEAT = 47
    DROPPED = 48
    REFUSED = 50

    @classmethod
    def _missing_(cls, value: object) -> "StepKind | None":
        """Stores hold kinds that no longer exist. Most count as the next more hopeful kind."""
        if value == 43:  # a new call that failed for a known cause
            return cls.VARIED
        return max((kind for kind in cls if isinstance(value, int) and kind < value), default=None)


MEANINGS = {
    StepKind.CONTENT: (Progress.PROGRESS, "the result was new"),
    StepKind.DETAIL: (Progress.PROGRESS, "a detail of the result was new"),
    StepKind.NAMED: (Progress.PROGRESS, "it acted on a target that the task or an earlier result named"),
    StepKind.CHANGE: (Progress.PROGRESS, "it made a change not tried before"),
    StepKind.NEW_FAILURE: (Progress.PROGRESS, "it failed in a new way"),
    StepKind.POLL: (Progress.WAITING, "the policy says that the tool polls"),
    StepKind.RETRY: (Progress.NEUTRAL, "it was a permitted attempt"),
    StepKind.EXEMPT: (Progress.NEUTRAL, "the policy exempts the tool"),
    StepKind.ALTERED: (Progress.STALE, "the same call gave almost the same result"),
    StepKind.REREAD: (Progress.STALE, "it read again what the run had seen"),
    StepKind.FRUITLESS: (Progress.STALE, "it tried other words, and nothing new came back"),
    StepKind.VARIED: (Progress.STALE, "another call brought nothing new"),
    StepKind.REWORDED: (Progress.STALE, "a reworded call brought nothing new"),
    StepKind.REVISIT: (Progress.STALE, "it went back to an earlier call, and got nothing new"),
    StepKind.REPEAT: (Progress.STALE, "the same call brought nothing new"),
    StepKind.DROPPED: (Progress.STALE, "the client dropped the answer, and asked again"),
    StepKind.REFUSED: (Progress.REFUSED, "it only planned futile calls"),
}


class CallAssessment(Struct, frozen=True, array_like=True):
    tool: str
    fingerprint: int  # of the canonical call
    semantic_hash: int  # the fingerprint, or that of an earlier search that means the same
    circuit: int  # see `fingerprints.circuit`
    outcome: CallOutcome = CallOutcome.OK
    similarity: float = 0.0  # the share of its result that the run had seen before
    rule: str = ""  # see `Policy.rule_for`

    @property
    def policy_name(self) -> str:
        """For `Policy.tool`."""
        return self.rule or self.tool


class Trace(Struct, frozen=True, array_like=True):
    """What later steps are compared with, for one call or one action written as text."""

    kind: StepKind
    form: int = 0  # `PHRASE` or 0
    intent: int = 0  # see `Plan.intent`
    result: int = 0  # see `Content.digest`
    failure: int = 0  # if it failed, a digest of the cause
    late: bool = False  # the result took longer than its tool's timeout
    waits: bool = False  # it slept, or was told that something is pending
    times: int = 0  # how often this call had been made before, since the last progress
    words: bytes = b""  # the codes of the arguments' words
    is_novel: bool = False  # it is a new call, with a word that no call had or with new content
    pairs: bytes = b""  # see `Plan.pairs`
    shape: int = 0  # see `Plan.shape`
    noise: bytes = b""  # the places in its result that turned out to be noise
    stems: tuple[int, ...] = ()  # see `Plan.stems`


class StepAssessment(Struct, frozen=True, array_like=True):
    number: int  # steps count from 1; the task is 0
    progress: Progress
    why: str = ""  # a fixed phrase for people: "the same call gave the same result"
    repeats: int | None = None  # the number of the earlier step that this one repeats
    judgment: Judgment = Judgment.NONE  # what this step's thought says of the step before
    calls: tuple[CallAssessment, ...] = ()
    kind: StepKind = StepKind.CONTENT  # that of its most hopeful call
    traces: tuple[Trace, ...] = ()
    judged: Judgment = Judgment.NONE  # what the side-channel judge says of this step
    pieces: bytes = b""  # 32-bit digests of what the run had not seen before
    names: bytes = b""  # the word codes of that content, or of the task
    sifting: bool = False  # it goes through listed targets, and calls the last one useless
    off_task: bool | None = None  # it shares no word with the task; None if it says too little to tell
    far: bool = False  # ...and its embedding is far from the task's
    unused: int = 0  # keeps the later fields in their stored places
    signs: bytes = b""  # one bit for each dimension of its query's embedding
    seconds: float = 0.0  # how long its results took, where that is known
    opinion: Opinion = Opinion.NONE
    repetition: float = 0.0  # the run's repetition when that opinion was sought
    after_stop: bool = False  # for a task: the run before it was stopped
    reports_absence: bool = False  # its judgment only says that something was not there
    lost_calls: bool = False  # see `Step.lost_calls`
    declaration: Declaration = Declaration.NONE  # with `opinion`, if it stands in for one
    confirmed_by: ConfirmedBy = ConfirmedBy.NONE
    follows_declaration: bool = False

    @property
    def is_step(self) -> bool:
        return self.progress not in _NO_STEPS

    @property
    def can_end_loop(self) -> bool:
        """Whether it is progress that can end a loop. A new way of failing is not.

        Nor is a step that calls the result before it useless, since useless results can all be different.
        """
        return self.is_step and self.kind <= StepKind.CHANGE and self.judgment is not Judgment.USELESS

    @property
    def is_content(self) -> bool:
        """Whether it brought new content, or acted on a named target. That is the surest kind of progress."""
        return self.kind in (StepKind.CONTENT, StepKind.NAMED)

    @property
    def is_new_work(self) -> bool:
        """Whether a new call with something new in it went through, whatever came back."""
        return not self.failed and any(trace.is_novel for trace in self.traces)

    @property
    def counts_at_checkpoint(self) -> bool:
        """In a batch, a bare "ok" cannot show progress. A new call does, if the model has declared the batch."""
        return self.progress is Progress.PROGRESS or (self.follows_declaration and self.is_new_work)

    @property
    def may_have_changed_things(self) -> bool:
        """Whether a call that brought nothing before this step could now bring something."""
        return self.progress is Progress.PROGRESS or (self.kind is StepKind.VARIED and not self.failed)

    @property
    def waits(self) -> bool:
        return any(map(_WAITS, self.traces))

    @property
    def failed(self) -> bool:
        return bool(self.traces and self.traces[0].failure) and all(trace.failure for trace in self.traces)


encode_assessments = msgspec.msgpack.Encoder().encode
decode_assessments = msgspec.msgpack.Decoder(tuple[StepAssessment, ...]).decode
