"""What the guard tells the engine to do, and what the engine sends back."""

from collections.abc import Callable, Generator, Sequence
from enum import Enum, auto
from typing import Any

from msgspec import Struct

from loopstop.guard.folding import Fold
from loopstop.guard.history.steps import Answer
from loopstop.guard.policy import JudgePolicy, OpinionPolicy
from loopstop.guard.progress.assessments import CallAssessment
from loopstop.guard.spending.budgets import CostEstimate
from loopstop.guard.spending.checkpoints import Passed, Tree

REJECTED = (400, 422)  # the statuses with which an upstream turns down what a request says

# Given a stream's output so far in tokens and in characters, and a way to read its end: whether to cut it here.
CutTest = Callable[[int, int, Callable[[int], str]], bool]


class Embed(Struct, frozen=True):
    """Send back a unit vector for each text, or None."""

    texts: Sequence[str]


class Judge(Struct, frozen=True):
    """Ask the side-channel judge about the latest result, and send back its `Judgment`."""

    policy: JudgePolicy


class GetOpinion(Struct, frozen=True):
    """Put this question to a model, apart from the conversation, and send back the `Opinion`."""

    question: str
    policy: OpinionPolicy


class BeginWait(Struct, frozen=True):
    """The client is about to wait for more than its own model's one answer.

    Send back whether it has given up on an earlier try of this request, after such a wait.
    """


class Pause(Struct, frozen=True):
    """A long history is being read, so let other requests have their turn."""


class CountOutages(Struct, frozen=True):
    """Take these results into the shared breakers. Send back all breakers by circuit, or None."""

    calls: Sequence[CallAssessment]
    run: int


class TakeProbes(Struct, frozen=True):
    """Ask to be the probe of these open circuits. Send back the breakers that still block this run."""

    circuits: set[int]
    run: int


class FindTree(Struct, frozen=True):
    """Send back the `Tree` with this root, or None if there is no store to be had.

    Without a root it is the tree that a new sub-agent joins: that of the latest run in the first of these sessions
    which has one.
    """

    root: int
    sessions: Sequence[str]


class ClaimCheckpoint(Struct, frozen=True):
    """Note that the tree has `passed` these, so that its other agents go on while this request decides.

    Send back its latest `Member`s, or None if another request got there first.
    """

    tree: Tree
    passed: Passed


class Reserve(Struct, frozen=True):
    """Reserve for another request upstream, and send back the `Allowance`. Any answer so far is discarded."""

    estimate: CostEstimate


class AllowedTools(Enum):
    """The tools that the model may use."""

    OWN = auto()
    ONLY_FINISH = auto()  # or the agent's own terminal tool
    NONE = auto()


class Fallback(Enum):
    """What can be given up when a provider rejects a request. `fallbacks` has the order."""

    OTHER_MODELS_TRACES = auto()  # after a rescue: the reasoning and the settings that this model cannot read
    USAGE_OPTION = auto()  # asking a stream for its usage
    FOLD = auto()  # the one that this turn has begun
    RESCUE = auto()
    TRIMMED_TOOLS = auto()  # they are forbidden instead
    NOTICE_PLACE = auto()  # notices go inside the last message, even a tool's result, so that the order of roles stays
    OUTPUT_LIMIT = auto()
    NOTICES = auto()
    EVERYTHING = auto()  # the request goes as the client wrote it


class Ask(Struct, frozen=True):
    """Ask upstream, with these amendments. Send back `Answered`, `Failed` or `Interrupted`."""

    model: str | None = None  # in place of the client's, for a rescue
    notices: tuple[str, ...] = ()  # for the end of the request
    fold: Fold | None = None
    given_up: frozenset[Fallback] = frozenset()
    tools: AllowedTools = AllowedTools.OWN
    add_finish: bool = False  # declare `finish` beside the agent's own tools
    hold: bool = False  # let nothing pass until the answer has been judged
    max_output: int | None = None
    seconds: float | None = None  # the deadline
    tight: bool = False  # the answer could well outrun its budget
    whole_calls: bool = True  # a stream that ends inside a call becomes an error
    is_cut: CutTest | None = None


class Answered(Struct, frozen=True):
    answers: Sequence[Answer]  # one for each choice
    output: int = 0  # tokens
    last_word: bool = False  # it ends the run in the agent's own way
    broken: bool = False  # it carried an error
    at: float = 0.0  # when it was whole
    acts_again: bool = False  # it is JSON with further actions; only looked for in an answer that was held


class Failed(Struct, frozen=True):
    """The upstream sent an error, or a response that could not be read (502)."""

    status: int
    is_amended: bool = False  # the request was not the client's own
    may_be_switch: bool = False  # more of another model's traces could be left out
    blames_usage_option: bool = False
    may_be_template: bool = False  # the model's chat template may have refused a message


class Interrupted(Struct, frozen=True):
    """The answer met its deadline, or was cut."""


class Release(Struct, frozen=True):
    """Let the client have what the upstream sent."""

    delay: float = 0.0  # seconds


class Synthesize(Struct, frozen=True):
    """End the run with an answer in the form that ends this client."""

    mark: str  # empty if the model finished of its own accord
    text: str = ""  # the model's closing words; without any, an account of the steps
    closing: Answer | None = None


class Substitute(Struct, frozen=True):
    """Give the client this answer in place of the upstream's, and let the run go on."""

    answer: Answer


class Fail(Struct, frozen=True):
    """Answer with the error that this client does not retry."""

    message: str


Ending = Release | Synthesize | Substitute | Fail  # the last command of every request
Command = (
    Embed
    | Judge
    | GetOpinion
    | BeginWait
    | Pause
    | CountOutages
    | TakeProbes
    | FindTree
    | ClaimCheckpoint
    | Reserve
    | Ask
    | Ending
)
Commands = Generator[Command, Any, None]
