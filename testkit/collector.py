"""Implements an OTLP trace receiver on loopback, over gRPC or HTTP, with OpenTelemetry's own protos."""

import contextlib
import gzip
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import add_TraceServiceServicer_to_server
from opentelemetry.proto.trace.v1.trace_pb2 import Span

PROTOCOLS = ("http/protobuf", "grpc")


def values(attributes):
    """Return OTLP attributes as a dict of Python values."""

    def plain(value):
        kind = value.WhichOneof("value")
        return list(map(plain, value.array_value.values)) if kind == "array_value" else getattr(value, kind)

    return {each.key: plain(each.value) for each in attributes}


@dataclass
class Received:
    """Holds one exported span, with the attributes of the resource that sent it."""

    message: Span
    resource: dict

    def __post_init__(self):
        span = self.message
        self.name, self.attributes = span.name, values(span.attributes)
        self.trace, self.id, self.parent = span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex()


class Collector(contextlib.ExitStack):
    """Records the spans that it receives. Once it is entered, `variables` point a service at it."""

    def __init__(self, protocol, *, is_stuck=False, certificate=None):
        """With `is_stuck`, exports are recorded but never answered. `certificate` enables gRPC mutual TLS."""
        super().__init__()
        self.exports, self.headers, self._certificate = [], [], certificate
        self._protocol, self._may_answer = protocol, threading.Event()
        if not is_stuck:
            self._may_answer.set()

    def __enter__(self):
        port = self._serve_grpc() if self._protocol == "grpc" else self._serve_http()
        self.callback(self._may_answer.set)
        self.variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http{'s' if self._certificate else ''}://127.0.0.1:{port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": self._protocol,
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        return self

    def spans(self, trace=None):
        return [
            Received(span, values(group.resource.attributes))
            for export in list(self.exports)
            for group in export.resource_spans
            for scope in group.scope_spans
            for span in scope.spans
            if trace in (None, span.trace_id.hex())
        ]

    def Export(self, request, context):
        return self._take(request, context.invocation_metadata())

    def _take(self, request, headers):
        self.headers.append({name.lower(): value for name, value in headers})
        self.exports.append(request)
        self._may_answer.wait()
        return otlp.ExportTraceServiceResponse()

    def _serve_grpc(self):
        server = grpc.server(ThreadPoolExecutor(8))
        add_TraceServiceServicer_to_server(self, server)
        if self._certificate:
            authority, chain, key = (path.read_bytes() for path in self._certificate)
            port = server.add_secure_port(
                "127.0.0.1:0", grpc.ssl_server_credentials([(key, chain)], authority, True)
            )
        else:
            port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        self.callback(lambda: server.stop(None).wait())
        return port

    def _serve_http(self):
        take = self._take

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                if (self.path, self.headers["content-type"]) != ("/v1/traces", "application/x-protobuf"):
                    self.send_error(404)
                    return
                body = self.rfile.read(int(self.headers["content-length"]))
                body = gzip.decompress(body) if self.headers["content-encoding"] == "gzip" else body
                take(otlp.ExportTraceServiceRequest.FromString(body), self.headers.items())
                with contextlib.suppress(OSError):  # The service has gone.
                    self.send_response(200)
                    self.send_header("content-length", "0")  # A success has no fields.
                    self.end_headers()

            def log_message(self, *_):
                pass

        server = self.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.callback(server.shutdown)
        return server.server_port
