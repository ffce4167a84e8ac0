"""The views, through the command and through the Python API."""

import contextlib
import csv
import gc
import io
import json
import re
import signal

import pyarrow.parquet as pq
import pytest

from layerscope_server.api import InputError, Views
from layerscope_server.store import pruning
from layerscope_server.store.folder import Store
from layerscope_server.store.importing import import_capture
from tests import captures, reports
from tests.exports.sources import start_recording, two_networks
from tests.program import ROOT, Service, eventually, run
from tests.server.test_formats import HOSTILE
from tests.streams import Stream

VIEWS = ["recordings", "networks", "layers", "inferences", "spans", "averages", "counters"]
MANUAL = (ROOT / "docs/sql.md").read_text()


def rows(views, query):
    return views.connection.execute(query).fetchall()


def test_the_manual_has_every_column_and_its_examples_run(store, application, monkeypatch):
    import_capture(store, application)
    with Views(store=store.path) as views:
        assert sorted(name for (name,) in rows(views, "SHOW TABLES")) == sorted(VIEWS)
        for name in VIEWS:
            table = MANUAL.partition(f"| `{name}` | Meaning |\n")[2].partition("\n\n")[0]
            documented = re.findall(r"`(\w+)`", " ".join(line.split("|")[1] for line in table.splitlines()))
            assert sorted(documented) == sorted(getattr(views, name).columns)
        for example in re.search(r"```sql\n(.*?)```", MANUAL, re.DOTALL)[1].split(";")[:-1]:
            assert rows(views, example)
    monkeypatch.setenv("LAYERSCOPE_STORE", str(store.path))
    exec(re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1], names := {})
    assert names["slowest"].fetchall()


def test_a_store_keeps_its_recordings_apart_though_their_ids_are_alike(tmp_path):
    store = Store(tmp_path / "it's [a]" / "kind=*")
    names = "20.08/conv3", "20.08/counters", "20.08/two_threads", "20.08/late_ack", "23.08/conv3"
    imported = {import_capture(store, captures.path(name)).id: captures.expected(name) for name in names}
    with contextlib.closing(start_recording(store, tags={"build": "7"})) as live:
        live.append(two_networks())
        views = Views(store=store.path)
    with views:
        for id_, expected in imported.items():
            own = f"recording = '{id_}'"
            layers = f"SELECT layer_id, name, count(*), sum(duration_ns) FROM spans WHERE {own} AND layer_id NOT NULL"
            assert set(rows(views, f"{layers} GROUP BY ALL")) == {
                (layer["guid"], layer["name"], layer["count"], layer["total_ns"])
                for network in expected["networks"]
                for layer in network["layers"]
                if layer["count"]
            }
            unknown = f"SELECT count(*) FROM spans WHERE {own} AND kind = 'execution' AND layer_id IS NULL"
            assert rows(views, unknown) == [(expected["executions_without_layer"],)]
            assert rows(views, f"SELECT count(*) FROM inferences WHERE {own}") == [(expected["inferences"],)]
            totals = rows(views, f"SELECT id::TEXT, sum(value) FROM counters WHERE {own} GROUP BY id")
            assert dict(totals) == expected["counter_totals"]
        tagged = "SELECT id, state, inferences, spans FROM recordings WHERE tags['build'] = '7'"
        assert rows(views, tagged) == [(live.id, "live", 10, 41)]
        numbers = f"SELECT number, start_ns FROM inferences WHERE recording = '{live.id}' AND network = 'network 2'"
        assert sorted(rows(views, numbers)) == [(number, 1000 * number + 500) for number in range(1, 6)]


def test_late_layers_have_their_network_and_lessen_self_time(application, ort_session):
    with Views(application) as views:
        late = "SELECT name, network, self_ns FROM spans WHERE inference = 2 ORDER BY start_ns"
        assert rows(views, late) == [("inference", "detector", 700), ("relu", "detector", 300)]
    (network,) = reports.of(ort_session)["networks"]
    with Views(ort_session) as views:
        assert rows(views, "SELECT sum(self_ns) FROM inferences WHERE number <= 4") == [
            (network["other"]["unattributed_ns"],)
        ]


def test_a_workload_that_is_described_late_has_its_layer(tmp_path):
    stream = Stream()
    layer, workload = stream.layer(network := stream.network(), "late"), stream.typed("workload")
    stream.span(workload, stream.inference(network, 0, 10), 2, 5)
    stream.retain(layer, workload, "child")
    (path := tmp_path / "capture.bin").write_bytes(stream.take())
    with Views(path) as views:
        assert rows(views, "SELECT name, layer_id FROM spans WHERE kind = 'execution'") == [("late", layer)]


def test_pruned_and_damaged_recordings_are_told_of(store):
    with contextlib.closing(start_recording(store, 1)) as appender:
        stream = Stream()
        chain = stream.chain(["in", "conv", "out"])
        for number in range(3):
            stream.run(chain, 1000 * number, [1, 2, 3])
            appender.append(stream.take())
    assert pruning.carry_out(store, pruning.Cut(appender.recording, 1, False, 0))
    import_capture(store, captures.path("20.08/conv3")).manifest_path.write_text("{")
    query = "SELECT spans, pruned_spans, (SELECT min(start_ns) FROM spans) AS first FROM recordings"
    done = run("sql", query, "--format", "json", "--store", store.path)
    assert json.loads(done.stdout) == [{"spans": 8, "pruned_spans": 4, "first": 1000}]
    assert re.fullmatch(
        r"A recording is left out: .* damaged.*\nSpans are missing from 1 of 1 recording.*\n", done.stderr
    )


def test_an_empty_store_has_empty_views_and_is_not_created(tmp_path):
    with Views(store=tmp_path / "none") as views:
        assert [getattr(views, name).fetchall() for name in VIEWS] == [[]] * len(VIEWS)
        assert rows(views, "SELECT current_setting('autoinstall_known_extensions')") == [(False,)]
    assert not (tmp_path / "none").exists()
    with pytest.raises(InputError, match="no recordings"):
        Views("latest", store=tmp_path / "none")


def test_a_relation_outlives_the_object_that_gave_it():
    spans = Views(str(captures.path("20.08/conv3"))).spans
    gc.collect()
    assert len(spans.fetchall()) == 21


def test_each_format_keeps_names_as_text(tmp_path):
    names, stream = [*HOSTILE, "\x9b2J\x7f"], Stream()
    stream.chain(names)
    (path := tmp_path / "capture.bin").write_bytes(stream.take())
    query = """
        CREATE MACRO odd() AS 'nan'::DOUBLE;
        SELECT name, [name] AS name, -1 AS "=n", odd() AS x FROM layers ORDER BY id
    """

    def result(format_):
        return run("sql", "-", path, "--format", format_, input=query.encode(), text=False).stdout

    table, as_json, as_csv = (result(format_).decode() for format_ in ("table", "json", "csv"))
    assert all(line.isprintable() for text in (table, as_json, as_csv) for line in text.split("\n"))
    assert len(table.splitlines()) == 1 + len(names)
    assert "[bold red]x[/] :smile:" in table
    assert json.loads(as_json) == [{"name": name, "name_": [name], "=n": -1, "x": None} for name in names]
    heading, first, *_ = csv.reader(io.StringIO(as_csv))
    assert (heading[2], first[0], first[2]) == ("'=n", "'" + names[0], "-1")
    assert pq.read_table(io.BytesIO(result("parquet")))["name"].to_pylist() == names


def test_a_table_stops_at_a_thousand_rows_and_says_so():
    done = run("sql", "FROM range(1000000000000)", captures.path("20.08/conv3"))
    assert done.stdout.split() == ["range", *map(str, range(1000))]
    assert "first 1,000 rows" in done.stderr


def test_ctrl_c_ends_a_query_that_would_not(tmp_path):
    query = f"COPY (SELECT 1) TO '{tmp_path}/begun'; SELECT sum(range % 7) FROM range(1000000000000000)"
    with Service("sql", query, captures.path("20.08/conv3"), "-o", tmp_path / "out") as service:
        eventually((tmp_path / "begun").exists)
        service.process.send_signal(signal.SIGINT)
        assert service.wait() == 130
    assert [path.name for path in tmp_path.iterdir()] == ["begun"]


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("SELECT nome FROM spans", '"name"'),
        ("SELECT if(range < 3000000, 0, error('midway')) FROM range(4000000)", "midway"),
        ("INSTALL nothing FROM './nowhere'", "does not install"),
    ],
)
def test_a_bad_query_is_one_line_and_leaves_no_output(tmp_path, query, cause):
    done = run("sql", query, captures.path("20.08/conv3"), "--format", "csv", "-o", "out.csv", cwd=tmp_path, status=2)
    (line,) = done.stderr.splitlines()
    assert cause in line
    assert list(tmp_path.iterdir()) == []
