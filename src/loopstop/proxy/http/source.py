"""The engine's `Source` over HTTP: which URL, key and headers each of a request's rounds and asides gets."""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from loopstop.config import Upstream
from loopstop.dialects.adapting.table import adapted_headers
from loopstop.dialects.usage import ASK_FOR_COST
from loopstop.engine.billing.prices import Target
from loopstop.proxy.http.response import JSON
from loopstop.proxy.http.upstream import Headers, HttpReply, UpstreamClient
from loopstop.proxy.routing.clouds import at_host_for
from loopstop.proxy.routing.keys import keys_in
from loopstop.proxy.routing.routes import Destination, for_model, with_own_key
from loopstop.proxy.routing.subscriptions import may_be_subscription

ASIDE_HEADER = b"x-loopstop-aside"

# With the client's idempotency key, the provider could send the answer to the client's own request.
_IDEMPOTENCY = (b"idempotency-key", b"x-idempotency-key")
# Tied to the client's model. Codex takes another name in an answer's header for a sanction on its account.
_OF_MODEL = (b"x-codex-routing-hint", b"openai-model", *_IDEMPOTENCY)
_NOT_ASIDE = (ASIDE_HEADER, b"accept", b"content-type", *_IDEMPOTENCY)
_ACCEPT = (b"accept", b"application/json")
_ANTHROPIC_VERSION = (b"anthropic-version", b"2023-06-01")


class HttpSource(Struct, frozen=True):
    client: UpstreamClient
    destination: Destination
    target: Target
    method: str
    raw_headers: Headers
    headers: Mapping[str, str]
    plain: bytes = b""  # the client's body...
    sent: bytes = b""  # ...and that as it was sent, which may be compressed
    is_other_model: bool = False

    async def send(self, body: bytes, *, asks_for_cost: bool = False) -> HttpReply:
        headers = self.raw_headers
        if body is self.plain:
            body = self.sent
        elif "content-encoding" in self.headers:
            headers = _without(headers, b"content-encoding")
        if asks_for_cost and ASK_FOR_COST[0].decode() not in self.headers:
            headers = [*headers, ASK_FOR_COST]
        reply = await self.client.send(self.method, self.destination, headers, body, readable=True)
        if self.is_other_model:
            reply.headers = _without(reply.headers, *_OF_MODEL)
        return reply

    def for_model(self, model: str) -> "HttpSource":
        to = for_model(self.destination, model)
        headers = adapted_headers(_without(self.raw_headers, *_OF_MODEL), model)
        return replace(self, destination=to, target=to.target, raw_headers=headers, is_other_model=True)

    def beside(self, kind: str, model: str | None) -> "HttpSource | None":
        keys = keys_in(self.headers if self.destination.credentials is None else self.destination.credentials)
        if may_be_subscription(self.headers, keys.values(), self.target.host):
            return None
        source = self.for_model(model) if model else self
        headers = [*_without(source.raw_headers, *_NOT_ASIDE), *_aside_headers(kind)]
        return replace(source, destination=for_model(source.destination, None, is_aside=True), raw_headers=headers)

    def elsewhere(self, kind: str, upstream: Upstream, path: str) -> "HttpSource":
        anthropic = path.endswith("/messages")
        to = with_own_key(at_host_for(upstream, path), path, "", ("x-api-key",), anthropic=anthropic)
        return HttpSource(
            self.client, to, to.target, "POST", [*_aside_headers(kind), *[_ANTHROPIC_VERSION] * anthropic], {}
        )


def _aside_headers(kind: str) -> Headers:
    return [*JSON, _ACCEPT, (ASIDE_HEADER, kind.encode())]


def _without(headers: Headers, *names: bytes) -> Headers:
    return [header for header in headers if header[0] not in names]
