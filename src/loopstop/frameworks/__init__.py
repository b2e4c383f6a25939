"""Who the client is, and how it is ended.

No single reply ends every agent, so the ending is chosen from what the request shows: its tools
(`terminal`), its response schema (`schemas`) and its prompt (`conventions`). `endings` has the order
in which they are tried, and `retries` makes an error final. `identity` is what is read from headers, `automatic`
finds the requests that a client makes by itself, and `histories` marks its feedback and restores what it leaves out.
`agents` names the coding agents. Nothing here knows a wire format.
"""

from loopstop.frameworks.agents import is_codex, label_of
from loopstop.frameworks.automatic import is_automatic, is_side_request
from loopstop.frameworks.endings import acts_again, closing_text, ending, is_last_word
from loopstop.frameworks.histories import as_it_happened, marked
from loopstop.frameworks.identity import (
    LITELLM_CALLER,
    end_user,
    header_for,
    header_named_by,
    headers_in_message,
    identity_in_message,
    parent_session,
    session_name,
    subagent_name,
)
from loopstop.frameworks.retries import error_status, final_message
from loopstop.frameworks.terminal import terminal_tool

__all__ = [
    "LITELLM_CALLER",
    "acts_again",
    "as_it_happened",
    "closing_text",
    "end_user",
    "ending",
    "error_status",
    "final_message",
    "header_for",
    "header_named_by",
    "headers_in_message",
    "identity_in_message",
    "is_automatic",
    "is_codex",
    "is_last_word",
    "is_side_request",
    "label_of",
    "marked",
    "parent_session",
    "session_name",
    "subagent_name",
    "terminal_tool",
]
