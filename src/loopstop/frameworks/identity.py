"""What a client says about itself: its session, its end user and its sub-agents."""

import re
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import quote, unquote

from loopstop.guard.history.fingerprints import digest

# The first that is present names the session.
SESSION_HEADERS = (
    "x-loopstop-session",
    "session-id",  # Codex
    "session_id",  # Codex, in older versions
    "x-opencode-session-id",
    "x-claude-code-session-id",
    "x-session-id",  # opencode, and several gateways
)

USER_HEADER = "x-loopstop-user"
MAX_USER_LENGTH = 256  # characters; any e-mail address fits

# (a header that only a sub-agent sends, the header with its name)
SUBAGENT_HEADERS = (
    ("x-claude-code-agent-id", "x-claude-code-agent-id"),
    ("x-codex-parent-thread-id", "thread-id"),
    ("x-parent-session-id", "x-session-id"),  # opencode
)

# How the names of the headers begin in which a LiteLLM proxy describes its own caller.
LITELLM_CALLER = "x-litellm-user_api_key_"
_LITELLM_END_USER = f"{LITELLM_CALLER}end_user_id"
_LITELLM_HOLDER = (f"{LITELLM_CALLER}alias", f"{LITELLM_CALLER}user_id")  # of its virtual key

# Where a sub-agent has a session of its own, these name its parent's.
PARENT_HEADERS = ("x-codex-parent-thread-id", "x-parent-session-id")

# Over a WebSocket, Codex says in each message's `client_metadata` who is asking. These are the keys, and their headers.
IDENTITY_IN_MESSAGE = {
    "session_id": "session-id",
    "thread_id": "thread-id",
    "x-codex-parent-thread-id": "x-codex-parent-thread-id",
    "ws_request_header_traceparent": "traceparent",
    "ws_request_header_tracestate": "tracestate",
}
_HEADER_IN_MESSAGE = re.compile(r"ws_request_header_(x_(?:openai|codex)_[a-z0-9_]+)")

# Claude Code's `metadata.user_id` names a device and a session: as a JSON object, or in older versions as one word.
_DEVICE_AND_SESSION = re.compile(r'\{.*"device_id"|user_[0-9a-f]+_account_[0-9a-f-]*_session_')


def session_name(headers: Mapping[str, str]) -> str | None:
    """The name that the client gives its session. Header names are in lower case, and values are read as Latin-1."""
    name = next(filter(None, map(headers.get, SESSION_HEADERS)), None)
    if name is None or (name.isascii() and "%" not in name):
        return name
    if header_for(unquote(name)) == name:  # it is our own response header, sent back
        return unquote(name)
    return _decoded(name)


def _decoded(value: str) -> str:
    with suppress(UnicodeError):  # curl sends UTF-8, and Node.js Latin-1
        return value.encode("latin-1").decode()
    return value


def header_for(name: str) -> str:
    """A session's name as the value of a header."""
    return name if name.isascii() and name.isalnum() else quote(name, safe=" !#$&'()*+,/:;=?@[]")


def identity_in_message(metadata: Mapping[str, object]) -> dict[str, str]:
    found = {header: metadata.get(key) for key, header in IDENTITY_IN_MESSAGE.items()}
    return {header: value for header, value in found.items() if value and isinstance(value, str)}


def headers_in_message(metadata: Mapping[str, object]) -> list[tuple[bytes, bytes]]:
    """The headers for the provider that Codex has moved from the request into its `client_metadata`."""
    found = ((header_named_by(key), str(value)) for key, value in metadata.items())
    return [(name.encode(), value.encode()) for name, value in found if name and value.isprintable()]


def header_named_by(key: str) -> str:
    """Empty for a key of `client_metadata` that stands for no such header."""
    return found[1].replace("_", "-") if (found := _HEADER_IN_MESSAGE.fullmatch(key)) else ""


def end_user(in_body: str, headers: Mapping[str, str]) -> str:
    """The end user that a request names, if any. Two long names stay apart when they are shortened."""
    name = unquote(_decoded(headers[USER_HEADER])).strip() if USER_HEADER in headers else ""
    given = headers.get(_LITELLM_END_USER, in_body)  # LiteLLM does not give each provider the body's
    name = name or (given.strip() if given and not _DEVICE_AND_SESSION.match(given) else "")
    name = name or next(filter(None, map(headers.get, _LITELLM_HOLDER)), "")
    return name if len(name) <= MAX_USER_LENGTH else f"{name[: MAX_USER_LENGTH - 17]}…{digest(name) % 2**64:016x}"


def subagent_name(headers: Mapping[str, str]) -> str:
    """Empty for the main agent, and where the client does not say."""
    for sign, name in SUBAGENT_HEADERS:
        if headers.get(sign):
            return headers.get(name) or headers[sign]
    return ""


def parent_session(headers: Mapping[str, str]) -> str:
    return next(filter(None, map(headers.get, PARENT_HEADERS)), "")
