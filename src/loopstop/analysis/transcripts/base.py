"""What the reader of every format returns."""

from msgspec import Struct

from loopstop.analysis.recording import Recording
from loopstop.dialects.base import Request
from loopstop.frameworks import is_last_word
from loopstop.guard.history.steps import Answer
from loopstop.guard.policy import Policy


class Origin(Struct, frozen=True):
    """Where a transcript comes from."""

    format: str = "plain"
    session: str = ""  # the same for an agent and its sub-agents; a plain transcript has none
    is_subagent: bool = False


class Transcript(Struct, frozen=True):
    """One agent's line of work."""

    id: str
    recording: Recording
    origin: Origin = Origin()
    outcome: str = ""  # in lower case, if the file gives one
    request: Request | None = None  # of a plain transcript

    def is_last_word(self, policy: Policy, answer: Answer) -> bool:
        """Whether this answer ends the run by the agent's own choice."""
        if self.request is not None:
            return is_last_word(self.request, policy, answer)
        ends = (call.tool == policy.terminal_tool for call in answer.calls)
        return self.recording.has_tools and all(ends)


class UnreadablePart(Struct, frozen=True):
    """A part of a file that could not be read."""

    place: str
    cause: str
    is_certain: bool = False  # it is a problem even in a folder, where files of other kinds are expected

    def __str__(self) -> str:
        return f"{self.place}: {self.cause}"
