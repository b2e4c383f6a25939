"""The ASGI types. They are Litestar's, but only a type checker imports it for them, since that import is slow."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from litestar.types import HTTPScope, Receive, Send
else:
    HTTPScope = Receive = Send = Any

__all__ = ["App", "HTTPScope", "Receive", "Send"]

App = Callable[[HTTPScope, Receive, Send], Awaitable[None]]
