"""What all readers share: taking an answer event by event, and holding back the events that must wait."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from io import StringIO
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from loopstop.dialects.codec import Json
from loopstop.guard.history.steps import Answer
from loopstop.guard.spending.spend import Usage


class Splitter(ABC):
    """Splits one stream into events."""

    @abstractmethod
    def events(self, data: bytes) -> Iterator[tuple[bytes, bytes, bool]]:
        """For each event that these bytes complete: all its bytes, its JSON, and whether a burst may follow."""

    def burst(self) -> tuple[bytes, list[str]]:
        """Take the next events in one go, as far as they differ from the last only in their token."""
        return b"", []

    def rest(self) -> tuple[bytes, bytes]:
        """Take the bytes and the JSON of an event that was never closed."""
        return b"", b""


class Framing(Struct, frozen=True):
    """How events travel in a stream, whatever they say."""

    content_type: bytes
    splitter: Callable[[], Splitter]
    frame: Callable[[Json], bytes]


class Rendered(Struct, frozen=True):
    """An answer of the proxy's own, or the end of one, as the client gets it."""

    body: bytes
    answer: Answer  # all that the client will then hold, text that had passed before a cut included
    handles: tuple[str, ...] = ()  # see `Reader.handles`


class Event(Enum):
    TOKEN = auto()  # it brought one more token and nothing else, so the next ones may be the same
    HIDDEN = auto()  # the client must not get it
    OTHER = auto()


_HIDDEN = Event.HIDDEN  # looking up a member for each event would be slow


class Reader(ABC):
    """Reads one 2xx answer as it arrives. An unstreamed answer is a stream of one event.

    The reader alone knows how much of the answer the client has had, since every byte leaves through it: by `take`
    while it arrives, and then by `release` or `cut`.

    What `take` returns, followed by `release`, is the upstream's body byte for byte, apart from
    usage that the client did not ask for. No input makes a reader raise: what it cannot read passes.
    """

    usage: Usage | None = None  # the provider's last word so far
    model: str = ""
    id: str = ""
    finish_reason: str = ""  # in the provider's words, for the choice that ended last
    written: int = 0  # characters of text, reasoning and arguments so far, over all choices
    events: int = 0  # of a stream so far, not counting comments
    ended: bool = False  # the model has finished writing; usage may still follow
    over: bool = False  # the event that ends the stream has come
    broken: bool = False  # the answer carried an error, or (after `close`) ended before it was whole
    pending: bool = False  # a background response: the answer and its usage come when it is fetched
    has_reasoning_content: bool = False  # it has the Chat field of that name
    handles: tuple[str, ...] = ()  # provider ids by which a later request may refer to this answer
    stored_ids: frozenset[str] = frozenset()  # all that the provider may keep of it: handles, items, containers

    def __init__(self, framing: Framing, streamed: bool) -> None:
        self._splitter = framing.splitter() if streamed else None
        self._ready: list[bytes] = []  # events that may pass, until they are taken
        self._held: list[bytes] = []
        self._shown: Any = None  # the `_snapshot` as of the last event that may pass; set when holding begins
        self._writing: list[str] = []
        # For `tail`, by the id of a list of pieces: the list, how many of them have been joined, and their text.
        self._joined: dict[int, tuple[list[str], int, StringIO]] = {}
        self._closed = False

    def feed(self, data: bytes) -> bool:
        """Read the next bytes. Returns whether there is anything to `take`."""
        if (splitter := self._splitter) is None:
            self._held.append(data)
            return False
        for event, payload, may_burst in splitter.events(data):
            written, kind = self.written, self._read_event(payload)
            if payload:
                self.events += 1
            if kind is _HIDDEN:
                continue
            queue = self._ready if self._shown is None else self._held
            queue.append(event)
            if may_burst and kind is Event.TOKEN and self.written > written:
                burst, tokens = splitter.burst()
                self._write(self._writing, "".join(tokens))
                self.events += len(tokens)
                queue.append(burst)
        return bool(self._ready)

    def take(self) -> bytes:
        """The whole events that may pass and have not been taken yet. The caller must send them.

        Everything from the first fragment of a call that the client must answer is held, and so
        are the events that end the answer. An unstreamed answer is held whole.
        """
        ready, self._ready = self._ready, []
        return b"".join(ready)

    def close(self) -> None:
        """The upstream's body has ended."""
        if self._closed:
            return
        self._closed = True
        if self._splitter is None:
            self._held = [b"".join(self._held)]
            self._read_body(self._held[0])
        else:
            self._hold()
            rest, payload = self._splitter.rest()
            if rest and self._read_event(payload) is not Event.HIDDEN:
                self._held.append(rest)
        self.broken = self.broken or not self.ended

    def release(self) -> bytes:
        """Everything that has not been taken."""
        held, self._held = self._held, []
        return b"".join([self.take(), *held])

    def cut(self, ending: Answer, usage: Usage) -> Rendered:
        """The rest of the stream after what was taken: all the model's text but none of its calls, then `ending`."""
        # An ending may begin with the model's own text, which the client must get only once.
        own = ending.text.strip().removeprefix(self.answers()[0].text.strip())
        if not own or own.startswith("\n"):
            ending = replace(ending, text=own.lstrip())
        rest = self._rest(self._hold(), ending, usage)
        return replace(rest, body=self.take() + rest.body)

    def tail(self, size: int) -> str:
        """The last characters of the text, reasoning or arguments that are being written."""
        pieces = self._writing
        _, copied, text = self._joined.get(id(pieces)) or (pieces, 0, StringIO())
        text.write("".join(pieces[copied:]))
        self._joined[id(pieces)] = (pieces, len(pieces), text)
        text.seek(max(text.tell() - size, 0))
        return text.read()

    def next_sequence(self) -> int:
        """The number of the event that follows those that may pass, in a format that numbers them."""
        return 0

    @abstractmethod
    def answers(self) -> Sequence[Answer]:
        """The answer so far; one for each choice, and never none."""

    @abstractmethod
    def _read_event(self, data: bytes) -> Event:
        """Read one event, calling `_hold` first if it must wait."""

    @abstractmethod
    def _read_body(self, body: bytes) -> None:
        """Read an unstreamed answer."""

    @abstractmethod
    def _snapshot(self) -> Any:
        """What the dialect must know about the events read so far in order to end the stream after them."""

    @abstractmethod
    def _rest(self, shown: Any, ending: Answer, usage: Usage) -> Rendered:
        """The events that follow `shown`: any text that is held, and then `ending`."""

    def _hold(self) -> Any:
        """Hold everything from here on, and tell what the client has seen."""
        if self._shown is None:
            self._shown = self._snapshot()
        return self._shown

    def _stop_holding(self) -> None:
        """Let all that is held pass."""
        self._ready, self._held, self._shown = self._ready + self._held, [], None

    def _write_whole(self, answer: Answer) -> None:
        self._write([], answer.reasoning)
        self._write([], answer.text)
        for call in answer.calls:
            self._write([], call.arguments)

    def _write(self, pieces: list[str], piece: str) -> None:
        if piece:
            pieces.append(piece)
            self._writing = pieces
            self.written += len(piece)
