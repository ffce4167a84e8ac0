"""Every field of each report, as one JSON document after another."""

import dataclasses
import json
from collections.abc import Sequence
from typing import TextIO

from layerscope_server.report.model import Report


def write(reports: Sequence[Report], file: TextIO) -> None:
    for report in reports:
        file.write(json.dumps(dataclasses.asdict(report), indent=2) + "\n")
