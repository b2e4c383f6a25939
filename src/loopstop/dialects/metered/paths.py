"""What a path is for, under whatever prefix a provider has."""

import re
from enum import Enum, auto

from loopstop.dialects import dialect_at
from loopstop.dialects.bedrock import BEDROCK


class PathKind(Enum):
    CONVERSATION = auto()  # of a dialect, Gemini's for a Google sign-in, or Bedrock's Converse
    TEXT = auto()  # writes text, and is no conversation
    EMBEDDING = auto()  # or anything else that only reads its input
    WARM_UP = auto()  # of a WebSocket's conversation: the provider reads the input, and writes nothing
    IMAGE = auto()
    TRANSCRIPTION = auto()
    UNKNOWN = auto()  # may cost money, and may report no usage
    FETCH = auto()  # of a stored response, or its cancellation
    TOKEN_COUNT = auto()
    MODEL_LIST = auto()
    FREE = auto()  # any other read, deletion or cancellation


_CONVERSE = re.compile(r"/model/(?P<model>.{1,300})/converse(-stream)?/?$")
_POSTED = {
    path_kind: re.compile(rf"({pattern})/?$")
    for path_kind, pattern in {
        PathKind.CONVERSATION: rf"/v1internal:(generateContent|streamGenerateContent)|{_CONVERSE.pattern}",
        PathKind.TEXT: r"/(completions|responses/compact|decisions)",
        PathKind.EMBEDDING: r"/(embeddings|rerank)|:(embedContent|batchEmbedContents)",
        PathKind.IMAGE: r"/images/(generations|edits|variations)",
        PathKind.TRANSCRIPTION: r"/audio/(transcriptions|translations)",
        PathKind.TOKEN_COUNT: (
            r"/(messages/count_tokens|responses/input_tokens)|:countTokens"
            r"|/model/.{1,300}/count-tokens|/anthropic/models/count-tokens:rawPredict"
        ),
        PathKind.FREE: r"[/:](cancel|pause|stop|hangup|reject|archive)",
    }.items()
}
_FREE_METHODS = ("GET", "HEAD", "OPTIONS", "DELETE")
# Issued keys may read this, so it takes no prefix or suffix that could lead to something stored.
_MODEL_LIST = re.compile(r"(/(v\d\w*|api|openai|anthropic))*/models(/[^/]+)?/?")
_RESPONSE = re.compile(r"/responses/(?!(?:compact|input_tokens)/?$)([^/]+)(/cancel)?/?$")
_STATEFUL = re.compile(r"/(responses(/compact|/input_tokens)?|messages(/count_tokens)?)/?$")
_MODEL = re.compile(r"/models/([^/:]+):\w+/?$")


def path_kind_of(method: str, path: str) -> PathKind:
    if method == "POST" and dialect_at(path):
        return PathKind.CONVERSATION
    if fetched_response(method, path):
        return PathKind.FETCH
    if method == "POST":
        return next((path_kind for path_kind, pattern in _POSTED.items() if pattern.search(path)), PathKind.UNKNOWN)
    if method == "GET" and _MODEL_LIST.fullmatch(path):
        return PathKind.MODEL_LIST
    return PathKind.FREE if method in _FREE_METHODS else PathKind.UNKNOWN


def may_refer_to_stored(path: str) -> bool:
    """Whether a body that is posted here can name something that the provider stores."""
    return bool(_STATEFUL.search(path) or ((dialect := dialect_at(path)) and dialect.variant_of))


def fetched_response(method: str, path: str) -> str | None:
    """The id of the response that this request fetches or cancels."""
    found = _RESPONSE.search(path)
    return found[1] if found and method == ("POST" if found[2] else "GET") else None


def is_stored_response(path: str) -> bool:
    return _RESPONSE.search(path) is not None


def is_compaction(path: str) -> bool:
    return path.rstrip("/").endswith("/responses/compact")


def model_in(path: str) -> str:
    """Google and AWS name the model in the path."""
    found = _MODEL.search(path) or _CONVERSE.search(path) or BEDROCK.paths.search(path)
    return found[1] if found else ""


def may_stream_unannounced(path: str) -> bool:
    """Whether an answer may come bit by bit without being an event stream, as audio does."""
    return path_kind_of("POST", path) is PathKind.UNKNOWN
