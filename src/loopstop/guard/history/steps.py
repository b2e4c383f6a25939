"""What a conversation is made of, whatever its wire format."""

import re
from enum import StrEnum

from msgspec import Struct

# How an image or a file stands in a text: its kind, and a digest in letters.
ATTACHMENT = re.compile(rb"\[[a-z]+ [g-z]{16}\]")


class Call(Struct, frozen=True):
    """One tool call that the model planned."""

    id: str
    tool: str
    arguments: str  # as the model wrote them: usually a JSON object, but possibly broken or free text
    # Set in place of `arguments` for a call restored from the store, which keeps no text.
    fingerprint: int = 0


class Result(Struct, frozen=True):
    """What came back for one call. An image or a file stands in the text as a digest."""

    call_id: str  # or the tool's name, in a format without ids
    text: str
    flagged: bool = False  # the wire format itself says that the call failed


class Answer(Struct, frozen=True):
    """One reply of the model."""

    text: str = ""
    calls: tuple[Call, ...] = ()
    reasoning: str = ""


class Role(StrEnum):
    SYSTEM = "system"
    USER = "user"
    ASSISTANT = "assistant"
    TOOL = "tool"


USERS_SIDE = (Role.USER, Role.TOOL)


class Message(Struct, frozen=True):
    """One entry of a history. An entry that carries any result has the role `TOOL`."""

    role: Role
    text: str = ""
    calls: tuple[Call, ...] = ()
    results: tuple[Result, ...] = ()
    reasoning: str = ""
    reference: str = ""  # the provider's id for an answer's text, where the client sent only that
    is_summary: bool = False  # it is the provider's own summary of the history, which only the provider can read
    is_feedback: bool = False  # a framework wrote its text in the user's name, as an observation or to ask for a retry


class Judgment(StrEnum):
    """What the agent, or the judge, thinks of a result."""

    NONE = "-"
    USEFUL = "+"
    USELESS = "x"


class Task(Struct, frozen=True):
    """A user's message that may start a run."""

    text: str
    after: Answer | None = None  # the plain answer that it follows
    is_feedback: bool = False  # see `Step.is_feedback`

    def as_step(self) -> "Step":
        return Step(self.after or Answer(), reply=self.text, sent_back=True, is_feedback=self.is_feedback)


class Step(Struct, frozen=True):
    """One answer with what came back."""

    answer: Answer
    results: tuple[Result, ...] = ()
    reply: str = ""  # user-side text: the observation of an agent that acts in text, or feedback
    seconds: float = 0.0  # how long the results took, where that is known
    judged: Judgment = Judgment.NONE  # the side-channel judge on these results, if it was asked
    dropped: bool = False  # the client threw the answer away, and sent the same request again
    sent_back: bool = False  # the answer was meant to be the agent's last, and the reply has it go on
    lost_calls: bool = False  # the client kept the dropped answer's text, and lost only its calls
    is_feedback: bool = False  # the reply has a framework's feedback in it
    handle: str = ""  # the provider's id for the answer, where the provider holds the history
