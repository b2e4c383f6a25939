"""Keeps MCP clients away from the model's upstream, which must not see the tokens that they hold for their servers.

A client that was pointed at /mcp/NAME also tries other paths of the same origin: to sign in, or by an older transport.
"""

import re
from collections.abc import Container, Iterable

import msgspec

from loopstop.dialects import codec
from loopstop.engine.errors import DeniedError

# OAuth's discovery, the paths that clients assume when that finds nothing, and the transports' usual ones.
_OWN_PATH = re.compile(r"/\.well-known/(oauth|openid|mcp)|^/+(authorize|token|register|sse|mcp)(/|$)")
_SERVER_PATH = re.compile(r"/mcp/([^/]+)")
_METHOD = re.compile(r"initialize|ping|server/discover|(tools|resources|prompts|notifications|subscriptions)/.+")
_ADVICE = (
    "This looks like an MCP client's request, so Loopstop did not send it to the model's provider. "
    "MCP is served at exactly /mcp/NAME, by Streamable HTTP and without OAuth: put the server's token in a header."
)


class _Message(msgspec.Struct):
    jsonrpc: str
    method: str = ""


_MESSAGES = msgspec.json.Decoder(_Message | list[_Message])


def refuse_mcp_request(path: str, header_names: Iterable[str], servers: Container[str]) -> None:
    """Raises `DeniedError`. To a client that looks for OAuth, its status says that there is none."""
    names_server = any(name in servers for name in _SERVER_PATH.findall(path))
    if names_server or _OWN_PATH.search(path) or any(name.startswith("mcp-") for name in header_names):
        raise DeniedError(404, "mcp_request", _ADVICE)


def refuse_mcp_message(body: bytes) -> None:
    """Raises `DeniedError`. Other protocols that use JSON-RPC pass, since a gateway may serve them."""
    found = codec.read(_MESSAGES, body) if b'"jsonrpc"' in body else None
    if found and any(_METHOD.fullmatch(each.method) for each in (found if isinstance(found, list) else [found])):
        raise DeniedError(404, "mcp_request", _ADVICE)
