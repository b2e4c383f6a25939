"""`GET /loopstop/budget` tells a key's holder what is left of the budgets that bind them."""

import msgspec

from loopstop import frameworks
from loopstop.config import ConfigSource
from loopstop.dialects import DIALECTS
from loopstop.engine.bill import Bill
from loopstop.engine.engine import Engine
from loopstop.engine.errors import DeniedError
from loopstop.proxy.http.asgi import HTTPScope, Send
from loopstop.proxy.http.response import JSON, ClientResponse
from loopstop.proxy.http.upstream import by_name
from loopstop.proxy.routing import keys
from loopstop.store import Store

PATH = "/loopstop/budget"  # an SDK puts its base URL before it, such as /v1 or /s/NAME/v1


async def serve(source: ConfigSource, engine: Engine, store: Store, scope: HTTPScope, send: Send) -> None:
    config, response = source.current, ClientResponse(send)
    headers = by_name(scope["headers"])
    try:
        if scope["method"] != "GET":
            raise DeniedError(405, "method_not_allowed", "Use GET.")
        if not keys.keys_in(headers):
            raise DeniedError(401, "invalid_api_key", "Send your API key, as in any other request.")
        caller, user = await keys.identify(headers, config, store), frameworks.end_user("", headers)
        left = await Bill(engine, caller, "", "", user, config.owners.limits_of(user, caller.policy.user)).left()
    except DeniedError as error:
        response.fail(error.status)
        await response.end(DIALECTS["chat"].error_body(error.status, error.code, error.message))
        return
    response.headers = (*JSON, (b"cache-control", b"no-store"))
    await response.end(msgspec.json.encode({"enforced": caller.policy.enforce, "budgets": left}))
