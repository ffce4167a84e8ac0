"""Attributes in each format, as that format's own reader finds them."""

import csv
import io
import json

import pyarrow.parquet as pq
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.exports.sources import exported
from tests.planted import connect

TEXT = '=é "q" <b>\n'
GIVEN = {"request": TEXT, "tokens": -5, "load": 0.5, "cached": True}
AS_TEXT = {"request": TEXT, "tokens": "-5", "load": "0.5", "cached": "true"}


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    """Two inferences, each of one layer. The second has another shape, and is in no request."""
    with connect(path := tmp_path_factory.mktemp("attributes") / "run.bin") as client:
        network = client.network("net")
        layer = network.layer("layer", shapes="1x2 -> 1")
        with client.span("request", start_ns=10, end_ns=50, attributes=GIVEN):
            layer.record(25, 30, parent=network.record(20, 40, attributes={"shape": "1x2"}))
        layer.record(65, 70, parent=network.record(60, 80, attributes={"shape": "1x9"}))
    return path


def test_tables(capture):
    expected = [AS_TEXT, *[AS_TEXT | {"shape": "1x2"}] * 2, *[{"shape": "1x9"}] * 2]
    rows = pq.read_table(io.BytesIO(exported(capture, "parquet"))).to_pylist()
    assert [dict(row["attributes"]) for row in rows] == expected
    assert [row["shapes"] for row in rows if row["name"] == "layer"] == ["1x2 -> 1", None]
    lines = csv.DictReader(io.StringIO(exported(capture, "csv").decode()))
    assert [json.loads(row["attributes"]) for row in lines] == expected


@pytest.mark.parametrize(("format_", "prefix"), [("perfetto", "debug"), ("chrome", "args")])
def test_traces(capture, processor, format_, prefix):
    processor.load(exported(capture, format_))
    columns = ", ".join(f"extract_arg(arg_set_id, '{prefix}.attributes.{key}') AS {key}" for key in [*GIVEN, "shape"])
    first, second = processor.rows(f"SELECT {columns} FROM slice WHERE category = 'inference' ORDER BY ts")
    assert (first[1:], second) == ((-5, 0.5, 1, "1x2"), (None, None, None, None, "1x9"))
    assert first[0] == TEXT or format_ == "chrome"  # Perfetto shows JSON's escapes as they are written
    shapes = f"SELECT extract_arg(arg_set_id, '{prefix}.shapes') AS shapes FROM slice WHERE name = 'layer' ORDER BY ts"
    assert processor.rows(shapes) == [("1x2 -> 1",), (None,)]


def test_otlp(capture):
    [scope] = ExportTraceServiceRequest.FromString(exported(capture, "otlp")).resource_spans[0].scope_spans
    found = {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in scope.spans[1].attributes}
    assert [(found[key], type(found[key])) for key in GIVEN] == [(value, type(value)) for value in GIVEN.values()]
