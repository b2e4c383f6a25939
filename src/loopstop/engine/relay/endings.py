"""What the client gets in the end: the upstream's answer, an answer of ours, or an error."""

from msgspec import Struct
from msgspec.structs import replace

from loopstop import frameworks
from loopstop.dialects.base import Detour, Request
from loopstop.dialects.reader import Reader
from loopstop.engine.bill import Bill
from loopstop.engine.errors import REQUEST_ERRORS, Problem, problem_of
from loopstop.engine.ports import Context
from loopstop.engine.relay.rounds import Round
from loopstop.guard.commands import Ending, Fail, Substitute, Synthesize
from loopstop.guard.history.steps import Answer
from loopstop.guard.outcome import Delivery
from loopstop.guard.records import Failure
from loopstop.guard.spending.spend import Usage, tokens_in

_NO_DETOUR = Detour(b"", b"")
_FAULT = Problem(502, "guard_error", "Loopstop had an internal error. Its log has the cause.")
_BROKE_OFF = Problem(502, Failure.UPSTREAM_BROKE_OFF, "The provider's answer broke off.", Failure.UPSTREAM_BROKE_OFF)


class Endings(Struct, frozen=True):
    context: Context
    request: Request
    bill: Bill
    sent: Round | None  # the latest
    detour: bytes  # the one that this request itself needed

    def delivery(
        self, ending: Ending | Exception, problem: Problem | None, finished: bool, by_rescue: bool
    ) -> Delivery:
        """`problem` says why the latest round has no answer. The flags are about the answer, if it has one."""
        sent, reader = self.sent, self.sent.reader if self.sent else None
        if isinstance(ending, REQUEST_ERRORS):
            return self._failed(problem_of(ending, answering=reader is not None))
        if isinstance(ending, Substitute):
            return self._substituted(ending.answer, reader)
        if isinstance(ending, Synthesize):
            return self._last_answer(ending, reader)
        if isinstance(ending, Fail):
            return self._turned_away(ending.message, "budget_exceeded")
        # After a fault of ours, a whole answer is still delivered.
        if isinstance(ending, Exception) and (problem or not reader or not reader.ended):
            return self._failed(_FAULT)
        if problem or not sent:
            return self._failed(problem or _FAULT)
        if reader is None and self.context.sink.begun:
            message = sent.rest().decode(errors="replace")
            return self._failed(Problem(sent.status, "upstream_error", message, Failure.UPSTREAM_STATUS))
        if reader is None:
            return Delivery(body=sent.rest(), status=sent.status, failure=Failure.UPSTREAM_STATUS)
        answer = sent.answers()[0]
        if sent.fitted and answer != reader.answers()[0]:
            return replace(self._substituted(answer, reader), finished=finished)
        if self.context.sink.stream not in (None, reader):  # part of a refused answer has reached the client
            return self._failed(_BROKE_OFF) if reader.broken else self._substituted(answer, reader)
        # The run's own model may reject a stored response of the stronger one.
        detour = self.request.detour(self.detour, answer) if by_rescue and self.request.previous else None
        return Delivery(
            body=reader.release(),
            status=sent.status,
            answer=None if reader.broken and answer == Answer() else answer,
            handles=reader.handles,
            detour=(detour or _NO_DETOUR).whole,
            lasting_detour=(detour or _NO_DETOUR).lasting,
            finished=finished,
            failure=Failure.UPSTREAM_BROKE_OFF if reader.broken else Failure.NONE,
        )

    def _last_answer(self, command: Synthesize, reader: Reader | None) -> Delivery:
        """In the form that ends this client."""
        request, headers, policy = self.request, self.context.headers, self.context.caller.policy
        mark, text, closing = command.mark, command.text, command.closing
        answer = frameworks.ending(request, headers, policy, mark=mark, text=text, closing=closing)
        if answer is None:
            said = frameworks.closing_text(request, policy, closing) if closing else ""
            return self._turned_away("\n\n".join(filter(None, (mark, said or text))), "run_stopped")
        return replace(self._substituted(answer, reader), finished=not mark)

    def _substituted(self, answer: Answer, reader: Reader | None) -> Delivery:
        """`answer` in place of the upstream's, or as the end of it if some of that has reached the client."""
        request, stream, bill = self.request, self.context.sink.stream, self.bill
        # Clients crash or ask for ever without usage, so an answer that cost nothing reports its own size.
        size = len(answer.text) + sum(len(call.arguments) for call in answer.calls)
        usage = bill.last if bill.last.input else Usage(input=bill.prompt)
        usage = replace(usage, output=bill.last.output or tokens_in(size))
        rendered = stream.cut(answer, usage) if stream else request.synthesize(answer, usage, reader)
        # A stored conversation has all that it needs once the provider has answered.
        missed = not (request.stored and bill.metered.rounds)
        detour = (request.detour(self.detour, rendered.answer) if missed else None) or _NO_DETOUR
        return Delivery(
            body=rendered.body,
            answer=rendered.answer,
            handles=rendered.handles,
            own=True,
            is_stream=request.stream,
            detour=detour.whole,
            lasting_detour=detour.lasting,
        )

    def _turned_away(self, message: str, code: str) -> Delivery:
        """An error in the form that this client will not retry."""
        headers = self.context.headers
        status = frameworks.error_status(self.request, headers)
        return self._failed(Problem(status, code, frameworks.final_message(message, headers)))

    def _failed(self, problem: Problem) -> Delivery:
        """The error as a response, or as an event if the stream has begun."""
        sink, request, error = self.context.sink, self.request, (problem.status, problem.code, problem.message)
        if stream := sink.stream:
            body = stream.take() + request.error_event(*error, stream.next_sequence())
        else:
            body = request.error_event(*error) if sink.begun else request.dialect.error_body(*error)
        return Delivery(body=body, status=problem.status, own=True, failure=problem.failure)
