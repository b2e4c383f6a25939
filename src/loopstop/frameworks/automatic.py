"""Requests that a client makes by itself: side requests, and messages that send its agent back to work."""

from collections.abc import Mapping

from loopstop.dialects.base import Choice, Request
from loopstop.guard.history.steps import Role

# How Claude Code begins the last message of a side request that keeps the agent's tools.
SIDE_PROMPTS = (
    "CRITICAL: Respond with TEXT ONLY",  # compaction
    "[SUGGESTION MODE",  # what the user might type next
)

# How Claude Code and Codex mark what a stop hook said, and the news that work in the background has ended.
STOP_HOOK_OPENING = "Stop hook feedback:"
AUTOMATIC_ENDINGS = ("</hook_prompt>", "</task-notification>", "</subagent_notification>")


def is_side_request(request: Request, headers: Mapping[str, str]) -> bool:
    """Whether the request itself shows that it wants no step of the agent."""
    if request.asks_for_summary or request.choice is Choice.NONE:
        return True
    if "x-claude-code-session-id" not in headers:
        return False
    if request.max_output == 1:  # it checks that a model is there, as it does at each start on Bedrock
        return True
    text = _last_text(request)
    return any(text.startswith(prompt) or f"\n{prompt}" in text for prompt in SIDE_PROMPTS)


def is_automatic(request: Request, is_first_try: bool) -> bool:
    """Whether the client wrote the last message itself, to send its agent back to work.

    A message that got no answer stays in the history, and what the person types next is joined to it.
    """
    text = _last_text(request).strip()
    return text.endswith(AUTOMATIC_ENDINGS) or (is_first_try and text.startswith(STOP_HOOK_OPENING))


def _last_text(request: Request) -> str:
    latest = (request.message(index) for index in reversed(range(len(request))))
    return next((message.text for message in latest if message.role is not Role.SYSTEM), "")
