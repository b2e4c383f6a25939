"""A subscription's sign-in: a token of Claude, ChatGPT or Copilot that rotates, and is not billed by use."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from loopstop.config import Upstream
from loopstop.config.providers import OPENAI, issuer_of
from loopstop.dialects.codec import object_of, string

CHATGPT_ACCOUNT = "chatgpt-account-id"
CHATGPT = Upstream("chatgpt", "https://chatgpt.com", "chatgpt.com", "/backend-api/codex", provider=OPENAI.id)
HEADERS = (CHATGPT_ACCOUNT, "copilot-integration-id")  # that only a subscription's client sends

_HOSTS = ("chatgpt.com", "githubcopilot.com")
_CLAUDE_TOKEN = "sk-ant-oat"


def is_subscription(headers: Mapping[str, str], keys: Sequence[str]) -> bool:
    """A header alone does not make an API key one, or it would lift that key's limit in dollars."""
    others = [key for key in keys if not key.startswith(_CLAUDE_TOKEN)]
    has_claude_token, has_header = len(others) < len(keys), any(name in headers for name in HEADERS)
    has_api_key = any(key.startswith("sk-") or issuer_of(key) for key in others)
    return bool(keys) and (has_claude_token or has_header) and not has_api_key


def may_be_subscription(headers: Mapping[str, str], keys: Iterable[str], host: str) -> bool:
    """Whether anything at all points to one."""
    return (
        any(key.startswith(_CLAUDE_TOKEN) for key in keys)
        or any(name in headers for name in HEADERS)
        or "oauth-" in headers.get("anthropic-beta", "")
        or host.endswith(_HOSTS)
    )


def account_of(headers: Mapping[str, str]) -> str:
    """What stays the same when the token rotates. A workspace's members share an account, so a JWT's subject counts."""
    subject = ""
    with suppress(IndexError, ValueError):
        claims = base64.urlsafe_b64decode(headers.get("authorization", "").split(".")[1] + "==")
        subject = string(object_of(claims).get("sub"))
    return f"{headers.get(CHATGPT_ACCOUNT, '')} {subject}"
