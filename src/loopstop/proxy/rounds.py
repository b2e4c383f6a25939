"""One request to the upstream: sending it, reading and passing on its answer, and what it used."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import count

from msgspec import Struct
from msgspec.structs import replace

from loopstop.dialects.base import Reader
from loopstop.dialects.usage import ASK_FOR_COST, GATEWAY_HEADER, cost_in
from loopstop.guard.commands import CutTest
from loopstop.guard.spending.spend import Usage, tokens_in
from loopstop.proxy.context import RequestContext
from loopstop.proxy.http.replies import Headers, Reply, UpstreamError
from loopstop.proxy.routing.routes import Destination, for_model

MAX_HELD = 256 * 2**20  # bytes of one answer
LINGER = 0.25  # seconds that a connection may stay open after the event that ends its stream
BARE_EVENTS = 8  # the most events that open and close a stream without bringing a token
FIRST_READS = 8  # before a stream gets a task of its own, which costs more than it saves on so few
SMALL_READ = 1024  # bytes read at a time near a budget's end, so that a burst is cut where it runs out
# Tied to the client's model. Codex takes another name in an answer's header for a sanction on its account.
MODEL_HEADERS = (b"x-codex-routing-hint", b"openai-model", b"idempotency-key", b"x-idempotency-key")


class Aside(Struct, frozen=True):
    """Where a request of the proxy's own goes. Nothing of its answer reaches the client."""

    destination: Destination
    headers: Headers


class Round:
    def __init__(
        self,
        context: RequestContext,
        prompt: int,
        *,
        held_whole: bool = False,
        tight: bool = False,
        whole_calls: bool = True,
        asks_for_cost: bool = False,
        aside: Aside | None = None,
        model: str | None = None,
    ) -> None:
        """`prompt` is an estimate in tokens. `commands.Ask` explains the flags, and `model`."""
        self.status = 0
        self.reader: Reader | None = None  # once an answer has begun
        self.error: bytes | None = None  # the body, where the status is no success
        self.was_cut = False
        self.cost: int | None = None  # as the answer's headers report it
        self._asks_for_cost = asks_for_cost
        self._context = context
        self._prompt = prompt
        # A client can follow only one stream, so the answer to a later round waits to become the end of that one.
        self._held_whole = held_whole or aside is not None or context.response.stream is not None
        self._whole_calls, self._aside = whole_calls, aside
        self._destination = aside.destination if aside else context.destination
        self._is_other_model = model is not None
        if model:
            self._destination = for_model(self._destination, model)
        self._most = SMALL_READ if tight else None
        self._size = 0  # bytes that have been read and have not passed
        self.is_whole = self._abandoned = False

    @property
    def usage(self) -> Usage | None:
        """What to charge, however far the round got. A cost in the usage comes before one in the headers."""
        usage = self._counted()
        return replace(usage, money=self.cost) if self.cost and usage and usage.money is None else usage

    def _counted(self) -> Usage | None:
        """The provider counts the output of a stream only at its end."""
        reader = self.reader
        if reader is None:
            return Usage(input=self._prompt, estimated=True) if self._abandoned else None
        if reader.pending:  # it is charged when it is fetched
            return None
        if reader.usage and self.is_whole:
            return reader.usage
        known = reader.usage or Usage(input=self._prompt)
        output = max(known.output, _output_so_far(reader))
        is_exact = reader.usage and output == known.output
        return known if is_exact else replace(known, output=output, money=None, estimated=True)

    def rest(self) -> bytes:
        """All that has not passed yet."""
        return self.reader.release() if self.reader else self.error or b""

    async def run(
        self,
        body: bytes,
        reader_for: Callable[[bool], Reader],
        *,
        as_sent: bool,
        stream: bool = False,
        as_it_comes: bool = False,
        is_cut: CutTest | None = None,
    ) -> None:
        """Raises `UpstreamError`. `is_cut` hears of the output so far, and can end a stream there.

        `as_it_comes` gives the reader each piece of an answer at once, even if that is no event stream.
        """
        context = self._context
        headers = self._aside.headers if self._aside else context.raw_headers
        if not as_sent:  # only the client's own bytes can still be compressed
            headers = [header for header in headers if header[0] != b"content-encoding"]
        if self._is_other_model:
            headers = [header for header in headers if header[0] not in MODEL_HEADERS]
        if self._asks_for_cost and ASK_FOR_COST[0].decode() not in context.headers:
            headers = [*headers, ASK_FOR_COST]
        try:
            reply = await context.services.upstream.send(
                context.method, self._destination, headers, body, readable=True
            )
        except asyncio.CancelledError:
            self._abandoned = True  # the provider may be at work on it
            raise
        try:
            self.status = reply.status
            if not self._aside:
                context.response.status, context.response.headers = reply.status, reply.headers
                if self._is_other_model:
                    context.response.headers = [header for header in reply.headers if header[0] not in MODEL_HEADERS]
                if reply.status >= 300:
                    context.response.stop_keeping_alive()
            if reply.status >= 300:
                self.error = await self._read_whole(reply)
            elif (streamed := reply.is_stream(stream)) or as_it_comes:
                if not streamed:  # a stream's headers leave before its cost is known
                    self.cost = cost_in(reply.headers)
                elif GATEWAY_HEADER in dict(reply.headers):
                    context.services.unlisted.gateways.add(self._destination.base_url)
                self.reader = reader_for(streamed)
                await self._read_stream(reply, self.reader, is_cut)
            else:
                self.reader, self.cost = reader_for(False), cost_in(reply.headers)
                self.reader.feed(await self._read_whole(reply))
                self.reader.close()
                self.is_whole = True
            if self.reader:
                await context.services.ownership.give(context.caller, self.reader.stored_ids)
        finally:
            reply.close()

    async def _read_whole(self, reply: Reply) -> bytes:
        parts = []
        while data := await reply.read():
            self._count(data)
            parts.append(data)
        return b"".join(parts)

    async def _read_stream(self, reply: Reply, reader: Reader, is_cut: CutTest | None) -> None:
        if not await self._pass_on(reply, reader, is_cut, range(FIRST_READS)):
            # Each read wakes every coroutine above it, so a long stream goes on in a task of its own.
            await asyncio.create_task(self._pass_on(reply, reader, is_cut, count()))
        if self.was_cut:
            return
        errored = reader.broken
        reader.close()
        if self._whole_calls and reader.broken and not errored and reader.answers()[0].calls:
            raise UpstreamError(f"The answer from {self._destination.host} ended inside a tool call.")
        self.is_whole = not reader.broken

    async def _pass_on(self, reply: Reply, reader: Reader, is_cut: CutTest | None, reads: Iterable[int]) -> bool:
        """Read once for each of `reads`, and pass on what need not wait. True once the stream has ended or is cut."""
        context = self._context
        response = context.response
        for _ in reads:
            if not (data := await (_last_bytes(reply) if reader.over else reply.read(self._most))):
                return True
            self._count(data)
            can_pass = reader.feed(data)
            # What comes with the very end of a stream might as well leave with it.
            if can_pass and not self._held_whole and not (reader.over and reply.is_drained):
                await context.services.ownership.give(context.caller, reader.stored_ids)
                self._size -= await response.pass_on(reader)
            elif not reader.over and not self._aside:
                response.keep_alive()
            if is_cut and not reader.ended and is_cut(_output_so_far(reader), reader.written, reader.tail):
                self.was_cut = True
                return True
        return False

    def _count(self, data: bytes) -> None:
        self._context.cancel_scope.moved()
        self._size += len(data)
        if self._size > MAX_HELD:
            host = self._destination.host
            raise UpstreamError(f"The answer from {host} is over the limit of {MAX_HELD >> 20} MB.")


def _output_so_far(reader: Reader) -> int:
    """Text that tokenizes badly still comes at no more than one event a token."""
    return max(tokens_in(reader.written), reader.events - BARE_EVENTS)


async def _last_bytes(reply: Reply) -> bytes:
    """The stream is complete, so it no longer matters how its connection ends."""
    if not reply.is_drained:
        with suppress(UpstreamError, TimeoutError):
            async with asyncio.timeout(LINGER):
                return await reply.read()
    return b""
