"""A dialect, and what the requests of all dialects share: a JSON object around a history that is left as bytes."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from enum import Enum, auto
from functools import partial
from typing import Any, ClassVar, Protocol, Self, TypeVar
from urllib.parse import quote, unquote

from msgspec import Raw, Struct
from msgspec.json import Decoder
from propcache import cached_property
from xxhash import xxh3_64, xxh3_64_intdigest

from loopstop.dialects import codec
from loopstop.dialects.codec import ABSENT, MALFORMED, Json, mapping, mappings, object_of, string
from loopstop.dialects.codec import TooDeepError as TooDeepError
from loopstop.dialects.content import inline_excess, paragraphs
from loopstop.dialects.reader import Framing, Reader, Rendered
from loopstop.dialects.usage import service_in
from loopstop.guard.history.fingerprints import digest
from loopstop.guard.history.steps import USERS_SIDE, Answer, Message, Role
from loopstop.guard.spending.spend import Service, Usage

_CACHE_CONTROL = re.compile(rb'"cache_control":(?:null|(?:"(?:type|ttl|scope)":"\w*")*)')
_ANYTHING = Decoder(Raw)


class UnreadableError(Exception):
    """The body is not a request of this dialect. It goes upstream unchanged."""


class Tool(Struct, frozen=True):
    name: str
    description: str = ""
    schema: Mapping[str, Any] = {}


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
    folds: tuple[range, ...] = ()  # of messages that are left out; a notice that follows one takes its place
    # Where the provider holds the history: the answer to continue instead, and its calls' ids by the request's.
    rewind: tuple[str, Mapping[str, str]] | None = None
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


class Adaptation(Struct, frozen=True):
    """What follows from adapting a request to another model."""

    service: Service
    first_changed: int | None  # from this message on, signed thinking holds for only one of the two models
    # What the client asked for, and the provider no longer sees to:
    demands: Sequence[Callable[[Answer], bool]]
    stop: Sequence[str]

    def fitted(self, answer: Answer) -> Answer | None:
        """The answer in the form that the client asked for, if it can be given that."""
        if ends := [answer.text.index(each) for each in self.stop if each in answer.text]:
            answer = Answer(answer.text[: min(ends)], reasoning=answer.reasoning)
        return answer if all(demand(answer) for demand in self.demands) else None


class Detour(Struct, frozen=True):
    """How to go on from an answer that the provider does not hold, where it holds the history.

    The provider knows the history up to the answer before it, and may still be waiting for the results of that
    answer's calls. So the next request continues from there, and brings what the provider missed.
    """

    whole: bytes  # with the text that the provider missed; kept in memory only
    lasting: bytes  # ids alone, for the store

    @classmethod
    def after(cls, previous: str, *forms: Sequence[object]) -> Self:
        return cls(*(codec.encode({"previous": previous, "missed": missed}) for missed in forms))


class Envelope(Struct, kw_only=True):
    """The fields of every request. They take any value, so that an odd one does not slip past the guard."""

    model: Any = None
    stream: Any = None
    tools: Raw = ABSENT
    tool_choice: Any = None
    service_tier: Any = None
    speed: Any = None
    inference_geo: Any = None
    prompt_cache_options: Any = None
    safety_identifier: Any = None
    user: Any = None
    metadata: Raw = ABSENT

    def end_user(self) -> str:
        name = _name_in(self.safety_identifier) or _name_in(self.user)
        return name if name or self.metadata is ABSENT else _name_in(object_of(self.metadata).get("user_id"))


def _name_in(value: Any) -> str:
    """A customer's id is often a number, which gateways and local servers accept."""
    return str(value) if type(value) is int else string(value).strip()


E = TypeVar("E", bound=Envelope)


class Messages(dict[int, Message]):
    """A history's messages by their index. Each is decoded when it is first asked for."""

    mark: Callable[[Message], Message] | None = None  # is applied to each text that is not the model's

    def __init__(self, entries: Sequence[Any], decode: Callable[[Any], Message]) -> None:
        self._entries, self._decode = entries, decode

    def __missing__(self, index: int) -> Message:
        try:
            message = self._decode(self._entries[index])
        except RecursionError:
            message = Message(Role.SYSTEM)
        if self.mark and message.text and message.role in USERS_SIDE:
            message = self.mark(message)
        self[index] = message
        return message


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
    messages: Messages
    message: Callable[[int], Message]  # never raises for an index in range: one that makes no sense is an empty one

    _history: Sequence[Raw]  # the entries as written
    _starts: Sequence[int]  # the first entry of each message, and then the end
    _preamble: Raw | bytes = b""  # what the model reads before the history
    _written: Self | None = None  # see `restored`
    _prefixes: dict[int, int]  # those that have been worked out

    @abstractmethod
    def __init__(self, dialect: "Dialect", path: str, body: bytes) -> None:
        """Calls `_open` and `_set_history`."""

    def __len__(self) -> int:
        """The number of messages. The items that make up one answer are one message."""
        return len(self._starts) - 1

    @property
    def is_as_written(self) -> bool:
        """False if it is `restored`."""
        return self._written is None

    def restored(self, messages: Sequence[Message], places: Sequence[int]) -> Self:
        """The same request, read as these messages. `places` has, for each and for the end, where a notice goes."""
        view = copy(self)
        view.message, view._starts, view._written, view._prefixes = messages.__getitem__, places, self, {}
        return view

    def prefix(self, count: int) -> int:
        """A signed 64-bit digest of the first `count` messages, as they were written."""
        count = min(count, len(self._starts) - 1)
        if count in self._prefixes:
            return self._prefixes[count]
        if self._written is not None:
            prefix = digest(*map(_spelled_out, map(self.message, range(count))))
        elif len(self.body) < codec.HUGE:
            prefix = xxh3_64_intdigest(b"\0".join(self._comparable[: self._starts[count] + 1])) - 2**63
        else:  # the same, without a copy
            hashed = xxh3_64(self._comparable[0])
            for entry in self._comparable[1 : self._starts[count] + 1]:
                hashed.update(b"\0")
                hashed.update(entry)
            prefix = hashed.intdigest() - 2**63
        self._prefixes[count] = prefix
        return prefix

    def instructions(self) -> str:
        """The system prompt, wherever this dialect keeps it."""
        texts = [string(codec.value_of(self._preamble))] if self._preamble else []
        for message in map(self.message, range(len(self))):
            if message.role is not Role.SYSTEM:
                break
            texts.append(message.text)
        return paragraphs(*texts)

    def tools(self) -> Sequence[Tool]:
        """The tools that the client runs."""
        return self._declared

    def text_size(self) -> int:
        """The body's size in bytes, with each inline image or file counted as a page of text."""
        return len(self.body) - inline_excess(self.body)

    @abstractmethod
    def response_schema(self) -> Mapping[str, Any] | None:
        """The schema that the answer's text must meet; empty if any JSON object will do."""

    @abstractmethod
    def amend(self, amendments: Amendments, provider: str) -> bytes:
        """The body to send; `body` itself if nothing changes. `provider` is the upstream's host and port."""

    @abstractmethod
    def adaptation(self, model: str) -> Adaptation:
        """For when it is amended to go to this model."""

    @abstractmethod
    def reader(self, amendments: Amendments, streamed: bool) -> Reader:
        """A reader for the answer to the amended request. `streamed` is what the upstream did."""

    @abstractmethod
    def synthesize(self, answer: Answer, usage: Usage, replaced: Reader | None = None) -> Rendered:
        """A whole answer, streamed if the client asked for that. A call without an id is given one.

        `replaced` has read the upstream's answer, if there was one.
        """

    def error_event(self, status: int, code: str, message: str, sequence: int = 0) -> bytes:
        """An error for a stream that has already begun. `sequence` is from `Reader.next_sequence`."""
        return self.dialect.framing.frame(self.dialect.error(status, code, message))

    def with_query(self, query: str) -> Self:
        """For a format in which the URL's query shapes the answer."""
        return self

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

    def _open(self, dialect: "Dialect", body: bytes, decoder: Decoder[E]) -> E:
        """Decode the envelope, and take from it what all dialects have."""
        self.dialect, self._prefixes = dialect, {}
        self.body = self._readable = body
        try:
            try:
                envelope = decoder.decode(body)
            except MALFORMED:
                self._readable = codec.mend(body)
                _ANYTHING.decode(self._readable)  # whatever its shape, absurd nesting is refused
                envelope = decoder.decode(self._readable)
        except RecursionError:
            raise TooDeepError from None
        except MALFORMED as error:
            raise UnreadableError(str(error)) from None
        self.model = string(envelope.model)
        self.stream = envelope.stream is True
        self.service = service_in(partial(getattr, envelope))
        self.user = envelope.end_user()
        self._tools, self._tool_choice = envelope.tools, envelope.tool_choice
        self.has_tools = is_filled(envelope.tools)
        self.choice = choice_of(envelope.tool_choice)
        return envelope

    def _set_history(self, entries: Sequence[Any], decode: Callable[[Any], Message]) -> None:
        """With one entry for each message."""
        self._history, self._starts = entries, range(len(entries) + 1)
        self.messages = Messages(entries, decode)
        self.message = self.messages.__getitem__

    @abstractmethod
    def _tools_in(self, declaration: Json) -> Iterable[Tool]:
        """The tools in one entry of `tools` that the client runs."""

    @cached_property
    def _declared(self) -> Sequence[Tool]:
        return [tool for declaration in self._declarations() for tool in self._tools_in(declaration)]

    def _declarations(self) -> Iterable[Json]:
        return mappings(codec.value_of(self._tools))

    @cached_property
    def _comparable(self) -> Sequence[bytes | Raw]:
        """The preamble and the entries, in a form that stays the same when the client moves its `cache_control`."""
        written = [self._preamble, *self._entries()]
        if b'"cache_control"' not in b"\0".join(written[-2:]):
            return written
        # A text with `cache_control` is a list of one part, and may turn into a string once that has moved on.
        bare = _CACHE_CONTROL.sub(b"", b"\0".join(written).translate(None, b"{}[], \t\r\n"))
        return bare.replace(b'"type":"text"', b"").replace(b'"text":', b"").split(b"\0")

    def _entries(self) -> Sequence[bytes | Raw]:
        return self._history


class OwnRequest(Protocol):
    """A request that the proxy makes for itself. See `questions.Question`."""

    service: Service
    reader: Callable[[bool], Reader]

    def body(self, host: str, rejection: bytes | None = None) -> bytes: ...


def headers_at_top(event: Json, headers: Json) -> Json | None:
    return event | {"headers": headers}


class Dialect(Struct, frozen=True, kw_only=True):
    """One wire format, and all that depends on it."""

    name: str
    paths: re.Pattern[str]  # finds the decoded paths to which it is posted; may have the groups `model` and `action`
    plain_action: str = ""  # only where the path names the model: the action for an answer that is not streamed
    path: str  # where a request of the proxy's own goes at another upstream
    variant_of: "Dialect | None" = None  # for a cloud's form of a dialect: the usual form, which `path` takes
    framing: Framing
    request_type: type[Request]
    question_type: Callable[["Dialect", str, str, Request | None], OwnRequest]
    reader: Callable[[bool], Reader]  # for the answer, streamed or not, to a request that was not read
    error: Callable[[int, str, str], Json]  # from a status, a code and a message
    keep_alive: bytes  # for a stream whose first event has passed...
    first_keep_alive: bytes  # ...and for one that has had none
    carry_headers: Callable[[Json, Json], Json | None] = headers_at_top  # None for an event that SDKs do not pass on

    def read(self, path: str, body: bytes, query: str = "") -> Request:
        """Raises `UnreadableError` or `TooDeepError`."""
        request = self.request_type(self, path, body)
        return request.with_query(query) if query else request

    def model_in(self, path: str) -> str:
        """Empty unless the format names its model in the path."""
        found = self.paths.search(path) if self.plain_action else None
        return found["model"] if found else ""

    def path_for(self, path: str, model: str | None, *, is_aside: bool) -> str:
        """The same path for another model, or for an aside, which is never streamed. Both paths are percent-encoded."""
        decoded = unquote(path)
        if not (self.plain_action and (found := self.paths.search(decoded))):
            return path
        before, between = decoded[: found.start("model")], decoded[found.end("model") : found.start("action")]
        action = self.plain_action if is_aside else found["action"]
        return quote(before, safe="/:@") + quote(model or found["model"], safe=":@") + between + action

    def question(self, text: str, model: str, original: Request | None) -> OwnRequest:
        """`original` is the request whose privacy and routing fields it keeps."""
        return self.question_type(self, text, model, original)

    def with_headers(self, events: bytes, headers: Json) -> bytes:
        """The end of a stream, with these headers in the last event that can carry them."""
        for written, payload, _ in reversed([*self.framing.splitter().events(events)]):
            if (event := object_of(payload)) and (carrier := self.carry_headers(event, headers)):
                before, _, after = events.rpartition(written)
                return before + self.framing.frame(carrier) + after
        return events

    def error_body(self, status: int, code: str, message: str) -> bytes:
        return codec.encode(self.error(status, code, message))


def _spelled_out(message: Message) -> str:
    """Stores hold digests of exactly this form."""
    return (
        f"Message(role={message.role!r}, text={message.text.strip()!r}, calls={message.calls!r}, "
        f"results={message.results!r}, reasoning={message.reasoning!r}, reference={message.reference!r}, "
        f"is_summary={message.is_summary!r})"
    )


def is_filled(array: Raw) -> bool:
    """Whether this is a list with an object in it."""
    return bytes(memoryview(array)[:256]).translate(None, b" \t\r\n").startswith(b"[{")


def choice_of(choice: Any) -> Choice:
    if type(choice) is dict:
        # Under `allowed_tools` the mode decides: Chat nests it, Responses does not.
        choice = mapping(choice.get("allowed_tools") or choice).get("mode") or choice.get("type") or "required"
    if choice is None or choice == "auto":
        return Choice.AUTO
    return Choice.NONE if choice == "none" else Choice.REQUIRED


def tool_of(declaration: Json, schema_field: str) -> Tool:
    name, description = string(declaration.get("name")), string(declaration.get("description"))
    return Tool(name, description, mapping(declaration.get(schema_field)))


def schema_of(format_: Json) -> Json | None:
    """The schema in a response format. Chat nests it one level deeper than the others."""
    if format_.get("type") not in ("json_schema", "json_object"):
        return None
    return mapping(mapping(format_.get("json_schema") or format_).get("schema"))
