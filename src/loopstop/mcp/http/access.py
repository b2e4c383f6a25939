"""Who may use /mcp/NAME, and which of a request's headers go on to the server."""

import hashlib
import re
from base64 import b64decode
from collections.abc import Mapping
from contextlib import suppress

from loopstop.config import Config
from loopstop.config.urls import site_problem
from loopstop.engine.errors import DeniedError
from loopstop.guard.policy import Policy
from loopstop.proxy.http.upstream import Headers
from loopstop.proxy.routing.credentials import admin_token_of
from loopstop.proxy.routing.keys import ISSUED_PREFIX, identify
from loopstop.store import Store

KEY_HEADER = "x-loopstop-key"

_ISSUED_KEY = re.compile(rb"(?<![\w-])" + ISSUED_PREFIX.encode())
# Servers name their own headers for this. Those that begin with "mcp-" repeat parts of the message.
_CREDENTIAL_HEADER = re.compile(rb"(?!mcp-|idempotency-).*(?:auth|key|token|secret|password|credential|cookie)")


def check_site(config: Config, headers: Mapping[str, str]) -> None:
    """Against DNS rebinding, by which a web page could call a local server's tools. Raises `DeniedError`."""
    if problem := site_problem(config, headers.get("host", ""), headers.get("origin")):
        raise DeniedError(403, "other_site", problem)


async def policy_for(config: Config, headers: Mapping[str, str], store: Store) -> Policy:
    """The policy of the key in `KEY_HEADER`; the usual headers hold the server's credentials. Raises `DeniedError`."""
    key = headers.get(KEY_HEADER, "")
    if not key and config.unknown_keys == "refuse":
        raise DeniedError(401, "missing_key", f"This proxy needs one of its keys in the {KEY_HEADER} header.")
    try:
        return (await identify({"authorization": key}, config, store)).policy
    except DeniedError as error:
        if error.code == "store_down" and config.unknown_keys == "forward":  # it would pass without any key
            return config.policy
        raise


def headers_for_server(config: Config, headers: Headers) -> Headers:
    """Without Loopstop's own secrets. The origin has been checked, and would be a foreign one to the server."""
    token = admin_token_of(config).encode()
    return [
        (name, value)
        for name, value in headers
        if name != b"origin" and not name.startswith(b"x-loopstop-") and not _holds_secret(name, value, token)
    ]


def client_of(name: str, url: str, headers: Headers) -> str:
    """A digest that is the same for all requests to one server with the same credentials."""
    credentials = sorted(b"%b:%b" % header for header in headers if _CREDENTIAL_HEADER.match(header[0]))
    return hashlib.sha256(b"\n".join([name.encode(), url.encode(), *credentials])).hexdigest()


def _holds_secret(name: bytes, value: bytes, token: bytes) -> bool:
    if name.startswith((b"mcp-name", b"mcp-param-")):  # the server compares these with the message
        return False
    if value[:6].lower() == b"basic ":
        with suppress(ValueError):
            value = b64decode(value[6:])
    return _ISSUED_KEY.search(value) is not None or (bool(token) and token in value)
