"""Each format of the report, and that names stay text in it."""

import csv
import io
import json
import re

import pytest
from markdown_it import MarkdownIt

from layerscope_server import text
from layerscope_server.render import answer
from layerscope_server.render import packets as packet_dump
from layerscope_server.render.showing import SCREEN, Showing
from layerscope_server.report.compute import build_report
from layerscope_server.report.outline import present
from tests import captures
from tests.selections import selected
from tests.streams import Stream

HOSTILE = [
    "=cmd|' /C calc'!A0",
    "-1+1",
    " @SUM(A1)",
    "\x1b]0;title\x07\x1b[2J",
    "[bold red]x[/] :smile:",
    "<script>&lt;*a* __b__ `c` ![d](e) ~~f~~ \\|",
    "two\r\nlines\u202e",
    "https://example.com www.example.com",
    "1. 卷积_1",
]


def written(format_, path, file=None, showing=SCREEN):
    file = file or io.StringIO()
    with selected(path) as selection:
        answer.write([present(build_report(selection), showing)], format_, file)
    return file.getvalue()


@pytest.fixture
def hostile(tmp_path):
    stream = Stream(process=HOSTILE[3])
    stream.run(stream.chain(HOSTILE), 0, range(len(HOSTILE), 0, -1))
    path = tmp_path / "capture.bin"
    path.write_bytes(stream.take())
    return path


def test_table_ranks_by_self_time_and_accounts_for_the_rest():
    lines = written("table", captures.path("20.08/conv3")).splitlines()[:-2]
    assert lines[4] == "3 inferences in 1.51 ms"
    assert lines[5].startswith("first ")
    assert lines[6].split() == ["Layer", "Backend", "Share", "Self", "Count", "p50", "p99"]
    assert [line.split("  ")[0] for line in lines[7:]] == [
        "conv",
        "pool",
        "softmax",
        "relu",
        "input",
        "output",
        "(no layer)",
    ]
    assert re.match(r"conv +CpuRef +████▉ +49\.3% +743 us +3 ", lines[7])
    assert re.search(r"3\.2% +47\.9 us$", lines[-1])


def test_table_shows_loss_and_the_time_of_unknown_layers():
    table = written("table", captures.path("20.08/late_ack"))
    assert "12 executions of an unknown layer" in table
    assert re.search(r"executions +1\.81 ms", table)


def test_table_fits_a_terminal_and_keeps_its_figures(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("TERM", "xterm")
    coloured = written("table", captures.path("20.08/names"), Terminal())
    lines = re.sub(r"\x1b\[[0-9;]*m", "", coloured).splitlines()
    assert max(map(len, lines[:-1])) == 80
    assert any(re.match(r"x+…x+ .* \d+\.\d% ", line) for line in lines)
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b[36m" in coloured
    assert "\x1b[36m" not in written("table", captures.path("20.08/names"), Terminal())


def test_terminal_output_holds_no_control_characters(hostile):
    table = written("table", hostile, showing=Showing(everything=True))
    for output in table, "".join(packet_dump.text_lines([hostile.read_bytes()])):
        assert output.replace("\n", "").isprintable()
    assert all(text.printable(name) in table for name in HOSTILE)


def test_json_has_names_exactly(hostile):
    output = written("json", hostile)
    assert [layer["name"] for layer in json.loads(output)["networks"][0]["layers"]] == HOSTILE
    assert output.isascii()


def test_csv_has_no_formula(hostile):
    rows = [row for row in csv.DictReader(io.StringIO(written("csv", hostile))) if row["kind"] == "layer"]
    assert [row["name"] for row in rows] == [f"'{name}" for name in HOSTILE[:3]] + [*map(text.printable, HOSTILE[3:])]
    assert [int(row["total_ns"]) for row in rows] == list(range(len(HOSTILE), 0, -1))


def test_markdown_renders_names_as_text(hostile):
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(written("markdown", hostile))
    inlines = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for children in inlines for child in children} == {"text"}
    cells = ["".join(child.content for child in children) for children in inlines]
    assert all(text.printable(name).strip() in cells for name in HOSTILE)


def test_dump_has_every_packet_and_message_and_says_where_it_breaks_off():
    data, expected = captures.read("20.08/counters"), captures.expected("20.08/counters")
    entries = [json.loads(line) for line in packet_dump.json_lines(captures.pieces(data + b"\0", 999))]
    for kind, key in ("packet", "packets"), ("message", "messages"):
        names = [entry[kind] for entry in entries if kind in entry]
        assert {name: names.count(name) for name in names} == expected[key]
    assert entries[-1]["offset"] == len(data)
    assert "cut off" in entries[-1]["error"]


@pytest.mark.parametrize(
    ("nanoseconds", "shown"),
    [(0, "0 ns"), (999, "999 ns"), (1000, "1.00 us"), (9996, "10.0 us"), (999_600, "1.00 ms"), (4e12, "4,000 s")],
)
def test_durations(nanoseconds, shown):
    assert text.duration(nanoseconds) == shown
