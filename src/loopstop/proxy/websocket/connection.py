"""One client's WebSocket. Each `response.create` on it is a turn of the engine."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import unquote

from aiohttp import WSCloseCode, WSMsgType, web

from loopstop import frameworks
from loopstop.dialects.base import UnreadableError
from loopstop.dialects.codec import mapping
from loopstop.dialects.ids import is_made_up
from loopstop.dialects.metered.paths import PathKind
from loopstop.dialects.responses import websocket as events
from loopstop.dialects.responses.reader import ResponsesReader
from loopstop.dialects.responses.websocket import ClientEvent, History, dialect_for
from loopstop.dialects.responses.writer import ResponsesWriter
from loopstop.engine.caller import Caller
from loopstop.engine.cancellation import CancelScope
from loopstop.engine.errors import REQUEST_ERRORS, Cause, DeniedError, InterruptError, problem_of
from loopstop.engine.metered import relay_metered
from loopstop.engine.offload import offload
from loopstop.engine.ports import Context
from loopstop.proxy.http.bodies import HeldBody
from loopstop.proxy.http.source import HttpSource
from loopstop.proxy.http.upstream import Headers, by_name
from loopstop.proxy.requests import OpenRequest, Services, begin_turn, keep_alive_for, split_path
from loopstop.proxy.websocket.sink import SocketSink
from loopstop.proxy.websocket.source import Lane, SocketSource

MAX_HISTORY = 64 * 2**20  # bytes, over all the lanes of a connection
MAX_LANES = 32
MAX_WAITING = 256  # turns of a connection that have not ended


class Connection:
    """Call `connect`, prepare the client's socket, and `serve` it."""

    def __init__(self, services: Services, socket: "web.WebSocketResponse[bool]", url: str, headers: Headers) -> None:
        self._services, self._socket, self._raw_headers = services, socket, headers
        self._headers = by_name(headers)
        path, _, self._query = url.partition("?")
        self._upstream_name, self._session_name, self._path = split_path(path)
        self.path = unquote(self._path)
        self._first_lane = Lane(self._pass_on, self.end)  # it has the handshake's socket, and no name yet
        self._lanes: dict[str | None, Lane] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._scopes: set[CancelScope] = set()
        self._close_code: asyncio.Future[int] = asyncio.get_running_loop().create_future()

    async def connect(self) -> Headers:
        """Returns the headers of the provider's handshake. Raises `DeniedError` or `UpstreamError`."""
        _, http = await self._route()
        return await self._first_lane.open(http)

    async def serve(self) -> None:
        receiving = asyncio.create_task(self._receive())
        code = await self._close_code
        while self._tasks:
            await asyncio.wait(self._tasks)
        await self._socket.close(code=code)
        await receiving

    def end(self, code: int) -> None:
        """Close once the turns that are running have ended. No further one begins."""
        if not self._close_code.done():
            self._close_code.set_result(code)

    def close(self) -> None:
        self.end(WSCloseCode.OK)
        for lane in (self._first_lane, *self._lanes.values()):
            lane.close()

    async def _receive(self) -> None:
        try:
            while (message := await self._socket.receive()).type in (WSMsgType.TEXT, WSMsgType.BINARY):
                await self._take(message.data)
        finally:
            self.end(WSCloseCode.OK)
            for cancel_scope in self._scopes:
                cancel_scope.interrupt(Cause.CLIENT_LEFT)

    async def _take(self, data: bytes) -> None:
        stream_id = None
        try:
            event = await offload(len(data), events.client_event, data)
            stream_id = event.stream_id
            if event.type == events.CREATE:
                lane, body = self._lane_for(stream_id), HeldBody()
                body.hold(len(data))
                self._start(self._turn(lane, event, data, body))
            elif event.type == events.STEER:
                await self._send(events.steering_refused(data))
            elif event.type != events.INTERRUPT:
                raise DeniedError(400, "unsupported_event", f"Loopstop does not relay {event.type[:200]} events.")
            elif (socket := self._lane_for(stream_id).socket) and socket.is_open:
                await socket.send(data)
        except UnreadableError as error:
            await self._send(dialect_for(None).error_body(400, "invalid_event", str(error)))
        except REQUEST_ERRORS as error:
            problem = problem_of(error)
            await self._send(dialect_for(stream_id).error_body(problem.status, problem.code, problem.message))

    def _lane_for(self, stream_id: str | None) -> Lane:
        if len(self._tasks) >= MAX_WAITING:
            raise DeniedError(429, "too_many_requests", f"Loopstop queues {MAX_WAITING} requests on a WebSocket.")
        if stream_id not in self._lanes:
            if len(self._lanes) == MAX_LANES:
                message = f"Loopstop keeps {MAX_LANES} lanes on a WebSocket. Use a stream_id again."
                raise DeniedError(400, "websocket_stream_limit_reached", message)
            self._lanes[stream_id] = Lane(self._pass_on, self.end) if self._lanes else self._first_lane
        return self._lanes[stream_id]

    async def _turn(self, lane: Lane, event: ClientEvent, data: bytes, body: HeldBody) -> None:
        dialect = dialect_for(event.stream_id)
        sink = SocketSink(self._socket, partial(keep_alive_for, dialect, self._headers))
        headers = self._headers | frameworks.identity_in_message(mapping(event.client_metadata))
        request = OpenRequest(self._services, sink, self.path, headers, self._session_name)
        self._scopes.add(request.cancel_scope)
        try:
            async with lane.lock:
                if self._close_code.done():
                    return
                try:
                    caller, source = await self._source_for(lane, event, data)
                    context = request.context(self._services.source.current, caller, source)
                    body.hold(len(source.whole))
                    items, rest = source.items, await _answer(request, context, sink, event, source.whole)
                except REQUEST_ERRORS as error:
                    items, rest = None, request.error_body(dialect, problem_of(error))
                sink.add(rest)
                # The history comes first, since the client may continue it in another lane once it has the end.
                size = len(items or b"") + sum(map(len, sink.events))
                history = await offload(size, events.history_after, items, sink.events)
                others = sum(each.size for each in self._lanes.values() if each is not lane)
                lane.keep(history, MAX_HISTORY - others)
                with suppress(InterruptError), request.cancel_scope.afresh():  # gives up on a client that reads nothing
                    await sink.write(b"")
        finally:
            self._scopes.discard(request.cancel_scope)
            body.close()
            request.close()

    async def _source_for(self, lane: Lane, event: ClientEvent, data: bytes) -> tuple[Caller, SocketSource]:
        """Checks the key anew. Raises `DeniedError`."""
        services, parent = self._services, self._parent_of(event)
        caller, http = await self._route()
        if caller.issued:
            await services.ownership.check(caller.key, "POST", self.path, data)
        size = len(data) + (len(parent.items) if parent else 0)
        items, metadata = await offload(size, event.items, parent), mapping(event.client_metadata)
        whole = await offload(size, events.with_input, data, items) if parent and items is not None else data
        return caller, SocketSource(lane, http, frameworks.headers_in_message(metadata), data, whole, items, parent)

    async def _route(self) -> tuple[Caller, HttpSource]:
        services, headers = self._services, self._headers
        caller, to = await services.router.route(
            services.source.current, "POST", self._path, self._query, headers, self._upstream_name
        )
        return caller, HttpSource(services.upstream, to, to.target, "POST", self._raw_headers, headers)

    def _parent_of(self, event: ClientEvent) -> History | None:
        """A turn may continue any lane's latest response. Any other is left for the provider to find."""
        previous = event.previous_response_id or ""
        for lane in self._lanes.values():
            if lane.history and lane.history.response_id == previous:
                return lane.history
        if event.store is False and is_made_up(previous):
            raise DeniedError(400, events.NOT_FOUND, f"Previous response with id '{previous}' not found.")
        return None

    def _pass_on(self, lane: Lane, data: bytes) -> None:
        """An event between two answers. The client may not have had the end of the first yet."""

        async def in_order() -> None:
            async with lane.lock:
                await self._send(data)

        self._start(in_order())

    async def _send(self, event: bytes) -> None:
        with suppress(ConnectionError):
            await self._socket.send_frame(event, WSMsgType.TEXT)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception():
            self.end(WSCloseCode.INTERNAL_ERROR)  # or the client would wait for ever
            task.result()  # for the event loop to log


async def _answer(request: OpenRequest, context: Context, sink: SocketSink, event: ClientEvent, body: bytes) -> bytes:
    """Returns the end of the answer. A warm-up is no step of a run, so it is only metered."""
    dialect, is_warm_up = dialect_for(event.stream_id), event.generate is False
    if not is_warm_up and (turn := await begin_turn(context, dialect, body)):
        delivery = (await turn.run()).delivery
        # An error comes without its separator, and one too many does no harm.
        return sink.with_late_headers(dialect, delivery.body + events.SEPARATOR) if delivery.own else delivery.body
    reader = partial(ResponsesReader, ResponsesWriter(dialect.framing))
    relayed = await relay_metered(context, PathKind.WARM_UP if is_warm_up else PathKind.CONVERSATION, body, reader)
    return request.error_body(dialect, relayed.problem) if relayed.problem else relayed.rest
