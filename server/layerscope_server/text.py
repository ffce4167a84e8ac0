"""Names and numbers as people read them."""

from collections.abc import Iterable, Sequence

ARMNN_OPTIONS = (
    "For Arm NN, set both m_EnableProfiling and m_TimelineEnabled in CreationOptions::m_ProfilingOptions; "
    "ExecuteNetwork calls them --enable-external-profiling and --timeline-profiling."
)


class Unknown(int):
    """Stands for a figure that the source cannot tell. It is null in JSON, and left empty in a table."""


UNKNOWN_NS = Unknown(0)


def with_nulls(fields: Iterable[tuple[str, object]]) -> dict[str, object]:
    """A `dict_factory` for `dataclasses.asdict`."""
    return {name: None if type(value) is Unknown else value for name, value in fields}


def printable(text: str) -> str:
    """A runtime's text with its control characters spelled out, so that a terminal only shows it."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def spreadsheet_text(cell: str) -> str:
    """A spreadsheet would run a cell that opens with one of these as a formula."""
    cell = printable(cell)
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def inner_title(network: str) -> str:
    """The row for a network that ran inside another."""
    return f"(network {network})"


def each_once(texts: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(filter(None, texts)))


def a_few(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(nanoseconds: float) -> str:
    if type(nanoseconds) is Unknown:
        return ""
    if nanoseconds < 999.5:
        return f"{nanoseconds:.0f} ns"
    return _scaled(nanoseconds / 1000, ("us", "ms", "s"))


def signed(nanoseconds: int) -> str:
    return f"{'-' if nanoseconds < 0 else '+'}{duration(abs(nanoseconds))}"


def size(count: int) -> str:
    return f"{count} B" if count < 1000 else _scaled(count / 1000, ("kB", "MB", "GB", "TB"))


def amount(value: float, unit: str = "") -> str:
    """As in `8.21 GFLOP`."""
    if value < 999.5:
        return f"{value:.3g} {unit}".strip()
    return _scaled(value / 1000, tuple(prefix + unit for prefix in "kMGTP"))


def _scaled(value: float, units: tuple[str, ...]) -> str:
    """Three significant digits, in the first of `units` that needs no more."""
    if value >= 999.5 and len(units) > 1:
        return _scaled(value / 1000, units[1:])
    return f"{value:,.{2 if value < 9.995 else 1 if value < 99.95 else 0}f} {units[0]}"
