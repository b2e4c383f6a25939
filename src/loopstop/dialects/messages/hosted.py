"""Messages as a cloud hosts it: the path names the model, and the body must not."""

from loopstop.dialects.base import Dialect
from loopstop.dialects.codec import Json
from loopstop.dialects.messages import MessagesQuestion
from loopstop.dialects.messages.request import MessagesRequest


class HostedRequest(MessagesRequest):
    def __init__(self, dialect: Dialect, path: str, body: bytes) -> None:
        super().__init__(dialect, path, body)
        self.model = dialect.model_in(path)

    def _rewritten(self, changes: Json) -> bytes:
        return super()._rewritten(changes | {"model": None})


class HostedQuestion(MessagesQuestion):
    def _completed(self, fields: Json, host: str, named: set[str]) -> Json:
        return {name: value for name, value in super()._completed(fields, host, named).items() if name != "model"}
