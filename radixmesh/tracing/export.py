"""From noted spans to a collector, through OpenTelemetry's SDK, in a thread of their own.

The SDK's tracer would make each span in the loop that feeds the GPU, and its batch processor would
then hold the interpreter's lock while it encodes 512 of them. So spans wait as they were noted, and
become the SDK's a few at a time.
"""

import logging
import os
import socket
import threading
import time
from collections import deque

from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.util.re import parse_env_headers

from radixmesh import __version__
from radixmesh.errors import StartupError
from radixmesh.settings import Service
from radixmesh.tracing import Span

log = logging.getLogger(__name__)

_SLICE = 12
"""Spans in one export, which takes about a millisecond: the steps in flight cover that."""
_LATE_SECONDS = 3
"""Exports are large only when slices do not keep up, or before the exit."""
_BREATH_SECONDS = 0.002
_PARTING_SECONDS = 0.25

_SCOPE = InstrumentationScope("radixmesh", __version__)
_UNSET, _FAILED = trace.Status(), trace.Status(trace.StatusCode.ERROR)
_FLAGS = trace.TraceFlags(0), trace.TraceFlags(trace.TraceFlags.SAMPLED)


class Exporter:
    def __init__(self, resource: Resource, otlp: SpanExporter) -> None:
        self._resource, self._otlp = resource, otlp
        self._sampler = TracerProvider(resource=resource, shutdown_on_exit=False).sampler
        self._delay = _number("OTEL_BSP_SCHEDULE_DELAY", 1000) / 1000
        self._largest = _number("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", 512)
        self._room = _number("OTEL_BSP_MAX_QUEUE_SIZE", 32768)
        self._spans = deque[Span](maxlen=self._room)
        self.add = self._spans.append
        """Once it is full, the oldest go."""
        self._failing = False
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="traces", daemon=True)
        self._thread.start()

    def samples(self, span: Span, parent_sampled: bool) -> bool:
        context = None
        if parent := _parent(span, parent_sampled):
            context = trace.set_span_in_context(trace.NonRecordingSpan(parent))
        trace_id = int.from_bytes(span.parent[:16])
        result = self._sampler.should_sample(context, trace_id, span.name)
        return result.decision is Decision.RECORD_AND_SAMPLE

    def flush(self) -> None:
        """Give the last spans a moment to leave, unless the collector is known to be gone."""
        self._closing.set()
        if not self._failing:
            self._thread.join(_PARTING_SECONDS)

    def _run(self) -> None:
        spans, closing = self._spans, False
        while not closing:
            closing = self._closing.wait(self._delay)
            while count := min(len(spans), self._largest):
                late = time.time() - spans[0].ended / 1e9 > self._delay + _LATE_SECONDS
                hurry = late or len(spans) > self._room // 4 or self._closing.is_set()
                if self._failing or not hurry:  # The SDK encodes them again for each retry.
                    count = min(count, _SLICE)
                if not self._export([spans.popleft() for _ in range(count)]):
                    break
                time.sleep(_BREATH_SECONDS)

    def _export(self, spans: list[Span]) -> bool:
        try:
            sent = self._otlp.export([*map(self._readable, spans)]) is SpanExportResult.SUCCESS
        except Exception:
            log.debug("an export raised", exc_info=True)
            sent = False
        if sent and self._failing:
            log.info("the trace collector takes spans again")
        elif not sent and not self._failing:
            log.warning("the trace collector takes no spans: --log-level debug tells why")
        self._failing = not sent
        return sent

    def _readable(self, span: Span) -> ReadableSpan:
        state = trace.TraceState.from_header([span.state]) if span.state else None
        ids = int.from_bytes(span.parent[:16]), int.from_bytes(span.id)
        return ReadableSpan(
            span.name,
            trace.SpanContext(*ids, False, _FLAGS[True], state),
            _parent(span, True),
            self._resource,
            {**span.attributes, "error.type": span.error} if span.error else span.attributes,
            kind=trace.SpanKind.SERVER if span.is_call else trace.SpanKind.INTERNAL,
            status=_FAILED if span.error else _UNSET,
            start_time=span.began,
            end_time=span.ended,
            instrumentation_scope=_SCOPE,
        )


def open_exporter(service: Service, endpoint: str | None) -> Exporter | None:
    """None if the standard variables switch traces off."""
    kind = _variable("OTEL_TRACES_EXPORTER").lower() or "otlp"
    if kind == "none" or _variable("OTEL_SDK_DISABLED").lower() == "true":
        log.warning("OTEL_SDK_DISABLED or OTEL_TRACES_EXPORTER overrides --enable-trace")
        return None
    if kind != "otlp":
        raise StartupError(f"OTEL_TRACES_EXPORTER must be otlp or none, not {kind!r}")
    # The SDK would log each try while a collector is down, and each caller's broken tracestate.
    if not log.isEnabledFor(logging.DEBUG):
        for name in "opentelemetry.exporter", "opentelemetry.trace":
            logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        _prepare_variables()
        return Exporter(_resource(service), _otlp(endpoint))
    except Exception as error:
        raise StartupError(f"cannot send traces: {error}") from error


def _prepare_variables() -> None:
    """By OpenTelemetry's specification, empty is unset and `none` is a compression."""
    plain = _otlp_variable("COMPRESSION").lower() == "none"
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        if not _variable(name) or (plain and name.endswith("_COMPRESSION")):
            del os.environ[name]
    # The SDK would quote a faulty header, which is most often a key.
    logging.getLogger(parse_env_headers.__module__).disabled = True
    for header in filter(str.strip, _otlp_variable("HEADERS").split(",")):
        values = parse_env_headers(header, liberal=True).values()
        if not (values and all(each.isascii() and each.isprintable() for each in values)):
            raise ValueError("OTEL_EXPORTER_OTLP_HEADERS must be NAME=VALUE,... in plain ASCII")


def _resource(service: Service) -> Resource:
    """Under `serve`, one OTEL_SERVICE_NAME reaches five services, so it only begins their names."""
    host = socket.gethostname()
    ours = {"service.version": __version__, "host.name": host}
    resource = Resource(ours).merge(Resource.create({"process.pid": os.getpid()}))
    name = str(resource.attributes["service.name"])
    stem = "radixmesh" if name.startswith("unknown_service") else name.removesuffix(f"-{service}")
    return resource.merge(Resource({"service.name": f"{stem}-{service}"}))


def _otlp(endpoint: str | None) -> SpanExporter:
    protocol = _otlp_variable("PROTOCOL").lower() or "grpc"
    if endpoint and "://" not in endpoint:  # To SGLang that is plain text, and to the SDK TLS.
        secure = _otlp_variable("CERTIFICATE") or _otlp_variable("INSECURE").lower() == "false"
        endpoint = f"{'https' if secure else 'http'}://{endpoint}"
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as by_grpc

        return by_grpc.OTLPSpanExporter(endpoint)
    if protocol != "http/protobuf":
        raise ValueError(f"the OTLP protocol must be grpc or http/protobuf, not {protocol!r}")
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as by_http

    if endpoint:
        endpoint = endpoint.rstrip("/")
        endpoint += "/v1/traces" * (endpoint.count("/") == 2)
    return by_http.OTLPSpanExporter(endpoint)


def _parent(span: Span, sampled: bool) -> trace.SpanContext | None:
    if not (parent_id := int.from_bytes(span.parent[16:])):
        return None
    trace_id = int.from_bytes(span.parent[:16])
    return trace.SpanContext(trace_id, parent_id, span.is_call, _FLAGS[sampled])


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _otlp_variable(name: str) -> str:
    return _variable(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or _variable(f"OTEL_EXPORTER_OTLP_{name}")


def _number(name: str, default: int) -> int:
    text = _variable(name) or str(default)
    if not (text.isdecimal() and 0 < int(text) < 1 << 31):
        raise ValueError(f"{name} must be a whole number from 1 to 2147483647, not {text!r}")
    return int(text)
