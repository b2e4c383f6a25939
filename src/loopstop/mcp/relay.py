"""Follows the messages between one client and its server, and decides what becomes of each call.

A message passes as it is, unless it belongs to a call that has timed out, is refused or is retried. A retry has a
fresh id, since a session may not use one twice, and its answer gets the client's id back.
"""

import asyncio
import random
import time
from collections.abc import Iterable
from functools import partial
from math import inf

from cachetools import FIFOCache

from loopstop.guard.progress.assessments import CallOutcome
from loopstop.guard.tools.backoff import MAX_DELAY, backoff_delay
from loopstop.mcp import messages, wording
from loopstop.mcp.calls import Channel, PendingCall
from loopstop.mcp.clock import Clock, InputWaits
from loopstop.mcp.messages import Id, RpcMessage, as_known, error_result, id_of
from loopstop.mcp.outcomes import is_own_wait, outcome_of_response
from loopstop.mcp.server import Server
from loopstop.mcp.tool_list import ToolList
from loopstop.store.tools.tool_events import ToolEvent

DEFAULT_SILENCE = 300.0  # seconds without progress that end a call whose tool has no timeout
JITTER = 1.5  # a retry waits between its backoff and this many times as long
MAX_REMEMBERED = 10_000  # ids that may never be answered


class ToolRelay:
    def __init__(self, server: Server, tools: ToolList) -> None:
        self._server = server
        self._tools = tools
        self._waits = InputWaits()
        self._calls: dict[Id, PendingCall] = {}  # by the client's id
        self._tries: dict[Id | None, PendingCall] = {}  # by the id that the server has
        self._tokens: dict[Id | None, PendingCall] = {}  # by progress token
        self._timed_out: FIFOCache[Id, None] = FIFOCache(MAX_REMEMBERED)  # ids whose late answers are dropped
        self._timed_out_tokens: FIFOCache[Id | None, None] = FIFOCache(MAX_REMEMBERED)  # likewise for progress
        self._unanswered: FIFOCache[Id, str] = FIFOCache(MAX_REMEMBERED)  # the client's requests, with their methods

    def from_client(self, parsed: Iterable[RpcMessage], channel: Channel) -> list[RpcMessage]:
        """Returns what goes on to the server."""
        return [passed for message in parsed if (passed := self._from_client(message, channel))]

    def from_server(self, parsed: Iterable[RpcMessage], channel: Channel) -> list[RpcMessage]:
        """Returns what goes on to the client."""
        return [passed for message in parsed if (passed := self._from_server(message, channel))]

    def match_id(self, message: RpcMessage) -> None:
        """Give a server's response the id of its request as the client wrote it. Its bytes stay as they are."""
        if message.id is not None and not message.method:
            message.id = as_known(message.id, self._unanswered)

    def has_other_requests(self) -> bool:
        """Whether the client waits for the answer to a request that is no call."""
        return any(method not in (messages.CALL, messages.LISTEN) for method in self._unanswered.values())

    def call_sent_as(self, id: Id | None) -> PendingCall | None:
        return self._tries.get(id)

    def fail(self, id: Id, text: str, outcome: CallOutcome | None, retry_after: float = 0.0) -> bool:
        """The transport knows that this request will get no answer. Returns False if the relay does not follow it."""
        if call := self._tries.get(id):
            if self._ends_with(call, failure := call.unanswered(text), outcome, retry_after):
                call.channel.answer(failure)
            return True
        return self._response(id, messages.error_response(id, text)) is None

    def end_calls(self, channel: Channel, text: str, outcome: CallOutcome | None) -> None:
        """Answer each call of a channel that is closing."""
        self.stop_retrying(channel)
        for call in sorted(channel.calls, key=lambda call: call.number):
            self._end(call, outcome)
            channel.answer(call.unanswered(text))

    def stop_retrying(self, channel: Channel) -> None:
        """Nothing more can be sent on this channel, so a call between two tries gets the failure of its last."""
        channel.can_send = False
        for call in [call for call in channel.calls if call.retry]:
            self._give_up(call)

    def forget_calls(self, channel: Channel) -> None:
        """The client of this channel has gone."""
        for call in [*channel.calls]:
            self._end(call, None)

    def _from_client(self, message: RpcMessage, channel: Channel) -> RpcMessage | None:
        if message.id is None:
            return self._cancelled(message) if message.method == messages.CANCELLED else message
        if not message.method:
            self._waits.from_client(message.id, message)
            return message
        if self._timed_out_tokens:
            self._timed_out_tokens.pop(message.progress_token, None)
        if message.is_call:
            return self._begin(PendingCall(message, message.id, channel))
        self._timed_out.pop(message.id, None)
        self._unanswered[message.id] = message.method
        return message

    def _from_server(self, message: RpcMessage, channel: Channel) -> RpcMessage | None:
        if not message.method:
            self.match_id(message)
            return message if message.id is None else self._response(message.id, message)
        if message.method == messages.PROGRESS:
            return self._progress(message)
        if message.method == messages.LIST_CHANGED:
            self._tools.clear()
        # On the stream of one call a server asks about that call. Anywhere else it may be about any.
        self._waits.from_server(message, (call.clock for call in channel.calls or self._calls.values()))
        return message

    def _begin(self, call: PendingCall) -> RpcMessage | None:
        self._server.record(call, ToolEvent.CALL)
        if breaker := self._server.admit(call):
            self._server.record(call, ToolEvent.REFUSAL)
            if call.enforced:
                wait = (breaker.open_until or 0) - time.time()
                call.channel.answer(error_result(call.request, wording.breaker_open(call.tool, breaker.outages, wait)))
                return None
        # A client may use an id again once it has had an answer, but the server may still be at work on the first.
        is_taken = call.id in self._timed_out or call.id in self._tries
        if is_taken and not call.enforced:
            return call.request
        self._calls[call.id] = call
        if call.progress_token is not None:
            self._tokens[call.progress_token] = call
        call.channel.calls.add(call)
        return self._try(call, fresh_id=is_taken)

    def _try(self, call: PendingCall, *, fresh_id: bool) -> RpcMessage:
        call.tries += 1
        call.gave_up_waiting = False
        call.sent = call.request.with_id(messages.own_id()) if fresh_id else call.request
        if call.settings.timeout is None:  # progress extends the time, up to a run's time budget
            total, silence = call.channel.policy.run.seconds or inf, DEFAULT_SILENCE
        else:
            total, silence = call.settings.timeout, inf
        call.clock = Clock(total, silence, partial(self._expire, call))
        self._tries[call.sent.id] = call
        if not fresh_id:
            self._unanswered[call.id] = messages.CALL
        return call.sent

    def _response(self, id: Id, response: RpcMessage) -> RpcMessage | None:
        method = self._unanswered.pop(id, "")
        if call := self._tries.get(id):
            response = call.for_client(response)
            outcome = outcome_of_response(response)
            call.gave_up_waiting = outcome is CallOutcome.OUTAGE and is_own_wait(call.arguments, response)
            return response if self._ends_with(call, response, outcome) else None
        if messages.is_own(id):
            self._tools.answered(id, response)
            return None
        if id in self._timed_out:
            del self._timed_out[id]
            return None
        if method == messages.LIST:
            self._tools.add(response)
        return response

    def _progress(self, notification: RpcMessage) -> RpcMessage | None:
        token, progress = id_of(notification.params.progress_token), notification.params.progress
        if token is None:
            return notification
        if (call := self._tokens.get(as_known(token, self._tokens))) is None:
            return None if as_known(token, self._timed_out_tokens) in self._timed_out_tokens else notification
        if call.clock:
            call.clock.progress()
        if type(progress) in (int, float):
            if call.tries > 1 and progress <= call.progress:  # a retry counts from the start, and progress must rise
                return None
            call.progress = progress
        return notification

    def _cancelled(self, notification: RpcMessage) -> RpcMessage:
        id = id_of(notification.params.request_id)
        if id is None or (call := self._calls.get(id)) is None:
            return notification
        self._end(call, None)
        if call.sent is call.request:
            return notification
        return messages.cancellation(call.sent.id, "The client cancelled the call.")

    def _expire(self, call: PendingCall, seconds: float, is_silence: bool) -> None:
        self._server.record(call, ToolEvent.TIMEOUT)
        self._server.count(call, CallOutcome.OUTAGE)
        self._end(call, None)
        if not call.enforced:
            return
        if call.sent is call.request:
            self._timed_out[call.id] = None
        if call.progress_token is not None:
            self._timed_out_tokens[call.progress_token] = None
        call.channel.cancel(call.sent, "The call timed out.")
        call.channel.answer(call.unanswered(wording.timed_out(call.tool, seconds, silent=is_silence)))

    def _ends_with(
        self, call: PendingCall, response: RpcMessage, outcome: CallOutcome | None, retry_after: float = 0.0
    ) -> bool:
        """A try has ended. Returns whether the call has too; if not, its response is held for a retry."""
        if outcome is CallOutcome.OUTAGE and retry_after <= MAX_DELAY and self._has_tries_left(call):
            if call.enforced and (self._tools.is_safe(call) or not self._tools.knows(call)):
                self._end_try(call)
                call.failure, call.retry = response, asyncio.create_task(self._retry(call, retry_after))
                return False
            if self._tools.is_safe(call):
                self._server.record(call, ToolEvent.RETRY)
        self._end(call, outcome)
        return True

    def _has_tries_left(self, call: PendingCall) -> bool:
        """A call whose breaker is open has none, so a probe is never retried."""
        return call.tries < call.settings.attempts and call.channel.can_send and not self._server.breaker_if_open(call)

    async def _retry(self, call: PendingCall, retry_after: float) -> None:
        await self._tools.learn_about(call)
        if self._tools.is_safe(call):
            await asyncio.sleep(max(backoff_delay(call.settings, call.tries), retry_after) * random.uniform(1, JITTER))
            await self._tools.learn_about(call)  # the list may have changed meanwhile
        call.retry = None
        if self._tools.is_safe(call) and self._has_tries_left(call):
            self._server.record(call, ToolEvent.RETRY)
            call.channel.send(self._try(call, fresh_id=True))
        else:
            self._give_up(call)

    def _give_up(self, call: PendingCall) -> None:
        assert call.failure is not None
        self._end(call, CallOutcome.OUTAGE)
        call.channel.answer(call.failure)

    def _end_try(self, call: PendingCall) -> None:
        if call.clock:
            del self._tries[call.sent.id]
            call.clock.stop()
            self._waits.try_ended(call.clock)
            call.clock = None

    def _end(self, call: PendingCall, outcome: CallOutcome | None) -> None:
        self._end_try(call)
        if call.retry:
            call.retry.cancel()
        if self._calls.get(call.id) is call:
            del self._calls[call.id]
        if self._tokens.get(call.progress_token) is call:
            del self._tokens[call.progress_token]
        if outcome is CallOutcome.OUTAGE:
            self._server.record(call, ToolEvent.OUTAGE)
        self._server.count(call, outcome)
        call.channel.calls.remove(call)
        call.channel.call_ended()
