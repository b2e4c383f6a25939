"""Gives a final error a status and words that the client will not retry."""

import re
from collections.abc import Mapping
from http import HTTPStatus

from loopstop.dialects.base import Request
from loopstop.frameworks.agents import is_codex
from loopstop.frameworks.conventions import convention_of
from loopstop.frameworks.identity import LITELLM_CALLER

_BEFORE_STATUS_END = re.compile(r"(?<=42)(?=9)|(?<=5[02])(?=\d)")


def error_status(request: Request | None, headers: Mapping[str, str]) -> int:
    """The status for an error that is final: 402, unless this client would retry that, or pause its other users."""
    if is_codex(headers):  # it sends a request six times after a 402 or a 403, and hides the message of a 429
        return HTTPStatus.BAD_REQUEST.value
    convention = None if request is None else convention_of(request)
    status = convention.status if convention else HTTPStatus.PAYMENT_REQUIRED
    if status is HTTPStatus.PAYMENT_REQUIRED and f"{LITELLM_CALLER}hash" in headers:
        return HTTPStatus.BAD_REQUEST.value  # after a 402, LiteLLM takes the deployment out of service for everyone
    return status.value


def final_message(message: str, headers: Mapping[str, str]) -> str:
    """opencode retries any error whose text has a status such as 503, be it in a budget or inside a run's id."""
    if not headers.get("user-agent", "").lower().startswith("opencode"):
        return message
    return _BEFORE_STATUS_END.sub("\N{WORD JOINER}", message)  # which is invisible
