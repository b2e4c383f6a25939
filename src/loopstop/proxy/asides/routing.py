"""Where an aside goes, and with which headers."""

from loopstop.config import Upstream
from loopstop.proxy.context import RequestContext
from loopstop.proxy.http.response import JSON
from loopstop.proxy.rounds import MODEL_HEADERS, Aside
from loopstop.proxy.routing.credentials import provider_key
from loopstop.proxy.routing.keys import keys_in
from loopstop.proxy.routing.routes import Destination, for_model, url_at
from loopstop.proxy.routing.subscriptions import may_be_subscription

HEADER = b"x-loopstop-aside"

# With the client's idempotency key, the provider could send the answer to the client's own request.
_REPLACED = frozenset({HEADER, b"accept", b"content-type", b"idempotency-key", b"x-idempotency-key"})
_ACCEPT = (b"accept", b"application/json")
_ANTHROPIC_VERSION = (b"anthropic-version", b"2023-06-01")


def beside_the_request(context: RequestContext, kind: str, model: str | None) -> Aside | None:
    """With the request's path, query, key and headers. None for a subscription, which only its client may use."""
    destination, headers = context.destination, context.headers
    keys = keys_in(headers if destination.credentials is None else destination.credentials).values()
    if may_be_subscription(headers, keys, destination.host):
        return None
    destination = for_model(destination, model) if model else destination
    left_out = _REPLACED.union(MODEL_HEADERS) if model else _REPLACED
    kept = [header for header in context.raw_headers if header[0] not in left_out]
    return Aside(destination, [*kept, *JSON, _ACCEPT, (HEADER, kind.encode())])


def at_upstream(upstream: Upstream, kind: str, path: str) -> Aside:
    """With the key that the proxy holds, and nothing of the client's. Raises `DeniedError`."""
    anthropic = path.endswith("/messages")
    key = provider_key(upstream, path, anthropic, ("x-api-key",))
    destination = Destination(
        url_at(upstream, path, "", anthropic), upstream.host, key, upstream.provider, upstream.url
    )
    return Aside(destination, [*JSON, _ACCEPT, (HEADER, kind.encode()), *[_ANTHROPIC_VERSION] * anthropic])
