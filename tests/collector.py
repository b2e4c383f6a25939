"""An OTLP receiver on real sockets, which decodes the protocol's own protobuf messages over HTTP and gRPC."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import grpc
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as services
from opentelemetry.proto.trace.v1 import trace_pb2


@dataclass
class Span:
    name: str
    kind: str
    trace: str
    id: str
    parent: str
    start: int
    end: int
    has_failed: bool
    attributes: dict
    resource: dict

    def __getitem__(self, name):
        return self.attributes[name]

    @property
    def tokens(self):
        return sum(self.attributes.get(f"gen_ai.usage.{part}_tokens", 0) for part in ("input", "output"))


class Collector(services.TraceServiceServicer):
    def __init__(self):
        self.url = ""
        self.spans, self.paths, self.headers = [], [], []
        self.received = b""
        self.hangs, self.status = False, 200

    @property
    def turns(self):
        return sorted((span for span in self.spans if span.kind == "SERVER"), key=lambda span: span.start)

    @property
    def calls(self):
        return sorted((span for span in self.spans if span.kind == "CLIENT"), key=lambda span: span.start)

    def calls_of(self, turn):
        return [span for span in self.calls if (span.trace, span.parent) == (turn.trace, turn.id)]

    async def handle(self, request):
        self.paths.append(request.path)
        if self.hangs:
            await asyncio.Event().wait()
        if self.status != 200:
            return web.Response(status=self.status)
        self._take(messages.ExportTraceServiceRequest.FromString(await request.read()), request.headers)
        body = messages.ExportTraceServiceResponse().SerializeToString()
        return web.Response(body=body, content_type="application/x-protobuf")

    def Export(self, request, context):
        self._take(request, dict(context.invocation_metadata()))
        return messages.ExportTraceServiceResponse()

    def _take(self, request, headers):
        self.headers.append(headers)
        self.received += request.SerializeToString()
        for group in request.resource_spans:
            self.spans += [_span(span, group.resource) for scope in group.scope_spans for span in scope.spans]


def _span(span, resource):
    return Span(
        span.name,
        trace_pb2.Span.SpanKind.Name(span.kind).removeprefix("SPAN_KIND_"),
        *(each.hex() for each in (span.trace_id, span.span_id, span.parent_span_id)),
        span.start_time_unix_nano,
        span.end_time_unix_nano,
        span.status.code == trace_pb2.Status.STATUS_CODE_ERROR,
        *({each.key: _value(each.value) for each in owner.attributes} for owner in (span, resource)),
    )


def _value(value):
    if value.HasField("array_value"):
        return [_value(each) for each in value.array_value.values]
    return getattr(value, value.WhichOneof("value"))


@contextlib.asynccontextmanager
async def collecting():
    collector = Collector()
    async with RawTestServer(collector.handle, host="127.0.0.1") as server:
        collector.url = f"http://127.0.0.1:{server.port}"
        yield collector


@contextlib.contextmanager
def serving_grpc(collector):
    """Yields its URL."""
    server = grpc.server(ThreadPoolExecutor(1))
    services.add_TraceServiceServicer_to_server(collector, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"http://127.0.0.1:{port}"
    finally:
        server.stop(None).wait()
