"""Sends a conversation's request upstream with the guard's amendments, and learns which of them are rejected."""

from functools import partial

from msgspec.structs import replace

from loopstop import frameworks
from loopstop.dialects import quirks
from loopstop.dialects.base import Amendments, TooDeepError
from loopstop.guard.commands import REJECTED, Ask, Offer, Placement
from loopstop.guard.lineage.stored import Switch
from loopstop.proxy.http.rejections import Amendment
from loopstop.proxy.http.replies import Headers, UpstreamError
from loopstop.proxy.rounds import Round
from loopstop.proxy.sessions.loading import FINISH, GuardedRequest

MAY_BE_SWITCH = (*REJECTED, 404)  # the last is for reasoning that the provider has not stored


class Sender:
    def __init__(self, guarded: GuardedRequest, sent: bytes) -> None:
        """`sent` is the body as the client sent it, which may be compressed."""
        self.round = Round(guarded.context, 0)  # the latest
        self._guarded, self._context, self._request, self._sent = guarded, guarded.context, guarded.request, sent
        self._rejections = guarded.context.services.rejections
        self._asks_usage = self._request.lacks_usage and not self._rejections.has(
            Amendment.USAGE_OPTION, guarded.target
        )
        self._failed: dict[bytes, tuple[Round, int, Headers]] = {}  # each body that got an error, with that error
        self._was_rejected = False  # an earlier round was, and did not merely meet a server's error

    async def send(self, ask: Ask) -> None:
        """One round, or more where the upstream rejects what the guard has no fallback for. Raises `UpstreamError`."""
        amendments = self._amendments(ask)
        await self._try_switches(ask, amendments)
        sent = self.round
        if amendments.ask_usage and sent.error and quirks.rejects_usage_option(sent.status, sent.error):
            self._asks_usage = False
            await self.send(ask)
            if self.round.reader:  # only success shows that the option was the cause
                self._rejections.add(Amendment.USAGE_OPTION, self._guarded.target)
        elif sent.status in REJECTED and ask.is_last_try:
            await self._send_unamended(ask, amendments)
        elif sent.reader:
            if self._request.has_tools:
                self._guarded.has_finish = amendments.add_tool is not None
            if self._was_rejected and not ask.model:
                self._remember(ask.placement)
        self._was_rejected |= sent.status in REJECTED and not ask.model

    async def _send_unamended(self, ask: Ask, amendments: Amendments) -> None:
        guarded, response, rejected = self._guarded, self._context.response, self.round
        shown = response.status, response.headers
        await self._try_switches(ask, Amendments(detour=amendments.detour))
        if self.round.reader:
            guarded.drop_amendments()
            if amendments == Amendments(ask_usage=True):
                self._rejections.add(Amendment.USAGE_OPTION, guarded.target)
        elif self.round.status in REJECTED and (amendments.notices or amendments.add_tool):
            # Thinking may be signed with those, so only the earlier error is sure to name the client's own mistake.
            self.round, (response.status, response.headers) = rejected, shown

    async def _try_switches(self, ask: Ask, amendments: Amendments) -> None:
        """After a rescue, leave out more of the other model's traces until this model accepts the request."""
        switching = self._guarded.switching
        switch: Switch | None = switching.switch
        while switch:
            await self._try(ask, switching.amended(amendments, switch))
            if self.round.reader:
                switching.switch = switch
            if self.round.status not in MAY_BE_SWITCH:
                return
            switch = switching.after_rejection(amendments, switch, self.round.error or b"")

    async def _try(self, ask: Ask, amendments: Amendments) -> None:
        request, guard = self._request, self._guarded.guard
        try:
            body = request.amend(amendments, self._context.destination.address)
        except TooDeepError:
            raise
        except Exception as fault:
            guard.faults.append(fault)
            if ask.model:
                raise UpstreamError("The request could not be rewritten for another model.") from fault
            body = request.body
        if self._failed and body in self._failed:  # the fallback changes nothing here, so its error stands
            self.round, self._context.response.status, self._context.response.headers = self._failed[body]
            return
        self.round = Round(
            self._context,
            guard.estimate.prompt,
            held_whole=ask.hold or bool(self._guarded.bill.trial),
            asks_for_cost=request.stream and self._guarded.bill.asks_for_cost,
            tight=ask.tight,
            whole_calls=ask.whole_calls,
            model=ask.model,
        )
        unchanged, reader_for = body is request.body, partial(request.reader, amendments)
        try:
            await self.round.run(
                self._sent if unchanged else body,
                reader_for,
                as_sent=unchanged,
                stream=request.stream,
                is_cut=ask.is_cut,
            )
        finally:
            if ask.model:
                self._guarded.bill.add_rescue_round(self.round.usage, self._guarded.switching.rate)
            else:
                self._guarded.bill.add_round(self.round.usage)
        if self.round.is_whole:
            self._guarded.bill.require_cost()
        if not self.round.reader:
            self._failed[body] = self.round, self._context.response.status, self._context.response.headers

    def _remember(self, placement: Placement) -> None:
        if placement is Placement.JOINED:
            self._rejections.add(Amendment.USUAL_NOTICE, self._guarded.target)
        elif placement is Placement.NOWHERE:
            self._rejections.add(Amendment.ANY_NOTICE, self._guarded.target_for_key)

    def _amendments(self, ask: Ask) -> Amendments:
        request, usual = self._request, self._guarded.amendments
        if ask.notices:
            usual = self._guarded.with_new_notices(usual, ask.notices, ask.placement)
        trimmed = ask.offer is Offer.ONLY_FINISH
        return replace(
            usual,
            model=ask.model,
            add_tool=FINISH if ask.add_finish else usual.add_tool,
            only_tool=(frameworks.terminal_tool(request, self._context.caller.policy) or FINISH) if trimmed else None,
            no_tools=ask.offer is Offer.NONE,
            max_output=ask.max_output and max(1, ask.max_output // request.choices),
            ask_usage=self._asks_usage,
        )
