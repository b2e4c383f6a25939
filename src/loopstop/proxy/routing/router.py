"""Finds the caller and the destination of a request, and remembers them for the next one like it."""

from collections.abc import Mapping
from hashlib import sha256

from cachetools import FIFOCache
from msgspec import msgpack
from msgspec.structs import replace

from loopstop.config import Config
from loopstop.engine.caller import Caller
from loopstop.proxy.routing import keys, routes, subscriptions
from loopstop.proxy.routing.credentials import admin_token_of
from loopstop.proxy.routing.routes import Destination
from loopstop.store import Store

MAX_REMEMBERED = 1024
MAX_URL = 1024  # characters of one that is remembered

_HEADERS = (*keys.CREDENTIAL_HEADERS, *subscriptions.HEADERS, "anthropic-version")


class Router:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._config: Config | None = None  # under which the known routes were found
        self._known: FIFOCache[bytes, tuple[Caller, Destination]] = FIFOCache(MAX_REMEMBERED)

    async def route(
        self,
        config: Config,
        method: str,
        path: str,
        query: str,
        headers: Mapping[str, str],
        upstream: str | None = None,
    ) -> tuple[Caller, Destination]:
        """Raises `DeniedError`. `path` and `query` are as the client sent them.

        `upstream` is the one that the client asked for. The operator's choice for a key comes before it.
        """
        if config is not self._config:
            self._config, self._known = config, FIFOCache(MAX_REMEMBERED)
        known, values = self._known, tuple(map(headers.get, _HEADERS))
        inputs = sha256(msgpack.encode((method, path, query, values, upstream, admin_token_of(config)))).digest()
        if found := known.get(inputs):
            return found
        # Routing gets no header that is missing from `inputs`, so it cannot come to depend on one.
        headers = {name: value for name, value in zip(_HEADERS, values, strict=True) if value is not None}
        caller = await keys.identify(headers, config, self._store, query)
        if upstream and not (caller.issued or caller.upstream):
            caller = replace(caller, upstream=upstream)
        destination = routes.destination(config, caller, path, query, headers, method)
        # An issued key may be revoked at any time. A destination that holds a key is not kept in memory.
        if not (caller.issued or destination.credentials or "key=" in query) and len(destination.url) <= MAX_URL:
            known[inputs] = caller, destination
        return caller, destination
