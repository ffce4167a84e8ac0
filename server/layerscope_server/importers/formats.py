"""The table of the profile formats, by which a file is recognised from its content."""

import math
import re
from collections.abc import Callable
from typing import NamedTuple

from layerscope_server.importers import onnxruntime
from layerscope_server.importers.armnn import profile as armnn
from layerscope_server.importers.conversion import Conversion, ProfileText

LONGEST_OPENING = 1 << 11
"""Characters. A longer opening could be missed where two chunks of the file meet."""


class Format(NamedTuple):
    """A kind of profile file: how to recognise it, and how to read it."""

    title: str
    """As it reads in "this is not ..."."""
    opening: re.Pattern[str]
    """Matches the start of a profile, and nothing else that a log is likely to hold."""
    read: Callable[[ProfileText], Conversion]
    """Raises `InputError` for a file that cannot be used."""
    marks: tuple[str, ...] = ("",)
    """Every opening holds one of these. Text with none is passed over, which is much quicker than searching it."""
    longest: float = math.inf
    """Characters, from the opening on."""
    remark: re.Pattern[str] | None = None
    """Matches what `read` wants to know from the log before the opening."""


FORMATS = [
    Format("an Arm NN profile", armnn.OPENING, armnn.read, armnn.MARKS, armnn.LONGEST, armnn.LOADING_TIME),
    Format("an ONNX Runtime profile", onnxruntime.OPENING, onnxruntime.read, onnxruntime.MARKS),
]


def recognise(text: str) -> tuple[Format, int] | None:
    """The format whose opening comes first in `text`, and where."""
    likely = [each for each in FORMATS if any(mark in text for mark in each.marks)]
    found = [(each, match.start()) for each in likely if (match := each.opening.search(text))]
    return min(found, key=lambda pair: pair[1], default=None)
