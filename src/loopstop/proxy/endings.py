"""Renders what the proxy has to say in place of the upstream: an answer, the end of one, or an error."""

from msgspec.structs import replace

from loopstop import frameworks
from loopstop.dialects.base import Reader
from loopstop.guard.commands import Synthesize
from loopstop.guard.history.steps import Answer
from loopstop.guard.records import Failure
from loopstop.guard.spending.spend import Usage, tokens_in
from loopstop.guard.wording import partial
from loopstop.proxy.context import ErrorResponse
from loopstop.proxy.http.response import EVENT_STREAM, JSON, with_type
from loopstop.proxy.sessions.loading import GuardedRequest
from loopstop.proxy.sessions.saving import Delivery


def ended(guarded: GuardedRequest, reader: Reader | None, command: Synthesize) -> Delivery:
    """The run's last answer, in the form that ends this client."""
    request, headers, policy = guarded.request, guarded.context.headers, guarded.context.caller.policy
    text = command.text or (partial.account(guarded.guard.steps()) if command.mark else "")
    answer = frameworks.ending(request, headers, policy, mark=command.mark, text=text, closing=command.closing)
    if answer is None:
        said = frameworks.closing_text(request, policy, command.closing) if command.closing else ""
        return turned_away(guarded, "\n\n".join(filter(None, (command.mark, said or text))), "run_stopped")
    return replace(substituted(guarded, reader, answer), finished=not command.mark)


def substituted(guarded: GuardedRequest, reader: Reader | None, answer: Answer) -> Delivery:
    """`answer` in place of the upstream's, or as the end of it if some of that has reached the client."""
    request, response, bill = guarded.request, guarded.context.response, guarded.bill
    # Clients crash or ask for ever without usage, so an answer that cost nothing reports its own size.
    size = len(answer.text) + sum(len(call.arguments) for call in answer.calls)
    usage = bill.last if bill.last.input else Usage(input=guarded.guard.estimate.prompt)
    usage = replace(usage, output=bill.last.output or tokens_in(size))
    if response.stream:
        rendered = response.stream.cut(answer, usage)
    else:
        rendered = request.synthesize(answer, usage, reader)
        response.status, response.headers = 200, with_type(response.headers, EVENT_STREAM if request.stream else JSON)
    # A stored conversation has all that it needs once the provider has answered.
    missed = not (request.stored and bill.metered.rounds)
    detour = request.detour(guarded.detour, rendered.answer) if missed else None
    return Delivery(body=rendered.body, answer=rendered.answer, handles=rendered.handles, own=True, detour=detour)


def appended(guarded: GuardedRequest, reader: Reader) -> Delivery:
    """The upstream's answer as the end of a refused one, some of which has reached the client."""
    if reader.broken:
        failure = Failure.UPSTREAM_BROKE_OFF
        return failed(guarded, ErrorResponse(502, failure.value, "The provider's answer broke off.", failure))
    return substituted(guarded, reader, reader.answers()[0])


def turned_away(guarded: GuardedRequest, message: str, code: str) -> Delivery:
    """An error in the form that this client will not retry."""
    headers = guarded.context.headers
    status = frameworks.error_status(guarded.request, headers)
    return failed(guarded, ErrorResponse(status, code, frameworks.final_message(message, headers)))


def failed(guarded: GuardedRequest, error: ErrorResponse) -> Delivery:
    """The error as a response, or as an event if the stream has begun."""
    response, request = guarded.context.response, guarded.request
    if stream := response.stream:
        body = stream.take() + request.error_event(error.status, error.code, error.message, stream.next_sequence())
    elif response.begun:
        body = request.error_event(error.status, error.code, error.message)
    else:
        body = error.prepare(response, request.dialect)
    return Delivery(body=body, status=error.status, failure=error.failure)
