"""Joins this process's standard streams to a server's, through the relay, for as long as the server lives."""

import asyncio
import secrets
import time
from collections.abc import Iterable
from math import inf

import structlog

from loopstop.config import Config
from loopstop.guard.policy import Policy
from loopstop.guard.progress.assessments import CallOutcome
from loopstop.mcp import messages, wording
from loopstop.mcp.breakers import ProcessBreakers
from loopstop.mcp.calls import Channel
from loopstop.mcp.messages import MAX_MESSAGE, RpcMessage, error_response, joined, mapping, parse
from loopstop.mcp.recorder import Recorder
from loopstop.mcp.relay import ToolRelay
from loopstop.mcp.server import Server
from loopstop.mcp.stdio.child import Child
from loopstop.mcp.stdio.pipes import Line, PipeReader, PipeWriter
from loopstop.mcp.tool_list import ToolList
from loopstop.store import Store, open_store
from loopstop.waiting import wait_until

log = structlog.get_logger()

STDIN, STDOUT = 0, 1
MAX_UNREAD = 2**20  # bytes that the client has not read, beyond which the server is not read either
EXIT_SECONDS = 3.0  # that a server has to exit by itself, once its input has ended and no call is left
SLOW_EXIT_SECONDS = 60.0  # the same while another request is open, as when npx is still installing the server
CLOSED_EXIT_SECONDS = 0.5  # the same, once it has closed its output
CLOSE_STORE_SECONDS = 0.5
FLUSH_SECONDS = 10.0  # after the server's exit, how long a client may take to read more of its output
CHECK_EVERY = 0.1  # seconds, while closing


async def relay_stdio(child: Child, name: str, config: Config) -> int:
    """Returns the server's exit status. `name` stands for the server until it gives its own."""
    store: Store | None = None

    async def opened() -> Store:
        nonlocal store
        store = store or await open_store(config.db)
        return store

    recorder = Recorder(opened)
    breakers = ProcessBreakers(recorder)
    status = await StdioBridge(child, Server(name, recorder, breakers, secrets.token_hex(8)), config.policy).run()
    breakers.close()
    await recorder.close()
    if store:
        await asyncio.wait([asyncio.create_task(store.close())], timeout=CLOSE_STORE_SECONDS)
    return status


class StdioBridge(Channel):
    def __init__(self, child: Child, server: Server, policy: Policy) -> None:
        super().__init__(policy)
        self._child = child
        self._server = server
        self._relay = ToolRelay(server, ToolList())
        self._closing = asyncio.Event()  # one of the four streams has ended, or the server has
        self._is_client_behind = False  # it has left so much unread that the server is not read either
        self._to_client = PipeWriter(STDOUT, self._regulate)
        self._to_server = PipeWriter(child.stdin.fileno(), self._regulate)
        self._from_client = PipeReader(STDIN, self._client_line, self._client_ended)
        self._from_server = PipeReader(child.stdout.fileno(), self._server_line, self._closing.set)
        child.exited.add_done_callback(lambda _: self._closing.set())

    async def run(self) -> int:
        await self._closing.wait()
        await self._let_server_exit()
        self.can_send = False
        ending = asyncio.create_task(self._child.end())
        status = await self._child.exited
        self._from_server.finish()
        self._from_client.finish()
        self._relay.end_calls(self, wording.server_exited(status), CallOutcome.OUTAGE)
        await asyncio.gather(ending, self._flush())
        return status

    def answer(self, response: RpcMessage) -> None:
        self._to_client.write_line(response.data)

    def send(self, request: RpcMessage) -> None:
        self._pause_clocks([request])
        self._to_server.write_line(request.data)

    def cancel(self, request: RpcMessage, reason: str) -> None:
        self.send(messages.cancellation(request.id, reason))

    def _client_line(self, line: Line) -> None:
        if isinstance(line, RpcMessage):
            self._refuse_from_client(line)
        else:
            parsed = parse(line)
            passed = self._relay.from_client(parsed, self)
            self._pause_clocks(passed)
            _pass_on(line, joined(line, parsed, passed), self._to_server)

    def _server_line(self, line: Line) -> None:
        if isinstance(line, RpcMessage):
            self._refuse_from_server(line)
        else:
            parsed = parse(line)
            for message in parsed:
                self._learn_name(message.result)
            _pass_on(line, joined(line, parsed, self._relay.from_server(parsed, self)), self._to_client)

    def _refuse_from_client(self, envelope: RpcMessage) -> None:
        """Whoever waits for the message, or for its answer, gets an error."""
        log.warning(f"dropped a message from the client that is {wording.OVER_LIMIT}")
        if envelope.id is not None and not envelope.method:
            self._client_line(error_response(envelope.id, wording.ANSWER_TOO_LARGE).data + b"\n")
        elif envelope.id is not None or not envelope.method:
            self.answer(error_response(envelope.id, wording.REQUEST_TOO_LARGE, messages.INVALID_REQUEST))

    def _refuse_from_server(self, envelope: RpcMessage) -> None:
        log.warning(f"dropped a message from the server that is {wording.OVER_LIMIT}")
        self._relay.match_id(envelope)
        if envelope.id is None:
            return
        if envelope.method:
            self.send(error_response(envelope.id, wording.REQUEST_TOO_LARGE, messages.INVALID_REQUEST))
        elif not self._relay.fail(envelope.id, wording.ANSWER_TOO_LARGE, CallOutcome.FAILURE):
            self.answer(error_response(envelope.id, wording.ANSWER_TOO_LARGE))

    def _learn_name(self, result: messages.RpcResult) -> None:
        """Records use the server's own name: its command line may hold a secret, and many start with `npx`."""
        info = result.server_info or mapping(result.meta).get(f"{messages.RESERVED}serverInfo")
        if type(name := mapping(info).get("name")) is str and name:
            self._server.name = name

    def _client_ended(self) -> None:
        self._relay.stop_retrying(self)
        self._closing.set()
        self._regulate()

    def _regulate(self) -> None:
        """Back-pressure. The client is still read while the server reads nothing, so that its calls can time out."""
        was_behind, self._is_client_behind = self._is_client_behind, len(self._to_client.unsent) > MAX_UNREAD
        self._from_server.set_reading(not self._is_client_behind)
        self._from_client.set_reading(max(len(self._to_server.unsent), len(self._to_client.unsent)) <= MAX_MESSAGE)
        if was_behind != self._is_client_behind:
            for clock in filter(None, (call.clock for call in self.calls)):
                (clock.resume if was_behind else clock.pause)(self)
        if self._to_client.is_broken:
            self._closing.set()
        if self._from_client.has_ended and not self._to_server.unsent:
            self._close_input()

    def _pause_clocks(self, requests: Iterable[RpcMessage]) -> None:
        """Only while the client is behind: an answer may then wait unread in the pipe, by no fault of the server."""
        for request in requests if self._is_client_behind else ():
            if (call := self._relay.call_sent_as(request.id)) and call.clock:
                call.clock.pause(self)

    def _close_input(self) -> None:
        if not self._child.stdin.closed:
            self._to_server.release()
            self._child.stdin.close()

    async def _let_server_exit(self) -> None:
        """Calls in flight may finish, and what the server has written may be read, while the client is there."""
        idle_since = time.monotonic()
        while not self._child.exited.done():
            if self._from_server.has_ended:
                await asyncio.wait([self._child.exited], timeout=CLOSED_EXIT_SECONDS)
                return
            if not (has_reader := self._to_client.has_reader()):
                self._relay.forget_calls(self)
                self._close_input()
            elif self.calls or self._to_client.unsent:
                idle_since = time.monotonic()
            is_awaited = has_reader and self._relay.has_other_requests()
            if time.monotonic() - idle_since > (SLOW_EXIT_SECONDS if is_awaited else EXIT_SECONDS):
                return
            await asyncio.wait([self._child.exited], timeout=CHECK_EVERY)

    async def _flush(self) -> None:
        left = inf
        while 0 < len(self._to_client.unsent) < left:
            left = len(self._to_client.unsent)
            await wait_until(lambda: len(self._to_client.unsent) < left, FLUSH_SECONDS)  # noqa: B023
        self._to_client.release()


def _pass_on(line: bytes, passed: bytes, writer: PipeWriter) -> None:
    if passed is line:
        writer.write(line)
    elif passed:
        writer.write_line(passed)
