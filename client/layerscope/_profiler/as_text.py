"""A profiler's events as Arm NN's two text tables, headed with the unit that they are really in."""

from layerscope._instruments import MICROSECONDS_IN, WALL_CLOCK, WALL_CLOCK_START, WALL_CLOCK_STOP
from layerscope._profiler.record import EventRecord


def format_text(events: list[EventRecord]) -> str:
    lines = ["Event Sequence - Name | Duration (us) | Start (us) | Stop (us) | Device"]
    durations: dict[str, list[float]] = {}
    for event in events:
        times = _times(event)
        durations.setdefault(event.name, []).append(times[0])
        columns = "".join(f" {time:20.6f}" for time in times)
        lines.append(f"{_printable(event.name):>50}{columns} {_printable(event.backend):>19}")
    lines += ["", "Event Stats - Name | Avg (us) | Min (us) | Max (us) | Total (us) | Count"]
    for name, each in sorted(durations.items()):
        columns = "".join(f" {time:16.6f}" for time in (sum(each) / len(each), min(each), max(each), sum(each)))
        lines.append(f"\t{_printable(name):>50}{columns} {len(each):9}")
    return "\n".join(lines) + "\n"


def _times(event: EventRecord) -> tuple[float, float, float]:
    """Duration, start and stop in microseconds: the wall clock instrument's, else the profiler's own."""
    measured = {each.name: each.value * MICROSECONDS_IN[each.unit] for each in event.measurements}
    start_ns, stop_ns = event.start_ns, event.stop_ns or event.start_ns
    return (
        measured.get(WALL_CLOCK, (stop_ns - start_ns) / 1000),
        measured.get(WALL_CLOCK_START, start_ns / 1000),
        measured.get(WALL_CLOCK_STOP, stop_ns / 1000),
    )


def _printable(name: str) -> str:
    """A line break in a name would make two rows of one."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in name)
