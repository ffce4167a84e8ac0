"""Fleets and archives. Its parts are `folder`, `day`, `s3` and `archiving`.

The archive is made once, in .cache/fleet-benchmark, and takes 600 MB.
"""

import dataclasses
import hashlib
import io
import json
import os
import resource
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from layerscope_server.archive.inventory import Inventory
from layerscope_server.archive.layout import Commit
from layerscope_server.archive.location import parse_location
from layerscope_server.archive.opening import open_storage
from layerscope_server.archive.storage import in_parallel
from layerscope_server.archive.writer import Archiver
from layerscope_server.query.layer_summary import LayerSummary, merge
from layerscope_server.store.folder import Store
from layerscope_server.store.importing import import_capture
from layerscope_server.store.parts import _open_table
from layerscope_server.timeline.codes import SPAN_COLUMNS, SpanKind
from layerscope_server.upkeep.archiving import send
from tests.benchmarks.traffic import LAYERS, SPANS_PER_INFERENCE, synthetic
from tests.fleet import seaweed
from tests.program import LAYERSCOPE, ROOT, Server

RECORDINGS, DEVICES, DAYS = 1000, 250, 10
INFERENCES = -(-100_000 // SPANS_PER_INFERENCE)
SLOW_DEVICE = 77
PIECES_A_DAY = 288
ARCHIVE = ROOT / ".cache/fleet-benchmark"
_FIRST_DAY_NS = 1_772_323_200 * 10**9  # 2026-03-01
# The least that any report must do: one pass over the same files, with no percentiles and no merging.
_PEER = """
import duckdb, sys
duckdb.sql("SET enable_progress_bar = false")
spans = duckdb.read_parquet(sys.argv[1] + "/v1/spans/*/*/*.parquet")
spans.aggregate("layer, count(*), sum(duration_ns - children_ns)").fetchall()
"""


def _imported(store, inferences):
    with tempfile.NamedTemporaryFile() as file:
        file.writelines(synthetic(inferences))
        file.flush()
        return import_capture(store, Path(file.name))


def _shifted(table, names, by):
    """Each recording gets ids of its own, which is the hardest case for merging."""
    rows = table.to_pylist()
    for row in rows:
        row |= {name: [x + by for x in row[name]] if name == "inputs" else row[name] + by for name in names}
    return pa.Table.from_pylist(rows, table.schema)


def make_archive(target):
    """One real recording's tables, with new ids and times for each copy. The captures are left empty."""
    with tempfile.TemporaryDirectory() as scratch:
        store, random = Store(Path(scratch)), np.random.default_rng(0)
        template = _imported(store, INFERENCES)
        [part], manifest = template.parts(), template.manifest()
        next(template.capture.iterdir()).write_bytes(b"")
        tables = {name: pq.read_table(part.path / f"{name}.parquet") for name in ("spans", "networks", "layers")}
        spans = {name: tables["spans"][name].to_numpy() for name in SPAN_COLUMNS}
        whole = spans["kind"] == SpanKind.INFERENCE
        archiver, speeds = Archiver(open_storage(parse_location(str(target)))), random.lognormal(0, 0.03, DEVICES)
        speeds[SLOW_DEVICE] = 1.6
        for number in range(RECORDINGS):
            recording, device, shift = store.recording(f"{number:012x}"), number % DEVICES, number << 32
            shutil.copytree(template.path, recording.path)
            own = {name: np.where(spans[name] < 0, -1, spans[name] + shift) for name in list(SPAN_COLUMNS)[3:8]}
            layers = spans["duration_ns"][~whole] * speeds[device] * random.lognormal(0, 0.05, INFERENCES * LAYERS)
            own |= {name: spans[name].copy() for name in ("duration_ns", "children_ns")}
            own["duration_ns"][~whole] = layers
            own["children_ns"][whole] = own["duration_ns"][~whole].reshape(-1, LAYERS).sum(1)
            own["duration_ns"][whole] += own["children_ns"][whole] - spans["children_ns"][whole]
            [folder] = recording.index.iterdir()
            with _open_table(folder / "spans.parquet", SPAN_COLUMNS) as writer:
                table = pa.table(spans | own, schema=writer.schema)
                for rows in ~whole, whole:
                    writer.write_table(table.filter(rows), row_group_size=60_000)
            for name, columns in ("networks", ["id"]), ("layers", ["id", "network", "inputs"]):
                pq.write_table(_shifted(tables[name], columns, shift), folder / f"{name}.parquet")
            started = _FIRST_DAY_NS + number * DAYS * 86_400 * 10**9 // RECORDINGS
            tags = {"board": f"b{device % 4}", "release": f"v{number * 2 // RECORDINGS}"}
            changed = dataclasses.replace(manifest, host=f"device-{device}", tags=tags, started_unix_ns=started)
            changed.write(recording.manifest_path, durably=False)
            send(archiver, recording)
            shutil.rmtree(recording.path)


def _measure(title, *command, peer=None):
    """Its output and its time. The whole process is timed."""
    with tempfile.TemporaryFile() as output:
        began = time.perf_counter()
        with subprocess.Popen(list(map(str, command)), stdout=output) as process:
            _, status, usage = os.wait4(process.pid, 0)
        assert not status, command
        took, cpu = time.perf_counter() - began, usage.ru_utime + usage.ru_stime
        ratio = f", {took / peer:.1f} times the peer" if peer else ""
        print(f"{title:42} {took:6.1f} s {cpu:6.1f} s of CPU {usage.ru_maxrss * 1024 / 1e6:6.0f} MB{ratio}", flush=True)
        output.seek(0)
        return output.read(), took


def _reports(url, peer):
    def fleet(title, percentiles, *arguments):
        command = LAYERSCOPE, "fleet", "--from", url, "--format", "json", "--percentiles", percentiles, *arguments
        return json.loads(_measure(f"{title}, {percentiles}", *command, peer=peer)[0])

    quick, report = fleet("everything", "approximate"), fleet("everything", "exact")
    [network], [estimated] = report["networks"], quick["networks"]
    assert sum(times["count"] for times in (network["inferences"], *network["layers"])) >= 100_000_000
    for right, near in zip(network["layers"], estimated["layers"], strict=True):
        assert right["total_ns"] == near["total_ns"]
        assert abs(near["p99_ns"] / right["p99_ns"] - 1) <= 0.005
    for each in network, estimated:
        assert [outlier["device"] for outlier in each["outliers"]] == [f"device-{SLOW_DEVICE}"]
    assert fleet("everything in ClickHouse", "exact", "--engine", "chdb://") == report
    fleet("with a warm-up", "approximate", "--warmup", "10")
    fleet("by board and release", "approximate", "--group-by", "board,release")
    fleet("by device", "approximate", "--group-by", "host")
    fleet("one day of ten", "approximate", "date=2026-03-05")
    fleet("one device of 250", "approximate", "host=device-7")


def folder(peer):
    _reports(ARCHIVE, peer)
    _measure("diff of two releases", LAYERSCOPE, "diff", "--from", ARCHIVE, "release=v0", "release=v1")


def day(_):
    """A day of devices, each with a piece every five minutes. The files that no summary needs are left out.

    FLEET_DEVICES says how many. The 695 that it is by default make 200,000 pieces.
    """
    devices = int(os.environ.get("FLEET_DEVICES", "695"))
    with tempfile.TemporaryDirectory() as scratch:
        inventory = Inventory(open_storage(parse_location(scratch)))
        send(Archiver(inventory.storage), _imported(Store(Path(scratch, "store")), INFERENCES))
        [entry], _ = inventory.entries(inventory.pieces(inventory.dates()))
        [first], summary = entry.pieces, entry.head.summary
        one = inventory.storage.get(first.layer_summary)
        summaries = [LayerSummary.decode(one) for _ in range(PIECES_A_DAY)]
        for place, each in enumerate(summaries):
            each.borders = [each.borders[0]._replace(start=place, end=place + 1, needs_from=place)]
        rolled_up = merge(summaries).encode()
        whole_day = dataclasses.replace(summary, spans=summary.spans * PIECES_A_DAY)
        for device in range(devices):
            own = first._replace(recording=f"{device:012x}-{0:012}")
            # No two devices share their definitions, which is the hardest case.
            digests = {name: hashlib.md5(f"{name} {device}".encode()).hexdigest() for name in entry.head.definitions}
            for name, digest in digests.items():
                (path := Path(scratch, own.definitions(name, digest))).parent.mkdir()
                path.hardlink_to(Path(scratch, first.definitions(name, entry.head.definitions[name])))
            inventory.storage.put(own.day_summary, io.BytesIO(rolled_up))
            manifest = dataclasses.replace(entry.manifest, host=f"device-{device}")
            commit = Commit(manifest=manifest, before=summary, summary=whole_day, definitions=digests)
            *others, last = (own._replace(start=place, end=place + 1) for place in range(PIECES_A_DAY))
            inventory.storage.put(last.commit, io.BytesIO(commit.encode()))
            for piece in others:
                Path(scratch, piece.commit).hardlink_to(Path(scratch, last.commit))
        Path(scratch, first.commit).unlink()
        command = LAYERSCOPE, "fleet", "--from", scratch, "--format", "json", "--percentiles", "approximate"
        output, took = _measure(f"{devices * PIECES_A_DAY:,} pieces of {devices:,} devices", *command)
        [network] = json.loads(output)["networks"]
        assert network["inferences"]["count"] == devices * PIECES_A_DAY * INFERENCES
        print(f"  in proportion, 10,000 devices take {took * 10_000 / devices:.0f} s")


def s3(peer):
    storage = open_storage(parse_location(url := f"s3://{seaweed.BUCKET}/reports"))

    def upload(path):
        with path.open("rb") as file:
            storage.put(str(path.relative_to(ARCHIVE)), file)

    read = ("commits", "spans", "summaries", "networks", "layers", "adoptions")
    list(in_parallel(upload, (path for name in read for path in ARCHIVE.glob(f"v1/{name}/*/*/*"))))
    _reports(url, peer)


def archiving(_):
    """Real recordings, captures and all: through a collector, then a few with full segments, and many small ones."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as stream:
        stream.writelines(synthetic(inferences := 100_000))
        stream.seek(0)
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        with Server(scratch, "--no-armnn", "--archive", url := f"s3://{seaweed.BUCKET}/served") as server:
            began = time.perf_counter()
            with socket.create_connection(server.address) as sock:
                sock.sendfile(stream)
                sock.shutdown(socket.SHUT_WR)
                while sock.recv(1 << 16):
                    pass
            server.stop()
        took, after = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
        cpu, millions = sum(after[:2]) - sum(before[:2]), inferences * SPANS_PER_INFERENCE / 1e6
        inventory = Inventory(open_storage(parse_location(url)))
        [entry], _ = inventory.entries(inventory.pieces(inventory.dates()))
        assert inventory.spans_in(entry) == inferences * SPANS_PER_INFERENCE
        print(f"socket to S3: {millions / took:.2f} million spans a second, {cpu / millions:.2f} s of CPU a million")
    for count, inferences in (8, 4500), (300, 30):
        with tempfile.TemporaryDirectory() as scratch:
            store = Store(Path(scratch))
            first = _imported(store, inferences)
            for number in range(1, count):
                shutil.copytree(first.path, store.recording(f"{number:012x}").path)
            url, spans = f"s3://{seaweed.BUCKET}/{count}", count * inferences * SPANS_PER_INFERENCE
            title = f"{count} pieces of {spans // count:,} spans"
            _, took = _measure(title, LAYERSCOPE, "archive", "--to", url, "--store", scratch)
            millions, megabytes = spans / took / 1e6, count * first.disk_size() / took / 1e6
            print(f"  {count / took:.0f} pieces, {millions:.2f} million spans and {megabytes:.0f} MB a second")


def main(*parts):
    if not ARCHIVE.exists():
        shutil.rmtree(draft := ARCHIVE.with_suffix(".draft"), ignore_errors=True)
        make_archive(draft)
        draft.rename(ARCHIVE)
    _, peer = _measure("the peer: one plain DuckDB pass", sys.executable, "-c", _PEER, ARCHIVE)
    parts = parts or ("folder", "day", "s3", "archiving")
    for part in folder, day:
        if part.__name__ in parts:
            part(peer)
    if remote := [part for part in (s3, archiving) if part.__name__ in parts]:
        if not seaweed.find_weed():
            raise SystemExit(f"SeaweedFS is not installed: {seaweed.INSTALL}")
        with tempfile.TemporaryDirectory() as scratch, seaweed.seaweed(Path(scratch)) as endpoint:
            os.environ.update(seaweed.environment(endpoint))
            open_storage(parse_location(f"s3://{seaweed.BUCKET}")).put("warm", io.BytesIO(b"-"))  # waits for 15 s
            for part in remote:
                print(f"{part.__name__}:")
                part(peer)
