"""Claude on Amazon Bedrock: Messages, with the model and the choice of a stream in the path, and binary `framing`."""

import re
from functools import partial

from msgspec.structs import replace

from loopstop.dialects.base import Dialect, UnreadableError
from loopstop.dialects.bedrock.framing import EVENT_STREAM, KEEP_ALIVE
from loopstop.dialects.codec import Json
from loopstop.dialects.messages import MESSAGES
from loopstop.dialects.messages.reader import MessagesReader
from loopstop.dialects.messages.request import MessagesRequest
from loopstop.dialects.messages.writer import MessagesWriter

# An id has its maker before a dot, and an ARN may end in one. A name without a dot, such as the ARN of an application
# inference profile, can stand for any model.
_CLAUDE = r"[^.]{1,300}|.{0,200}anthropic\.[^/]+"
# Only names that a stream can carry too. AWS's clients try again after all but `ValidationException`.
_EXCEPTIONS = {429: "ThrottlingException", 503: "ServiceUnavailableException"}


class BedrockRequest(MessagesRequest):
    def __init__(self, dialect: Dialect, path: str, body: bytes) -> None:
        super().__init__(dialect, path, body)
        self.stream = path.rstrip("/").endswith("-stream")
        if "claude" not in self.model and b'"anthropic_version"' not in body:
            raise UnreadableError("the model is another maker's")


def _error(status: int, code: str, message: str) -> Json:
    """Anthropic's clients read `error`, and AWS's read the other two fields."""
    error = MESSAGES.error(status, code, message)
    name = _EXCEPTIONS.get(status, "InternalServerException" if status >= 500 else "ValidationException")
    return error | {"__type": name, "message": error["error"]["message"]}


BEDROCK = replace(
    MESSAGES,
    name="bedrock",
    paths=re.compile(rf"/model/(?P<model>{_CLAUDE})/(?P<action>invoke|invoke-with-response-stream)/?\Z"),
    plain_action="invoke",
    framing=EVENT_STREAM,
    variant_of=MESSAGES,
    request_type=BedrockRequest,
    reader=partial(MessagesReader, MessagesWriter(EVENT_STREAM)),
    error=_error,
    keep_alive=KEEP_ALIVE,
    first_keep_alive=KEEP_ALIVE,
)
