"""What all readers share: splitting the body into events, and holding back those that must wait."""

from abc import abstractmethod
from enum import Enum, auto
from io import StringIO
from typing import Generic, TypeVar

from msgspec.structs import replace

from loopstop.dialects.base import Reader, Rendered
from loopstop.dialects.streams.bursts import MAX_BURST, MIN_BURST, burst_after
from loopstop.dialects.streams.sse import Splitter, data_of
from loopstop.guard.history.steps import Answer
from loopstop.guard.spending.spend import Usage

Snapshot = TypeVar("Snapshot")

MAX_MISSES = 4  # after which a stream is taken to have no bursts
GROWTH = 4  # how many times as long as the last burst the next may be


class Event(Enum):
    TOKEN = auto()  # it brought one more token and nothing else, so the next ones may be the same
    HIDDEN = auto()  # the client must not get it
    OTHER = auto()


class HoldingReader(Reader, Generic[Snapshot]):
    """`Snapshot` is what a dialect must know about the events that passed in order to end the stream after them."""

    def __init__(self, streamed: bool) -> None:
        self._splitter = Splitter() if streamed else None
        self._ready: list[bytes] = []  # events that may pass, until they are taken
        self._held: list[bytes] = []
        self._shown: Snapshot | None = None  # as of the last event that may pass; set when holding begins
        self._writing: list[str] = []
        # For `tail`, by the id of a list of pieces: the list, how many of them have been joined, and their text.
        self._joined: dict[int, tuple[list[str], int, StringIO]] = {}
        self._misses = 0  # searches for a burst that found none, in a row
        self._reach = MAX_BURST  # bytes that the next search looks at; few after a short burst, since each costs time
        self._closed = False

    def feed(self, data: bytes) -> bool:
        if (splitter := self._splitter) is None:
            self._held.append(data)
            return False
        data, start = splitter.resume(data), 0
        while found := splitter.end.search(data, start):
            end, written = found.end(), self.written
            kind = self._read_event(payload := data_of(data[start:end]))
            if payload:
                self.events += 1
            if len(data) - end >= MIN_BURST * (end - start) and kind is Event.TOKEN and self.written > written:
                end += self._read_burst(data, start, end)
            if kind is not Event.HIDDEN:
                (self._ready if self._shown is None else self._held).append(data[start:end])
            start = end
        if start < len(data):
            splitter.keep(data[start:])
        return bool(self._ready)

    def take(self) -> bytes:
        ready, self._ready = self._ready, []
        return b"".join(ready)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        if self._splitter is None:
            self._held = [b"".join(self._held)]
            self._read_body(self._held[0])
        else:
            self._hold()
            if (rest := self._splitter.rest()) and self._read_event(data_of(rest)) is not Event.HIDDEN:
                self._held.append(rest)
        self.broken = self.broken or not self.ended

    def release(self) -> bytes:
        held, self._held = self._held, []
        return b"".join([self.take(), *held])

    def cut(self, ending: Answer, usage: Usage) -> Rendered:
        # An ending may begin with the model's own text, which the client must get only once.
        own = ending.text.strip().removeprefix(self.answers()[0].text.strip())
        if not own or own.startswith("\n"):
            ending = replace(ending, text=own.lstrip())
        rest = self._rest(self._hold(), ending, usage)
        return replace(rest, body=self.take() + rest.body)

    def tail(self, size: int) -> str:
        pieces = self._writing
        _, copied, text = self._joined.get(id(pieces)) or (pieces, 0, StringIO())
        text.write("".join(pieces[copied:]))
        self._joined[id(pieces)] = (pieces, len(pieces), text)
        text.seek(max(text.tell() - size, 0))
        return text.read()

    @abstractmethod
    def _read_event(self, data: bytes) -> Event:
        """Read one event, calling `_hold` first if it must wait."""

    @abstractmethod
    def _read_body(self, body: bytes) -> None:
        """Read an unstreamed answer."""

    @abstractmethod
    def _snapshot(self) -> Snapshot:
        """The state after the events read so far."""

    @abstractmethod
    def _rest(self, shown: Snapshot, ending: Answer, usage: Usage) -> Rendered:
        """The events that follow `shown`: any text that is held, and then `ending`."""

    def _read_burst(self, data: bytes, start: int, end: int) -> int:
        """Read the events after `end` that are like the one before it. Returns their size."""
        if self._misses == MAX_MISSES:
            return 0
        tokens, size = burst_after(data[start:end], data[end : end + self._reach])
        self._write(self._writing, "".join(tokens))
        self.events += len(tokens)
        self._misses = 0 if tokens else self._misses + 1
        self._reach = min(GROWTH * (size + MIN_BURST * (end - start)), MAX_BURST)
        return size

    def _hold(self) -> Snapshot:
        """Hold everything from here on, and tell what the client has seen."""
        if self._shown is None:
            self._shown = self._snapshot()
        return self._shown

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
