"""One request to the upstream: sending it, reading and passing on its answer, and what it used."""

import asyncio
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import count

from msgspec import Struct
from msgspec.structs import replace

from loopstop.dialects.reader import Reader
from loopstop.dialects.usage import GATEWAY_HEADER, MODEL_HEADER, cost_in
from loopstop.engine.errors import UpstreamError
from loopstop.engine.meter import Meter
from loopstop.engine.offload import LARGE, offload
from loopstop.engine.ports import Context, Reply, Source
from loopstop.engine.trace import ProviderCall
from loopstop.guard.commands import Ask
from loopstop.guard.history.steps import Answer
from loopstop.guard.records import Failure
from loopstop.guard.spending.spend import Usage, tokens_in

MAX_HELD = 256 * 2**20  # bytes of one answer
LINGER = 0.25  # seconds that a connection may stay open after the event that ends its stream
BARE_EVENTS = 8  # the most events that open and close a stream without bringing a token
FIRST_READS = 8  # before a stream gets a task of its own, which costs more than it saves on so few
SMALL_READ = 1024  # bytes read at a time near a budget's end, so that a burst is cut where it runs out


class Purpose(Struct, frozen=True):
    """What a call is for, as its span names it. See `ProviderCall`."""

    kind: str
    model: str
    dialect: str


class Round:
    def __init__(
        self, context: Context, source: Source, meter: Meter, prompt: int, aside: Purpose | None = None
    ) -> None:
        """`prompt` is an estimate in tokens. Nothing of an aside's answer reaches the client."""
        self.status = 0
        self.reply: Reply | None = None
        self.replied_at = 0.0
        self.reader: Reader | None = None  # once an answer has begun
        self.error: bytes | None = None  # the body, where the status is no success
        self.fitted: Answer | None = None  # a rescue's first answer, in the form that the client asked for
        self.cost: int | None = None  # as the answer's headers report it
        self.routed_to = ""  # the model that a gateway names in a stream's headers
        self.was_cut = self.is_whole = self._abandoned = False
        self._context, self._source, self._meter, self._prompt, self._aside = context, source, meter, prompt, aside
        self._call: ProviderCall | None = None  # only if traces are exported
        self._size = 0  # bytes that have been read and have not passed

    def usage(self) -> Usage | None:
        """What to charge, however far the round got. The provider counts the output of a stream only at its end."""
        reader = self.reader
        if reader is None:
            return Usage(input=self._prompt, estimated=True) if self._abandoned else None
        if reader.pending:  # it is charged when it is fetched
            return None
        usage = reader.usage or Usage(input=self._prompt)
        if not reader.usage or (not self.is_whole and _output_so_far(reader) > usage.output):
            usage = replace(usage, output=_output_so_far(reader), money=None, estimated=True)
        return replace(usage, money=self.cost) if self.cost and usage.money is None else usage

    def answers(self) -> Sequence[Answer]:
        """As the client is to get them."""
        answers = self.reader.answers() if self.reader else ()
        return (self.fitted, *answers[1:]) if self.fitted else answers

    def rest(self) -> bytes:
        """All that has not passed yet."""
        return self.reader.release() if self.reader else self.error or b""

    async def run(
        self,
        body: bytes,
        reader_for: Callable[[bool], Reader],
        ask: Ask,
        *,
        stream: bool = False,
        in_pieces: bool = False,
    ) -> None:
        """Raises `UpstreamError`. `in_pieces` gives the reader each piece at once, even of what is no event stream."""
        context, sink = self._context, self._context.sink
        if context.trace:
            context.trace.calls.append(self._begin_call(ask, stream))
        try:
            reply = self.reply = await self._source.send(body, asks_for_cost=stream and self._meter.asks_for_cost)
            self.status, self.replied_at = reply.status, context.engine.clock.time()
            if not self._aside:
                sink.reply = reply
            if reply.status >= 300:
                if not self._aside:
                    sink.stop_keeping_alive()
                self.error = await self._read_whole(reply)
                return
            if not (streamed := reply.is_stream(stream)):  # a stream's headers leave before its cost is known
                self.cost = cost_in(reply.headers)
            elif GATEWAY_HEADER in (headers := dict(reply.headers)):
                self.routed_to = headers.get(MODEL_HEADER, b"").decode(errors="replace")
                context.engine.unlisted.gateways.add(self._source.target.base_url)
            reader = self.reader = reader_for(streamed)
            if not (streamed or in_pieces):
                reader.feed(await self._read_whole(reply))
            elif not await self._pass_on(reply, reader, ask, range(FIRST_READS)):
                # Each read wakes every coroutine above it, so a long stream goes on in a task of its own.
                await asyncio.create_task(self._pass_on(reply, reader, ask, count()))
            if not self.was_cut:
                await offload(self._size, self._close, reader, ask, streamed or in_pieces)
            if context.caller.issued:
                await context.ownership.give(context.caller.key, reader.stored_ids)
        except asyncio.CancelledError:
            self._abandoned = not self.reply  # the provider may be at work on it
            if self._call:
                self._call.error = "cancelled"
            raise
        finally:
            if self.reply:
                self.reply.close()
            if self._call:
                self._end_call(self._call)

    def _begin_call(self, ask: Ask, stream: bool) -> ProviderCall:
        kind = "rescue" if ask.model else "fold" if ask.fold else "round"
        purpose = self._aside or Purpose(kind, ask.model or "", "")
        self._call = ProviderCall(purpose.kind, purpose.model, purpose.dialect, self._source.target, stream)
        return self._call

    def _end_call(self, call: ProviderCall) -> None:
        call.ended = time.time_ns()
        if reader := self.reader:
            call.response_id, call.response_model, call.finish_reason = reader.id, reader.model, reader.finish_reason
        if self.status >= 300:
            call.error = str(self.status)
        elif not (self.is_whole or self.was_cut or call.error):
            call.error = Failure.UPSTREAM_BROKE_OFF if self.reply else Failure.UPSTREAM_UNREACHABLE

    def _close(self, reader: Reader, ask: Ask, is_stream: bool) -> None:
        errored = reader.broken
        reader.close()
        if is_stream and ask.whole_calls and reader.broken and not errored and reader.answers()[0].calls:
            raise UpstreamError(f"The answer from {self._source.target.host} ended inside a tool call.")
        self.is_whole = not (is_stream and reader.broken)

    async def _read_whole(self, reply: Reply) -> bytes:
        parts = []
        while data := await reply.read():
            self._count(data)
            parts.append(data)
        return b"".join(parts)

    async def _pass_on(self, reply: Reply, reader: Reader, ask: Ask, reads: Iterable[int]) -> bool:
        """Read once for each of `reads`, and pass on what need not wait. True once the stream has ended or is cut."""
        sink, is_cut, most = self._context.sink, ask.is_cut, SMALL_READ if ask.tight else None
        # A client can follow only one stream, so the answer to a later round waits to become the end of that one.
        is_held = ask.hold or self._meter.trial or sink.stream not in (None, reader)
        for _ in reads:
            if not (data := await (_last_bytes(reply) if reader.over else reply.read(most))):
                return True
            self._count(data)
            if self._call and not self._call.first_chunk:
                self._call.first_chunk = time.time_ns()
            is_ready = reader.feed(data) if self._size < LARGE else await offload(self._size, reader.feed, data)
            # What comes with the very end of a stream might as well leave with it.
            if is_ready and not is_held and not (reader.over and reply.is_drained()):
                if self._context.caller.issued:
                    await self._context.ownership.give(self._context.caller.key, reader.stored_ids)
                self._size -= await sink.pass_on(reader)
            elif not reader.over and not self._aside:
                sink.keep_alive()
            if is_cut and not reader.ended and is_cut(_output_so_far(reader), reader.written, reader.tail):
                self.was_cut = True
                return True
        return False

    def _count(self, data: bytes) -> None:
        self._context.cancel_scope.moved()
        self._size += len(data)
        if self._size > MAX_HELD:
            host = self._source.target.host
            raise UpstreamError(f"The answer from {host} is over the limit of {MAX_HELD >> 20} MB.")


def _output_so_far(reader: Reader) -> int:
    """Text that tokenizes badly still comes at no more than one event a token."""
    return max(tokens_in(reader.written), reader.events - BARE_EVENTS)


async def _last_bytes(reply: Reply) -> bytes:
    """The stream is complete, so it no longer matters how its connection ends."""
    if not reply.is_drained():
        with suppress(UpstreamError, TimeoutError):
            async with asyncio.timeout(LINGER):
                return await reply.read()
    return b""
