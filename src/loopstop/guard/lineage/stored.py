"""What is kept of a session, a run and a turn, and how a turn is looked up."""

from collections.abc import Sequence
from enum import Enum, IntEnum, auto
from math import inf
from typing import Protocol

from msgspec import Struct

from loopstop.guard.history.steps import Call
from loopstop.guard.ladder import RunState
from loopstop.guard.plays import Preview
from loopstop.guard.rescue import RescueState
from loopstop.guard.spending.checkpoints import Checkpoint, Passed
from loopstop.guard.spending.spend import Spend
from loopstop.guard.spending.windows import PlanState
from loopstop.guard.verdicts import Reason, State


class StoredSession(Struct, frozen=True):
    id: str
    name: str
    last_at: float = 0.0
    stops: int = 0  # in a row
    is_stopped: bool = False  # by an operator
    resumed_at: float = 0.0
    has_breakers: bool = False  # it or its key
    spend: Spend = Spend()


class StoredRun(Struct, frozen=True):
    id: int
    last_at: float = 0.0
    state: State = State.HEALTHY
    reason: Reason = Reason.NONE
    finding: str = ""
    spend: Spend = Spend()
    forked_from: int | None = None
    resumed: bool = False  # it was stopped, and an operator has resumed its session since
    tree: int = 0  # see `Tree.root`
    passed: Passed = {}  # its own checkpoints, while it is in no tree


class Folded(Struct, frozen=True, array_like=True):
    """The messages before a notice that are left out. See `Fold`."""

    messages: int
    reach: int
    digest: int  # of the answers that stand so far back, by which the range is recognised in a changed history


class NoticePosition(Struct, frozen=True, array_like=True):
    """Where the notices of one turn stand in the conversation."""

    turn: int
    index: int  # of the answer that follows them
    answer_digest: int
    joined: bool = False  # see `Fallback.NOTICE_PLACE`
    by_rescue: bool = False  # it stands for no notices, but marks the answer as the stronger model's
    folded: Folded | None = None


UNKNOWN_INDEX = -1  # of notices in a history that the provider holds


def outside_folds(positions: Sequence[NoticePosition]) -> list[NoticePosition]:
    """Those that the provider gets. The others are kept, since a later fold may begin after them."""
    shown, limit = [], inf
    for position in reversed(positions):
        if position.index < limit:
            shown.append(position)
            limit = position.index - position.folded.messages if position.folded else limit
    return shown[::-1]


class Stripped(IntEnum):
    """Whose reasoning is left out of the requests to the run's own model. Each is tried if the one before fails."""

    NONE = 0
    RESCUERS = 1
    ALL = 2


class Switch(Struct, frozen=True, array_like=True):
    """What the provider has turned out to need since a conversation's rescue."""

    plain: bool = False  # the stronger model gets neither the other's reasoning nor the settings that tune a model
    max_output: int | None = None  # the stronger model's own limit
    stripped: Stripped = Stripped.NONE


class TurnState(Struct, frozen=True, array_like=True):
    """What a turn leaves for the request that continues it. It is stored, so a new field goes last."""

    run_state: RunState = RunState()
    enforced: bool = True
    fresh: bool = False  # the evidence starts with this turn's assessments
    uses_tools: bool = False  # the conversation does
    had_tools: bool = False  # this request declared some
    scrub: bool = False  # the conversation holds a cut or synthesized answer
    size: int = 0  # of the request, in bytes of text...
    prompt: int = 0  # ...and in tokens
    output: int = 0
    notice_positions: tuple[NoticePosition, ...] = ()
    planned: tuple[Call, ...] = ()  # its calls without arguments, in case the next request omits the answer
    detour: bytes = b""
    spent: Spend = Spend()  # by the run up to here, which a fork starts with
    stops: int = 0  # of the lineage, in a row, before this turn
    # For `bridges`.
    request: int = 0  # a digest that is the same for a retry
    failed: bool = False  # it ended its run with a stop, or straight after a failure
    is_summary: bool = False
    action: tuple[Call, ...] = ()  # as `planned`, for an agent that acts in text
    sentences: bytes = b""  # their codes, for a request without history
    rebuilt: int = 0  # how many turns running have rebuilt their history in one message
    # For `estimates`.
    cached: int = 0  # tokens of its prompt that the provider read from its cache, or wrote to it
    gap: float = 0.0  # seconds before it
    seconds: float = 0.0  # that it took itself
    chat: Spend = Spend()  # the rounds and the time of its run that went into chat, as negative amounts
    agent: int = 0  # see `IncomingRequest.agent`
    is_branch: bool = False  # see `RunPosition.is_branch`
    setup: tuple[int, ...] = ()  # for `bridges`: see `IncomingRequest.setup`
    has_finish: bool | None = None  # whether the conversation's requests get the `finish` tool; None without tools
    holds_tools: bool = False  # the provider does, so the next request may declare none
    rescue: RescueState = RescueState()
    by_rescue: bool = False  # the stronger model wrote its answer
    switch: Switch = Switch()

    # For linking a request whose history differs from the one that this turn answered.
    user: int = 0  # a digest of the end user that the request named, or 0
    first_call: tuple[Call, ...] = ()  # of its answer, without arguments
    text_ends: tuple[int, ...] = ()  # of its answer: see `ends_of`
    is_original: bool = False  # its answer is a long text, most of which was not in the prompt
    written: tuple[tuple[int, int], ...] = ()  # digests of its answer's sentences, each with its count in the prompt
    written_size: int = 0  # in bytes, of those that a client would quote
    was_summarised: bool = False  # a summary has replaced the history, at this turn or before
    rebuilt_history: tuple[int, int] | None = None  # the length and digest of its text, up to the last answer quoted

    plan: PlanState = PlanState()  # only under `plan_reserve`
    checkpoint: Checkpoint | None = None  # that this turn decided
    preview: Preview | None = None  # only under `observe`


class Continuation(Enum):
    """How a request goes on from an answer."""

    FIRST = auto()
    RETRY = auto()  # an earlier try of this request, or one that got no answer, came before it
    FORK = auto()  # another request has gone on from it


class Bridge(Enum):
    """What ties a request to an answer that is not in its history."""

    SUMMARY = auto()  # it carries that answer as the summary of a compaction
    REBUILT = auto()  # its one message is the last request's, with that step added
    RESENT = auto()  # it is the last request again
    WITHOUT_CALLS = auto()  # it is the last request again, with that answer's text in place of the one before
    RESTARTED = auto()  # it starts a task again that has just failed


# `Link.continued` holds one of these, or the positive identity of the request that claimed the answer.
UNCLAIMED = 0
GIVEN_BACK = -1  # a request claimed it and got no answer, so its retry may claim it again


class Link(Struct, frozen=True):
    """A turn as a later request finds it, with its run and session as they are now."""

    turn: int
    lineage: int
    prefix: int  # this and the next three are digests; see `Matcher`
    answer_digest: int
    opening: int
    preceding: int
    position: int  # the index of its answer in the history
    continued: int
    step: int  # how many steps its run had behind it
    state: TurnState
    run: StoredRun
    session: StoredSession


class Match(Struct, frozen=True):
    """The turn whose answer a request continues."""

    link: Link
    index: int | None  # where its answer stands in this history; None if the provider holds it, or over a bridge
    bridge: Bridge | None = None
    is_guess: bool = False  # the link rests on a likeness, so that turn may be a stranger's
    continuation: Continuation = Continuation.FIRST


class Links(Protocol):
    """Where earlier turns are looked up: in the store, or in one process's memory. An empty `session` means any."""

    async def exact(self, prefix: int, answer_digest: int, session: str, request: int) -> Link | None:
        """A short cut to the best of `alike` that answered this very history."""

    async def alike(self, answer_digest: int, session: str) -> list[Link]:
        """The latest turns that gave this answer, whatever their history, newest first."""

    async def after_history(self, prefix: int, session: str, request: int) -> Link | None:
        """An answer to this very history, whatever it said, that no other request has continued."""

    async def by_handle(self, handle: int) -> Link | None: ...

    async def turns_of(self, handles: Sequence[int]) -> dict[int, int]:
        """The turn of each of these handles that is known."""

    async def owner_of(self, handles: Sequence[int]) -> tuple[str, str] | None:
        """The key and the id of the session in which the first known one of these handles was given."""

    async def session(self, session_id: str) -> StoredSession | None: ...

    async def claim(self, link: Link, request: int) -> bool:
        """Note that this request continues the answer. False means that another got there first."""
