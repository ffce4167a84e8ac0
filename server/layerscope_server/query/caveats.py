"""What a reader must know before trusting any figure: what was lost, and what to do when there is nothing."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from layerscope_protocol.labels import ARMNN_INFO, AWAITING_TURN, CLIENT_INFO, OWN_WORK, READING_OPERATORS
from layerscope_server.store.manifest import Ending
from layerscope_server.store.snapshot import Snapshot
from layerscope_server.text import ARMNN_OPTIONS, duration, plural, size

ONLY_MEANS = "It has only means: there is no timeline, spread, or time between layers."
MEAN_LAYERS = "Its layers have only means, which are in no inference's timeline, and need not add up to one."
_OUTSIDE = "That counts as time outside the model."
_FOR_NODE_TIMES = f"to get node times. {_OUTSIDE} LAYERSCOPE_PROFILE_RUNS=0 does without."
_OWN_WORK = {
    READING_OPERATORS: f"to get operators. {_OUTSIDE}",
    AWAITING_TURN: f"while another command had its turn. {_OUTSIDE} For requests' own times, use `layerscope record`.",
}
_WORDS = {
    "incomplete_inferences": ("incomplete inference", ""),
    "incomplete_executions": ("incomplete execution", ""),
    "executions_without_layer": ("execution", " of an unknown layer"),
    "dropped": ("span", " dropped by the sender"),
    "sampled_out": ("span", " sampled out"),
    "stray_events": ("event", " without a span"),
    "unreadable_packets": ("unreadable packet", ""),
    "gaps": ("gap", " in the stream"),
}


@dataclass(slots=True, kw_only=True)
class Loss:
    """What happened in a runtime and is in no figure."""

    incomplete_inferences: int = 0
    incomplete_executions: int = 0
    executions_without_layer: int = 0
    dropped: int = 0
    sampled_out: int = 0
    stray_events: int = 0
    unreadable_packets: int = 0
    gaps: int = 0
    gap_bytes: int = 0

    @classmethod
    def of(cls, snapshots: Sequence[Snapshot], executions_without_layer: int = 0) -> "Loss":
        """From each one's start. Only the spans themselves can tell how many have no layer."""
        loss = cls(executions_without_layer=executions_without_layer)
        for snapshot in snapshots:
            summary, manifest = snapshot.summary, snapshot.manifest
            ended = not snapshot.live  # until then, what is open may yet finish
            loss.incomplete_inferences += summary.evicted_inferences + ended * summary.open_inferences
            loss.incomplete_executions += summary.evicted_executions + ended * summary.open_executions
            loss.dropped += manifest.dropped + summary.dropped
            loss.sampled_out += manifest.sampled_out + summary.sampled_out
            loss.stray_events += summary.stray_events + ended * summary.open_events
            loss.unreadable_packets += summary.problem_count
            loss.gaps += manifest.gaps
            loss.gap_bytes += manifest.gap_bytes
        return loss

    @property
    def count(self) -> int:
        return int(sum(dataclasses.astuple(self))) - self.gap_bytes

    def __str__(self) -> str:
        """Empty if nothing was lost."""
        counts = ((getattr(self, name), *words) for name, words in _WORDS.items())
        return ", ".join(plural(count, noun) + rest for count, noun, rest in counts if count)


def warnings(snapshot: Snapshot) -> list[str]:
    """Its loss and its notes, as lines for an answer that has no place of its own for them."""
    loss = str(Loss.of([snapshot]))
    return [f"Loss: {loss}"] * bool(loss) + notes(snapshot)


def of_each(snapshots: Sequence[Snapshot], lines_of: Callable[[Snapshot], Iterable[str]]) -> list[str]:
    """Among several recordings, each line names its own."""
    if len(snapshots) == 1:
        return list(lines_of(snapshots[0]))
    found = [(snapshot, line) for snapshot in snapshots for line in lines_of(snapshot)]
    of_all = [line for line in (ONLY_MEANS, MEAN_LAYERS) if sum(own == line for _, own in found) == len(snapshots) > 0]
    return of_all + [f"{snapshot.id}: {line}" for snapshot, line in found if line not in of_all]


def notes(snapshot: Snapshot) -> list[str]:
    """All that can be said without reading a span."""
    return [*about_the_stream(snapshot), *_about_the_timeline(snapshot)]


def about_own_work(snapshots: Sequence[Snapshot], spans: Iterable[tuple[str, int]]) -> Iterator[str]:
    """`spans` are the names and times of the selected named spans. It matters only where there are requests."""
    times = Counter[str]()
    for name, time_ns in spans if any(each.has_requests for each in snapshots) else ():
        times[_OWN_WORK.get(name, _FOR_NODE_TIMES)] += time_ns if name.startswith(OWN_WORK) else 0
    for why, time_ns in (+times).items():
        yield f"layerscope itself held requests up for {duration(time_ns)}, {why}"


def about_the_stream(snapshot: Snapshot) -> Iterator[str]:
    summary, manifest = snapshot.summary, snapshot.manifest
    if manifest.ending == Ending.INTERRUPTED:
        yield "The recording was interrupted, as its collector was killed. All that it had received is here."
    if manifest.fault:
        yield f"The recording ended early: {manifest.fault}."
    if snapshot.shortfall:
        yield f"The recording is short: {snapshot.shortfall}. Counts and totals are lower bounds."
    if manifest.ending == Ending.DISCONNECTED:
        yield "The connection broke before the stream's end. The recording goes on if its sender comes back."
    if snapshot.pruned.bytes:
        fate = "are before these dates" if snapshot.cut_by_date else "were pruned"
        yield f"The first {plural(snapshot.pruned.spans, 'span')} {fate}, with the first inference."
    if manifest.gaps:
        gaps = f"{size(manifest.gap_bytes)} of the stream is missing, in {plural(manifest.gaps, 'gap')}"
        yield f"The relay's spool was full: {gaps}. Counts and counter totals are lower bounds."
    yield from manifest.notes
    if snapshot.missing_spans:
        yield f"The archive lacks pieces from the middle, with {plural(snapshot.missing_spans, 'span')}."
    if snapshot.url and snapshot.live:
        yield "The recording was still running when its last piece was archived."
    if summary.cut_off and not snapshot.live:
        yield f"At {summary.cut_off}. All before that is counted."
    for problem in summary.problems:
        yield f"At {problem}."
    if more := summary.problem_count - len(summary.problems):
        yield f"{plural(more, 'more packet')} could not be read; `layerscope dump` shows each."


def _about_the_timeline(snapshot: Snapshot) -> Iterator[str]:
    summary, loss = snapshot.summary, Loss.of([snapshot])
    armnn = summary.info == ARMNN_INFO
    if summary.undecoded:
        yield f"The timeline of {summary.undecoded} is not decoded (Arm NN 20.08 and later are). The capture is kept."
    elif not summary.has_timeline and summary.info != CLIENT_INFO:
        yield f"No timeline came. {ARMNN_OPTIONS}"
    elif summary.has_averages:
        yield ONLY_MEANS if not summary.spans else MEAN_LAYERS
    elif not summary.spans:
        yield f"No inference or span has finished{' yet' if snapshot.live else ''}."
    if armnn and not loss.gaps and (loss.incomplete_inferences or loss.incomplete_executions or loss.stray_events):
        yield (
            "Packets are missing: Arm NN drops them when it is read too slowly or its own buffers fill. "
            "Whole inferences can vanish with them, so the counts are lower bounds."
        )
