"""What a reader must know before trusting a report's numbers, and what to do when it has none."""

from collections.abc import Iterator

from layerscope_protocol.labels import ARMNN_INFO, CLIENT_INFO
from layerscope_server.report.model import Report
from layerscope_server.store.manifest import Ending
from layerscope_server.store.snapshot import Snapshot
from layerscope_server.text import ARMNN_OPTIONS, plural, size


def notes(snapshot: Snapshot, report: Report) -> list[str]:
    return [*about_the_stream(snapshot), *_about_the_timeline(snapshot, report)]


def about_the_stream(snapshot: Snapshot) -> Iterator[str]:
    summary, manifest = snapshot.summary, snapshot.manifest
    if manifest.ending == Ending.INTERRUPTED:
        yield "The recording was interrupted, as its collector was killed. All that it had received is here."
    if manifest.fault:
        yield f"The recording ended early: {manifest.fault}."
    if manifest.ending == Ending.DISCONNECTED:
        yield "The connection broke before the stream's end. The recording goes on if its sender comes back."
    if snapshot.pruned.bytes:
        yield f"The first {plural(snapshot.pruned.spans, 'span')} were pruned, with the first inference."
    if manifest.gaps:
        gaps = f"{size(manifest.gap_bytes)} of the stream is missing, in {plural(manifest.gaps, 'gap')}"
        yield f"The relay's spool was full: {gaps}. Counts and counter totals are lower bounds."
    yield from manifest.notes
    if summary.cut_off and not snapshot.live:
        yield f"At {summary.cut_off}. All before that is counted."
    for problem in summary.problems:
        yield f"At {problem}."
    if more := summary.problem_count - len(summary.problems):
        yield f"{plural(more, 'more packet')} could not be read; `layerscope dump` shows each."


def _about_the_timeline(snapshot: Snapshot, report: Report) -> Iterator[str]:
    summary, loss = snapshot.summary, report.loss
    armnn = summary.info == ARMNN_INFO
    if summary.undecoded:
        yield f"The timeline of {summary.undecoded} is not decoded (Arm NN 20.08 and later are). The capture is kept."
    elif not summary.has_timeline and summary.info != CLIENT_INFO:
        yield f"No timeline came. {ARMNN_OPTIONS}"
    elif not summary.spans:
        yield f"No inference or span has finished{' yet' if snapshot.live else ''}."
    if armnn and report.undescribed.inferences.count:
        yield (
            "A network was never described, so its layers have no names. Arm NN describes only what it loads "
            "after the collector has answered: start the collector first."
        )
    if armnn and not loss.gaps and (loss.incomplete_inferences or loss.incomplete_executions or loss.stray_events):
        yield (
            "Packets are missing: Arm NN drops them when it is read too slowly or its own buffers fill. "
            "Whole inferences can vanish with them, so the counts are lower bounds."
        )
    run = sum(counter.total for counter in report.counters if armnn and counter.name == "Inferences run")
    seen = summary.inferences + summary.evicted_inferences + summary.open_inferences
    if summary.has_timeline and run > seen and not snapshot.live:
        yield f"Arm NN counted {plural(run, 'inference')}, and the timeline has {seen:,}: it was off, or lost packets."
    if any(layer.device_time for network in report.networks for layer in network.layers):
        yield "Layers marked (device) were timed on the device, not on the host."
