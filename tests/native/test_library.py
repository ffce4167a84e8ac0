"""The C library: natively, under the sanitizers, and for Arm, against this machine's collector and relay."""

import contextlib
import os
import socket
import subprocess
from collections import Counter
from typing import NamedTuple

import pytest

from layerscope_protocol import packets
from layerscope_protocol.framing import Framer, PacketType
from layerscope_protocol.link import LinkDecline
from layerscope_protocol.metadata import COMPACT_PACKET_VERSIONS, LINK_PACKET_VERSIONS
from layerscope_server.api import Views
from layerscope_server.store.folder import Store
from tests import program, reports
from tests.client.collector import Collector
from tests.client.recording import Recording
from tests.native.building import call

ODD_NAME = "naïve 🙂 \\u{41} \ufffd\ufffd"
OF_A_LINK = {kind for kind in PacketType if kind.name.startswith("LINK_")}


class Counts(NamedTuple):
    recorded: int
    sent: int
    unconfirmed: int
    dropped: int

    @classmethod
    def of(cls, line):
        return cls(*map(int, line.split()))


def play(build, scene, address, **environment):
    return call(*build, scene, env={"LAYERSCOPE_ADDRESS": address, **environment})


class Obeying:
    """The scene that does as it is told."""

    def __init__(self, build, address, **environment):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        env = os.environ | {"LAYERSCOPE_ADDRESS": address, **environment}
        self.process = subprocess.Popen([*build, "obeys"], env=env, text=True, **pipes)

    def do(self, *lines):
        for line in lines:
            print(line, file=self.process.stdin, flush=True)
            counts = Counts.of(self.process.stdout.readline())
        return counts

    def finish(self, peer=None):
        self.process.stdin.close()
        self.data = peer and peer.drain()
        counts = Counts.of(self.process.stdout.read())
        self.errors = "" if self.process.stderr.closed else self.process.stderr.read()
        assert self.process.wait() == 0, self.errors
        assert counts.recorded == counts.sent + counts.unconfirmed + counts.dropped
        return counts

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.process:
            self.process.kill()


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with program.Server(tmp_path_factory.mktemp("store"), "--no-armnn") as server:
        server.ignore_log()
        yield server


def recorded(server, build, scene, **environment):
    """What the program printed, and its recordings."""
    store = Store(server.store)
    before = {each.id for each in store.recordings()}
    done = play(build, scene, "{}:{}".format(*server.address), **environment)
    return done, [each for each in store.recordings() if each.id not in before]


def rows(source, query):
    arguments = {"store": source.path.parents[1]} if hasattr(source, "manifest") else {}
    with Views(getattr(source, "id", source), **arguments) as views:
        return views.connection.sql(query).fetchall()


def kinds(data):
    return {packet.word0 for packet in Framer().feed(bytes(data)).packets}


def assert_has_everything(source):
    report = reports.of(source)
    [network] = report["networks"]
    assert (network["name"], network["inferences"]["count"]) == ("detector", 11)
    assert not any(report["loss"].values())
    conv, relu, odd = network["layers"]
    assert [(each["name"], each["op"], each["backend"], each["count"]) for each in (conv, relu, odd)] == [
        ("conv", "Conv2d", "cpu", 11),
        ("relu", "ReLU", "cpu", 10),
        (ODD_NAME, None, None, 1),
    ]
    assert relu["inputs"] == [conv["id"]]
    assert (conv["flops"], conv["bytes"], conv["parameters"], conv["dtype"]) == (50_000_000_007, None, 27, "int8")
    assert "head" in [branch["name"] for branch in network["tree"]]
    [environment] = network["environments"]
    assert (environment["runtime"], environment["runtime_version"], environment["threads"]) == ('my "own"', "1.2", 3)
    assert "detector: a note" in report["notes"]
    counters = {each["name"]: each for each in report["counters"]}
    assert (counters["Frames"]["total"], counters["Bytes"]["total"]) == (10, 10_000_000_000)
    assert [counters["Die"][key] for key in ("kind", "last", "multiplier", "unit")] == ["level", 615, 0.1, "°C"]
    [(attributes,)] = rows(source, "SELECT attributes FROM inferences WHERE number = 11")
    assert attributes == {
        "route": "/café\ufffd\ufffd\ufffd",
        "long": "é" * 256,
        "empty": "",
        "least": str(-(2**63)),
        "third": repr(1 / 3),
        "whole": "2.0",
        "endless": "-inf",
        "warm": "true",
    }


def test_everything_reaches_the_collector(each_build, server):
    done, [recording] = recorded(server, each_build, "everything", LAYERSCOPE_TAGS=" board = a53 ,,model=é")
    assert (Counts.of(done.stdout), done.stderr) == ((36, 36, 0, 0), "")
    assert_has_everything(recording)
    manifest = recording.manifest()
    assert (manifest.tags, manifest.host) == ({"board": "a53", "model": "é"}, socket.gethostname())


def test_a_file_has_plain_packets_that_the_schemas_read(each_build, tmp_path):
    path = tmp_path / "run.bin"
    path.write_bytes(bytes(1_000_000))
    play(each_build, "everything", f"file:{path}")
    recording = Recording(data := path.read_bytes())
    assert recording.packets[0].packet_versions == LINK_PACKET_VERSIONS
    assert not kinds(data) & {PacketType.SPANS, *OF_A_LINK}
    assert "request/detector/conv/im2col" in recording.paths
    # The directories are laid out as Arm NN does it.
    for raw in Framer().feed(data).packets:
        if raw.word0 in (PacketType.STREAM_METADATA, PacketType.COUNTER_DIRECTORY, PacketType.TIMELINE_DIRECTORY):
            assert packets.encode(packets.decode(raw)) == data[raw.offset : raw.end]
    assert_has_everything(path)


def test_threads_come_and_go_and_work_for_each_other(each_build, server):
    done, [recording] = recorded(server, each_build, "threads")
    assert (Counts.of(done.stdout), done.stderr) == ((14_650, 14_650, 0, 0), "")
    query = "SELECT a.name, b.name, count(*) FROM spans a LEFT JOIN spans b ON a.parent_id = b.id GROUP BY ALL"
    assert set(rows(recording, query)) == {
        ("inference", None, 4850),
        ("conv", "inference", 4900),
        ("relu", "inference", 4800),
        ("tile", "conv", 100),
    }


def test_each_forked_child_has_a_recording_of_its_own(each_build, tmp_path):
    if each_build[-1].parent.name.startswith(("thread", "aarch64", "arm")):
        pytest.skip("ThreadSanitizer and qemu-user cannot start a thread after a fork beside other threads")
    (folder := tmp_path / "files").mkdir()
    assert not play(each_build, "forks", f"file:{folder}/run.bin", ASAN_OPTIONS="detect_leaks=0").stderr
    assert Recording((folder / "run.bin").read_bytes()).paths.count("forking") == 4
    children = {path.name: Recording(path.read_bytes()) for path in folder.glob("run.*.bin")}
    assert sorted((child.paths.count("detector"), len(child.spans)) for child in children.values()) == [
        (count, 3 * count) for count in (1, 2, 3)
    ]
    for name, child in children.items():
        assert name == f"run.{child.typed('network')[0].tags['processId']}.bin"
        assert sum(child.samples("Frames")) == child.paths.count("detector")


def test_an_exit_without_close_sends_all(each_build, server):
    _, [recording] = recorded(server, each_build, "exits")
    report = reports.of(recording)
    assert report["networks"][0]["inferences"]["count"] >= 5
    assert [span["name"] for span in report["spans"]] == ["at exit"]


def test_handles_outlive_their_client(each_build, tmp_path):
    counts = Counts.of(play(each_build, "too_late", f"file:{tmp_path}/run.bin").stdout)
    assert Recording((tmp_path / "run.bin").read_bytes()).loss.dropped >= 1
    assert counts.dropped >= 1


def test_a_full_queue_drops_whole_inferences_and_counts_them(each_build):
    with Collector() as collector, Obeying(each_build, collector.address) as app:
        counts = app.do("i 70000")
        assert counts.recorded == 210_000
        assert 20_000 < counts.dropped < 30_000
        assert counts.dropped % 3 == 0
        peer = collector.accept()
        assert app.finish(peer) == (210_000, 210_000 - counts.dropped, 0, counts.dropped)
        assert peer.loss.dropped == counts.dropped
        assert len(peer.data) < 30 * 210_000
        assert f"{counts.dropped} were dropped" in app.errors


def test_a_break_starts_a_new_stream(each_build, tmp_path):
    with Collector() as collector, Obeying(each_build, collector.listen()) as app:
        first = collector.accept()
        first.confirms = False
        app.do("b 0", "i 2", "b 1", "l 1")
        while len(Recording(bytes(first.data)).spans) < 7:
            assert first.read()
        first.reset()
        second = collector.accept()
        app.do("l 1", "e 0", "i 3")
        assert app.finish(second) == (19, 9, 7, 3)  # The outer span is never ended.
        assert second.hello.stream_id != first.hello.stream_id
        (path := tmp_path / "second.bin").write_bytes(app.data)
    report = reports.of(path)
    assert reports.layers(report, "count") == {"conv": 3, "relu": 3}
    assert report["networks"][0]["inferences"]["count"] == 3
    assert {key: count for key, count in report["loss"].items() if count} == {"dropped": 3}


@pytest.mark.parametrize("filling", ["l 260000", "w 1"], ids=["itself", "by a worker"])
def test_an_inference_that_fills_the_queue_is_incomplete(scenes, tmp_path, filling):
    with Collector() as collector, Obeying(scenes, collector.address) as app:
        app.do("b 1", filling, "e 0")
        counts = app.finish(collector.accept())
        (path := tmp_path / "run.bin").write_bytes(app.data)
    loss = reports.of(path)["loss"]
    assert (loss["incomplete_inferences"], loss["dropped"]) == (1, counts.dropped)


@pytest.mark.parametrize(
    ("greeting", "later", "expected"),
    [
        ([], [], set()),
        ([LinkDecline()], [], {PacketType.ATTRIBUTES}),
        ([LinkDecline()], [LinkDecline(compact=True)], {PacketType.ATTRIBUTES, PacketType.SPANS}),
    ],
)
def test_a_peer_with_no_link_gets_only_what_it_announced(scenes, greeting, later, expected):
    with Collector() as collector, Obeying(scenes, collector.listen()) as app:
        peer = collector.accept(ack=False)
        peer.send(*greeting, packets.Ack())
        peer.obey(*later)
        app.do("i 2", "b 0")
        assert app.finish(peer) == (7, 6, 0, 1)
    recording = Recording(app.data)
    assert recording.packets[0].packet_versions == COMPACT_PACKET_VERSIONS
    assert {kind for kind in kinds(app.data) if kind >> 26 == 60} == expected
    assert len(recording.spans) == 6


def test_a_link_that_does_not_allow_compact_packets_gets_none(scenes):
    with Collector() as collector, Obeying(scenes, collector.listen()) as app:
        peer = collector.accept(compact=False)
        app.do("i 2")
        while not peer.heartbeats:
            assert peer.read()
        assert app.finish(peer) == (6, 6, 0, 0)
    assert peer.ended
    assert PacketType.SPANS not in kinds(app.data)


def test_the_collector_s_commands(scenes):
    with Collector() as collector, Obeying(scenes, collector.listen()) as app:
        peer = collector.accept(link=False)
        app.do("i 4", "f 0")
        peer.send(packets.PeriodicSelection(1, (0, 9)))
        assert peer.expect(packets.PeriodicSelection) == packets.PeriodicSelection(10_000, (0,))
        assert peer.expect(packets.PeriodicCapture).values == ((0, 4),)
        peer.obey(packets.DeactivateTimeline())
        assert app.do("i 5").recorded == 12
        peer.obey(packets.ActivateTimeline(), packets.RequestDirectory())
        assert app.do("i 1", "f 0") == (15, 15, 0, 0)
        app.finish(peer)
    assert sum(Recording(app.data).samples("Frames")) == 10


def test_neither_nonsense_nor_broken_pipes_harm_the_host(scenes):
    with Collector() as collector, Obeying(scenes, collector.listen(), HASTY="1") as app:
        app.process.stderr.close()
        for nonsense in b"HTTP/1.1 400 Bad Request\r\n\r\n", b"\0\0\1\0\xff\xff\xff\xff":
            peer = collector.accept(ack=False)
            peer.socket.sendall(nonsense)
            peer.drain()
        collector.accept(link=False).socket.close()
        collector.socket.close()
        app.do("i 70000")
        assert app.finish().dropped


def test_a_missing_collector_is_said_once(scenes):
    with Collector() as collector:
        done = play(scenes, "everything", collector.address)
        assert done.stderr.splitlines() == [
            f"layerscope: cannot reach {collector.address}: Connection refused",
            "layerscope: of 36 spans, 36 were dropped and 0 are unconfirmed",
        ]


def test_only_the_right_token_is_let_in(scenes, tmp_path):
    with program.Server(tmp_path / "store", "--no-armnn", "--token", "open-sesame") as server:
        wrong, none = recorded(server, scenes, "everything", LAYERSCOPE_TOKEN="guess")
        assert not none
        assert "refused" in wrong.stderr
        assert "guess" not in wrong.stderr
        assert recorded(server, scenes, "everything", LAYERSCOPE_TOKEN=" open-sesame\n")[1]


def test_through_the_relay(scenes, tmp_path, missing):
    with contextlib.ExitStack() as stack:
        try:
            inside = stack.enter_context(program.network_namespace())
        except OSError as error:
            missing(str(error))
        server = stack.enter_context(program.Server(tmp_path / "store", "--no-armnn", prefix=inside))
        relay = stack.enter_context(program.Relay("{}:{}".format(*server.address), tmp_path / "spool", prefix=inside))
        done = play([*inside, *scenes], "everything", "armnn")
        assert (Counts.of(done.stdout), done.stderr) == ((36, 36, 0, 0), "")
        server.expect("closed")
        relay.stop()
        server.stop()
    [recording] = Store(server.store).recordings()
    assert_has_everything(recording)


@pytest.mark.parametrize(
    ("environment", "line"),
    [
        ({"LAYERSCOPE_ADDRESS": "tls://localhost:1"}, "layerscope relay --to tls://localhost:1"),
        *(
            ({"LAYERSCOPE_ADDRESS": bad}, "is none of")
            for bad in ("file:", "host", "::1:80", "a b:1", "x:0", "x:65536")
        ),
        ({"LAYERSCOPE_DISABLE": "1"}, ""),
    ],
)
def test_a_client_that_is_off_is_null(scenes, environment, line):
    done = call(*scenes, "too_late", env=environment)
    assert Counts.of(done.stdout) == (0, 0, 0, 0)
    assert line in done.stderr
    assert done.stderr.count("\n") == bool(line)


@pytest.mark.parametrize("tags", ["a", "a b=1", "-a=1", "a=" + "x" * 201, ",".join(f"k{n}=1" for n in range(65))])
def test_bad_tags_are_left_out(scenes, server, tags):
    done, [recording] = recorded(server, scenes, "everything", LAYERSCOPE_TAGS=tags)
    assert "LAYERSCOPE_TAGS is ignored" in done.stderr
    assert not recording.manifest().tags


@pytest.mark.parametrize(("path", "cause"), [("/dev/full", "No space left"), ("/dev/null/run.bin", "Not a directory")])
def test_a_file_that_fails(scenes, path, cause):
    done = play(scenes, "everything", f"file:{path}")
    assert cause in done.stderr
    assert Counts.of(done.stdout) == (36, 0, 0, 36)


def test_a_file_in_use_is_left_alone(scenes, tmp_path):
    (folder := tmp_path / "files").mkdir()
    with Obeying(scenes, f"file:{folder}/run.bin") as app:
        app.do("i 1", "f 0")
        play(scenes, "everything", f"file:{folder}/run.bin")
        play(scenes, "everything", f"file:{folder}/{{pid}}")
        app.finish()
    assert sorted(len(Recording(path.read_bytes()).spans) for path in folder.iterdir()) == [3, 36, 36]


def test_the_host_keeps_its_signals_and_its_children_get_no_file(scenes, tmp_path):
    listing = play(scenes, "signals", f"file:{tmp_path}/run.bin").stdout
    assert "pipe:" in listing
    assert "run.bin" not in listing


def test_floats_ignore_the_locale(scenes, tmp_path):
    (tmp_path / "comma.txt").write_text(
        'LC_NUMERIC\ndecimal_point ","\nthousands_sep ""\ngrouping -1\nEND LC_NUMERIC\n'
    )
    characters = "".join(f"<U{code:04X}> \\x{code:02x}\n" for code in range(128))
    (tmp_path / "ascii.txt").write_text(f"<code_set_name> ASCII\nCHARMAP\n{characters}END CHARMAP\n")
    # It warns of the categories that are left out.
    call("localedef", "-c", "-f", "./ascii.txt", "-i", "./comma.txt", "./comma", cwd=tmp_path, status=1)
    locale = {"LOCPATH": tmp_path, "LC_ALL": "", "LANG": "C", "LC_NUMERIC": "comma"}
    play(scenes, "everything", f"file:{tmp_path}/run.bin", **locale)
    assert_has_everything(tmp_path / "run.bin")


def test_declarations_stop_within_the_collector_s_limits(scenes, tmp_path):
    done = play(scenes, "limits", f"file:{tmp_path}/run.bin")
    assert ["counters" in done.stderr, "the limit" in done.stderr] == [True, True]
    with Views(tmp_path / "run.bin") as views:
        names = Counter(name for (name,) in views.spans.select("name").fetchall())
        assert len(views.layers) > 20_000
    assert (len(names), names["<Too many names>"], names["name 0"]) == (16_385, 17_000 - 16_384, 101)
