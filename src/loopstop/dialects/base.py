"""What every dialect offers. A dialect knows one wire format and no policy."""

import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, ClassVar

from msgspec import Raw, Struct, json

from loopstop.guard.history.steps import Answer, Message
from loopstop.guard.spending.spend import Service, Usage

if TYPE_CHECKING:
    from loopstop.dialects.questions import Question


class UnreadableError(Exception):
    """The body is not a request of this dialect. It goes upstream unchanged."""


class TooDeepError(Exception):
    """The body is nested past the limit. It is refused."""

    def __str__(self) -> str:
        return f"The request is nested too deeply: the limit is about {sys.getrecursionlimit():,} levels."


class Tool(Struct, frozen=True):
    name: str
    description: str = ""
    schema: Mapping[str, Any] = {}


class Reference(Struct, frozen=True):
    """The id of something that the provider stores."""

    id: str
    # A conversation, a container or an item can be made outside the proxy, so the first key to name it owns it.
    claimable: bool = False


class Choice(Enum):
    """What the client's `tool_choice` lets the model do."""

    AUTO = auto()
    NONE = auto()
    REQUIRED = auto()  # any tool, or a named one


class Amendments(Struct, frozen=True, kw_only=True):
    """How a request is changed on its way upstream. With the defaults, it is not."""

    # (i, text), in order: the text goes just before message i, or at the end if i is the length.
    # Placing the same notices in a longer history must give the same prefix.
    notices: tuple[tuple[int, str], ...] = ()
    joined: frozenset[int] = frozenset()  # the i whose notices go inside the message before, even a tool's result
    add_tool: Tool | None = None
    only_tool: Tool | None = None  # trim the tools to this one; a declared tool keeps its own definition
    no_tools: bool = False  # keep the tools, and let the model call none
    max_output: int | None = None  # only ever lowers the client's own limit
    ask_usage: bool = False  # where the stream would carry none; the reader then hides it
    scrub: bool = False  # remove what a cut or a synthesized answer left: made-up ids, unfinished blocks
    detour: bytes = b""  # from `Request.detour`, of the request whose answer this one continues
    aside: bool = False  # a copy that the agent never sees: not streamed, not stored, no schema
    model: str | None = None
    untuned: bool = False  # leave out the settings that only some models accept, such as temperature and effort
    foreign: frozenset[int] = frozenset()  # the answers whose signed or encrypted reasoning is left out


class Detour(Struct, frozen=True):
    """How to go on from an answer that the provider does not hold, where it holds the history."""

    whole: bytes  # with the text that the provider missed; kept in memory only
    lasting: bytes  # ids alone, for the store


class Route(Struct, frozen=True):
    """One form of a `Detour`, decoded."""

    previous: str = ""  # the last answer that the provider holds
    missed: list[Raw] = []  # what it lacks of the history since then


class Rendered(Struct, frozen=True):
    """An answer of the proxy's own, or the end of one, as the client gets it."""

    body: bytes
    answer: Answer  # all that the client will then hold, text that had passed before a cut included
    handles: tuple[str, ...] = ()  # see `Reader.handles`


class Reader(ABC):
    """Reads one 2xx answer as it arrives. An unstreamed answer is a stream of one event.

    The reader alone knows how much of the answer the client has had, since every byte leaves through it: by `take`
    while it arrives, and then by `release` or `cut`.

    What `take` returns, followed by `release`, is the upstream's body byte for byte, apart from
    usage that the client did not ask for. No input makes a reader raise: what it cannot read passes.
    """

    usage: Usage | None = None  # the provider's last word so far
    model: str = ""
    written: int = 0  # characters of text, reasoning and arguments so far, over all choices
    events: int = 0  # of a stream so far, not counting comments
    ended: bool = False  # the model has finished writing; usage may still follow
    over: bool = False  # the event that ends the stream has come
    broken: bool = False  # the answer carried an error, or (after `close`) ended before it was whole
    pending: bool = False  # a background response: the answer and its usage come when it is fetched
    has_reasoning_content: bool = False  # it has the Chat field of that name
    handles: tuple[str, ...] = ()  # provider ids by which a later request may refer to this answer
    stored_ids: frozenset[str] = frozenset()  # all that the provider may keep of it: handles, items, containers

    @abstractmethod
    def feed(self, data: bytes) -> bool:
        """Read the next bytes. Returns whether there is anything to `take`."""

    @abstractmethod
    def take(self) -> bytes:
        """The whole events that may pass and have not been taken yet. The caller must send them.

        Everything from the first fragment of a call that the client must answer is held, and so
        are the events that end the answer. An unstreamed answer is held whole.
        """

    @abstractmethod
    def close(self) -> None:
        """The upstream's body has ended."""

    @abstractmethod
    def answers(self) -> Sequence[Answer]:
        """The answer so far; one for each choice, and never none."""

    @abstractmethod
    def tail(self, size: int) -> str:
        """The last characters of the text, reasoning or arguments that are being written."""

    @abstractmethod
    def release(self) -> bytes:
        """Everything that has not been taken."""

    @abstractmethod
    def cut(self, ending: Answer, usage: Usage) -> Rendered:
        """The rest of the stream after what was taken: all the model's text but none of its calls, then `ending`."""

    def next_sequence(self) -> int:
        """The number of the event that follows those that may pass, in a format that numbers them."""
        return 0


class Request(ABC):
    """One client request. Its history is decoded only as far as it is asked for."""

    # Whether the tools can be trimmed without breaking state that the provider stores or signs.
    can_trim_tools: ClassVar[bool] = False

    dialect: "Dialect"
    body: bytes
    model: str
    stream: bool
    has_tools: bool
    choice: Choice
    max_output: int | None  # the client's own limit, for each choice
    service: Service
    user: str = ""  # whom the body names as its end user
    choices: int = 1
    lacks_usage: bool = False  # the answer will carry no usage unless it is asked for
    previous: str = ""  # the handle of the answer or conversation that it continues, held by the provider
    stored: bool = False  # the provider adds the answer to a stored conversation, which cannot branch
    holds_tools: bool = False  # the provider keeps the tools, so a request that continues this one declares none
    background: bool = False
    asks_for_summary: bool = False  # the provider is to compact the history, and not to answer it

    @abstractmethod
    def __init__(self, dialect: "Dialect", path: str, body: bytes) -> None:
        """Raises `UnreadableError` or `TooDeepError`."""

    @abstractmethod
    def __len__(self) -> int:
        """The number of messages. The items that make up one answer are one message."""

    @abstractmethod
    def message(self, index: int) -> Message:
        """Never raises for an index in range: a message that makes no sense is an empty one."""

    @abstractmethod
    def prefix(self, count: int) -> int:
        """A signed 64-bit digest of the first `count` messages, as they were written."""

    @abstractmethod
    def instructions(self) -> str:
        """The system prompt, wherever this dialect keeps it."""

    @abstractmethod
    def tools(self) -> Sequence[Tool]:
        """The tools that the client runs."""

    @abstractmethod
    def response_schema(self) -> Mapping[str, Any] | None:
        """The schema that the answer's text must meet; empty if any JSON object will do."""

    @abstractmethod
    def text_size(self) -> int:
        """The body's size in bytes, with each inline image or file counted as a page of text."""

    @abstractmethod
    def amend(self, amendments: Amendments, provider: str) -> bytes:
        """The body to send; `body` itself if nothing changes. `provider` is the upstream's host and port."""

    @abstractmethod
    def reader(self, amendments: Amendments, streamed: bool) -> Reader:
        """A reader for the answer to the amended request. `streamed` is what the upstream did."""

    @abstractmethod
    def synthesize(self, answer: Answer, usage: Usage, replaced: Reader | None = None) -> Rendered:
        """A whole answer, streamed if the client asked for that. A call without an id is given one.

        `replaced` has read the upstream's answer, if there was one.
        """

    @abstractmethod
    def error_event(self, status: int, code: str, message: str, sequence: int = 0) -> bytes:
        """An error for a stream that has already begun. `sequence` is from `Reader.next_sequence`."""

    def account(self) -> str:
        """The account that the client says it is signed in to, where the body has that."""
        return ""

    def detour(self, earlier: bytes, answer: Answer) -> Detour | None:
        """What a request needs in order to continue `answer`, which the provider does not hold.

        `earlier` is the detour that this request itself needed.
        """
        return None

    def compaction_in(self, answer: bytes) -> str:
        """The handle of the provider's summary in its answer to a request that only compacts this history."""
        return ""


class Dialect(Struct, frozen=True, kw_only=True):
    """One wire format, and all that depends on it."""

    name: str
    paths: re.Pattern[str]  # finds the paths to which it is posted
    path: str  # where a request of the proxy's own goes at another upstream
    request_type: type[Request]
    question_type: "type[Question]"
    reader: Callable[[bool], Reader]  # for the answer, streamed or not, to a request that was not read
    error: Callable[[int, str, str], dict[str, Any]]  # from a status, a code and a message
    stream_type: bytes = b"text/event-stream"
    keep_alive: bytes  # for a stream whose first event has passed...
    first_keep_alive: bytes  # ...and for one that has had none

    def read(self, path: str, body: bytes) -> Request:
        """Raises `UnreadableError` or `TooDeepError`."""
        return self.request_type(self, path, body)

    def question(self, text: str, model: str, original: Request | None) -> "Question":
        """`original` is the request whose privacy and routing fields it keeps."""
        return self.question_type(self, text, model, original)

    def error_body(self, status: int, code: str, message: str) -> bytes:
        return json.encode(self.error(status, code, message))
