"""One HTTP request to the server, and the reading of its reply: a whole body, or a stream of events."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

import structlog
from msgspec.structs import replace

from loopstop.config import network
from loopstop.dialects import sse
from loopstop.engine.errors import UpstreamError
from loopstop.guard.progress.assessments import CallOutcome
from loopstop.mcp import wording
from loopstop.mcp.calls import PendingCall
from loopstop.mcp.http.outbox import Outbox, WholeResponse, fields_of, with_data
from loopstop.mcp.messages import MAX_MESSAGE, Id, RpcMessage, error_response, joined, parse
from loopstop.proxy.http.response import JSON
from loopstop.proxy.http.upstream import HttpReply

log = structlog.get_logger()

RESUME_AFTER = 1.0  # seconds, if the server names no time; the SDKs wait as long
_REDIRECTS = (301, 302, 303, 307, 308)

SendRequest = Callable[[], Awaitable[HttpReply]]


class _UnusableError(Exception):
    """The reply cannot be passed on, and another try would bring the same. The message is for the client."""


class Fetch:
    def __init__(
        self,
        outbox: Outbox,
        on_end: Callable[["Fetch"], None],
        send: SendRequest,
        ids: Sequence[Id],
        *,
        is_hidden: bool = False,
        resumes: bytes = b"",
    ) -> None:
        """`ids` are the requests that it is to get answers to. The client sees nothing of a hidden fetch."""
        self.ids = ids
        self.waiting = set(ids)
        self._is_hidden = is_hidden
        self._has_stray_answer = False
        self._outbox = outbox
        self._on_end = on_end
        self._relay = outbox.session.relay
        self._last_event_id = resumes
        self._resume_after = RESUME_AFTER
        self._task = asyncio.create_task(self._run(send))

    def close(self) -> None:
        """Before the end, this closes the connection, which since 2026-07-28 cancels the request."""
        self._task.cancel()
        self._on_end(self)

    async def _run(self, send: SendRequest) -> None:
        try:
            await self._read(await send())
            while self._can_resume():
                await self._resume()
            if self._calls() and self._has_stray_answer:
                raise _UnusableError("The MCP server answered, but not under the id of this call.")
            if self._calls():
                raise UpstreamError("The MCP server closed the stream before it answered")
        except UpstreamError as error:
            self._fail(f"{error}.", CallOutcome.OUTAGE)
        except _UnusableError as error:
            self._fail(str(error), CallOutcome.FAILURE)
        except Exception:
            log.exception("the MCP relay failed on a reply")
            self._fail("Loopstop had an internal error while it read the MCP server's reply.", None)
        finally:
            self._on_end(self)

    async def _read(self, reply: HttpReply) -> None:
        try:
            if reply.status in _REDIRECTS:  # a client that followed it would leave the relay, and take its key along
                raise _UnusableError(_redirected(reply))
            if reply.status == 200 and reply.is_stream(asked=False):
                await self._read_stream(reply)
            else:
                self._take_whole(WholeResponse(reply.status, reply.headers, await _body_of(reply)))
        finally:
            reply.close()

    async def _resume(self) -> None:
        """A server may close a call's stream at any time, to be polled. Doing that here keeps the call's timeout."""
        await asyncio.sleep(self._resume_after)
        reply = await self._outbox.upstream.resume(self._last_event_id)
        if reply.status != 200 or not reply.is_stream(asked=False):
            reply.close()
            raise UpstreamError(f"The MCP server broke off, and its stream could not be resumed: HTTP {reply.status}")
        await self._read(reply)

    async def _read_stream(self, reply: HttpReply) -> None:
        splitter, unsplit = sse.EventSplitter(), 0
        if not self._is_hidden:
            self._outbox.begin_stream(reply.headers)
        try:
            while data := await reply.read():
                events = [event for event, _, _ in splitter.events(data)]
                unsplit += len(data) - sum(map(len, events))
                if unsplit > MAX_MESSAGE or (events and len(events[0]) > MAX_MESSAGE):
                    raise _UnusableError(wording.ANSWER_TOO_LARGE)
                for event in events:
                    self._take_event(event)
                await self._outbox.written()
        except UpstreamError:
            if not self._can_resume():
                raise
        if not self._outbox.has_had_calls:
            self._refuse_endpoint(fields_of(rest := splitter.rest()[0]))
            self._outbox.add_event(rest)

    def _refuse_endpoint(self, fields: dict[bytes, bytes]) -> None:
        """A client would post to the path in such an event, which here leads to the model's upstream."""
        if fields.get(b"event", b"").strip() == b"endpoint":
            log.warning("an MCP server cannot be relayed", problem=wording.OLD_TRANSPORT)
            self._outbox.add_event(with_data(b"event: error", wording.OLD_TRANSPORT.encode()))
            raise _UnusableError(wording.OLD_TRANSPORT)

    def _take_event(self, event: bytes) -> None:
        fields = fields_of(event)
        self._refuse_endpoint(fields)
        if event_id := fields.get(b"id", b""):
            self._last_event_id = event_id
        if (retry := fields.get(b"retry", b"")).isdigit() and len(retry) < 10:
            self._resume_after = int(retry) / 1000
        data = fields[b"data"]
        passed = self._passed(data, self._parse(data))
        if (passed is data or passed) and not self._is_hidden:
            self._outbox.add_event(event if passed is data else with_data(event, passed), event_id)

    def _take_whole(self, whole: WholeResponse) -> None:
        parsed = self._parse(whole.body)
        if whole.status == 200 and any(message.id in self.waiting for message in parsed):
            if passed := self._passed(whole.body, parsed):
                self._outbox.add_response(passed, whole.headers)
        elif not self._is_hidden:
            # The client acts on a status such as 401 or 404, so it gets this very reply unless its response has begun.
            call = self._relay.call_sent_as(parsed[0].id)
            self._outbox.error_reply = replace(whole, body=call.for_client(parsed[0]).data) if call else whole
        if self.waiting:
            outcome = CallOutcome.OUTAGE if network.is_transient(whole.status) else CallOutcome.FAILURE
            text = f"The MCP server answered with HTTP {whole.status}, and no result."
            asked = dict(whole.headers).get(b"retry-after", b"").decode("latin-1").strip()
            self._end_requests(text, outcome, network.retry_after(asked))

    def _parse(self, data: bytes) -> list[RpcMessage]:
        parsed = parse(data)
        for message in parsed:
            self._relay.match_id(message)
        return parsed

    def _passed(self, data: bytes, parsed: list[RpcMessage]) -> bytes:
        answered = {
            message.id for message in parsed if not message.method and (message.id is not None or message.error)
        }
        self._has_stray_answer |= not answered.issubset(self.ids)
        self.waiting.difference_update(answered)
        return joined(data, parsed, self._relay.from_server(parsed, self._outbox))

    def _fail(self, text: str, outcome: CallOutcome | None) -> None:
        if not self._outbox.has_had_calls:
            id = next(iter(self.waiting), None)
            self._outbox.error_reply = WholeResponse(502, JSON, error_response(id, text).data)
        self._end_requests(text, outcome)

    def _end_requests(self, text: str, outcome: CallOutcome | None, retry_after: float = 0.0) -> None:
        for id in self.waiting:
            is_followed = self._relay.fail(id, text, outcome, retry_after)
            # Any other request's stream is the client's to resume, if it can be.
            if not is_followed and not self._last_event_id:
                self._outbox.answer(error_response(id, text))

    def _calls(self) -> list[PendingCall]:
        """Those that still wait for an answer from this fetch."""
        return [call for id in self.waiting if (call := self._relay.call_sent_as(id))]

    def _can_resume(self) -> bool:
        return bool(self._last_event_id) and any(not call.request.is_stateless for call in self._calls())


async def _body_of(reply: HttpReply) -> bytes:
    body = bytearray()
    while part := await reply.read():
        body += part
        if len(body) > MAX_MESSAGE:
            raise _UnusableError(wording.ANSWER_TOO_LARGE)
    return bytes(body)


def _redirected(reply: HttpReply) -> str:
    location = dict(reply.headers).get(b"location", b"").partition(b"?")[0].decode(errors="replace")
    return f"The MCP server redirects to {location}. Loopstop follows no redirect: put that URL in its configuration."
