"""A small OTLP receiver on loopback, by gRPC and by HTTP."""

import gzip
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import grpc
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


class Span(NamedTuple):
    service: str
    name: str
    trace: str
    id: str
    parent: str
    began: int
    ended: int
    failed: bool
    state: str
    attributes: dict
    resource: dict


class Collector:
    """It takes what is sent while `answering` is set, and otherwise lets the sender wait."""

    def __init__(self, credentials=None):
        self._credentials = credentials

    def __enter__(self):
        self.received = []
        """Each export as it came, so that taking it costs little."""
        self.headers = {}
        self.answering = threading.Event()
        self.answering.set()
        self._rpc = grpc.server(ThreadPoolExecutor(16))
        export = grpc.unary_unary_rpc_method_handler(
            lambda data, call: self._take(data, call.invocation_metadata())
        )
        service = "opentelemetry.proto.collector.trace.v1.TraceService"
        self._rpc.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(service, {"Export": export})]
        )
        if self._credentials:
            port = self._rpc.add_secure_port("127.0.0.1:0", self._credentials)
        else:
            port = self._rpc.add_insecure_port("127.0.0.1:0")
        self.address = f"127.0.0.1:{port}"
        self._rpc.start()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Post)
        self._http.take = self._take
        self.http_address = f"127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.answering.set()
        self._rpc.stop(None).wait()
        self._http.shutdown()
        self._http.server_close()

    def spans(self, trace=None):
        """All, or those of one trace, by their beginnings."""
        found = [span for data in self.received[:] for span in _read(data)]
        return sorted((one for one in found if trace in (None, one.trace)), key=lambda s: s.began)

    def _take(self, data, headers):
        self.answering.wait()
        self.headers = {name.lower(): value for name, value in headers}
        self.received.append(data)
        return b""


class _Post(BaseHTTPRequestHandler):
    def do_POST(self):
        data = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Content-Encoding"] == "gzip":
            data = gzip.decompress(data)
        if found := self.path == "/v1/traces":
            self.server.take(data, self.headers.items())
        self.send_response_only(200 if found else 404)
        self.end_headers()


def _read(data):
    for group in ExportTraceServiceRequest.FromString(data).resource_spans:
        resource = _values(group.resource.attributes)
        for span in (span for scope in group.scope_spans for span in scope.spans):
            yield Span(
                *(resource["service.name"], span.name),
                *(span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex()),
                *(span.start_time_unix_nano, span.end_time_unix_nano),
                span.status.code == span.status.STATUS_CODE_ERROR,
                *(span.trace_state, _values(span.attributes), resource),
            )


def _values(attributes):
    return {each.key: _value(each.value) for each in attributes}


def _value(value):
    inner = getattr(value, value.WhichOneof("value"))
    return [*map(_value, inner.values)] if value.HasField("array_value") else inner
