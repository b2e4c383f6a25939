"""Takes each HTTP request of an agent: checks its key, and hands it to the engine as a conversation or `unguarded`."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from urllib.parse import unquote

from loopstop.config.providers import BEDROCK
from loopstop.dialects import DIALECTS, dialect_at
from loopstop.dialects.base import Dialect
from loopstop.dialects.metered.paths import PathKind, path_kind_of
from loopstop.engine.errors import REQUEST_ERRORS, DeniedError, InterruptError, Problem, problem_of
from loopstop.proxy import unguarded
from loopstop.proxy.http import bodies
from loopstop.proxy.http.asgi import HTTPScope, Receive, Send
from loopstop.proxy.http.response import JSON, ClientResponse, stream_headers
from loopstop.proxy.http.source import HttpSource
from loopstop.proxy.http.upstream import by_name
from loopstop.proxy.requests import (
    NO_WEBSOCKET,
    OpenRequest,
    Services,
    begin_turn,
    check_headers,
    keep_alive_for,
    split_path,
)
from loopstop.proxy.routing.clouds import cloud_of
from loopstop.proxy.routing.mcp_clients import refuse_mcp_request


class Gateway:
    def __init__(self, services: Services) -> None:
        self._services = services

    async def __call__(self, scope: HTTPScope, receive: Receive, send: Send) -> None:
        services, method, raw_headers = self._services, scope["method"], list(scope["headers"])
        config, headers = services.source.current, by_name(raw_headers)
        upstream, name, path = split_path(scope["raw_path"].decode("latin-1"))
        meant = unquote(path)  # as the provider will read it
        posted = dialect_at(meant) if method == "POST" else None
        dialect = posted or _dialect_for_errors(meant, headers)
        response = ClientResponse(send, partial(keep_alive_for, dialect, headers))
        request = OpenRequest(services, response, meant, headers, name)
        body = bodies.RequestBody(receive, request.cancel_scope)
        try:
            if headers.get("upgrade", "").lower() == "websocket":  # a handshake that lost its `Connection` header
                raise DeniedError(*NO_WEBSOCKET)
            check_headers(services.upstream, headers, raw_headers)
            if not posted:
                refuse_mcp_request(meant, headers, config.mcp)
            query = scope["query_string"].decode("latin-1")
            caller, to = await services.router.route(config, method, path, query, headers, upstream)
            kind = PathKind.CONVERSATION if posted else path_kind_of(method, meant)
            is_upload = not (posted or caller.issued) and unguarded.is_upload(kind, headers)
            sent, plain = (b"", b"") if is_upload else await body.read(headers)
            if caller.issued:
                await services.ownership.check(caller.key, method, meant, plain)
            source = HttpSource(services.upstream, to, to.target, method, raw_headers, headers, plain, sent)
            context = request.context(config, caller, source)
            if posted and (turn := await begin_turn(context, posted, plain, query)):
                delivery = (await turn.run()).delivery
                if delivery.own and delivery.status >= 300:
                    response.fail(delivery.status)
                elif delivery.own:
                    response.replace_body(stream_headers(posted.framing.content_type) if delivery.is_stream else JSON)
                is_late = delivery.is_stream and response.begun
                rest = response.with_late_headers(posted, delivery.body) if is_late else delivery.body
            else:
                relayed = await unguarded.relay(context, source, response, kind, body.chunks() if is_upload else sent)
                if relayed.problem:
                    await _refuse(request, response, dialect, relayed.problem)
                    return
                rest = relayed.rest
            with suppress(InterruptError), request.cancel_scope.afresh():  # a client that reads nothing is given up on
                await response.end(rest)
        except REQUEST_ERRORS as error:
            await _refuse(request, response, dialect, problem_of(error))
        except bodies.ClientLeftError:
            pass
        finally:
            body.close()
            request.close()

    async def drain(self) -> None:
        await self._services.scopes.drain(self._services.source.current.drain)


def _dialect_for_errors(path: str, headers: Mapping[str, str]) -> Dialect:
    if cloud_of(path) is BEDROCK:
        return DIALECTS["bedrock"]
    return DIALECTS["messages" if "anthropic-version" in headers else "chat"]


async def _refuse(request: OpenRequest, response: ClientResponse, dialect: Dialect, problem: Problem) -> None:
    """Once a response has begun, the server closes its connection, so that the client sees the break."""
    body = request.error_body(dialect, problem)
    if not response.begun:
        response.fail(problem.status)
        await response.end(body)
