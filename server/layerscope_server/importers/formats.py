"""The table of the profile formats, by which a file is recognised from its content."""

import math
import re
from collections.abc import Callable
from typing import NamedTuple

from layerscope_server.importers import executorch, litert, onnxruntime, openvino, tensorrt
from layerscope_server.importers.armnn import profile as armnn
from layerscope_server.importers.conversion import Conversion, ProfileText
from layerscope_server.importers.reading import LONGEST_TABLE, spellings
from layerscope_server.importers.sheets import Sheets
from layerscope_server.importers.traces import profile as traces

LONGEST_OPENING = 1 << 11
"""Characters. A longer opening could be missed where two chunks of the file meet."""
LONGEST_MAGIC = 16


class Format(NamedTuple):
    """A kind of profile file: how to recognise it, and how to read it."""

    title: str
    """As it reads in "this is not ..."."""
    opening: re.Pattern[str]
    """Matches the start of a profile, and nothing else that a log is likely to hold."""
    read: Callable[[ProfileText], Conversion | Sheets]
    """Raises `InputError` for a file that cannot be used."""
    marks: tuple[str, ...] = ("",)
    """Every opening holds one of these. Text with none is passed over, which is much quicker than searching it."""
    longest: float = math.inf
    """Characters, from the opening on."""
    remark: re.Pattern[str] | None = None
    """Matches what `read` wants to know from the log before the opening."""
    family: str = ""
    """Files of one family that are given together are joined. Their `read` gives `Sheets`."""
    shared: bool = False
    """Whether one such file can describe several runs."""


class BinaryFormat(NamedTuple):
    """A kind of profile file that is no text."""

    title: str
    opening: re.Pattern[bytes]
    """Matches at the file's start, within `LONGEST_MAGIC` bytes."""
    read: Callable[[str, bytes], Conversion]
    """It is given the file's name, and all of it."""
    longest: int


def _part(
    family: str,
    opening: re.Pattern[str],
    read: Callable[[ProfileText], Sheets],
    *marks: str,
    remark: re.Pattern[str] | None = None,
    shared: bool = False,
) -> Format:
    return Format(family, opening, read, marks, LONGEST_TABLE, remark, family, shared)


_TENSORRT, _OPENVINO = "a TensorRT profile", "an OpenVINO profile"

FORMATS: list[Format | BinaryFormat] = [
    Format("an Arm NN profile", armnn.OPENING, armnn.read, armnn.MARKS, armnn.LONGEST, armnn.LOADING_TIME),
    Format("an ONNX Runtime profile", onnxruntime.OPENING, onnxruntime.read, onnxruntime.MARKS),
    Format("a torch.profiler or Chrome trace", traces.OPENING, traces.read, traces.MARKS),
    _part(_TENSORRT, tensorrt.PROFILE, tensorrt.read_profile, '"timeMs"', '"count" :'),
    _part(_TENSORRT, tensorrt.LOG, tensorrt.read_log, "=== Profile (", remark=tensorrt.REMARKS),
    _part(_TENSORRT, tensorrt.TIMES, tensorrt.read_times, '"startComputeMs"'),
    _part(_TENSORRT, tensorrt.LAYERS, tensorrt.read_layers, '"Layers"', shared=True),
    Format("a LiteRT profile", litert.OPENING, litert.read, litert.MARKS, LONGEST_TABLE, litert.REMARKS),
    _part(_OPENVINO, openvino.CSV, openvino.read_csv, *spellings("execStatus")),
    _part(_OPENVINO, openvino.JSON, openvino.read_json, '_performance"'),
    _part(_OPENVINO, openvino.GRAPH, openvino.read_graph, "execTimeMcs", shared=True),
    _part(_OPENVINO, openvino.LOG, openvino.read_log, "-th infer request"),
    _part(_OPENVINO, openvino.REPORT, openvino.read_report, "Command line parameters", '"cmd_options"'),
    BinaryFormat("an ExecuTorch ETDump", executorch.OPENING, executorch.read, executorch.LONGEST),
]


def text_formats() -> list[Format]:
    return [each for each in FORMATS if isinstance(each, Format)]


def recognise_binary(start: bytes) -> BinaryFormat | None:
    return next((each for each in FORMATS if isinstance(each, BinaryFormat) and each.opening.match(start)), None)


def recognise(text: str) -> tuple[Format, int] | None:
    """The format whose opening comes first in `text`, and where."""
    likely = [each for each in text_formats() if any(mark in text for mark in each.marks)]
    found = [(each, match.start()) for each in likely if (match := each.opening.search(text))]
    return min(found, key=lambda pair: pair[1], default=None)
