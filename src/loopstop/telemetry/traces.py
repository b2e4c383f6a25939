"""Exports each request as a span, with a child for each call to a provider. It needs the `otel` extra.

Only the children have `gen_ai.usage`, so a sum over a trace counts each token once. The names are those of
OpenTelemetry's conventions for generative AI, whose constants in the SDK are deprecated.
"""

import asyncio
import logging
import threading
from collections.abc import Mapping
from importlib.metadata import version
from urllib.parse import urlsplit

from cachetools import TTLCache
from opentelemetry.context import Context
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from loopstop.analysis.wording import printable
from loopstop.config.providers import VERTEX
from loopstop.dialects.metered.paths import PathKind, is_stored_response, path_kind_of
from loopstop.engine.bill import MAX_NAME_LENGTH
from loopstop.engine.trace import ProviderCall, RequestTrace
from loopstop.guard.records import Failure, Record
from loopstop.guard.spending.spend import DOLLAR
from loopstop.telemetry import otlp
from loopstop.telemetry.events import decision_fields

FLUSH_SECONDS = 2.0  # the longest that a collector can delay an exit
QUIET_SECONDS = 600.0  # between two lines from one part of the SDK, which would log every retry

_OPERATIONS = {PathKind.EMBEDDING: "embeddings", PathKind.TEXT: "text_completion"}
# Where the conventions have another name than genai-prices.
_PROVIDERS = {
    "aws": "aws.bedrock",
    "azure": "azure.ai.openai",
    "google": "gcp.gemini",
    "mistral": "mistral_ai",
    "moonshotai": "moonshot_ai",
    "x-ai": "x_ai",
}
# At an unknown host, such as a gateway's, the format is the best guess. Any other is OpenAI's.
_MAKERS = {"messages": "anthropic", "gemini": "gcp.gemini", "bedrock": "aws.bedrock", "vertex": "gcp.vertex_ai"}


class _QuietHandler(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._logged: TTLCache[str, bool] = TTLCache(100, QUIET_SECONDS)

    def emit(self, record: logging.LogRecord) -> None:
        if record.name not in self._logged:
            self._logged[record.name] = True
            logging.getLogger().handle(record)


class Traces:
    def __init__(self) -> None:
        resource = Resource.create()
        if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
            resource = resource.merge(Resource({SERVICE_NAME: "loopstop"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter()))
        self._tracer = self._provider.get_tracer("loopstop", version("loopstop"))
        self._propagator = TraceContextTextMapPropagator()
        sdk_log = logging.getLogger("opentelemetry")
        sdk_log.handlers, sdk_log.propagate = [_QuietHandler()], False

    def export(self, trace: RequestTrace) -> None:
        """It only queues the spans. A request that was neither charged nor refused, such as a listing, has none."""
        record, problem = trace.record, trace.problem
        if not (record or problem):
            return
        parent = self._propagator.extract(trace.headers, Context())
        turn = self._tracer.start_span("loopstop turn", parent, SpanKind.SERVER, start_time=trace.started)
        if not turn.is_recording():
            return
        fields, error = {}, ""
        if record:
            for call in trace.calls:
                self._export_call(call, trace, record, set_span_in_context(turn, parent))
            fields, error = decision_fields(record), _error_of(record)
            del fields["finding"]  # it may name what the agent worked on
        if problem:
            fields["status"], error = problem.status, problem.code
        _describe(turn, {f"loopstop.{name}": value for name, value in fields.items()}, error)
        turn.end()

    async def close(self) -> None:
        """The SDK would wait half a minute for a collector that hangs, so a thread that can be left does that."""
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        await asyncio.to_thread(flushing.join, FLUSH_SECONDS)

    def _export_call(self, call: ProviderCall, trace: RequestTrace, record: Record, parent: Context) -> None:
        dialect, model = call.dialect or record.dialect, _text(call.model or record.model)
        operation, address = _operation_of(dialect, trace.path), urlsplit(call.target.base_url)
        span = self._tracer.start_span(f"{operation} {model}".strip(), parent, SpanKind.CLIENT, start_time=call.started)
        attributes = {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": _provider_of(call, dialect),
            "gen_ai.conversation.id": trace.session_name,
            "gen_ai.request.model": model,
            "gen_ai.request.stream": call.is_stream,
            "gen_ai.response.id": call.response_id,
            "gen_ai.response.model": call.response_model,
            "gen_ai.response.finish_reasons": (_text(call.finish_reason),) if call.finish_reason else None,
            "gen_ai.response.time_to_first_chunk": (call.first_chunk - call.started) / 1e9
            if call.first_chunk
            else None,
            "server.address": call.target.host,
            "server.port": address.port or (443 if address.scheme == "https" else 80),
            "loopstop.call.kind": call.kind,
        }
        _describe(span, attributes | _usage_of(call), call.error)
        span.end(call.ended)


def _exporter() -> SpanExporter:
    if otlp.protocol() == otlp.GRPC:
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

        return grpc.OTLPSpanExporter()
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

    return http.OTLPSpanExporter()


def _error_of(record: Record) -> str:
    """Neither a stop that is an answer nor the failure of an agent's tool is an error of the request."""
    if record.failure in (Failure.UPSTREAM_UNREACHABLE, Failure.UPSTREAM_BROKE_OFF, Failure.CLIENT_LEFT):
        return str(record.failure)
    return str(record.status) if record.status >= 400 else ""


def _operation_of(dialect: str, path: str) -> str:
    if dialect != "other":
        return "generate_content" if dialect == "gemini" else "chat"
    kind = PathKind.FETCH if is_stored_response(path) else path_kind_of("POST", path)
    if kind in (PathKind.CONVERSATION, PathKind.FETCH):
        return "generate_content" if path.lower().endswith("generatecontent") else "chat"
    return _OPERATIONS.get(kind, "other")


def _provider_of(call: ProviderCall, dialect: str) -> str:
    if VERTEX.is_at(call.target.host):
        return _MAKERS["vertex"]
    return _PROVIDERS.get(call.target.provider, call.target.provider) or _MAKERS.get(dialect, "openai")


def _usage_of(call: ProviderCall) -> dict[str, object]:
    if not (usage := call.usage):
        return {}
    prompt = min(usage.input, call.charge.tokens)  # a charge has an upper limit
    return {
        "gen_ai.usage.input_tokens": prompt,
        "gen_ai.usage.output_tokens": call.charge.tokens - prompt,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read or None,
        "gen_ai.usage.cache_write.input_tokens": usage.cache_write or None,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning or None,
        "loopstop.call.dollars": None if usage.money is None else call.charge.money / DOLLAR,
        "loopstop.call.estimated": usage.estimated,
    }


def _describe(span: Span, attributes: Mapping[str, object], error: str) -> None:
    """What is None or empty is left out."""
    given = ((name, _text(value) if isinstance(value, str) else value) for name, value in attributes.items())
    span.set_attributes(
        {name: value for name, value in given if isinstance(value, str | float | int | tuple) and value != ""}
    )
    if error:
        span.set_attribute("error.type", str(error))
        span.set_status(StatusCode.ERROR)


def _text(name: str) -> str:
    """One lone surrogate could keep a whole batch from being encoded."""
    return printable(name[:MAX_NAME_LENGTH])
