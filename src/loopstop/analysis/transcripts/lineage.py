"""Puts the lines of one agent together as exchanges, in the order in which they happened."""

from collections import deque
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Any

from loopstop.analysis.recording import Pricing, RecordedExchange, Recording, turns_of
from loopstop.guard.history.steps import Answer, Message, Role

UNIQUE_ID = 20  # characters; local servers give shorter ids, such as "call_0", again and again

_NO_ANSWER = Message(Role.ASSISTANT)


class Lineage:
    def __init__(self) -> None:
        self.current: RecordedExchange | None = None  # the latest, which may still grow
        self.complete: deque[RecordedExchange] = deque()  # those before it that have not been taken yet
        self._opening: list[Message] | None = []
        self._clock = 0.0

    def advance_clock(self, timestamp: Any) -> None:
        """Move the clock to a line's time. The clock never goes back, and a time without a zone is in UTC."""
        try:
            time = datetime.fromisoformat(timestamp)
            self._clock = max(self._clock, (time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp())
        except (TypeError, ValueError, OverflowError):
            pass

    def add_input(self, message: Message, timestamp: Any) -> None:
        """Add a message from the user's side."""
        self.advance_clock(timestamp)
        if self._opening is not None:
            self._opening.append(message)
        elif self.current:
            self.current.messages.append(message)

    def add_injected(self, text: str, timestamp: Any) -> None:
        """Add a message that the harness injected. In the middle of a step it goes with the results, and is no task."""
        is_mid_run = self._opening is None and self.current and self.current.messages[0].calls
        self.add_input(Message(Role.TOOL if is_mid_run else Role.USER, text), timestamp)

    def begin_answer(self, model: str) -> RecordedExchange:
        """Start a new exchange. Its request is taken to have been sent at the time of the last line."""
        if self.current:
            self.complete.append(self.current)
        self.current = RecordedExchange([_NO_ANSWER], self._opening, model=model, asked_at=self._clock)
        self._opening = None
        return self.current

    def extend_answer(self, part: Answer, timestamp: Any) -> None:
        assert self.current
        self.advance_clock(timestamp)
        said = self.current.messages[0]
        self.current.messages[0] = Message(
            Role.ASSISTANT, said.text + part.text, said.calls + part.calls, reasoning=said.reasoning + part.reasoning
        )
        self.current.answered_at = self._clock

    def rewind(self) -> None:
        """What follows goes on from an earlier answer. Work that is then done again is no repetition."""
        if self.current:
            self._opening = []

    @property
    def is_at_start(self) -> bool:
        """Whether no answer has come since the start, or since a rewind."""
        return self._opening is not None

    def close(self) -> Iterator[RecordedExchange]:
        """Yields the exchanges that have not been taken yet."""
        yield from self.complete
        if self.current:
            yield self.current


def session_recording(exchanges: Iterable[RecordedExchange], pricing: Pricing, *, has_tools: bool = True) -> Recording:
    return Recording(turns_of(exchanges, has_tools=has_tools, pricing=pricing), has_tools, is_session=True)
