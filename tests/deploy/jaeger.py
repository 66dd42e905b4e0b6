"""A real Jaeger. conda-forge's is older than OTLP, so a relay passes spans to its Zipkin port."""

import json
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from tests.support.mesh import wait_until
from tests.support.programs import need

_PORTS = {
    "admin.http": 14269,
    "collector.grpc-server": 14250,
    "collector.http-server": 14268,
    "collector.zipkin": 9411,
    "http-server": 5778,
    "query.grpc-server": 16685,
    "query.http-server": 16686,
    "reporter.grpc": 14250,
}
_AGENT_PORTS = {"jaeger-binary": 6832, "jaeger-compact": 6831, "zipkin-compact": 5775}


def _tags(attributes):
    return {each.key: str(each.value.ListFields()[0][1]) for each in attributes}


class _Relay(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self, host):
        self._url = f"http://{host}:9411/api/v2/spans"

    def Export(self, request, context):
        spans = [
            {
                "traceId": span.trace_id.hex(),
                "id": span.span_id.hex(),
                **({"parentId": span.parent_span_id.hex()} if span.parent_span_id else {}),
                "name": span.name,
                "timestamp": span.start_time_unix_nano // 1000,
                "duration": (span.end_time_unix_nano - span.start_time_unix_nano) // 1000,
                "localEndpoint": {"serviceName": _tags(group.resource.attributes)["service.name"]},
                "tags": _tags(span.attributes),
            }
            for group in request.resource_spans
            for scope in group.scope_spans
            for span in scope.spans
        ]
        headers = {"Content-Type": "application/json"}
        post = urllib.request.Request(self._url, json.dumps(spans).encode(), headers)
        urllib.request.urlopen(post).close()
        return trace_service_pb2.ExportTraceServiceResponse()


def query(host, path):
    """The data of an answer from Jaeger's query API, or None."""
    with suppress(OSError), urllib.request.urlopen(f"http://{host}:16686/api/{path}") as response:
        return json.load(response)


@contextmanager
def jaeger(host):
    options = [f"--{name}.host-port={host}:{port}" for name, port in _PORTS.items()]
    options += [
        f"--processor.{name}.server-host-port={host}:{port}" for name, port in _AGENT_PORTS.items()
    ]
    relay = grpc.server(ThreadPoolExecutor(2))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(_Relay(host), relay)
    relay.add_insecure_port(f"{host}:4317")
    command = need("jaeger-all-in-one"), "--log-level=error", *options
    with subprocess.Popen(command, env={"JAEGER_DISABLED": "true"}) as process:
        try:
            wait_until(lambda: query(host, "services"))
            relay.start()
            yield
        finally:
            relay.stop(None)
            process.kill()
