"""What a calibration says to a person."""

from collections.abc import Iterator
from dataclasses import dataclass

from layerscope_server.render.answer import Answer
from layerscope_server.render.sections import Section
from layerscope_server.text import plural, size


@dataclass(slots=True, kw_only=True)
class Row:
    """For a thread count or for a device."""

    threads: int | None
    device: str | None
    flops_per_second: dict[str, float]
    bytes_per_second: float


@dataclass(slots=True, kw_only=True)
class Calibrated:
    schema: int = 1
    cpu: str
    cores: float | None
    runtimes: list[str]
    working_set_bytes: int
    peaks: list[Row]
    path: str


def present(found: Calibrated) -> Answer:
    return Answer(found, lambda: _sections(found))


def _sections(found: Calibrated) -> Iterator[Section]:
    lines = [
        f"the best of {', '.join(found.runtimes)}; usable cores: {found.cores or 1:g}",
        f"matrix products in GFLOP/s, and reading {size(found.working_set_bytes)} of memory in GB/s",
    ]
    dtypes = list(dict.fromkeys(dtype for row in found.peaks for dtype in row.flops_per_second))
    section = Section(found.cpu, lines, labels=["On"], figures=[*dtypes, "Memory"])
    for row in found.peaks:
        rates = [*map(row.flops_per_second.get, dtypes), row.bytes_per_second]
        figures = [f"{rate / 1e9:,.{int(rate < 1e11)}f}" if rate else "" for rate in rates]
        section.rows.append([row.device or plural(row.threads or 0, "thread"), *figures])
    yield section
    yield Section("", [f"Saved in {found.path}"], is_command=True)
    yield Section("", ["Next: layerscope report --efficiency"], is_command=True)
