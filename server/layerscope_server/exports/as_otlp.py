"""OTLP traces in protobuf: one for each inference, in wall time.

Requests that follow one another in a file read as one, which can be posted to a collector as it is.
"""

import hashlib
from collections.abc import Iterator
from typing import IO

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, InstrumentationScope, KeyValue
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, ScopeSpans, Span, Status

import layerscope
from layerscope_server.exports.extract import Extract, Subject
from layerscope_server.store.manifest import Ending
from layerscope_server.text import printable

MAX_SPANS = 512
"""In one request: the default of OpenTelemetry's SDKs."""
MAX_BYTES = 1 << 20
"""A request ends once it has about this many. Proxies and collectors have lower limits than the 20 MiB of OTLP."""
_SPAN_BYTES = 160  # at most, apart from what its subject adds
_FIELD_BYTES = 3  # a tag and a length
_YEAR_2001 = 10**18
_WORD = 1 << 64


def write(extract: Extract, file: IO[bytes]) -> None:
    for request in requests(extract):
        file.write(request.SerializeToString())


def requests(extract: Extract) -> Iterator[ExportTraceServiceRequest]:
    """None is empty."""
    scope = ScopeSpans(scope=InstrumentationScope(name="layerscope", version=layerscope.__version__))
    envelope = ResourceSpans(resource=_resource(extract), scope_spans=[scope])
    request, size = ExportTraceServiceRequest(resource_spans=[envelope]), 0
    spans, offset = request.resource_spans[0].scope_spans[0].spans, _wall_offset(extract)
    ids = _Ids(f"{extract.snapshot.id} {extract.snapshot.manifest.pid} {offset}")
    for batch in extract.spans():
        templates = [_template(subject).SerializeToString() for subject in batch.subjects]
        columns = (column.tolist() for column in batch[3:])
        for row, values in enumerate(zip(*columns, strict=True)):
            subject, id_, parent, inference, number, start, length, thread, task = values
            span = spans.add()
            span.MergeFromString(templates[subject])
            span.start_time_unix_nano = min(max(0, start + offset), _WORD - 1 - length)
            span.end_time_unix_nano = span.start_time_unix_nano + length
            ids.place(span, id_, parent, inference, start + length)
            span.attributes.add(key="thread.id").value.int_value = thread
            if task := batch.labels.get(task):
                span.attributes.add(key="layerscope.task").value.string_value = task
            if id_ == inference:
                span.attributes.add(key="layerscope.inference").value.int_value = number
            if row in batch.attributes:
                taken = {each.key for each in span.attributes}
                own = [_attribute(key, value) for key, value in batch.attributes[row].items() if key not in taken]
                span.attributes.extend(own)
                size += sum(each.ByteSize() + _FIELD_BYTES for each in own)
            size += len(templates[subject]) + _SPAN_BYTES + (len(task) if task else 0)
            if len(spans) >= MAX_SPANS or size >= MAX_BYTES:
                yield request
                request, size = ExportTraceServiceRequest(resource_spans=[envelope]), 0
                spans = request.resource_spans[0].scope_spans[0].spans
        ids.forget(int(batch.start_ns[0]))
    if spans:
        yield request


class _Ids:
    """The same span of the same recording always has the same ids. They look random, as samplers expect."""

    def __init__(self, seed: str) -> None:
        self._seed = hashlib.blake2b(seed.encode(errors="replace"), digest_size=16).digest()
        self._salt = int.from_bytes(self._seed[:8])
        self._open: dict[int, tuple[bytes, int]] = {}
        """The trace and the end of each span that may yet have children."""

    def place(self, span: Span, id_: int, parent: int, inference: int, end: int) -> None:
        """An inference is the root of its trace, with a link to its parent. So is any other span that has no parent."""
        around = self._open.get(parent)
        if inference != -1:
            known = self._open.get(inference)
            trace = known[0] if known else self._trace(inference)
        else:
            trace = around[0] if around else self._trace(id_)
        span.trace_id, span.span_id = trace, self._span(id_)
        if id_ == inference:
            if around:
                span.links.add(trace_id=around[0], span_id=self._span(parent))
        elif around or inference != -1:
            span.parent_span_id = self._span(parent)
        self._open[id_] = trace, end

    def forget(self, before: int) -> None:
        self._open = {id_: entry for id_, entry in self._open.items() if entry[1] >= before}

    def _trace(self, root: int) -> bytes:
        return hashlib.blake2b(root.to_bytes(8, signed=True), digest_size=16, key=self._seed).digest()

    def _span(self, id_: int) -> bytes:
        """Multiplying by an odd number keeps the ids distinct."""
        return ((id_ + self._salt) * 0x9E3779B97F4A7C15 % _WORD).to_bytes(8)


def _wall_offset(extract: Extract) -> int:
    snapshot = extract.snapshot
    if snapshot.clock_offset_ns is not None:
        return snapshot.clock_offset_ns
    query = "SELECT least(min(start_ns), (SELECT min(loaded_ns) FROM networks)), max(start_ns + duration_ns)"
    ((first, last),) = extract.database.execute(f"{query} FROM stored_spans").fetchall()
    if last is None or first >= _YEAR_2001:  # Unix time already
        return 0
    if snapshot.manifest.ending == Ending.IMPORTED:
        anchor, guess = last, f"end {'when it was imported' if snapshot.stored else 'now'}"
    else:
        anchor, guess = first, "begin when it connected"
    extract.outcome.notes.append(f"The recording has no wall time, so its traces are taken to {guess}.")
    return int(snapshot.manifest.started_unix_ns - anchor)


def _resource(extract: Extract) -> Resource:
    manifest = extract.snapshot.manifest
    facts = {
        "service.name": manifest.process or "unknown_service",
        "host.name": manifest.host,
        "process.pid": manifest.pid,
        "layerscope.recording": printable(extract.snapshot.id),
        "layerscope.software": manifest.software,
        **{f"layerscope.tag.{key}": value for key, value in manifest.tags.items()},
    }
    return Resource(attributes=[_attribute(key, value) for key, value in facts.items() if value])


def _template(subject: Subject) -> Span:
    details = {"kind": subject.kind, **subject.details()}
    return Span(
        name=subject.title,
        kind=Span.SPAN_KIND_INTERNAL,
        status=Status(code=Status.STATUS_CODE_ERROR) if details.pop("failed", False) else None,
        attributes=[_attribute(f"layerscope.{key}", value) for key, value in details.items()],
    )


def _attribute(key: str, value: str | float) -> KeyValue:
    if isinstance(value, str):
        return KeyValue(key=key, value=AnyValue(string_value=value))
    if isinstance(value, float):
        return KeyValue(key=key, value=AnyValue(double_value=value))
    return KeyValue(key=key, value=AnyValue(bool_value=value) if isinstance(value, bool) else AnyValue(int_value=value))
