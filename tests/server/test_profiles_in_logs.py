"""Profiles as CI, logcat and PowerShell save them, and files that only seem to go on for ever."""

import codecs
import gzip

import pytest

from layerscope_server.errors import InputError
from layerscope_server.importers import files, formats
from layerscope_server.store import captures
from tests.program import ROOT

ARMNN, TABLE, ORT = (
    (ROOT / "tests/data/profiles" / name).read_text()
    for name in ("armnn-23.08-details-2runs.json", "armnn-23.08-details-2runs.txt", "ort-1.32.0-2runs.json")
)
each_format = pytest.mark.parametrize("text", [ARMNN, TABLE, ORT], ids=["json", "table", "ort"])
LINES = {
    "github": "2026-01-02T03:04:{time:010.7f}Z {line}",
    "gitlab": "2026-01-02T03:04:{time:09.6f}Z 01O \x1b[0K{line}\x1b[0;m",
    "jenkins": "[2026-01-02T03:04:{time:06.3f}Z] {line}",
    "logcat": "01-02 03:04:{time:06.3f}   812   812 I app     : {line}",
    "logcat-brief": "I/app     (  812): {line}",
    "journal": "Jan 02 03:04:{time:02.0f} board app[812]: {line}",
    "dmesg": "[{time:12.6f}] {line}",
    "compose": "\x1b[36mapp-1  | \x1b[0m{line}",
    "colour": "\x1b[1;32m{line}\x1b[0m",
    "no-space": "{time:.3f}|{line}",
}


@pytest.fixture
def converted(tmp_path):
    """The stream and the notes that a file's bytes give."""

    def convert(data):
        (tmp_path / "file").write_bytes(data)
        with files.open_file(tmp_path / "file") as capture:
            return b"".join(capture.chunks()), capture.notes

    return convert


def logged(text, form):
    lines = ["starting", *text.splitlines(), "done"]
    return [form.format(time=9.9 + number / 100, line=line) + "\n" for number, line in enumerate(lines)]


@each_format
@pytest.mark.parametrize("form", LINES.values(), ids=LINES)
def test_a_stamp_or_a_colour_on_every_line_changes_nothing(text, form, converted, monkeypatch):
    expected, data = converted(text.encode()), "".join(logged(text, form)).encode()
    assert converted(data) == expected
    monkeypatch.setattr(captures, "_READ_SIZE", 37)
    assert converted(data) == expected


@each_format
@pytest.mark.parametrize("days", [("Jan 31", "Feb  1"), ("Sat Dec 31", "Sun Jan 01")])
def test_a_stamp_may_cross_the_end_of_a_month(text, days, converted):
    lines = logged(text, "23:59:{time:02.0f} board app[812]: {line}")
    dated = (f"{days[number > len(lines) // 4]} {line}" for number, line in enumerate(lines))
    assert converted("".join(dated).encode()) == converted(text.encode())


@each_format
@pytest.mark.parametrize(
    ("form", "other"),
    [
        ("logcat", "01-02 03:04:10.000    97   113 W wifi    : scan {failed}\n"),
        ("logcat-brief", "W/wifi    (   97): scan {failed}\n"),
    ],
    ids=["logcat", "brief"],
)
def test_logcat_mixes_in_the_lines_of_other_programs(text, form, other, converted):
    lines = logged(text, LINES[form])
    lines[9:9] = [other]
    assert converted("".join(lines).encode()) == converted(text.encode())


@each_format
@pytest.mark.parametrize(("mark", "encoding"), [(codecs.BOM_UTF16_LE, "utf-16-le"), (codecs.BOM_UTF16_BE, "utf-16-be")])
def test_powershells_utf_16(text, mark, encoding, converted):
    text = text.replace("relu_a", "卷积").replace("Softmax_2", "卷积")
    assert converted(mark + text.replace("\n", "\r\n").encode(encoding)) == converted(text.encode())


def test_a_fault_in_a_stamped_log_is_given_the_files_own_line(converted):
    lines = logged(ARMNN, LINES["github"])
    lines[40] = lines[40].replace("Z ", "Z ?", 1)
    with pytest.raises(InputError, match="at line 41 of"):
        converted("".join(lines).encode())


@pytest.mark.parametrize(
    ("opening", "filler", "cause"),
    [
        ("", "a", "is not a capture, .* in its first 1,000,000 characters"),
        ("", "\x1b[0m", "is not a capture, .* in its first 1,000,000 characters"),
        (ARMNN, "\x1b[0m", "too long: an Arm NN profile may have 2,000,000 characters"),
        (ORT.rstrip("]\n"), " ", "event 15 .* does not end within 1,048,576 characters"),
    ],
    ids=["letter", "colours", "armnn", "ort"],
)
def test_a_small_file_that_unpacks_to_gigabytes_is_refused_from_its_start(
    opening, filler, cause, tmp_path, monkeypatch
):
    monkeypatch.setattr(files, "_LONGEST_LOG", 1_000_000)
    monkeypatch.setattr(formats, "FORMATS", [formats.FORMATS[0]._replace(longest=2_000_000), *formats.FORMATS[1:]])
    megabyte = gzip.compress((filler * (1_000_000 // len(filler))).encode())
    (tmp_path / "file").write_bytes(gzip.compress(opening.encode()) + megabyte * 2000)
    shares = []
    with (
        pytest.raises(InputError, match=cause),
        files.open_file(tmp_path / "file", lambda done, total: shares.append(done / total)),
    ):
        pass
    assert max(shares) < 0.5


@pytest.mark.parametrize(
    "text",
    [
        '[{"ph": "X", "args": ' + "[" * 100_000 + "]" * 100_000 + "}]",
        ORT.rstrip("]\n") + "," + "[" * 100_000,
        '{"ArmNN": {' + '"a": {' * 100_000 + "}" * 100_002,
        '{"ArmNN": {' + '"a": {' * 300 + "}" * 302,
        "Event Sequence - Name | Duration (ms)\n" + "a 1.000000 0.000000 1.000000 Unknown\n" * 100_000,
    ],
    ids=["ort-field", "ort-event", "armnn", "armnn-valid", "table"],
)
def test_deep_nesting_is_called_that(text, converted):
    with pytest.raises(InputError, match="nested too deeply"):
        converted(text.encode())
